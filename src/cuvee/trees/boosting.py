"""The gradient boosting loop."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cuvee.arrays import Floats, as_codes, as_floats, as_longs
from cuvee.errors import SettingError
from cuvee.kernels.boosting import BIN_COUNT
from cuvee.trees.binning import bin_features, compute_thresholds
from cuvee.trees.ensemble import TreeEnsemble
from cuvee.trees.grower import BinnedTree, TreeGrower
from cuvee.trees.objectives import Objective
from cuvee.utils.validation import check_integer, check_range


class Examples(NamedTuple):
    """A feature matrix, the objective that holds its rows' targets, and optionally the scores to start from."""

    features: Floats
    objective: Objective
    initial_scores: Floats | None = None

    def create_scores(self, base_score: float, column_count: int) -> Floats:
        """Return the scores before the first tree, after validating the shapes."""
        shape = len(self.objective.targets), column_count
        if self.features.shape != shape or 0 in shape:
            raise SettingError(f"features must have the non-empty shape {shape}, got {self.features.shape}.")
        scores = np.full(shape[0], base_score, np.float32)
        if self.initial_scores is not None:
            scores += self.initial_scores
        return scores


@dataclass(frozen=True, kw_only=True)
class GradientBoosting:
    """Settings of histogram gradient boosting with Newton steps.

    Parameters
    ----------
    max_trees
        The number of trees, or its upper bound if there are validation rows.
    learning_rate
        The factor on each Newton step.
    max_leaves
        The number of leaves in a tree, up to 256. Prediction time is proportional to it.
    min_leaf_rows
        The smallest leaf, with each row counted in proportion to its Hessian.
    regularization
        The L2 penalty on leaf values.
    row_fraction, column_fraction
        The fraction of rows that is sampled for each tree, and of columns for each split.
    max_tree_columns
        The number of columns that is sampled for each tree, before those for each split. It bounds the training time.
    max_stalled_trees
        Training stops after this many trees without a lower validation loss.
    """

    max_trees: int = 300
    learning_rate: float = 0.1
    max_leaves: int = 31
    min_leaf_rows: int = 20
    regularization: float = 1.0
    row_fraction: float = 1.0
    column_fraction: float = 1.0
    max_tree_columns: int | None = None
    max_stalled_trees: int = 20

    def __post_init__(self) -> None:
        check_integer("max_trees", self.max_trees, 0)
        check_integer("max_leaves", self.max_leaves, 2, BIN_COUNT)
        if self.max_tree_columns is not None:
            check_integer("max_tree_columns", self.max_tree_columns)
        check_range("learning_rate", self.learning_rate)
        check_range("row_fraction", self.row_fraction, 0, 1, is_inclusive=True)
        check_range("column_fraction", self.column_fraction, 0, 1, is_inclusive=True)

    def fit(self, training: Examples, validation: Examples | None = None, seed: int = 0) -> TreeEnsemble:
        """Return the trees up to the one with the lowest loss on `validation`, which may be none, or else all trees."""
        rng = np.random.default_rng(seed)
        column_count = training.features.shape[-1]
        scores = training.create_scores(0, column_count)
        base_score = training.objective.compute_base_score() if training.initial_scores is None else 0.0
        scores += base_score
        thresholds = compute_thresholds(training.features, rng)
        grower = self._create_grower(training.features, thresholds)
        monitor = _ValidationMonitor(validation, thresholds, base_score) if validation else None
        trees: list[BinnedTree] = []
        while len(trees) < self.max_trees:
            if self.row_fraction < 1:
                rows = as_codes(np.flatnonzero(rng.random(len(scores), np.float32) < self.row_fraction))
            else:
                rows = np.arange(len(scores), dtype=np.int32)
            trees.append(grower.grow_tree(rows, *training.objective.compute_derivatives(scores), rng))
            trees[-1].add_to_scores(grower.column_bins, scores)
            if monitor:
                monitor.add_tree(trees[-1])
                if len(trees) - monitor.best_tree_count >= self.max_stalled_trees:
                    break
        return _build_ensemble(trees[: monitor.best_tree_count] if monitor else trees, thresholds, base_score)

    def _create_grower(self, features: Floats, thresholds: Floats) -> TreeGrower:
        bins = bin_features(features, thresholds)
        return TreeGrower(
            bins=bins,
            column_bins=np.ascontiguousarray(bins.T),
            max_leaves=self.max_leaves,
            min_leaf_rows=self.min_leaf_rows,
            regularization=self.regularization,
            column_fraction=self.column_fraction,
            max_tree_columns=self.max_tree_columns,
            learning_rate=self.learning_rate,
        )


class _ValidationMonitor:
    """The validation loss after each tree."""

    def __init__(self, examples: Examples, thresholds: Floats, base_score: float) -> None:
        self.objective = examples.objective
        self.scores = examples.create_scores(base_score, len(thresholds))
        self.column_bins = np.ascontiguousarray(bin_features(examples.features, thresholds).T)
        self.losses = [self.objective.compute_loss(self.scores)]
        self.best_tree_count = 0

    def add_tree(self, tree: BinnedTree) -> None:
        tree.add_to_scores(self.column_bins, self.scores)
        self.losses.append(self.objective.compute_loss(self.scores))
        if self.losses[-1] < self.losses[self.best_tree_count]:
            self.best_tree_count = len(self.losses) - 1


def _build_ensemble(trees: list[BinnedTree], thresholds: Floats, base_score: float) -> TreeEnsemble:
    split_leaves, split_columns, split_bins, leaf_values, gains = (
        np.concatenate([np.empty(0, np.uint8), *(tree[index] for tree in trees)])
        for index in range(len(BinnedTree._fields))
    )
    return TreeEnsemble(
        base_score=base_score,
        indptr=as_longs(np.cumsum([0, *(len(tree.split_leaves) for tree in trees)])),
        split_leaves=as_codes(split_leaves),
        split_columns=as_codes(split_columns),
        thresholds=thresholds[split_columns, split_bins],
        leaf_values=as_floats(leaf_values),
        column_gains=as_floats(np.bincount(split_columns, gains, len(thresholds))),
    )
