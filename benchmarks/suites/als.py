"""The time of ALS iterations, and of the top 10 for all users, against implicit and irspack."""

from functools import partial

from benchmarks.competitors import als
from benchmarks.definitions import Benchmark, Competitor, GeneratedData

_LIBRARIES = {"cuvee": als.run_cuvee, "implicit": als.run_implicit, "irspack": als.run_irspack}
_COMPETITORS = [
    Competitor(f"{module}, rank {rank}", partial(run, rank=rank), module, convert=als.build_binary_matrix)
    for rank in (64, 128)
    for module, run in _LIBRARIES.items()
]
BENCHMARKS = [Benchmark(GeneratedData("events", 11_111_111, 70_000, 10_000), _COMPETITORS, als.score_objective)]
