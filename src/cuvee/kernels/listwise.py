"""Listwise losses and their derivatives, over groups of consecutive rows that `indptr` delimits."""

import math

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, Longs
from cuvee.kernels.jit import inline, kernel


@kernel
def compute_softmax_loss(indptr: Longs, gains: Floats, scores: Floats, gradients: Floats, hessians: Floats) -> float:
    """Return the sum over rows of −gain × log softmax(score), and write its gradient and its Hessian's diagonal."""
    loss = 0.0
    for group in range(len(indptr) - 1):
        rows = range(indptr[group], indptr[group + 1])
        max_score, normalizer, total_gain = np.float32(-np.inf), 0.0, 0.0
        for row in rows:
            max_score = max(max_score, scores[row])
        for row in rows:
            hessians[row] = math.exp(scores[row] - max_score)
            normalizer += hessians[row]
            total_gain += gains[row]
        log_normalizer = max_score + math.log(normalizer)
        for row in rows:
            probability = hessians[row] / normalizer
            gradients[row] = total_gain * probability - gains[row]
            hessians[row] = total_gain * probability * (1 - probability)
            loss += gains[row] * (log_normalizer - scores[row])
    return loss


@inline
def _precedes(gains: Floats, scores: Floats, row: int, other: int) -> bool:
    """Ties in score put the lower gain first, so that the order of the rows cannot raise the DCG."""
    return bool(scores[row] > scores[other] or (scores[row] == scores[other] and gains[row] < gains[other]))


@inline
def _select_top_rows(gains: Floats, scores: Floats, start: int, stop: int, top_rows: Codes) -> int:
    """Write the group's best rows to `top_rows` in order, and return their count."""
    count = 0
    for row in range(start, stop):
        if count < len(top_rows):
            count += 1
        elif not _precedes(gains, scores, row, top_rows[count - 1]):
            continue
        rank = count - 1
        while rank > 0 and _precedes(gains, scores, row, top_rows[rank - 1]):
            top_rows[rank] = top_rows[rank - 1]
            rank -= 1
        top_rows[rank] = row
    return count


@kernel
def compute_dcg(
    indptr: Longs, gains: Floats, scores: Floats, discounts: Doubles, top_rows: Codes, dcg: Doubles
) -> None:
    """Write each group's discounted cumulative gain. `top_rows` is a buffer as long as `discounts`."""
    for group in range(len(indptr) - 1):
        dcg[group] = 0
        for rank in range(_select_top_rows(gains, scores, indptr[group], indptr[group + 1], top_rows)):
            dcg[group] += discounts[rank] * gains[top_rows[rank]]


@kernel
def compute_lambda_gradients(
    indptr: Longs,
    gains: Floats,
    scores: Floats,
    discounts: Doubles,
    top_rows: Codes,
    row_discounts: Floats,
    gradients: Floats,
    hessians: Floats,
) -> None:
    """Add the derivatives of the pairwise logistic loss, with each pair weighted by the DCG change of swapping it.

    `row_discounts` is a zeroed buffer with an entry for each row.
    """
    for group in range(len(indptr) - 1):
        start, stop = indptr[group], indptr[group + 1]
        count = _select_top_rows(gains, scores, start, stop, top_rows)
        for rank in range(count):
            row_discounts[top_rows[rank]] = discounts[rank]
        for rank in range(count):
            row = top_rows[rank]
            for other in range(start, stop):
                if gains[other] != gains[row] and row_discounts[other] < row_discounts[row]:
                    sign = np.float32(1 if gains[row] > gains[other] else -1)
                    weight = abs(gains[row] - gains[other]) * (row_discounts[row] - row_discounts[other])
                    error = 1 / (1 + math.exp(sign * (scores[row] - scores[other])))
                    gradients[row] -= sign * weight * error
                    gradients[other] += sign * weight * error
                    hessians[row] += weight * error * (1 - error)
                    hessians[other] += weight * error * (1 - error)
