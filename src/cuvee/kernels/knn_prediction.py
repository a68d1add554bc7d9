"""Statistics of a query's nearest neighbors. All values are residuals of the baseline.

For item neighbors, the entity is the query's item and the rater is its user. For user neighbors they are swapped.
"""

import math

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, Longs
from cuvee.kernels.indexing import lower_bound
from cuvee.kernels.jit import kernel

STATISTIC_COUNT = 8
NEAREST, MEAN, SLOPE_ONE, RECENT_MEAN, SIMILARITY, WEIGHT, STD, RECENT_WEIGHT = range(STATISTIC_COUNT)


@kernel
def aggregate_neighbors(
    order: Codes,
    entities: Codes,
    raters: Codes,
    query_times: Doubles,
    index: tuple[Longs, Codes, Floats, Floats],
    by_rater: tuple[Longs, Codes, Floats, Floats],
    prior_weight: float,
    time_scale: float,
    out: Floats,
    nearest: tuple[Codes, Floats, Floats],
    positions: Codes,
    matches: Longs,
) -> None:
    """Write the statistics of the `len(matches)` nearest neighbors of each query's entity that its rater has rated.

    A neighbor's weight is its squared similarity. `nearest` receives the first neighbors' codes, weights and residuals.
    `out`, `nearest` and `positions`, which has an entry for each entity, must be zero. `order` is the order in which
    queries are processed, and is fastest if it groups them by rater.
    """
    index_indptr, neighbors, similarities, differences = index
    rater_indptr, rated_entities, residuals, rating_times = by_rater
    nearest_codes, nearest_weights, nearest_residuals = nearest
    rater, first_position, rating_count = -1, 0, np.uint64(0)
    for query in order:
        if raters[query] != rater:
            # Positions count from 1, so zeros and those of earlier raters are outside this rater's range.
            rater = raters[query]
            first_position = rater_indptr[rater] + 1
            rating_count = np.uint64(rater_indptr[rater + 1] + 1 - first_position)
            for row in range(np.uint64(first_position - 1), np.uint64(rater_indptr[rater + 1])):
                positions[np.uint32(rated_entities[row])] = row + np.uint64(1)
        match_count = np.uint64(0)
        entry, stop = np.uint64(index_indptr[entities[query]]), np.uint64(index_indptr[entities[query] + 1])
        while entry < stop and match_count < np.uint64(len(matches)):
            matches[match_count] = entry
            match_count += np.uint64(np.uint64(positions[np.uint32(neighbors[entry])] - first_position) < rating_count)
            entry += np.uint64(1)

        weight_sum = residual_sum = slope_sum = square_sum = recent_weight_sum = recent_sum = np.float32(0)
        has_time = len(rating_times) > 0 and not math.isnan(query_times[query])
        for rank in range(np.int64(match_count)):
            entry = np.uint64(matches[rank])
            position = np.uint32(positions[np.uint32(neighbors[entry])] - 1)
            weight, residual = similarities[entry] * similarities[entry], residuals[position]
            slope_one = residual + differences[entry]
            weight_sum += weight
            residual_sum += weight * residual
            slope_sum += weight * slope_one
            square_sum += weight * slope_one * slope_one
            if has_time and not math.isnan(rating_times[position]):
                time_distance = np.float32(abs(rating_times[position] - query_times[query]) / time_scale)
                recent_weight = weight / math.sqrt(np.float32(1) + time_distance)
                recent_weight_sum += recent_weight
                recent_sum += recent_weight * residual
            if rank == 0:
                out[NEAREST, query], out[SIMILARITY, query] = slope_one, similarities[entry]
            if rank < nearest_codes.shape[1]:
                nearest_codes[query, rank] = neighbors[entry]
                nearest_weights[query, rank], nearest_residuals[query, rank] = weight, residual
        out[MEAN, query] = residual_sum / (weight_sum + prior_weight)
        out[SLOPE_ONE, query] = slope_sum / (weight_sum + prior_weight)
        out[RECENT_MEAN, query] = recent_sum / (recent_weight_sum + prior_weight) if has_time else out[MEAN, query]
        out[WEIGHT, query], out[RECENT_WEIGHT, query] = weight_sum, recent_weight_sum
        if weight_sum > 0:
            out[STD, query] = math.sqrt(max(square_sum / weight_sum - (slope_sum / weight_sum) ** 2, np.float32(0)))


@kernel
def estimate_interior(
    items: tuple[Codes, Floats, Floats],
    users: tuple[Codes, Floats, Floats],
    by_item: tuple[Longs, Codes, Floats],
    prior_weight: float,
    out: Floats,
) -> None:
    """Write the weighted mean of y[v, i] + y[u, j] − y[v, j] over the nearest users v and items j, if v rated j."""
    item_codes, item_weights, item_residuals = items
    user_codes, user_weights, user_residuals = users
    indptr, raters, residuals = by_item
    for query in range(len(out)):
        weight_sum = total = np.float32(0)
        for item_rank in range(item_codes.shape[1]):
            if item_weights[query, item_rank] == 0:
                break
            start, stop = indptr[item_codes[query, item_rank]], indptr[item_codes[query, item_rank] + 1]
            for user_rank in range(user_codes.shape[1]):
                entry = lower_bound(raters, start, stop, user_codes[query, user_rank])
                if entry < stop and raters[entry] == user_codes[query, user_rank]:
                    weight = math.sqrt(item_weights[query, item_rank] * user_weights[query, user_rank])
                    estimate = user_residuals[query, user_rank] + item_residuals[query, item_rank] - residuals[entry]
                    weight_sum += weight
                    total += weight * estimate
        out[query] = total / (weight_sum + prior_weight)
