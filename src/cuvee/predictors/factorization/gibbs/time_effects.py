"""Scalar random effects of an entity in a time bucket, such as a user's session bias or an item's seasonal bias."""

from dataclasses import replace
from typing import Self

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, Longs, as_floats, as_longs
from cuvee.data.dataset import ITEM, USER
from cuvee.data.parsing.timestamps import SECONDS_PER_DAY
from cuvee.data.sparse import build_indptr, expand_indptr
from cuvee.kernels.gibbs import StepParameters, draw_effects, find_effects
from cuvee.storage.invariants import are_parallel_vectors, is_valid_indptr
from cuvee.stored import require, stored

PERIODS = {USER: (SECONDS_PER_DAY, 600, 60, 1), ITEM: (91 * SECONDS_PER_DAY,)}
"""The bucket lengths of each mode's effects, in seconds."""
_MISSING_TIME_BUCKET = np.iinfo(np.int64).max
_INITIAL_PRECISION = 40.0


def compute_buckets(time: Doubles, period: int) -> Longs:
    """Return the index of the interval of `period` seconds that contains each time. Missing times share one bucket."""
    buckets = np.floor(time / period)
    return np.where(np.isnan(time), _MISSING_TIME_BUCKET, np.nan_to_num(buckets).astype(np.int64))


@stored("cuvee.time_effect")
class TimeEffect:
    """A value with the prior N(0, 1/precision) for each bucket in which an entity has rows."""

    period: int
    precision: float
    indptr: Longs
    """The offset of each entity's entries in `buckets` and `values`."""
    buckets: Longs
    values: Floats

    def find_values(self, codes: Codes, buckets: Longs) -> Floats:
        """Return the value of each entity in each bucket, or NaN if it has no rows there."""
        values = np.empty(len(codes), np.float32)
        find_effects(self.indptr, self.buckets, self.values, codes, buckets, values)
        return values

    def find_values_at(self, codes: Codes, time: Doubles) -> Floats:
        """Return the value of each entity at each time, or NaN if the time is missing or its bucket has no rows."""
        values = self.find_values(codes, compute_buckets(time, self.period))
        values[np.isnan(time)] = np.nan
        return values

    def find_values_like(self, other: TimeEffect) -> Floats:
        """Return the value, or NaN, for each entry of `other`, which has the same number of entities."""
        return self.find_values(expand_indptr(other.indptr), other.buckets)

    def take(self, codes: Codes) -> Self:
        """Return the effect in which entity `i` has the values of entity `codes[i]`."""
        counts = np.diff(self.indptr)[codes]
        indptr = build_indptr(counts)
        entries = np.repeat(self.indptr[codes] - indptr[:-1], counts) + np.arange(indptr[-1])
        return replace(self, indptr=indptr, buckets=self.buckets[entries], values=self.values[entries])

    def extend(self, entity_count: int) -> Self:
        """Return the effect with further entities, which have no values, up to `entity_count`."""
        return replace(self, indptr=np.pad(self.indptr, (0, entity_count + 1 - len(self.indptr)), "edge"))

    def check(self) -> None:
        is_valid = is_valid_indptr(self.indptr, len(self.values)) and are_parallel_vectors(self.buckets, self.values)
        require(is_valid, "the arrays of TimeEffect")
        require(self.period > 0 and self.precision > 0, "TimeEffect.period and TimeEffect.precision")


class EffectSampler:
    """Draws a time effect over rows that are sorted by entity and time, so that each value has one run of rows."""

    def __init__(self, indptr: Longs, time: Doubles, period: int) -> None:
        buckets = compute_buckets(time, period)
        is_run_start = np.ones(len(time) + 1, np.bool_)
        is_run_start[1:-1] = buckets[1:] != buckets[:-1]
        is_run_start[indptr] = True
        self.run_indptr = as_longs(np.flatnonzero(is_run_start))
        self.precision = _INITIAL_PRECISION
        self.values = np.zeros(len(self.run_indptr) - 1, np.float32)
        self.mean_sums = np.zeros_like(self.values)
        self.layout = TimeEffect(
            period=period,
            precision=self.precision,
            indptr=as_longs(np.searchsorted(self.run_indptr, indptr)),
            buckets=buckets[self.run_indptr[:-1]],
            values=self.mean_sums,
        )

    def draw(
        self, entities: slice, observations: Floats, seed: int, step_parameters: StepParameters
    ) -> tuple[float, float]:
        """Draw the values of `entities`, and return the statistics for `update_precision`."""
        start, stop = self.layout.indptr[entities.start], self.layout.indptr[entities.stop]
        run_indptr = self.run_indptr[start : stop + 1]
        values = self.values[start:stop]
        mean_sums = self.mean_sums[start:stop]
        return draw_effects(run_indptr, observations, values, mean_sums, self.precision, seed, step_parameters)

    def update_precision(self, degrees_of_freedom: float, sum_of_squares: float) -> None:
        """Apply MacKay's fixed-point update, which converges in far fewer sweeps than a Gamma draw."""
        self.precision = float((degrees_of_freedom + 2) / (sum_of_squares + 2 / _INITIAL_PRECISION))

    def build_effect(self, values: Floats) -> TimeEffect:
        return replace(self.layout, precision=self.precision, values=as_floats(values))
