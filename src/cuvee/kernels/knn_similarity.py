"""The search for each entity's most similar entities, from the ratings that they share."""

import math

import numpy as np

from cuvee.arrays import LANES, Codes, Floats, Longs
from cuvee.kernels.jit import inline, kernel
from cuvee.kernels.simd import load, load_splat, splat, store

BUCKET_COUNT = 1024
TERM_ROW_COUNT = 3
"""The scratch rows for the constant, linear and quadratic coefficients of the lanes."""
# With x the entity's residual and y the candidate's, the candidate's lanes hold the sums of these terms.
_COUNT, _X, _XX, _Y, _XY, _YY = range(6)


@inline
def _add_rater_terms(
    x: float, start: int, stop: int, by_rater: tuple[Longs, Codes, Floats], sums: Floats, terms: Floats
) -> None:
    _, candidates, residuals = by_rater
    terms[0, _COUNT], terms[0, _X], terms[0, _XX] = 1, x, x * x
    terms[1, _Y], terms[1, _XY], terms[2, _YY] = 1, x, 1
    constant, linear, quadratic = load(terms, 0), load(terms, LANES), load(terms, 2 * LANES)
    for entry in range(np.uint64(start), np.uint64(stop)):
        y, offset = load_splat(residuals, entry), candidates[entry] * LANES
        store(sums, offset, load(sums, offset) + constant + y * (linear + y * quadratic))


@inline
def _get_bucket(similarity: float) -> int:
    """Return a bucket that is lower for a higher `similarity`, and is 0 for the NaN of a sum that overflowed."""
    scaled = math.sqrt(similarity) * BUCKET_COUNT
    return BUCKET_COUNT - 1 - int(scaled) if scaled < BUCKET_COUNT else 0


@kernel
def find_nearest_neighbors(
    first_entity: int,
    by_entity: tuple[Longs, Codes, Floats],
    by_rater: tuple[Longs, Codes, Floats],
    pool_codes: Codes,
    shrinkage: float,
    nearest: tuple[Codes, Floats, Floats],
    lengths: Longs,
    sums: Floats,
    scores: Floats,
    counts: Codes,
) -> None:
    """For each entity from `first_entity`, write the candidates of positive similarity in descending order.

    Over the n shared raters, similarity = Σxy / √(Σx² Σy²) · n / (n + shrinkage) and difference = Σ(x − y) / n.
    `by_rater` has a column for each of `pool_codes`. `nearest` receives codes, similarities and differences, and
    `lengths` their number. The rest is scratch space, and `sums` must be zero.
    """
    indptr, raters, residuals = by_entity
    codes, similarities, differences = nearest
    pool_size, max_neighbors = len(pool_codes), codes.shape[1]
    for row in range(len(lengths)):
        entity = first_entity + row
        lengths[row] = 0
        if indptr[entity] == indptr[entity + 1]:
            continue
        for entry in range(indptr[entity], indptr[entity + 1]):
            start, stop = by_rater[0][raters[entry]], by_rater[0][raters[entry] + 1]
            _add_rater_terms(residuals[entry], start, stop, by_rater, sums, sums[pool_size:])

        match_count = 0
        matches = counts[BUCKET_COUNT + 1 :]
        for candidate in range(pool_size):
            matches[np.uint64(match_count)] = candidate
            match_count += (sums[candidate, _XY] > 0) & (pool_codes[candidate] != entity)
        for bucket in range(BUCKET_COUNT + 1):
            counts[bucket] = 0
        for match in range(match_count):
            moments = sums[np.uint32(matches[match])]
            norm = math.sqrt(moments[_XX] * moments[_YY]) + np.float32(1e-30)
            scores[0, match] = moments[_XY] * moments[_COUNT] / (norm * (moments[_COUNT] + np.float32(shrinkage)))
            scores[1, match] = (moments[_X] - moments[_Y]) / moments[_COUNT]
            counts[_get_bucket(scores[0, match]) + 1] += 1
        for candidate in range(pool_size):
            store(sums, candidate * LANES, splat(0))

        # A counting sort by bucket puts the best matches nearly in order, and an insertion sort completes it.
        for bucket in range(BUCKET_COUNT):
            counts[bucket + 1] += counts[bucket]
        for match in range(match_count):
            bucket = _get_bucket(scores[0, match])
            if counts[bucket] < max_neighbors:
                codes[row, counts[bucket]] = match
                counts[bucket] += 1
        lengths[row] = min(match_count, max_neighbors)
        for rank in range(1, lengths[row]):
            match, position = codes[row, rank], rank
            while position > 0 and scores[0, codes[row, position - 1]] < scores[0, match]:
                codes[row, position] = codes[row, position - 1]
                position -= 1
            codes[row, position] = match
        for rank in range(lengths[row]):
            match = codes[row, rank]
            codes[row, rank] = pool_codes[matches[match]]
            similarities[row, rank], differences[row, rank] = scores[0, match], scores[1, match]
