"""The tree of dependencies between labels (Chow and Liu 1968)."""

from typing import TYPE_CHECKING, Self

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, as_codes, as_floats
from cuvee.storage.invariants import are_indices_in_range, are_parallel_vectors
from cuvee.stored import require, stored

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MAX_FREQUENT_LABELS = 256
"""Pairs of labels that never occur together are considered only among this many most frequent labels."""
_PSEUDO_COUNT = 0.5


@stored("cuvee.dependency_tree")
class DependencyTree:
    """A maximum spanning forest of the labels under their mutual information."""

    parents: Codes
    """For each label: its parent, or −1."""
    positions: Codes
    """For each label: its position in an order in which parents precede their children."""
    log_odds_ratios: Floats
    """For each label: the association with its parent, which is negative if they tend to exclude each other."""

    @classmethod
    def fit(cls, present: csr_array) -> Self:
        """Return the tree of a 0/1 matrix of documents by labels."""
        from scipy.sparse import csr_array, triu
        from scipy.sparse.csgraph import breadth_first_order, connected_components, minimum_spanning_tree

        document_count, label_count = present.shape
        counts = np.bincount(present.indices, minlength=label_count)
        frequent = np.argsort(-counts, kind="stable")[:_MAX_FREQUENT_LABELS]
        is_frequent = csr_array((np.ones(len(frequent)), (0 * frequent, frequent)), shape=(1, label_count))
        co_occurrences = (present.T @ present).tocsr()
        left, right = triu(co_occurrences + is_frequent.T @ is_frequent, 1).coords

        def count_pairs(left: Codes, right: Codes) -> Doubles:
            """Return the 2 × 2 contingency table of each pair, with the pair as the last axis."""
            both = co_occurrences[left, right].astype(np.float64) if len(left) else np.zeros(0)
            only_left, only_right = counts[left] - both, counts[right] - both
            return np.array([[document_count - both - only_left - only_right, only_right], [only_left, both]])

        # Costs must be positive, and the mutual information of two binary variables is less than 1.
        costs = 1 - _compute_mutual_information(count_pairs(left, right))
        forest = minimum_spanning_tree(csr_array((costs, (left, right)), shape=(label_count, label_count)))
        # An extra node joins the components, so that one traversal orients them all.
        roots = np.unique(connected_components(forest, directed=False)[1], return_index=True)[1]
        sources, targets = forest.nonzero()
        edges = np.append(sources, roots), np.append(targets, np.full(len(roots), label_count))
        graph = csr_array((np.ones(len(edges[0])), tuple(map(as_codes, edges))), shape=(label_count + 1,) * 2)
        order, predecessors = breadth_first_order(graph, label_count, directed=False)
        parents = as_codes(np.where(predecessors[:-1] == label_count, -1, predecessors[:-1]))

        children, log_odds_ratios = as_codes(np.flatnonzero(parents >= 0)), np.zeros(label_count)
        logs = np.log(count_pairs(children, parents[children]) + _PSEUDO_COUNT)
        log_odds_ratios[children] = logs[1, 1] + logs[0, 0] - logs[0, 1] - logs[1, 0]
        return cls(
            parents=parents, positions=as_codes(np.argsort(order[1:])), log_odds_ratios=as_floats(log_odds_ratios)
        )

    def check(self) -> None:
        is_valid = are_parallel_vectors(self.parents, self.positions, self.log_odds_ratios)
        is_valid = is_valid and are_indices_in_range(self.parents + 1, len(self.parents) + 1)
        require(
            is_valid and np.all((self.parents < 0) | (self.positions[self.parents] < self.positions)),
            "DependencyTree.positions must put each parent before its children",
        )


def _compute_mutual_information(tables: Doubles) -> Doubles:
    from scipy.special import rel_entr

    joint = tables / np.maximum(tables.sum(axis=(0, 1)), 1)
    independent = joint.sum(axis=0, keepdims=True) * joint.sum(axis=1, keepdims=True)
    information: Doubles = rel_entr(joint, independent).sum(axis=(0, 1))
    return information
