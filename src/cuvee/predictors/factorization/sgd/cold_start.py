"""The transfer of what features explain from the ID parameters to the feature map, for cold-start entities."""

import numpy as np

from cuvee.arrays import Codes, Floats, allocate_aligned, as_codes, as_floats
from cuvee.kernels.feature_maps import map_features
from cuvee.kernels.sgd import BIAS
from cuvee.predictors.factorization.sgd.parameters import ModeParameters
from cuvee.utils.conjugate_gradient import divide_safely, solve_conjugate_gradient
from cuvee.utils.parallel import parallel_map, split_range

_ITERATIONS = 8
_ENTITIES_PER_CHUNK = 50_000


def transfer_to_feature_map(parameters: ModeParameters) -> None:
    """Minimize Σ √count · |id − Δ φ|² + λ |A + Δ|² over Δ, and move Δ φ from the IDs to A, which changes no score.

    Validation rows do not identify how a vector divides between its ID and its features. λ expresses the prior that
    both explain equal variance.
    """
    ids, design, shared = parameters.ids, parameters.design, parameters.shared
    if ids is None or design is None or shared is None or not parameters.mode.features:
        return
    active_codes = as_codes(np.flatnonzero(parameters.counts))
    chunks = [
        active_codes[bounds] for bounds in split_range(len(active_codes), max(_ENTITIES_PER_CHUNK, len(shared.values)))
    ]
    weights = np.sqrt(parameters.counts, dtype=np.float32)[:, None]
    ridge = as_floats(weights[active_codes].mean() * design.mean_nonzeros * design.input_scales**2)[:, None]
    ridge[-1] = 0

    def map_entities(entities: Codes, matrix: Floats) -> Floats:
        map_features(*design.matrix.arrays, entities, matrix, rows := allocate_aligned(len(entities), matrix.shape[1]))
        return rows

    def multiply_transposed(entities: Codes, rows: Floats) -> Floats:
        rows *= weights[entities]
        return parameters.compute_map_gradient(entities, rows)

    def multiply(matrix: Floats) -> Floats:
        products = parallel_map(lambda chunk: multiply_transposed(chunk, map_entities(chunk, matrix)), chunks)
        return np.sum(products, axis=0) + ridge * matrix

    id_products = parallel_map(lambda chunk: multiply_transposed(chunk, ids[chunk]), chunks)
    rhs = np.sum(id_products, axis=0) - ridge * shared.values
    rhs[:, parameters.padded_dim + BIAS + 1 :] = 0
    column_norms = design.nonzero_counts * design.input_scales**2 * weights.sum() / parameters.counts.sum()
    diagonal = as_floats(ridge + column_norms[:, None])
    change = solve_conjugate_gradient(multiply, rhs, lambda residual: divide_safely(residual, diagonal), _ITERATIONS)
    for chunk in chunks:
        ids[chunk] -= map_entities(chunk, change)
    shared.values += change
