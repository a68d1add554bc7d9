"""Small symmetric linear systems, stored as the 8 × 8 tiles on and above the diagonal."""

import math

import numpy as np

from cuvee.arrays import LANES, Floats
from cuvee.kernels.jit import inline, kernel
from cuvee.kernels.simd import load, load_splat, splat, store, total

BATCH = 64
"""The rows to pack before `add_products`: enough to amortize a tile's loads and stores, few enough for the cache."""


@kernel
def add_products(rows: Floats, count: int, sign: float, tile_row: int, matrix: Floats) -> None:
    """Add `sign · rowsᵀ rows`, over the first `count` rows, to `matrix[tile_row:tile_row + 8, tile_row:]`."""
    dim = matrix.shape[1]
    signs = splat(sign)
    for tile_column in range(tile_row, dim, LANES):
        s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = splat(0)
        offset = tile_row
        while offset < count * dim:  # LLVM would unroll a counted loop, and run out of registers
            values = load(rows, offset - tile_row + tile_column)
            s0 += load_splat(rows, offset) * values
            s1 += load_splat(rows, offset + 1) * values
            s2 += load_splat(rows, offset + 2) * values
            s3 += load_splat(rows, offset + 3) * values
            s4 += load_splat(rows, offset + 4) * values
            s5 += load_splat(rows, offset + 5) * values
            s6 += load_splat(rows, offset + 6) * values
            s7 += load_splat(rows, offset + 7) * values
            offset += dim
        offset = tile_row * dim + tile_column
        store(matrix, offset, load(matrix, offset) + signs * s0)
        store(matrix, offset + dim, load(matrix, offset + dim) + signs * s1)
        store(matrix, offset + 2 * dim, load(matrix, offset + 2 * dim) + signs * s2)
        store(matrix, offset + 3 * dim, load(matrix, offset + 3 * dim) + signs * s3)
        store(matrix, offset + 4 * dim, load(matrix, offset + 4 * dim) + signs * s4)
        store(matrix, offset + 5 * dim, load(matrix, offset + 5 * dim) + signs * s5)
        store(matrix, offset + 6 * dim, load(matrix, offset + 6 * dim) + signs * s6)
        store(matrix, offset + 7 * dim, load(matrix, offset + 7 * dim) + signs * s7)


@inline
def add_gram(rows: Floats, count: int, matrix: Floats) -> None:
    """Add `rowsᵀ rows`, over the first `count` rows, to `matrix`."""
    for tile_row in range(0, matrix.shape[1], LANES):
        add_products(rows, count, 1.0, tile_row, matrix)


@kernel
def factorize(matrix: Floats, min_pivots: Floats, inverse_diagonal: Floats) -> None:
    """Overwrite `matrix` with its Cholesky factor U, where `matrix = UᵀU`, and write 1/diag(U) to `inverse_diagonal`.

    Pivots are clamped to `min_pivots`, so that rounding cannot make them negative.
    """
    dim = matrix.shape[1]
    for tile_row in range(0, dim, LANES):
        add_products(matrix, tile_row, -1.0, tile_row, matrix)
        for row in range(tile_row, tile_row + LANES):
            pivot = max(matrix[row, row], min_pivots[row])
            inverse_diagonal[row] = np.float32(1) / math.sqrt(pivot)
            scale = splat(inverse_diagonal[row])
            for tile_column in range(tile_row, dim, LANES):
                values = load(matrix, row * dim + tile_column) * scale
                store(matrix, row * dim + tile_column, values)
                for lower_row in range(row + 1, tile_row + LANES):
                    offset = lower_row * dim + tile_column
                    store(matrix, offset, load(matrix, offset) - load_splat(matrix, row * dim + lower_row) * values)


@inline
def solve_lower(factor: Floats, inverse_diagonal: Floats, rhs: Floats, out: Floats, dim: int) -> None:
    """Solve `Uᵀ out = rhs`. This overwrites `rhs`."""
    for row in range(dim):
        out[row] = rhs[row] * inverse_diagonal[row]
        value = splat(out[row])
        for tile_column in range(row & -LANES, dim, LANES):
            store(rhs, tile_column, load(rhs, tile_column) - value * load(factor, row * dim + tile_column))


@inline
def solve_upper(factor: Floats, inverse_diagonal: Floats, rhs: Floats, out: Floats, dim: int) -> None:
    """Solve `U out = rhs`."""
    for tile_row in range(dim - LANES, -1, -LANES):
        for row in range(tile_row + LANES - 1, tile_row - 1, -1):
            solved = splat(0)
            for tile_column in range(tile_row + LANES, dim, LANES):
                solved += load(factor, row * dim + tile_column) * load(out, tile_column)
            remainder = rhs[row] - total(solved)
            for column in range(tile_row + LANES - 1, row, -1):
                remainder -= factor[row, column] * out[column]
            out[row] = remainder * inverse_diagonal[row]
