"""Bloom's clusters: weights that are fitted around random centers in signal space, and interpolated between them."""

from typing import Literal

import numpy as np

from cuvee.arrays import Floats, as_codes, as_floats
from cuvee.blending.combiners.base import keep_best_members, register_combiner
from cuvee.blending.least_squares import BlendProblem, compute_squared_errors, solve_regularized
from cuvee.stored import stored
from cuvee.utils.parallel import parallel_map
from cuvee.utils.validation import check_choice, check_integer, check_range

_MIN_ROWS_PER_CLUSTER = 500


def compute_squared_distances(points: Floats, centers: Floats) -> Floats:
    """Return a matrix with a row for each of `centers` and a column for each of `points`."""
    squares = centers @ (points.T * np.float32(-2))
    squares += np.einsum("ij,ij->i", points, points)
    squares += np.einsum("ij,ij->i", centers, centers)[:, None]
    return np.maximum(squares, 0, out=squares)


@stored("cuvee.cluster_weights")
class ClusterWeights:
    centers: tuple[Floats, ...]
    coefficients: tuple[Floats, ...]
    inverse_temperature: float | None
    """The k of exp(−k·D), or None for 1/D."""

    def weights(self, values: Floats, signals: Floats) -> Floats:
        total = np.zeros_like(values)
        for centers, coefficients in zip(self.centers, self.coefficients, strict=True):
            distances = np.sqrt(compute_squared_distances(signals, centers))
            if self.inverse_temperature is None:
                affinities = 1 / (distances + np.float32(1e-3))
            else:
                exponents = (distances.min(axis=0) - distances) * np.float32(self.inverse_temperature)
                affinities = np.exp(np.maximum(exponents, -30))
            total += (affinities / affinities.sum(axis=0)).T @ coefficients
        return total / np.float32(len(self.centers))


@register_combiner("clusters")
class RandomClusters:
    """Ridge regression around random centers in signal space, interpolated by distance D and averaged.

    Parameters
    ----------
    members
        The number of clusterings.
    seeds
        The maximum number of centers in each.
    keep
        The fraction of the clusterings, those with the lowest error, that is kept.
    interpolation
        "exponential" weights a center by exp(−sharpness · D), and "inverse" by 1/D.
    sharpness
        The inverse temperature of the exponential interpolation.
    damping
        The L2 regularization toward the global weights.
    """

    members: int = 24
    seeds: int = 24
    keep: float = 0.75
    interpolation: Literal["exponential", "inverse"] = "exponential"
    sharpness: float = 3.0
    damping: float = 100.0

    def __post_init__(self) -> None:
        check_choice("interpolation", self.interpolation, ("exponential", "inverse"))
        check_integer("members", self.members)
        check_integer("seeds", self.seeds, 2)
        check_range("keep", self.keep, 1e-9, 1, is_inclusive=True)
        check_range("damping", self.damping)

    def fit(self, problem: BlendProblem, seed: int) -> ClusterWeights:
        center_count = int(np.clip(len(problem) // _MIN_ROWS_PER_CLUSTER, 2, self.seeds))

        def fit_clustering(random: np.random.Generator) -> tuple[float, tuple[Floats, Floats]]:
            centers = problem.signals[random.choice(len(problem), center_count)]
            assignments = as_codes(compute_squared_distances(problem.signals, centers).argmin(axis=0))
            grams = problem.compute_grams(assignments, center_count)
            changes = solve_regularized(grams, np.zeros(len(problem.basis)), self.damping)
            error = float(compute_squared_errors(grams, changes).sum())
            return error, (centers, as_floats(problem.coefficients + changes @ problem.basis))

        clusterings = parallel_map(fit_clustering, np.random.default_rng(seed).spawn(self.members))
        centers, coefficients = zip(*keep_best_members(clusterings, self.keep), strict=True)
        inverse_temperature = self.sharpness if self.interpolation == "exponential" else None
        return ClusterWeights(centers=centers, coefficients=coefficients, inverse_temperature=inverse_temperature)
