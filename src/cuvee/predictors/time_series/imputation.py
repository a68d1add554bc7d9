"""Estimates of a missing value from the other series at its step, and from its own series around the gap."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, Longs, as_codes, as_floats
from cuvee.data.dataset import Dataset, Queries
from cuvee.data.feedback import FeedbackName
from cuvee.predictors.time_series.panel import compute_moving_average, compute_nan_mean, fill_forward, shift_rows
from cuvee.predictors.time_series.series_kernel import SeriesKernel
from cuvee.protocols import Estimates, check_feedback
from cuvee.stored import stored

_BIAS_HALF_LIFE = 6
_INTERPOLATION = "own line"


@dataclass(frozen=True, eq=False)
class Imputation:
    """The predictor of the missing entries of `values`. A data set selects the entries that it may use."""

    supported_feedback: ClassVar[tuple[FeedbackName, ...]] = ("ratings",)

    values: Doubles

    def fit(self, data: Dataset, seed: int) -> ImputedPanel:
        """Return the estimates of every entry from those in `data`, whose modes are the series and the step."""
        check_feedback(self, data)
        entries = get_entries(data.queries)
        values = np.full_like(self.values, np.nan)
        values[entries] = self.values[entries]
        return ImputationKernels.fit(values).impute_panel(values)


@stored("cuvee.imputation_kernels")
class ImputationKernels:
    levels: SeriesKernel
    """The kernel of the values."""
    changes: SeriesKernel
    """The kernel of the residuals of linear interpolation."""

    @classmethod
    def fit(cls, values: Doubles) -> Self:
        """Return the kernels of the columns of `values`."""
        return cls(levels=SeriesKernel.fit(values), changes=SeriesKernel.fit(values - _interpolate_linearly(values)[0]))

    def impute_panel(self, values: Doubles) -> ImputedPanel:
        """Return the estimates of every entry of `values`."""
        means, variances = self.levels.predict(values)
        residuals = values - means
        earlier_bias = shift_rows(compute_moving_average(residuals, _BIAS_HALF_LIFE))
        later_bias = shift_rows(compute_moving_average(residuals[::-1], _BIAS_HALF_LIFE))[::-1]
        level = means + compute_nan_mean(np.stack([earlier_bias, later_bias]), 0)

        interpolated, distances = _interpolate_linearly(values)
        changes = self.changes.predict(values - interpolated)[0]
        interpolated = np.where(np.isnan(interpolated), self.levels.mean, interpolated)
        estimates = {
            "other series, anchored": means + np.nan_to_num(_interpolate_linearly(residuals)[0]),
            "other series": means,
            _INTERPOLATION: interpolated,
            "own line and others' surprises": interpolated + changes,
        }
        distances = np.nan_to_num(distances, nan=len(values))
        signals = {
            "log variance": np.log(variances),
            "inverse distance": 1 / distances,
            "log distance": np.log(distances),
            "log roughness": np.broadcast_to(np.log(self.changes.std / self.levels.std), values.shape),
        }
        return ImputedPanel(
            kernels=self,
            level=level,
            estimates={name: as_floats((matrix - level) / self.levels.std) for name, matrix in estimates.items()},
            signals={name: as_floats(matrix) for name, matrix in signals.items()},
        )


@dataclass(frozen=True, eq=False)
class ImputedPanel:
    """Matrices of estimates, standardized so that one blend serves series of any scale."""

    baseline_names: ClassVar[tuple[str, ...]] = (_INTERPOLATION,)

    kernels: ImputationKernels
    level: Doubles
    estimates: dict[str, Floats]
    signals: dict[str, Floats]

    def estimate(self, queries: Queries) -> Estimates:
        """Return the standardized estimates of the entries that `queries` names."""
        entries = get_entries(queries)
        estimates = {name: matrix[entries] for name, matrix in self.estimates.items()}
        return Estimates(estimates, {name: matrix[entries] for name, matrix in self.signals.items()})

    def get_level_and_scale(self, queries: Queries) -> tuple[Doubles, Doubles]:
        """Return the two arrays for which each query's value is `level + scale * estimate`."""
        steps, series = get_entries(queries)
        return self.level[steps, series], self.kernels.levels.std[series]


def query_entries(steps: Longs, series: Longs) -> Queries:
    """Return the queries for the entries of a panel in the rows `steps` and the columns `series`."""
    return Queries(codes=(as_codes(series + 1), as_codes(steps + 1)))


def get_entries(queries: Queries) -> tuple[Codes, Codes]:
    """Return the rows and the columns of the entries that `queries` names."""
    series_codes, step_codes = queries.codes
    return step_codes - 1, series_codes - 1


def _interpolate_linearly(values: Doubles) -> tuple[Doubles, Doubles]:
    """Return each entry's interpolation between its series' nearest other values, and the distance to the nearer."""
    previous, previous_ages = fill_forward(shift_rows(values))
    following, following_ages = (matrix[::-1] for matrix in fill_forward(shift_rows(values[::-1])))
    weighted_sums = previous * (following_ages + 1) + following * (previous_ages + 1)
    interpolated = weighted_sums / (previous_ages + following_ages + 2)
    one_sided = np.fmax(previous, following)
    return np.where(np.isnan(interpolated), one_sided, interpolated), np.fmin(previous_ages, following_ages) + 1
