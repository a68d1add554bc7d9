"""A distribution over each document's label set, whose dependencies form a forest."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cuvee.arrays import Codes, Doubles, Longs, Mask, as_doubles
from cuvee.kernels.forest_inference import add_child_messages, compute_marginals, decode_states
from cuvee.predictors.multilabel.candidates import rank_within_rows

MAX_HINGE_LOSS = 2.0
"""The truncated loss still bounds the 0/1 loss of a whole set. The full hinge loss bounds the Hamming loss instead,
which independent thresholds already minimize, so it would learn no dependencies from noisy labels."""


class Potentials(NamedTuple):
    """The terms of a set's score. Their expected values, and a loss's gradient, have the same form."""

    unary: Doubles
    """For each entry: the score of its label being in the set."""
    pairwise: Doubles
    """For each entry: the score of its label and its parent both being in the set."""
    empty: Doubles
    """For each document: the score of the empty set."""


@dataclass(frozen=True)
class LabelForest:
    """The (document, label) entries of some documents, each of which has at least one."""

    rows: Codes
    """The document of each entry."""
    parents: Longs
    """An earlier entry of the same document, or −1."""
    document_count: int

    def compute_statistics(self, states: Mask) -> Potentials:
        """Return the coefficient of each potential in the score of the sets `states`."""
        with_parent = states & states[self.parents] & (self.parents >= 0)
        is_empty = self.sum_by_document(as_doubles(states)) == 0
        return Potentials(as_doubles(states), as_doubles(with_parent), as_doubles(is_empty))

    def compute_expectations(self, potentials: Potentials) -> tuple[Doubles, Potentials]:
        """Return each document's log partition function, and the expected statistics, by the sum-product algorithm."""
        gains, marginals, joint = potentials.unary.copy(), np.empty(len(self.rows)), np.empty(len(self.rows))
        add_child_messages(self.parents, potentials.pairwise, False, gains)
        compute_marginals(self.parents, potentials.pairwise, gains, marginals, joint)
        # The forest alone gives the empty set the weight 1, which is replaced by exp(potentials.empty).
        log_forest = np.maximum(self.sum_by_document(np.logaddexp(0, gains)), 1e-300)
        log_partition = np.logaddexp(log_forest + np.log(-np.expm1(-log_forest)), potentials.empty)
        scale = np.exp(log_forest - log_partition)[self.rows]
        return log_partition, Potentials(marginals * scale, joint * scale, np.exp(potentials.empty - log_partition))

    def find_best_sets(self, potentials: Potentials) -> tuple[Doubles, Mask]:
        """Return each document's highest score, and the sets that have it, by the max-product algorithm."""
        gains = potentials.unary.copy()
        add_child_messages(self.parents, potentials.pairwise, True, gains)
        scores = self.sum_by_document(np.maximum(gains, 0))
        # Where no gain is positive, the best non-empty set is the subtree with the highest gain.
        states = np.zeros(len(gains), np.bool_)
        unresolved = np.flatnonzero(scores[self.rows] == 0)
        roots = unresolved[rank_within_rows(self.rows[unresolved], gains[unresolved]) == 0]
        states[roots], scores[self.rows[roots]] = True, gains[roots]
        decode_states(self.parents, potentials.pairwise, gains, states)
        return np.maximum(scores, potentials.empty), states & (scores > potentials.empty)[self.rows]

    def compute_scores(self, potentials: Potentials, statistics: Potentials) -> Doubles:
        """Return the score of each document's set, given its statistics."""
        terms = potentials.unary * statistics.unary + potentials.pairwise * statistics.pairwise
        return self.sum_by_document(terms) + potentials.empty * statistics.empty

    def sum_by_document(self, values: Doubles) -> Doubles:
        """Return the sum of each document's entries."""
        return np.bincount(self.rows, values, self.document_count).astype(np.float64)


def compute_crf_loss(forest: LabelForest, potentials: Potentials, states: Mask) -> tuple[float, Potentials]:
    """Return the negative log likelihood of the sets `states`, and its gradient."""
    log_partition, expected = forest.compute_expectations(potentials)
    observed = forest.compute_statistics(states)
    losses = log_partition - forest.compute_scores(potentials, observed)
    return float(losses.sum()), Potentials(*map(np.subtract, expected, observed, strict=True))


def compute_margin_loss(forest: LabelForest, potentials: Potentials, states: Mask) -> tuple[float, Potentials]:
    """Return the truncated structured hinge loss of the sets `states`, and a subgradient.

    A document's hinge loss is the maximum over y of Hamming(y, states) + score(y) − score(states).
    """
    augmented = potentials._replace(unary=potentials.unary + np.where(states, -1, 1))
    augmented_scores, violating = forest.find_best_sets(augmented)
    observed = forest.compute_statistics(states)
    losses = augmented_scores + forest.sum_by_document(observed.unary) - forest.compute_scores(potentials, observed)
    unary, pairwise, empty = map(np.subtract, forest.compute_statistics(violating), observed, strict=True)
    is_active = losses < MAX_HINGE_LOSS
    gradient = Potentials(unary * is_active[forest.rows], pairwise * is_active[forest.rows], empty * is_active)
    return float(np.minimum(losses, MAX_HINGE_LOSS).sum()), gradient
