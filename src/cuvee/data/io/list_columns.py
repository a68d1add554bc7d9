"""Construction of Polars list columns from flat arrays."""

from typing import Any

import numpy as np
import polars as pl


def split_into_lists(elements: pl.Series, lengths: np.ndarray) -> pl.Series:
    """Return consecutive runs of `elements` with the given `lengths` as a list column, with null for an empty run."""
    row_indices = pl.Series("row", np.repeat(np.arange(len(lengths), dtype=np.uint32), lengths)).set_sorted()
    groups = pl.DataFrame([row_indices, elements.rename("run")]).group_by("row", maintain_order=True)
    nonempty_runs = groups.agg("run")["run"]
    run_indices = pl.Series(np.where(lengths > 0, np.cumsum(lengths > 0) - 1, np.nan)).cast(pl.UInt32, strict=False)
    return nonempty_runs.gather(run_indices).rename(elements.name)


def convert_sparse_rows(matrix: Any) -> pl.Series:
    """Return the rows of a SciPy sparse matrix as a column of lists of (index, value) structs."""
    csr_matrix = matrix.tocsr()
    entries = pl.DataFrame({"index": csr_matrix.indices, "value": pl.Series(csr_matrix.data).cast(pl.Float32)})
    return split_into_lists(entries.to_struct("features"), np.diff(csr_matrix.indptr))
