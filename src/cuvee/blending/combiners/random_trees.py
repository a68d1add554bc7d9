"""Bloom's trees: signal space is split by random planes, and weights are fitted in each leaf."""

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, Longs, allocate_aligned, as_codes, as_floats, pad_columns
from cuvee.blending.combiners.base import keep_best_members, register_combiner
from cuvee.blending.least_squares import BlendProblem, compute_squared_errors, solve_regularized
from cuvee.kernels.indexing import add_pair_dots
from cuvee.kernels.trees import add_leaf_values
from cuvee.stored import require, stored
from cuvee.utils.parallel import parallel_map
from cuvee.utils.validation import check_integer, check_range

_MIN_ROWS_PER_LEAF = 200
_MAX_DEPTH = 12


@stored("cuvee.plane_tree")
class PlaneTree:
    """A complete binary tree in heap order. All leaves below a pruned node hold that node's weights."""

    directions: Floats
    thresholds: Floats
    leaves: Floats

    def check(self) -> None:
        dimensions = self.directions.ndim, self.thresholds.ndim, self.leaves.ndim
        require(dimensions == (2, 1, 2), "the dimensions of PlaneTree's arrays")
        split_count = len(self.thresholds)
        is_complete = split_count & (split_count + 1) == 0
        require(is_complete and len(self.directions) == split_count == len(self.leaves) - 1, "PlaneTree's node counts")


@stored("cuvee.forest")
class Forest:
    trees: tuple[PlaneTree, ...]

    def weights(self, values: Floats, signals: Floats) -> Floats:
        points, total = pad_columns(signals), pad_columns(np.zeros_like(values))
        for tree in self.trees:
            column_counts = tree.directions.shape[1], tree.leaves.shape[1]
            require(column_counts == (points.shape[1], total.shape[1]), "PlaneTree's columns and the blend's")
            nodes = np.zeros(len(points), np.int32)
            add_leaf_values(points, tree.directions, tree.thresholds, tree.leaves, nodes, total)
        return total[:, : values.shape[1]] / np.float32(len(self.trees))


@register_combiner("trees")
class RandomTrees:
    """An average of trees of random planes. Each node's weights are regularized toward its parent's.

    Parameters
    ----------
    trees
        The number of trees.
    depth
        The maximum depth, at most 12.
    keep
        The fraction of the trees, those with the lowest error, that is kept.
    prune
        Whether to merge two leaves where (E₀ + E₁) / (N − 2C − 1) ≥ E / (N − C). E are sums of squared errors, N is
        the row count and C the number of weights; the plane has one fitted parameter, since its direction is random.
    damping
        The L2 regularization toward the parent's weights.
    """

    trees: int = 40
    depth: int = 8
    keep: float = 0.75
    prune: bool = False
    damping: float = 1000.0

    def __post_init__(self) -> None:
        check_integer("trees", self.trees)
        check_integer("depth", self.depth, 1, _MAX_DEPTH)
        check_range("keep", self.keep, 1e-9, 1, is_inclusive=True)
        check_range("damping", self.damping)

    def fit(self, problem: BlendProblem, seed: int) -> Forest:
        points = pad_columns(problem.signals)
        leaf_count = 2 ** int(np.clip(np.log2(len(problem) / _MIN_ROWS_PER_LEAF), 1, self.depth))

        def fit_tree(random: np.random.Generator) -> tuple[float, PlaneTree]:
            directions = pad_columns(random.standard_normal((leaf_count - 1, problem.signals.shape[1])))
            thresholds, leaves = _split_at_centroids(points, directions)
            row_counts = np.bincount(leaves, minlength=leaf_count)
            error, changes = self._fit_nodes(problem.compute_grams(leaves, leaf_count), row_counts)
            weights = pad_columns(problem.coefficients + changes @ problem.basis)
            return error, PlaneTree(directions=directions, thresholds=thresholds, leaves=weights)

        trees = parallel_map(fit_tree, np.random.default_rng(seed).spawn(self.trees))
        return Forest(trees=tuple(keep_best_members(trees, self.keep)))

    def _fit_nodes(self, leaf_grams: Doubles, row_counts: Longs) -> tuple[float, Doubles]:
        """Return the tree's error and its leaves' changes. A node's Gram matrix is the sum of its children's."""
        grams_by_level = [leaf_grams]
        while len(grams_by_level[0]) > 1:
            grams_by_level.insert(0, _sum_siblings(grams_by_level[0]))
        weight_count = leaf_grams.shape[1] - 1
        changes_by_level = [np.zeros((1, weight_count))]
        for grams in grams_by_level[1:]:
            changes_by_level.append(solve_regularized(grams, changes_by_level[-1].repeat(2, axis=0), self.damping))

        leaf_changes = changes_by_level[-1]
        errors = compute_squared_errors(leaf_grams, leaf_changes)
        if self.prune:
            parameter_counts = np.full(len(leaf_grams), weight_count)
            for grams, changes in zip(grams_by_level[-2::-1], changes_by_level[-2::-1], strict=True):
                row_counts, errors, parameter_counts = map(_sum_siblings, (row_counts, errors, parameter_counts))
                node_errors = compute_squared_errors(grams, changes)
                is_pruned = errors * (row_counts - weight_count) >= node_errors * (row_counts - parameter_counts - 1)
                errors = np.where(is_pruned, node_errors, errors)
                parameter_counts = np.where(is_pruned, weight_count, parameter_counts + 1)
                leaves_per_node = len(leaf_changes) // len(grams)
                is_leaf_pruned = is_pruned.repeat(leaves_per_node)[:, None]
                leaf_changes = np.where(is_leaf_pruned, changes.repeat(leaves_per_node, axis=0), leaf_changes)
        return float(errors.sum()), leaf_changes


def _sum_siblings(level: np.ndarray) -> np.ndarray:
    return level[::2] + level[1::2]


def _split_at_centroids(points: Floats, directions: Floats) -> tuple[Floats, Codes]:
    """Put each node's plane through the centroid of its points. Return the thresholds and each point's leaf."""
    rows, nodes = as_codes(np.arange(len(points))), np.zeros(len(points), np.int32)
    split_count = len(directions)
    thresholds = np.zeros(split_count, np.float32)
    for _ in range(split_count.bit_length()):
        projections = allocate_aligned(len(points))
        add_pair_dots(points, rows, directions, nodes, projections)
        row_counts = np.maximum(np.bincount(nodes, minlength=split_count), 1)
        thresholds += as_floats(np.bincount(nodes, projections, split_count) / row_counts)
        nodes = 2 * nodes + 1 + (projections > thresholds[nodes])
    return thresholds, nodes - split_count
