"""Bloom's classifier: it learns from the signals which of two predictors will be closer to the target."""

from typing import Literal, Self

import numpy as np

from cuvee.arrays import Codes, Floats, Longs, Mask, as_codes, as_floats
from cuvee.blending.combiners.base import FittedCombiner, register_combiner
from cuvee.blending.combiners.error_weighted import compute_predictor_losses
from cuvee.blending.combiners.global_ridge import Global
from cuvee.blending.combiners.random_clusters import compute_squared_distances
from cuvee.blending.combiners.stacking import StackedWeights
from cuvee.blending.least_squares import BlendProblem
from cuvee.errors import SettingError
from cuvee.stored import stored
from cuvee.utils.parallel import parallel_map, split_range
from cuvee.utils.validation import check_choice, check_integer

_DEFAULT_PAIR = ("item slope one", "user slope one")
_TREE_DEPTH = 4
_BATCH_SIZE = 1024


@stored("cuvee.support_vectors")
class SupportVectors:
    vectors: Floats
    dual_coefficients: Floats
    intercept: float
    gamma: float

    @classmethod
    def fit(cls, signals: Floats, labels: Mask, sample_weight: Floats, seed: int) -> Self:
        from sklearn.svm import SVC

        gamma = 0.5 / signals.shape[1]
        svm = SVC(gamma=gamma).fit(signals, labels, sample_weight)
        return cls(
            vectors=as_floats(svm.support_vectors_),
            dual_coefficients=as_floats(svm.dual_coef_[0]),
            intercept=float(svm.intercept_[0]),
            gamma=gamma,
        )

    def compute_margins(self, signals: Floats) -> Floats:
        batches = split_range(len(signals), _BATCH_SIZE)
        distances = (compute_squared_distances(signals[batch], self.vectors) for batch in batches)
        sums = np.concatenate([self.dual_coefficients @ np.exp(-self.gamma * squares) for squares in distances])
        return as_floats(sums + self.intercept)


@stored("cuvee.decision_tree")
class DecisionTree:
    children: Codes
    """The left and the right child of each node, as two rows. A leaf is its own child."""
    signal_indices: Codes
    thresholds: Floats
    margins: Floats

    @classmethod
    def fit(cls, signals: Floats, labels: Mask, sample_weight: Floats, seed: int) -> Self:
        from sklearn.tree import DecisionTreeClassifier

        classifier = DecisionTreeClassifier(max_depth=_TREE_DEPTH, min_samples_leaf=20, random_state=seed)
        tree = classifier.fit(signals, labels, sample_weight).tree_
        children = np.array([tree.children_left, tree.children_right])
        return cls(
            children=as_codes(np.where(children < 0, np.arange(tree.node_count), children)),
            signal_indices=as_codes(np.maximum(tree.feature, 0)),
            thresholds=as_floats(tree.threshold),
            margins=as_floats(tree.value[:, 0, 1] - tree.value[:, 0, 0]),
        )

    def compute_margins(self, signals: Floats) -> Floats:
        rows, nodes = np.arange(len(signals)), np.zeros(len(signals), np.int32)
        for _ in range(_TREE_DEPTH):
            goes_right = signals[rows, self.signal_indices[nodes]] > self.thresholds[nodes]
            nodes = self.children[as_codes(goes_right), nodes]
        return self.margins[nodes]


@stored("cuvee.pair_weights")
class PairWeights:
    pair: tuple[int, int]
    classifiers: tuple[SupportVectors | DecisionTree, ...]
    by_votes: bool

    def weights(self, values: Floats, signals: Floats) -> Floats:
        margins = np.array([classifier.compute_margins(signals) for classifier in self.classifiers])
        preference = np.sign(margins).mean(axis=0) if self.by_votes else np.tanh(margins.mean(axis=0))
        weights = np.zeros_like(values)
        weights[:, self.pair[0]], weights[:, self.pair[1]] = (1 + preference) / 2, (1 - preference) / 2
        return weights


@register_combiner("svm")
class PairClassifier:
    """Classifiers that divide the weight between two predictors, whose mixture then enters the global blend.

    Parameters
    ----------
    pair
        The names of two estimates. Default: the two slope-one estimates, or else the two with the lowest error.
    classifier
        "svm" for RBF support vector machines, or "tree" for decision trees.
    by
        "margin" or "votes": how the classifiers' outputs become weights.
    members
        The number of classifiers.
    subset
        The number of random rows on which each is fitted.
    """

    pair: tuple[str, str] | None = None
    classifier: Literal["svm", "tree"] = "svm"
    by: Literal["margin", "votes"] = "margin"
    members: int = 8
    subset: int = 1000

    def __post_init__(self) -> None:
        check_choice("classifier", self.classifier, ("svm", "tree"))
        check_choice("by", self.by, ("margin", "votes"))
        check_integer("members", self.members)
        check_integer("subset", self.subset)

    def fit(self, problem: BlendProblem, seed: int) -> FittedCombiner:
        if len(problem.names) < 2:
            return Global().fit(problem, seed)
        losses = compute_predictor_losses(problem)
        first, second = self._choose_pair(problem.names, losses.mean(axis=0))
        advantage = losses[:, second] - losses[:, first]
        random = np.random.default_rng(seed)
        subsets = [random.permutation(len(problem))[: self.subset] for _ in range(self.members)]
        subsets = [rows for rows in subsets if advantage[rows].min() < 0 < advantage[rows].max()]
        if not subsets:
            return Global().fit(problem, seed)

        def fit_classifier(rows: Longs) -> SupportVectors | DecisionTree:
            sample_weight = np.abs(advantage[rows])  # a row where both are equally close carries no information
            cls = SupportVectors if self.classifier == "svm" else DecisionTree
            return cls.fit(
                problem.signals[rows], advantage[rows] > 0, sample_weight / sample_weight.mean(), seed % 2**32
            )

        classifiers = tuple(parallel_map(fit_classifier, subsets))
        mixture = PairWeights(pair=(first, second), classifiers=classifiers, by_votes=self.by == "votes")
        return StackedWeights.fit(mixture, problem)

    def _choose_pair(self, names: tuple[str, ...], errors: Floats) -> list[int]:
        if self.pair and not (set(self.pair) <= set(names) and len(set(self.pair)) == 2):
            raise SettingError(f"pair must name two of the estimates {', '.join(names)}, got {self.pair!r}.")
        pair = self.pair or _DEFAULT_PAIR
        return [names.index(name) for name in pair] if set(pair) <= set(names) else np.argsort(errors)[:2].tolist()
