"""A Tucker core's contribution to the score and the gradient of one row."""

from typing import NamedTuple

from cuvee.arrays import Codes, Floats
from cuvee.kernels.jit import inline
from cuvee.kernels.simd import add_scaled, dot


class CoreSlices(NamedTuple):
    """The core as one user × item matrix for each combination of the contexts' coordinates."""

    slices: Floats
    gradient: Floats
    coordinates: Codes
    """For each slice, its coordinate in each context."""


@inline
def _multiply_contexts(
    core: CoreSlices, slice_index: int, table: Floats, codes: Codes, row: int, excluded_mode: int
) -> float:
    """Return the product of the contexts' entries for one slice, without that of `excluded_mode`."""
    product = 1.0
    for mode in range(2, codes.shape[1]):
        if mode != excluded_mode:
            product *= table[codes[row, mode], core.coordinates[slice_index, mode - 2]]
    return product


@inline
def score_with_core(core: CoreSlices, table: Floats, codes: Codes, row: int, score_gradients: Floats) -> float:
    """Return the row's score, and add its gradient with respect to each mode's vector to `score_gradients`."""
    slice_count, rank, padded_dim = core.slices.shape
    user, item_offset = codes[row, 0], codes[row, 1] * table.shape[1]
    score = 0.0
    for slice_index in range(slice_count):
        scale, bilinear_form = _multiply_contexts(core, slice_index, table, codes, row, 0), 0.0
        for k in range(rank):
            offset = (slice_index * rank + k) * padded_dim
            product = dot(core.slices, offset, table, item_offset, padded_dim)
            bilinear_form += table[user, k] * product
            score_gradients[0, k] += scale * product
            add_scaled(score_gradients, padded_dim, core.slices, offset, scale * table[user, k], padded_dim)
        for mode in range(2, codes.shape[1]):
            score_gradients[mode, core.coordinates[slice_index, mode - 2]] += bilinear_form * _multiply_contexts(
                core, slice_index, table, codes, row, mode
            )
        score += scale * bilinear_form
    return score


@inline
def add_core_gradient(core: CoreSlices, table: Floats, codes: Codes, row: int, gradient: float) -> None:
    """Add `gradient` times the derivative of the row's score with respect to the core to `core.gradient`."""
    slice_count, rank, padded_dim = core.slices.shape
    user, item_offset = codes[row, 0], codes[row, 1] * table.shape[1]
    for slice_index in range(slice_count):
        scale = gradient * _multiply_contexts(core, slice_index, table, codes, row, 0)
        for k in range(rank):
            add_scaled(
                core.gradient,
                (slice_index * rank + k) * padded_dim,
                table,
                item_offset,
                scale * table[user, k],
                padded_dim,
            )
