"""Linear models of a block of labels that fills four vector registers.

A weight matrix has `BLOCK_SIZE` columns, a row for each feature, and a last row for the intercept.
"""

from typing import Any

from cuvee.arrays import LANES, Codes, Floats, Longs
from cuvee.kernels.jit import inline, kernel
from cuvee.kernels.simd import load, load_splat, splat, store

BLOCK_SIZE = 4 * LANES

type Rows = tuple[Longs, Codes, Floats]


@kernel
def add_masked_normal_product(rows: Rows, mask: Floats, weights: Floats, out: Floats) -> None:
    """Add Xᵀ (mask ∘ (X @ weights)) to `out`, where X is `rows` with a last column of ones."""
    for row in range(len(rows[0]) - 1):
        scores, flags = _score_row(rows, row, weights), _load_block(mask, row)
        masked = scores[0] * flags[0], scores[1] * flags[1], scores[2] * flags[2], scores[3] * flags[3]
        _add_outer_product(rows, row, masked, out)


@kernel
def run_dual_epoch(
    rows: Rows,
    order: Codes,
    signs: Floats,
    curvatures: Floats,
    penalty: float,
    duals: Floats,
    weights: Floats,
    steps: Floats,
) -> None:
    """Run one epoch of dual coordinate descent on Σ max(0, 1 − sign × score)² + penalty × |weights|².

    `signs` is 1 for a present label, −1 for an absent one and 0 for an unknown one. `curvatures` is each row's
    squared norm, with the intercept, plus `penalty`. Each step minimizes the dual objective exactly in its
    coordinate (Hsieh et al. 2008). `steps` is a workspace of one row.
    """
    for row in order:
        _store_block(steps, 0, _score_row(rows, row, weights))
        step_size, change = 1 / curvatures[row], 0.0
        for lane in range(BLOCK_SIZE):
            sign, previous = signs[row, lane], duals[row, lane]
            gradient = sign * (steps[0, lane] - sign) + penalty * previous
            duals[row, lane] = max(previous - gradient * step_size, 0)
            steps[0, lane] = (duals[row, lane] - previous) * sign
            change += abs(steps[0, lane])
        if change > 0:
            _add_outer_product(rows, row, _load_block(steps, 0), weights)


@kernel
def score_blocks(
    rows: Rows, row_indices: Codes, indptr: Longs, pairs: Codes, blocks: Rows, weights: Floats, out: Floats
) -> None:
    """Set `out[p]` to the scores of row `row_indices[p]` in block b, for each p in `pairs[indptr[b]:indptr[b + 1]]`.

    Row b of `blocks` is a flattened weight matrix. `weights` is a flat workspace that is zero before and after.
    """
    block_indptr, positions, values = blocks
    for block in range(len(indptr) - 1):
        if indptr[block] == indptr[block + 1]:
            continue
        for entry in range(block_indptr[block], block_indptr[block + 1]):
            weights[positions[entry]] = values[entry]
        for pair in pairs[indptr[block] : indptr[block + 1]]:
            _store_block(out, pair, _score_row(rows, row_indices[pair], weights))
        for entry in range(block_indptr[block], block_indptr[block + 1]):
            weights[positions[entry]] = 0


@inline
def _score_row(rows: Rows, row: int, weights: Floats) -> Any:
    indptr, indices, values = rows
    scores = _load_block(weights, weights.size // BLOCK_SIZE - 1)
    for entry in range(indptr[row], indptr[row + 1]):
        scores = _multiply_add(scores, load_splat(values, entry), _load_block(weights, indices[entry]))
    return scores


@inline
def _add_outer_product(rows: Rows, row: int, block: Any, weights: Floats) -> None:
    indptr, indices, values = rows
    for entry in range(indptr[row], indptr[row + 1]):
        feature = indices[entry]
        _store_block(weights, feature, _multiply_add(_load_block(weights, feature), load_splat(values, entry), block))
    intercept = weights.size // BLOCK_SIZE - 1
    _store_block(weights, intercept, _multiply_add(_load_block(weights, intercept), splat(1), block))


@inline
def _load_block(matrix: Floats, row: int) -> Any:
    start = row * BLOCK_SIZE
    return (
        load(matrix, start),
        load(matrix, start + LANES),
        load(matrix, start + 2 * LANES),
        load(matrix, start + 3 * LANES),
    )


@inline
def _store_block(matrix: Floats, row: int, block: Any) -> None:
    for register in range(4):
        store(matrix, row * BLOCK_SIZE + register * LANES, block[register])


@inline
def _multiply_add(sums: Any, scale: Any, block: Any) -> Any:
    return (
        sums[0] + scale * block[0],
        sums[1] + scale * block[1],
        sums[2] + scale * block[2],
        sums[3] + scale * block[3],
    )
