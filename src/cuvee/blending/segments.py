"""Query segments. Each has its own combiner, because different things are known about its queries."""

import numpy as np

from cuvee.arrays import Codes, Longs
from cuvee.data.dataset import ITEM, USER, Dataset, Queries

SEGMENTS = (
    *("usual", "no time", "later", "new user", "new item", "both new"),
    *("next event", "with repeats", "next event with repeats"),
)
"""Model files store segments by index, so new ones go at the end."""
WARM, NO_TIME, LATER, COLD_USER, COLD_ITEM, COLD_BOTH, NEXT_EVENT, REPEATS, NEXT_EVENT_REPEATS = range(len(SEGMENTS))
LIST_FALLBACKS = {
    WARM: (NEXT_EVENT,),
    NEXT_EVENT: (WARM,),
    REPEATS: (NEXT_EVENT_REPEATS, WARM, NEXT_EVENT),
    NEXT_EVENT_REPEATS: (REPEATS, NEXT_EVENT, WARM),
}
"""For a kind of list that validation had too few of, the kinds whose combiner it takes, in order of preference."""
_SESSION_SECONDS = 3600.0


def assign_segments(data: Dataset, queries: Queries) -> Codes:
    """Return the segment of each pair. Cold means without rows in `data`; later means after the user's last session."""
    segments = np.full(len(queries), WARM, np.int32)
    if data.time is not None and queries.time is None:
        segments[:] = NO_TIME
    elif data.time is not None and queries.time is not None:
        segments[queries.time > data.last_times[queries.codes[USER]] + _SESSION_SECONDS] = LATER
        segments[np.isnan(queries.time)] = NO_TIME
    is_cold_user, is_cold_item = (_find_cold_queries(data, queries, mode) for mode in (USER, ITEM))
    segments[is_cold_user] = COLD_USER
    segments[is_cold_item] = COLD_ITEM
    segments[is_cold_user & is_cold_item] = COLD_BOTH
    return segments


def assign_list_segments(data: Dataset, queries: Queries) -> Codes:
    """Return segments that do not depend on the item, so that one combiner orders the whole of a list."""
    return np.where(_find_cold_queries(data, queries, USER), np.int32(COLD_USER), np.int32(get_list_segment(queries)))


def get_list_segment(queries: Queries) -> int:
    """Return the segment of the lists of known users."""
    if queries.is_next_event:
        return NEXT_EVENT_REPEATS if queries.include_seen else NEXT_EVENT
    return REPEATS if queries.include_seen else WARM


def group_by_segment(segments: Codes) -> list[tuple[int, Longs | slice]]:
    """Return each segment that occurs, with its rows."""
    present = np.bincount(segments).nonzero()[0].tolist()
    return [(segment, slice(None) if len(present) == 1 else np.flatnonzero(segments == segment)) for segment in present]


def _find_cold_queries(data: Dataset, queries: Queries, mode: int) -> np.ndarray:
    return (data.counts[mode].take(queries.codes[mode]) == 0) & data.modes[mode].has_ids
