"""The distribution of a prediction's error."""

from typing import Self

import numpy as np

from cuvee.arrays import Floats, as_floats
from cuvee.stored import stored

_QUANTILE_LEVELS = 1 / (1 + np.exp(-np.linspace(-9, 9, 181)))
"""Dense in the tails."""
_ITERATION_COUNT = 5
_REGULARIZATION = 100.0
_REGULARIZATION_PER_ROW = 0.05
"""Signals shift slightly in the final fit, so coefficients that nearly cancel are penalized at any row count."""
_MAX_ERROR_RATIO = 20


@stored("cuvee.residual_model")
class ResidualModel:
    """std = base_std · exp(signals @ coefficients), with the quantiles of the out-of-fold errors in units of std."""

    base_std: float
    coefficients: Floats
    quantiles: Floats

    @classmethod
    def fit(cls, signals: Floats, errors: Floats) -> Self:
        """Fit a Gamma regression of the absolute `errors`, which an outlier disturbs less than one of their squares."""
        design = np.column_stack([np.ones(len(errors), np.float32), signals])
        magnitudes = np.abs(errors) / (np.abs(errors).mean() or np.float32(1))
        penalty = (_REGULARIZATION + _REGULARIZATION_PER_ROW * len(errors)) * np.diag([1e-6] + [1] * signals.shape[1])
        inverse_hessian = np.linalg.inv(design.T @ design + penalty)
        solution = np.zeros(design.shape[1])
        for _ in range(_ITERATION_COUNT):
            ratios = np.minimum(magnitudes * np.exp(-(design @ as_floats(solution))), _MAX_ERROR_RATIO)
            solution += inverse_hessian @ ((ratios - 1) @ design - penalty @ solution)
        coefficients = as_floats(solution[1:])
        scaled_errors = errors * np.exp(-(signals @ coefficients))
        base_std = float(np.sqrt(np.square(scaled_errors, dtype=np.float64).mean()))
        quantiles = as_floats(np.quantile(scaled_errors / (base_std or 1), _QUANTILE_LEVELS))
        return cls(base_std=base_std, coefficients=coefficients, quantiles=quantiles)

    def predict_std(self, signals: Floats) -> Floats:
        return np.float32(self.base_std) * np.exp(signals @ self.coefficients)

    def get_quantiles(self, level: float) -> Floats:
        """Return the two errors, in units of std, between which the fraction `level` of the errors falls."""
        return as_floats(np.interp([(1 - level) / 2, (1 + level) / 2], _QUANTILE_LEVELS, self.quantiles))
