"""Bloom's error estimates: each predictor is weighted by its squared error, as predicted from the signals."""

from dataclasses import replace
from itertools import pairwise
from typing import Literal

import numpy as np

from cuvee.arrays import Doubles, Floats, as_floats
from cuvee.blending.combiners.base import FittedCombiner, register_combiner
from cuvee.blending.combiners.stacking import StackedWeights
from cuvee.blending.least_squares import BlendProblem
from cuvee.stored import stored
from cuvee.utils.parallel import parallel_map, split_range
from cuvee.utils.validation import check_choice

_BETA_GRID = 2.0 ** np.arange(-1, 8)
_REGULARIZATION = 1000.0
_BATCH_SIZE = 4096


def compute_predictor_losses(problem: BlendProblem) -> Floats:
    """Return the weighted squared error of each estimate in each row."""
    return problem.importance[:, None] * np.square(problem.values[:, :-1] - problem.target[:, None])


def _expand_terms(signals: Floats, cross_terms: bool) -> Floats:
    """Return a row for each term: a constant, the signals and, with `cross_terms`, every product of two."""
    linear = np.vstack([np.ones(len(signals), np.float32), signals.T])
    return np.vstack([row * linear[index:] for index, row in enumerate(linear)]) if cross_terms else linear


@stored("cuvee.error_model")
class ErrorModel:
    coefficients: Floats
    min_errors: Floats
    cross_terms: bool
    beta: float | None = None
    """The β of exp(−β·MSE), or None for 1/MSE."""

    def predict_squared_errors(self, signals: Floats) -> Floats:
        batches = split_range(len(signals), _BATCH_SIZE)
        errors = [_expand_terms(signals[batch], self.cross_terms).T @ self.coefficients for batch in batches]
        return np.maximum(np.concatenate(errors), self.min_errors)

    def convert_to_weights(self, errors: Floats) -> Floats:
        """Return weights that sum to 1, with a last column of zeros for the constant."""
        if self.beta is None:
            unnormalized = 1 / errors
        else:
            unnormalized = np.exp(np.maximum(self.beta * (errors.min(axis=1, keepdims=True) - errors), -30))
        return np.pad(unnormalized / unnormalized.sum(axis=1, keepdims=True), ((0, 0), (0, 1)))

    def weights(self, values: Floats, signals: Floats) -> Floats:
        return self.convert_to_weights(self.predict_squared_errors(signals))


@register_combiner("error")
class ErrorWeights:
    """Weights that decrease with each predictor's expected squared error.

    Parameters
    ----------
    rule
        "exponential" for exp(−β·MSE) with a fitted β, or "inverse" for 1/MSE.
    cross_terms
        Whether the regression of the errors has the products of the signals.
    stacked
        Whether the mixture enters the global blend as one more estimate. If not, it is the prediction.
    """

    rule: Literal["exponential", "inverse"] = "exponential"
    cross_terms: bool = True
    stacked: bool = True

    def __post_init__(self) -> None:
        check_choice("rule", self.rule, ("exponential", "inverse"))

    def fit(self, problem: BlendProblem, seed: int) -> FittedCombiner:
        mixture = self._build_mixture(self._fit_error_model(problem), problem)
        return StackedWeights.fit(mixture, problem) if self.stacked else mixture

    def _build_mixture(self, model: ErrorModel, problem: BlendProblem) -> FittedCombiner:
        return model

    def _fit_error_model(self, problem: BlendProblem) -> ErrorModel:
        errors = compute_predictor_losses(problem)

        def compute_moments(batch: slice) -> Doubles:
            terms = _expand_terms(problem.signals[batch], self.cross_terms)
            return np.hstack([terms @ terms.T, terms @ errors[batch]], dtype=np.float64)

        moments = np.sum(parallel_map(compute_moments, split_range(len(problem), _BATCH_SIZE)), axis=0)
        gram, rhs = np.hsplit(moments, [len(moments)])
        penalty = np.diag([0] + [_REGULARIZATION + 1e-4 * len(problem)] * (len(gram) - 1))
        model = ErrorModel(
            coefficients=as_floats(np.linalg.solve(gram + penalty, rhs)),
            min_errors=errors.mean(axis=0) / 20 + np.float32(1e-9),
            cross_terms=self.cross_terms,
        )
        if self.rule == "inverse":
            return model
        expected = model.predict_squared_errors(problem.signals)
        candidates = [replace(model, beta=float(beta)) for beta in _BETA_GRID]
        return min(candidates, key=lambda model: problem.compute_losses(model.convert_to_weights(expected)).sum())


@stored("cuvee.spectrum_weights")
class SpectrumWeights:
    model: ErrorModel
    levels: Floats

    def weights(self, values: Floats, signals: Floats) -> Floats:
        from scipy.special import ndtr

        errors, estimates = self.model.predict_squared_errors(signals), values[:, :-1]
        stds, means = np.sqrt(errors), np.full_like(estimates, self.levels[0])
        for low, high in pairwise(self.levels):
            means += (high - low) * ndtr((estimates - (low + high) / 2) / stds)
        weights = self.model.convert_to_weights(errors)
        # The constant carries the shift of each mean that discretization causes.
        weights[:, -1] = np.einsum("ij,ij->i", weights[:, :-1], means - estimates)
        return weights


@register_combiner("spectrum")
class Spectrum(ErrorWeights):
    """The mean of a mixture in which each predictor is a normal distribution, discretized to the rating scale.

    Each distribution's variance is the predictor's expected squared error. The parameters are those of `ErrorWeights`.
    """

    def _build_mixture(self, model: ErrorModel, problem: BlendProblem) -> FittedCombiner:
        return SpectrumWeights(model=model, levels=problem.levels)
