"""Kernels of the combiners that partition the meta-features: Gram matrices by region, and oblique tree traversal."""

import math

from cuvee.arrays import LANES, Codes, Floats, Longs
from cuvee.kernels.jit import kernel
from cuvee.kernels.normal_equations import BATCH, add_gram
from cuvee.kernels.simd import add_scaled, dot, load, store


@kernel
def add_region_grams(indptr: Longs, rows: Codes, design: Floats, grams: Floats, buffer: Floats) -> None:
    """Add the Gram matrix of each region's rows of `design` to `grams` (upper triangle). `buffer` has BATCH rows."""
    column_count = design.shape[1]
    for region in range(len(grams)):
        for start in range(indptr[region], indptr[region + 1], BATCH):
            row_count = min(BATCH, indptr[region + 1] - start)
            for index in range(row_count):
                for column in range(0, column_count, LANES):
                    lanes = load(design, rows[start + index] * column_count + column)
                    store(buffer, index * column_count + column, lanes)
            add_gram(buffer, row_count, grams[region])


@kernel
def add_leaf_values(
    points: Floats, directions: Floats, thresholds: Floats, leaves: Floats, nodes: Codes, out: Floats
) -> None:
    """Add each point's leaf of a perfect binary tree to `out`. Node n has the children 2n + 1 and 2n + 2.

    `nodes` is scratch space with a zero for each point.
    """
    dim, internal_count = points.shape[1], len(thresholds)
    for _ in range(round(math.log2(internal_count + 1))):  # by level, so that consecutive iterations are independent
        for row in range(len(points)):
            node = nodes[row]
            nodes[row] = 2 * node + 1 + (dot(points, row * dim, directions, node * dim, dim) > thresholds[node])
    for row in range(len(points)):
        add_scaled(out, row * out.shape[1], leaves, (nodes[row] - internal_count) * out.shape[1], 1, out.shape[1])
