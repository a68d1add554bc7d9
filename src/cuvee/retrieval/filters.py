"""Rules that differ by user or depend on the rest of a list: denied pairs, and caps on groups of items."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cuvee.arrays import Codes, Floats, Longs, Mask, as_codes
from cuvee.data.dataset import UNKNOWN
from cuvee.data.sparse import Sparse
from cuvee.kernels import list_rules
from cuvee.retrieval.heaps import TopK

_CANDIDATES_PER_SLOT, _EXTRA_CANDIDATES = 2, 8
"""A group with a cap of c keeps 2c + 8 candidates of each predictor, since the blend may order them differently."""
_MIN_FILLED_FRACTION = 0.7


@dataclass(frozen=True)
class GroupCaps:
    """The maximum number of items of each group in one list."""

    groups: Sparse
    """Items by groups. An item may be in any number of groups."""
    caps: Codes

    def apply(self, items: Codes, max_length: int) -> Codes:
        """Return `items` with `UNKNOWN` in place of each that exceeds a cap or follows the `max_length`-th kept one."""
        result, positions = np.zeros(items.shape, np.int32), np.empty(max_length, np.int32)
        list_rules.apply_group_caps(as_codes(items), self.build_arrays(), self.caps, positions, result)
        return result

    def count_fillable(self, allowed: Mask, max_length: int) -> int:
        """Return the length, up to `max_length`, of a list of the `allowed` items that obeys the caps."""
        items, positions = as_codes(allowed.nonzero()[0]), np.empty(max_length, np.int32)
        return list_rules.find_capped_positions(items, self.build_arrays(), self.caps, positions)

    def build_arrays(self) -> list_rules.Groups:
        return self.groups.indptr, self.groups.indices, np.zeros(len(self.caps), np.int32)

    @cached_property
    def with_candidate_caps(self) -> Codes:
        """Two rows: the caps, and the wider ones for a predictor's candidates."""
        return as_codes([self.caps, _CANDIDATES_PER_SLOT * self.caps + _EXTRA_CANDIDATES])


_NO_CAPS = GroupCaps(Sparse.empty(0, 0), as_codes([]))


class ListFilter:
    """Both kinds of rule for a batch of lists. `denied` has a row for each list of every batch."""

    def __init__(
        self, batch: slice, denied: Sparse | None, caps: GroupCaps | None, allowed: Mask, list_length: int
    ) -> None:
        denied, first_row = (denied, batch.start) if denied else (Sparse.empty(batch.stop - batch.start, 0), 0)
        self._denied = denied.indptr[first_row : first_row + batch.stop - batch.start + 1], denied.indices
        self._groups, self._caps = (caps or _NO_CAPS).build_arrays(), (caps or _NO_CAPS).with_candidate_caps
        self._depth_factor, self._list_length = 2 if caps else 1, list_length
        self._denied_count = int(np.median(np.diff(self._denied[0]))) if len(denied.indices) else 0
        self.capped_length = caps.count_fillable(allowed, list_length) if caps else 0
        """The length of a whole list that obeys the caps, or 0 if there are none."""

    def get_initial_depth(self, count: int) -> int:
        """Return how many items a search must find for about `count` to pass."""
        return count * self._depth_factor + min(self._denied_count, count // 3)

    def filter_candidates(self, items: Codes, rows: Codes, out: Codes) -> Mask:
        """Write to `out[rows]` the first of `items` that pass, and return which lists need more of them.

        A few groups could fill all the columns, so the last `capped_length` receive a whole list that obeys the caps.
        """
        count, is_short = out.shape[1] - self.capped_length, np.empty(len(rows), np.bool_)
        # These candidates may be the only ones, so they must fill a list.
        min_count = max(math.ceil(_MIN_FILLED_FRACTION * count), min(self.capped_length or self._list_length, count))
        list_rules.filter_candidates(
            items.astype(np.int32, "C"), rows, *self._denied, self._groups, self._caps, count, min_count, out, is_short
        )
        return is_short


def select_best_candidates(
    rows: Longs, items: Codes, scores: Floats, shape: tuple[int, int], allowed: Mask, caps: GroupCaps | None
) -> TopK:
    """Return lists of `shape` with the best `items` that obey `caps`. `rows` ascends, and has the list of each item."""
    depth, caps = len(items) if caps else shape[1], caps or _NO_CAPS
    buffers = np.empty(depth, np.int64), np.empty(depth, np.int32), np.empty(depth, np.float32)
    lists = TopK.allocate(*shape)
    list_rules.select_best_candidates(rows, items, scores, allowed, caps.build_arrays(), caps.caps, buffers, *lists)
    return lists


def compact_lists(items: Codes, length: int) -> Codes:
    """Return the first `length` entries of each row of `items` that are not `UNKNOWN`, padded with `UNKNOWN`."""
    positions = np.cumsum(items != UNKNOWN, axis=1) - 1
    rows, columns = np.nonzero((items != UNKNOWN) & (positions < length))
    result = np.full((len(items), length), UNKNOWN, np.int32)
    result[rows, positions[rows, columns]] = items[rows, columns]
    return result
