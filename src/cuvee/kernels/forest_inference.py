"""Exact inference in a forest of binary variables with the score Σ unary[v] y[v] + Σ pairwise[v] y[v] y[parent[v]].

A parent precedes its children, and a root has the parent −1. The gain of a variable is the score of its subtree when
it is 1 minus that when it is 0, with its descendants summed out (or maximized over) and its parent at 0.
"""

import math

from cuvee.arrays import Doubles, Longs, Mask
from cuvee.kernels.jit import inline, kernel


@kernel
def add_child_messages(parents: Longs, pairwise: Doubles, is_max_product: bool, gains: Doubles) -> None:
    """Turn `gains` from the unary scores into the gains, by passing messages from the leaves to the roots."""
    for child in range(len(parents) - 1, -1, -1):
        if parents[child] >= 0:
            with_parent, without_parent = gains[child] + pairwise[child], gains[child]
            message = max(with_parent, 0.0) - max(without_parent, 0.0)
            if not is_max_product:
                message += math.log1p(math.exp(-abs(with_parent))) - math.log1p(math.exp(-abs(without_parent)))
            gains[parents[child]] += message


@kernel
def compute_marginals(parents: Longs, pairwise: Doubles, gains: Doubles, marginals: Doubles, joint: Doubles) -> None:
    """Set `marginals[v]` to P(y[v] = 1), and `joint[v]` to P(y[v] = y[parent[v]] = 1)."""
    for child in range(len(parents)):
        parent_marginal = marginals[parents[child]] if parents[child] >= 0 else 0.0
        joint[child] = parent_marginal * _sigmoid(gains[child] + pairwise[child])
        marginals[child] = joint[child] + (1 - parent_marginal) * _sigmoid(gains[child])


@kernel
def decode_states(parents: Longs, pairwise: Doubles, gains: Doubles, states: Mask) -> None:
    """Complete `states` from the roots down with the best value of each variable. One that is already 1 stays 1."""
    for child in range(len(parents)):
        has_parent = parents[child] >= 0 and states[parents[child]]
        states[child] |= gains[child] + (pairwise[child] if has_parent else 0.0) > 0


@inline
def _sigmoid(log_odds: float) -> float:
    return 1 / (1 + math.exp(-log_odds))
