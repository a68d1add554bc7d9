"""Denied pairs, and caps on groups of items. In every list, the code 0 is a gap."""

from cuvee.arrays import Codes, Floats, Longs, Mask
from cuvee.kernels.indexing import is_member
from cuvee.kernels.jit import inline, kernel
from cuvee.kernels.top_k import clear_heap, drain_heap, push_items

type Groups = tuple[Longs, Codes, Codes]
"""`indptr`, `indices` and `counts`. Item i is in the groups `indices[indptr[i]:indptr[i + 1]]`.

`counts` has an entry for each group, and is zero on entry and on return. If it is empty, no item is in a group.
"""


@kernel
def find_capped_positions(items: Codes, groups: Groups, caps: Codes, positions: Codes) -> int:
    """Write the positions of the first `items` that exceed no group's cap, as many as fit, and return their number."""
    indptr, indices, counts = groups
    length = 0
    for position in range(len(items)):
        if length == len(positions):
            break
        item_groups = indices[indptr[items[position]] : indptr[items[position] + 1]] if len(counts) else indices
        is_kept = items[position] != 0
        for group in item_groups:
            is_kept &= counts[group] < caps[group]
        for group in item_groups:
            counts[group] += is_kept
        positions[length] = position
        length += is_kept
    if len(counts):
        for position in positions[:length]:
            for group in indices[indptr[items[position]] : indptr[items[position] + 1]]:
                counts[group] = 0
    return length


@inline
def _copy_capped(items: Codes, groups: Groups, caps: Codes, out: Codes) -> int:
    length = find_capped_positions(items, groups, caps, out)
    for index in range(len(out)):
        out[index] = items[out[index]] if index < length else 0
    return length


@kernel
def apply_group_caps(lists: Codes, groups: Groups, caps: Codes, positions: Codes, out: Codes) -> None:
    """Copy to `out`, which is zero, the first `len(positions)` items of each of `lists` that exceed no cap."""
    for row in range(len(lists)):
        for position in positions[: find_capped_positions(lists[row], groups, caps, positions)]:
            out[row, position] = lists[row, position]


@kernel
def filter_candidates(
    lists: Codes,
    rows: Codes,
    denied_indptr: Longs,
    denied_items: Codes,
    groups: Groups,
    caps: Codes,
    count: int,
    min_count: int,
    out: Codes,
    is_short: Mask,
) -> None:
    """Remove the denied items of `rows[i]` from `lists[i]`, and fill `out[rows[i]]` with two selections from the rest.

    Its first `count` columns obey `caps[1]`, and the others `caps[0]`. `is_short[i]` is set if a longer list would be
    needed to have `min_count` of the first and all of the others.
    """
    for index in range(len(lists)):
        items, row = lists[index], rows[index]
        is_exhausted, denied = items[-1] == 0, denied_items[denied_indptr[row] : denied_indptr[row + 1]]
        for position in range(len(items) if len(denied) else 0):
            items[position] *= not is_member(denied, items[position])
        candidate_count = _copy_capped(items, groups, caps[1], out[row, :count])
        capped_count = _copy_capped(items, groups, caps[0], out[row, count:])
        is_short[index] = not is_exhausted and (candidate_count < min_count or count + capped_count < out.shape[1])


@kernel
def select_best_candidates(
    rows: Longs,
    items: Codes,
    scores: Floats,
    allowed: Mask,
    groups: Groups,
    caps: Codes,
    buffers: tuple[Longs, Codes, Floats],
    out_items: Codes,
    out_scores: Floats,
) -> None:
    """Write each list's best candidates that exceed no cap. Candidate i is in the list `rows[i]`, and `rows` ascends.

    `buffers` are a heap, as long as the caps may have to look, and room for its items and scores.
    """
    heap, sorted_items, sorted_scores = buffers
    clear_heap(heap)
    start = 0
    for row in range(len(out_items)):
        stop = start
        while stop < len(rows) and rows[stop] == row:
            stop += 1
        depth = min(len(heap), stop - start)
        if depth:
            push_items(scores[start:stop], items[start:stop], False, allowed, items[:0], heap[:depth])
            drain_heap(heap[:depth], sorted_items, sorted_scores)
        length = find_capped_positions(sorted_items[:depth], groups, caps, out_items[row])
        for index in range(out_items.shape[1]):
            position = out_items[row, index]
            out_items[row, index] = sorted_items[position] if index < length else 0
            out_scores[row, index] = sorted_scores[position] if index < length else 0
        start = stop
