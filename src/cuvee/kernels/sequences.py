"""Reading users' event sequences, given as (indptr, items, weights) in time order."""

import numpy as np

from cuvee.arrays import Codes, Floats, Longs, Mask
from cuvee.kernels.indexing import lower_bound
from cuvee.kernels.jit import inline, kernel
from cuvee.kernels.sparse_matmul import CsrArrays

type ProfileArrays = tuple[Longs, Floats, Codes, Mask]
"""For several profiles: the indptr and the values of their cumulative weights, their sources, and `averages_ties`."""

PAIR_WEIGHTS, EVENT_WEIGHTS = -2, -1
"""The source of a profile's weights. Any other source is an event type, whose events have the weight 1."""
_MIN_PROFILE_WEIGHT = 0.01

REPEAT_FEATURE_COUNT = 10
(
    COUNT,
    LONG_STEP_COUNT,
    SHORT_STEP_COUNT,
    FRACTION,
    RECENCY,
    IS_REPEAT,
    SHORT_CLOCK_COUNT,
    LONG_CLOCK_COUNT,
    AGE,
    DUE,
) = range(REPEAT_FEATURE_COUNT)


@kernel
def assign_to_last_events(indptr: Longs, items: Codes, pairs: CsrArrays, is_assigned: Mask, out: Floats) -> None:
    """Write the value of each entry of `pairs`, which has sorted indices, to `out` at the pair's last event.

    `is_assigned` has room for each entry, and is false on entry.
    """
    for user in range(len(indptr) - 1):
        start, stop = pairs[0][user], pairs[0][user + 1]
        for event in range(indptr[user + 1] - 1, indptr[user] - 1, -1):
            entry = lower_bound(pairs[1], start, stop, items[event])
            if entry < stop and pairs[1][entry] == items[event] and not is_assigned[entry]:
                out[event], is_assigned[entry] = pairs[2][entry], True


@kernel
def count_profile_entries(indptr: Longs, users: Codes, profiles: ProfileArrays) -> int:
    """Return an upper bound of the number of entries that `build_profiles` writes."""
    count = 1
    for user in users:
        for profile in range(len(profiles[2])):
            count += min(indptr[user + 1] - indptr[user], profiles[0][profile + 1] - profiles[0][profile] - 1)
    return count


@kernel
def build_profiles(
    sequences: CsrArrays,
    pair_weights: Floats,
    event_types: Codes,
    starts_step: Mask,
    users: Codes,
    profiles: ProfileArrays,
    out: CsrArrays,
) -> int:
    """Write each user's latest events, weighted by their lag, as one row of `out` for each profile. Return the size.

    A profile's cumulative weight d is the sum of the weights of the lags below d. One step's events share their weights
    if the profile averages ties.
    """
    indptr, items, event_weights = sequences
    offsets, all_cumulative_weights, sources, averages_ties = profiles
    row, end = 0, 0
    out[0][0] = 0
    for user in users:
        for profile in range(len(sources)):
            cumulative_weights, source = (
                all_cumulative_weights[offsets[profile] : offsets[profile + 1]],
                sources[profile],
            )
            weights, stop = pair_weights if source == PAIR_WEIGHTS else event_weights, indptr[user + 1]
            first, step_stop = max(indptr[user], stop - len(cumulative_weights) + 1), stop
            while step_stop > first:
                step_start = step_stop - 1
                while step_start > first and averages_ties[profile] and not starts_step[step_start]:
                    step_start -= 1
                step_weight = cumulative_weights[stop - step_start] - cumulative_weights[stop - step_stop]
                step_weight /= step_stop - step_start
                if step_weight < _MIN_PROFILE_WEIGHT:  # earlier steps have still less
                    break
                for event in range(step_start, step_stop):
                    weight = (
                        weights[event] if source < 0 else np.float32(len(event_types) and event_types[event] == source)
                    )
                    out[1][end], out[2][end] = items[event], step_weight * weight
                    end += weight != 0
                step_stop = step_start
            row += 1
            out[0][row] = end
    return end


@inline
def _transform_repeat_statistics(features: Floats, step_count: float) -> None:
    """Before this, `RECENCY` holds the last event's lag in steps, and `DUE` the first event's age."""
    count, age = features[COUNT], features[AGE]
    interval = (features[DUE] - age) / max(count - 1, 1)
    features[DUE] = np.log((age + 0.005) / (interval + 0.005)) if count > 1 else 0
    features[AGE], features[FRACTION] = np.log(age + np.float32(0.003)), np.sqrt(count / (step_count + 1))
    features[RECENCY], features[IS_REPEAT] = 1 / (1 + features[RECENCY]), 1
    features[SHORT_STEP_COUNT] = np.sqrt(features[SHORT_STEP_COUNT])
    for column in (COUNT, LONG_STEP_COUNT, SHORT_CLOCK_COUNT, LONG_CLOCK_COUNT):
        features[column] = np.log1p(features[column])


@kernel
def compute_repeat_features(
    sequences: CsrArrays,
    starts_step: Mask,
    clock: Floats,
    users: Codes,
    query_clock: Floats,
    query_items: Codes,
    slots: Codes,
    out: Floats,
) -> None:
    """Write each query's features of the user's events of its item to `out`, which is zero on entry.

    Consecutive queries of one user and time share the work. Only events of non-zero weight count, once in each step.
    `slots` has an entry for each item, and is −1 on entry and on return.
    """
    indptr, items, weights = sequences
    start = 0
    while start < len(users):
        user, stop = users[start], start
        while stop < len(users) and users[stop] == user and query_clock[stop] == query_clock[start]:
            slots[query_items[stop]] = stop
            stop += 1
        lag, short_decay, long_decay = 0, np.float32(1), np.float32(1)
        for event in range(indptr[user + 1] - 1, indptr[user] - 1, -1):
            slot = slots[items[event]]
            if slot >= 0 and weights[event] != 0 and out[slot, IS_REPEAT] != lag + 1:
                age = max(query_clock[start] - clock[event], np.float32(0))
                if out[slot, COUNT] == 0:
                    out[slot, RECENCY], out[slot, AGE] = lag, age
                out[slot, COUNT] += 1
                out[slot, SHORT_CLOCK_COUNT] += np.exp2(age * np.float32(-1 / 0.03))
                out[slot, LONG_CLOCK_COUNT] += np.exp2(age * np.float32(-1 / 0.15))
                out[slot, SHORT_STEP_COUNT] += short_decay
                out[slot, LONG_STEP_COUNT] += long_decay
                out[slot, DUE], out[slot, IS_REPEAT] = age, lag + 1
            if starts_step[event]:
                lag += 1
                short_decay = max(short_decay * np.float32(0.6), np.float32(1e-12))
                long_decay = max(long_decay * np.float32(0.92), np.float32(1e-12))
        # An item's slot is its last query, so going backward transforms each slot before it is copied.
        for query in range(stop - 1, start - 1, -1):
            slot = slots[query_items[query]]
            if slot != query:
                for column in range(REPEAT_FEATURE_COUNT):
                    out[query, column] = out[slot, column]
            elif out[query, COUNT]:
                _transform_repeat_statistics(out[query], lag)
        for query in range(start, stop):
            slots[query_items[query]] = -1
        start = stop


@kernel
def accumulate_decayed_counts(indptr: Longs, buckets: Codes, counts: Floats, decays: Floats, out: Floats) -> None:
    """Set `out[entry, h]` to the sum of the row's counts up to that entry, each times `decays[bucket distance, h]`."""
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            for column in range(out.shape[1]):
                out[entry, column] = counts[entry]
                if entry > indptr[row]:
                    out[entry, column] += (
                        out[entry - 1, column] * decays[abs(buckets[entry] - buckets[entry - 1]), column]
                    )
