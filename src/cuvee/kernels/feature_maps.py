"""Sparse feature maps, and transfers between a mode's parameters and the table of one block's entities."""

from cuvee.arrays import LANES, Codes, Doubles, Floats, Longs
from cuvee.kernels.jit import kernel
from cuvee.kernels.simd import add_scaled, load, load_splat, prefetch, splat, store

_PREFETCH_DISTANCE = 4


@kernel
def map_features(indptr: Longs, indices: Codes, values: Floats, entities: Codes, matrix: Floats, out: Floats) -> None:
    """Set `out = features[entities] @ matrix[:-1] + matrix[-1]`."""
    padded_dim = matrix.shape[1]
    last_lane, offset = padded_dim - LANES, matrix.size - padded_dim
    for index, entity in enumerate(entities):
        prefetch_entry = indptr[entities[min(index + _PREFETCH_DISTANCE, len(entities) - 1)]]
        for line_offset in (0, 16):
            prefetch(indices, prefetch_entry + line_offset)
            prefetch(values, prefetch_entry + line_offset)
        # Four independent sums hide the latency of each. At the end of a row, some of them are duplicates.
        for a in range(0, padded_dim, 4 * LANES):
            b, c, d = min(a + LANES, last_lane), min(a + 2 * LANES, last_lane), min(a + 3 * LANES, last_lane)
            first, second = load(matrix, offset + a), load(matrix, offset + b)
            third, fourth = load(matrix, offset + c), load(matrix, offset + d)
            for entry in range(indptr[entity], indptr[entity + 1]):
                value, row = load_splat(values, entry), indices[entry] * padded_dim
                first += value * load(matrix, row + a)
                second += value * load(matrix, row + b)
                third += value * load(matrix, row + c)
                fourth += value * load(matrix, row + d)
            for lane, mapped in ((a, first), (b, second), (c, third), (d, fourth)):
                store(out, index * padded_dim + lane, mapped)


@kernel
def add_map_gradient(
    indptr: Longs, indices: Codes, values: Floats, entities: Codes, gradients: Floats, out: Floats
) -> None:
    """Add the gradient with respect to the matrix of `map_features` to `out`, given the `gradients` of its output."""
    padded_dim = out.shape[1]
    for index, entity in enumerate(entities):
        for lane in range(0, padded_dim, LANES):
            gradient = load(gradients, index * padded_dim + lane)
            for entry in range(indptr[entity], indptr[entity + 1]):
                offset = indices[entry] * padded_dim + lane
                store(out, offset, load(out, offset) + load_splat(values, entry) * gradient)
        add_scaled(out, out.size - padded_dim, gradients, index * padded_dim, 1.0, padded_dim)


@kernel
def add_column_moments(indptr: Longs, indices: Codes, values: Floats, counts: Longs, out: Doubles) -> None:
    """Add each column's nonzero count to `out[0]` and its sum of squares to `out[1]`, weighting rows by `counts`."""
    for entity, count in enumerate(counts):
        for entry in range(indptr[entity], indptr[entity + 1]):
            out[0, indices[entry]] += count * (values[entry] != 0)
            out[1, indices[entry]] += count * values[entry] * values[entry]


@kernel
def gather_parameters(id_parameters: Floats, entities: Codes, feature_embeddings: Floats | None, table: Floats) -> None:
    """Set `table = id_parameters[entities] + feature_embeddings`."""
    padded_dim = table.shape[1]
    for index, entity in enumerate(entities):
        for lane in range(0, padded_dim, LANES):
            parameters = load(id_parameters, entity * padded_dim + lane)
            if feature_embeddings is not None:
                parameters += load(feature_embeddings, index * padded_dim + lane)
            store(table, index * padded_dim + lane, parameters)


@kernel
def scatter_parameters(
    id_parameters: Floats, entities: Codes, feature_embeddings: Floats | None, table: Floats
) -> None:
    """Set `id_parameters[entities] = table − feature_embeddings`."""
    padded_dim = table.shape[1]
    for index, entity in enumerate(entities):
        for lane in range(0, padded_dim, LANES):
            feature_embedding = (
                splat(0) if feature_embeddings is None else load(feature_embeddings, index * padded_dim + lane)
            )
            store(id_parameters, entity * padded_dim + lane, load(table, index * padded_dim + lane) - feature_embedding)
