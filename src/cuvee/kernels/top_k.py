"""Top-k selection with min-heaps of 64-bit keys.

A key packs a score and an item code, and is larger for a higher score and then for a lower code. A heap has its worst
key at the root, and starts filled with `EMPTY_KEY`.
"""

from typing import Any

import numpy as np

from cuvee.arrays import LANES, Codes, Floats, Longs, Mask
from cuvee.kernels.indexing import is_member
from cuvee.kernels.jit import inline, kernel
from cuvee.kernels.simd import any_above, load, splat

type EligibilityArrays = tuple[Mask, Longs, Codes]
"""The allowed items, and the indptr and sorted indices of each user's excluded items."""

ITEM_MASK = 2**32 - 1
EMPTY_KEY = -0x7F7FFFFF << 32 | ITEM_MASK
"""The key of code 0 with the lowest finite score."""


@inline
def _pack_key(score: float, item: int) -> Any:
    bits = np.int64(np.float32(score).view(np.int32))
    return (bits if bits >= 0 else -(bits & 0x7FFFFFFF)) << 32 | (ITEM_MASK - item)


@inline
def _unpack_score(upper_bits: int) -> Any:
    return np.int32(upper_bits if upper_bits >= 0 else -upper_bits | 0x80000000).view(np.float32)


@inline
def _replace_root(heap: Longs, key: int) -> None:
    node, last = 0, len(heap) - 1
    while 2 * node < last:
        child = 2 * node + 1
        child += heap[min(child + 1, last)] < heap[child]
        if heap[child] >= key:
            break
        heap[node] = heap[child]
        node = child
    heap[node] = key


@kernel
def push_items(scores: Floats, items: Codes, is_ascending: bool, allowed: Mask, excluded: Codes, heap: Longs) -> None:
    """Push each of `items` that is `allowed` and not among the sorted codes `excluded`."""
    tie_margin = 0 if is_ascending else 1  # where codes ascend, a later tie can never win
    threshold = _unpack_score((heap[0] >> 32) - tie_margin)
    for start in range(0, len(items), LANES):
        if start + LANES <= len(items) and not any_above(load(scores, start), splat(threshold)):
            continue
        for index in range(start, min(start + LANES, len(items))):
            item = items[index]
            if scores[index] > threshold and allowed[item]:
                key = _pack_key(scores[index], item)
                if key > heap[0] and not is_member(excluded, item):
                    _replace_root(heap, key)
                    threshold = _unpack_score((heap[0] >> 32) - tie_margin)


@kernel
def push_rows(
    scores: Floats,
    items: Codes,
    lists: Longs,
    users: Codes,
    eligible: EligibilityArrays,
    heaps: Longs,
    thresholds: Floats,
) -> None:
    """Push row r of `scores` to `heaps[lists[r]]`, and set `thresholds[r]` to the score that it takes to enter."""
    allowed, seen_indptr, seen_items = eligible
    for row in range(len(lists)):
        user, heap = users[lists[row]], heaps[lists[row]]
        push_items(scores[row], items, False, allowed, seen_items[seen_indptr[user] : seen_indptr[user + 1]], heap)
        thresholds[row] = _unpack_score(heap[0] >> 32)


@kernel
def clear_heap(heap: Longs) -> None:
    for node in range(len(heap)):
        heap[node] = EMPTY_KEY


@kernel
def drain_heap(heap: Longs, items: Codes, scores: Floats) -> None:
    """Write the heap's items and their scores, best first, and leave it empty."""
    for last in range(len(heap) - 1, -1, -1):
        items[last], scores[last] = ITEM_MASK - (heap[0] & ITEM_MASK), _unpack_score(heap[0] >> 32)
        _replace_root(heap[: max(last, 1)], heap[last])
        heap[last] = EMPTY_KEY


@kernel
def drain_heaps(heaps: Longs, items: Codes, scores: Floats) -> None:
    for row in range(len(heaps)):
        drain_heap(heaps[row], items[row], scores[row])


@kernel
def take_eligible(order: Codes, users: Codes, eligible: EligibilityArrays, out: Codes) -> None:
    """Fill each user's row of `out`, which is zero, with the first eligible items of `order`."""
    allowed, seen_indptr, seen_items = eligible
    for row in range(len(users)):
        seen, length = seen_items[seen_indptr[users[row]] : seen_indptr[users[row] + 1]], 0
        for item in order:
            if length == out.shape[1]:
                break
            if allowed[item] and not is_member(seen, item):
                out[row, length] = item
                length += 1
