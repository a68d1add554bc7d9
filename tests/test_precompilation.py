"""The precompilation. Running all of its workloads would take minutes with a cold cache."""

import numba

from cuvee import precompilation
from cuvee.kernels import indexing


def read_first_value(values):
    return values[0]


def test_workload_compiles_its_kernels_and_the_rest_are_reported(monkeypatch):
    monkeypatch.setattr(indexing, "read_first_value", numba.njit(read_first_value), raising=False)
    monkeypatch.setattr(precompilation, "_WORKLOADS", {"reading": precompilation._WORKLOADS["reading"]})
    missed_names = {name.rpartition(".")[2] for name in precompilation.precompile_kernels()}
    assert "read_first_value" in missed_names
    assert not {"has_leading_zeros", "factorize_hashes", "find_latest_rows"} & missed_names
