"""From the probabilities of a document's labels to its set of labels."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, Longs, Mask, as_codes
from cuvee.predictors.multilabel.candidates import rank_within_rows
from cuvee.predictors.multilabel.dependency_tree import DependencyTree
from cuvee.predictors.multilabel.forest import LabelForest, Potentials, compute_crf_loss, compute_margin_loss
from cuvee.stored import require, stored

if TYPE_CHECKING:
    from scipy.sparse import csr_array

type StructuredLoss = Literal["crf", "max_margin"]

LOSS_FUNCTIONS = {"crf": compute_crf_loss, "max_margin": compute_margin_loss}
_MIN_PROBABILITY = 0.002
"""A less probable label is fixed at absent in structured inference, unless it is its document's best."""
_UNARY_FEATURE_COUNT = 3
_SHARED_WEIGHT_COUNT = _UNARY_FEATURE_COUNT + 3
"""Then follow the weights of an edge's log odds ratio, of any edge, and of the empty set."""
_SHARED_PENALTY, _LABEL_PENALTY, _EDGE_PENALTY = 0.5, 50.0, 10.0
_MAX_ITERATIONS = 100


class LabelScores(NamedTuple):
    """The blend's probabilities of some (document, label) pairs of one label set. Its labels count from 0."""

    rows: Codes
    labels: Codes
    probabilities: Floats

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*batches, strict=True)))

    def take(self, mask: Mask) -> LabelScores:
        return LabelScores(self.rows[mask], self.labels[mask], self.probabilities[mask])


@stored("cuvee.threshold_decoder")
class ThresholdDecoder:
    """Selects each label whose probability is at least `threshold`."""

    threshold: float = 0.5
    allows_empty: bool = True
    """If false, each document's best label is always selected."""

    @classmethod
    def fit(cls, scores: LabelScores, is_present: Mask, allows_empty: bool) -> Self:
        """Return the decoder with the highest micro-averaged F1 on out-of-fold `scores`."""
        if not is_present.any():
            return cls(allows_empty=allows_empty)
        thresholds = np.arange(50, 4, -1) / 100
        is_forced = cls(threshold=np.inf, allows_empty=allows_empty).select_labels(scores)
        selections = (is_forced | (scores.probabilities >= threshold) for threshold in thresholds)
        f1_halves = [np.sum(is_present & mask) / (is_present.sum() + mask.sum()) for mask in selections]
        return cls(threshold=float(thresholds[np.argmax(f1_halves)]), allows_empty=allows_empty)

    def select_labels(self, scores: LabelScores) -> Mask:
        """Return whether each pair is in its document's set."""
        is_selected = scores.probabilities >= self.threshold
        if not self.allows_empty:
            is_selected |= rank_within_rows(scores.rows, scores.probabilities) == 0
        return is_selected


@stored("cuvee.structured_decoder")
class StructuredDecoder:
    """Selects the set with the highest score under a linear model of labels and of the edges of `tree`."""

    tree: DependencyTree
    weights: Doubles
    """The shared weights, then a bias for each label, then a weight for each label's edge to its parent."""

    @classmethod
    def fit(cls, tree: DependencyTree, scores: LabelScores, is_present: Mask, loss: StructuredLoss) -> Self:
        """Return the decoder that minimizes the L2-regularized `loss` on out-of-fold `scores`.

        L-BFGS accepts only steps that lower the objective. It starts from a threshold of 0.5 on the probabilities.
        """
        from scipy.optimize import minimize

        design, label_count = StructuredDesign.from_scores(tree, scores), len(tree.parents)
        counts = _SHARED_WEIGHT_COUNT, label_count, label_count
        penalties = np.repeat([_SHARED_PENALTY, _LABEL_PENALTY, _EDGE_PENALTY], counts)
        initial_weights, states = np.eye(1, len(penalties))[0], is_present[design.entries]
        # An estimate of the Hessian's diagonal, as a preconditioner.
        scales = (penalties + 0.05 * sum(matrix.power(2).sum(axis=0) for matrix in design.matrices)) ** -0.5

        def compute_objective(steps: Doubles) -> tuple[float, Doubles]:
            offsets = steps * scales
            value, gradient = design.compute_loss(initial_weights + offsets, states, loss)
            return value + penalties @ offsets**2 / 2, (gradient + penalties * offsets) * scales

        options = {"maxiter": _MAX_ITERATIONS}
        result = minimize(compute_objective, np.zeros(len(scales)), jac=True, method="L-BFGS-B", options=options)
        return cls(tree=tree, weights=initial_weights + result.x * scales)

    def select_labels(self, scores: LabelScores) -> Mask:
        """Return whether each pair is in its document's set."""
        design, is_selected = StructuredDesign.from_scores(self.tree, scores), np.zeros(len(scores.rows), np.bool_)
        is_selected[design.entries] = design.forest.find_best_sets(design.compute_potentials(self.weights))[1]
        return is_selected

    def check(self) -> None:
        is_valid = self.weights.shape == (_SHARED_WEIGHT_COUNT + 2 * len(self.tree.parents),)
        require(is_valid, "StructuredDecoder.weights must have two weights for each label of the tree")


class StructuredDesign(NamedTuple):
    """The linear map from the weights of a `StructuredDecoder` to the potentials of some documents."""

    entries: Longs
    """The index in the scores of each entry of `forest`."""
    forest: LabelForest
    matrices: tuple[csr_array, csr_array, csr_array]
    """One for each field of `Potentials`."""

    @classmethod
    def from_scores(cls, tree: DependencyTree, scores: LabelScores) -> Self:
        """Return the design over the pairs that are probable enough. An edge needs both its labels among them."""
        from scipy.sparse import csr_array, diags_array, hstack

        is_best = rank_within_rows(scores.rows, scores.probabilities) == 0
        entries = np.flatnonzero(is_best | (scores.probabilities >= _MIN_PROBABILITY))
        entries = entries[np.lexsort((tree.positions[scores.labels[entries]], scores.rows[entries]))]
        labels = scores.labels[entries]
        forest = _build_forest(tree, scores.rows[entries], labels)
        entry_count, label_count = len(entries), len(tree.parents)

        probabilities = np.clip(scores.probabilities[entries].astype(np.float64), 1e-6, 1 - 1e-6)
        log_odds = np.log(probabilities / (1 - probabilities))
        children = np.flatnonzero(forest.parents >= 0)
        parents = forest.parents[children]
        # Entries by edges, where an edge has the index of its child: the probability at the edge's other end.
        opposite = csr_array(
            (probabilities[np.append(parents, children)], (np.append(children, parents), np.tile(children, 2))),
            shape=(entry_count, entry_count),
        )
        ratios = tree.log_odds_ratios[labels] / 4
        unary_features = np.column_stack([log_odds, np.ones(entry_count), opposite @ ratios])
        edge_features = np.column_stack([ratios, np.ones(entry_count)])
        one_hot = csr_array((np.ones(entry_count), labels, np.arange(entry_count + 1)), (entry_count, label_count))

        def build_zeros(column_count: int) -> csr_array:
            return csr_array((entry_count, column_count))

        unary = hstack([csr_array(unary_features), build_zeros(3), one_hot, build_zeros(label_count)], "csr")
        blocks = [build_zeros(_UNARY_FEATURE_COUNT), csr_array(edge_features), build_zeros(1 + label_count), one_hot]
        pairwise = diags_array((forest.parents >= 0) * 1.0) @ hstack(blocks, "csr")
        empty = csr_array(np.ones((forest.document_count, 1))) @ csr_array(
            np.eye(1, unary.shape[1], _SHARED_WEIGHT_COUNT - 1)
        )
        # An edge scores weight × (y − p)(y' − p'), up to a constant, which to first order keeps the marginals at p.
        return cls(entries, forest, (unary - opposite @ pairwise, pairwise, empty))

    def compute_potentials(self, weights: Doubles) -> Potentials:
        return Potentials(*(matrix @ weights for matrix in self.matrices))

    def compute_loss(self, weights: Doubles, states: Mask, loss: StructuredLoss) -> tuple[float, Doubles]:
        """Return the total loss of the sets `states`, and its gradient with respect to `weights`."""
        value, gradients = LOSS_FUNCTIONS[loss](self.forest, self.compute_potentials(weights), states)
        return value, np.sum([matrix.T @ term for matrix, term in zip(self.matrices, gradients, strict=True)], axis=0)


def _build_forest(tree: DependencyTree, rows: Codes, labels: Codes) -> LabelForest:
    """Return the subgraph of `tree` on each document's labels. The pairs are sorted by row and then by position."""
    documents, document_indices = np.unique(rows, return_inverse=True)
    offsets, parent_labels = document_indices.astype(np.int64) * len(tree.parents), tree.parents[labels]
    keys, parent_keys = offsets + tree.positions[labels], offsets + tree.positions[parent_labels]
    parents = np.minimum(np.searchsorted(keys, parent_keys), np.arange(len(keys)))
    has_parent = (parent_labels >= 0) & (keys[parents] == parent_keys)
    return LabelForest(as_codes(document_indices), np.where(has_parent, parents, -1), len(documents))
