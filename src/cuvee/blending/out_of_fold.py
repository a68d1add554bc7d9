"""Out-of-fold estimates: what each predictor gave for rows that it was not fitted on."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, Self

import numpy as np
import polars as pl

from cuvee.arrays import Codes, Floats
from cuvee.blending.segments import SEGMENTS
from cuvee.data.dataset import Selection
from cuvee.data.feedback import FeedbackName
from cuvee.storage.invariants import are_indices_in_range, are_parallel_vectors
from cuvee.stored import require, stored


def stack_columns(columns: dict[str, Floats], row_count: int) -> Floats:
    """Return a matrix with one column for each entry of `columns`."""
    return np.array(list(columns.values()), np.float32).reshape(len(columns), row_count).T


@stored("cuvee.out_of_fold")
class HeldOut:
    """The out-of-fold table on which combiners are fitted, with a row for each validation query."""

    feedback: FeedbackName
    names: tuple[str, ...]
    signal_names: tuple[str, ...]
    values: Floats
    """A column for each of `names`."""
    signals: Floats
    """A column for each of `signal_names`."""
    target: Floats
    segments: Codes
    rows: Codes
    """The training row that each query was made from, or −1. One row may give several queries."""
    groups: Codes
    """Queries whose errors are correlated, and which stay on one side of any split. A list's rows are consecutive."""

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        """Return the rows of all `tables`, which have the same columns."""
        arrays: dict[str, Any] = {
            name: np.concatenate([table._arrays[name] for table in tables]) for name in tables[0]._arrays
        }
        return tables[0] if len(tables) == 1 else replace(tables[0], **arrays)

    def __len__(self) -> int:
        return len(self.target)

    def take(self, rows: Selection) -> Self:
        """Return the rows that `rows` selects."""
        return replace(self, **{name: array[rows] for name, array in self._arrays.items()})

    def subsample(self, max_row_count: int) -> Self:
        """Return about `max_row_count` rows at most, without splitting a run of rows of one group."""
        if len(self) <= max_row_count:
            return self
        run_indices = np.cumsum(np.r_[False, self.groups[1:] != self.groups[:-1]])
        return self.take(run_indices % -(-len(self) // max_row_count) == 0)

    def frame(self) -> pl.DataFrame:
        """Return a table with the columns row, situation and target, then each estimate and each signal."""
        segment_names = pl.Series(SEGMENTS).gather(self.segments)
        columns = zip((*self.names, *self.signal_names), (*self.values.T, *self.signals.T), strict=True)
        return pl.DataFrame({"row": self.rows, "situation": segment_names, "target": self.target, **dict(columns)})

    @property
    def _arrays(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}

    def check(self) -> None:
        expected_shapes = (len(self), len(self.names)), (len(self), len(self.signal_names))
        require((self.values.shape, self.signals.shape) == expected_shapes, "HeldOut's matrices and their names")
        require(are_parallel_vectors(self.target, self.segments, self.rows, self.groups), "the columns of HeldOut")
        require(are_indices_in_range(self.segments, len(SEGMENTS)), "HeldOut.segments and the segment names")
