"""Top-k selection with heaps. Higher scores come first, and among equal scores the lower code."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from cuvee.arrays import Codes, Floats, Longs
from cuvee.kernels.top_k import EMPTY_KEY, drain_heaps, push_rows
from cuvee.protocols import Eligibility


class TopK(NamedTuple):
    """A row for each query, best first, padded with `UNKNOWN` where too few items are eligible."""

    items: Codes
    scores: Floats

    @classmethod
    def allocate(cls, list_count: int, length: int) -> Self:
        """Return lists that a kernel has yet to fill."""
        return cls(np.empty((list_count, length), np.int32), np.empty((list_count, length), np.float32))

    @classmethod
    def from_heaps(cls, heaps: Longs) -> Self:
        """Return the contents of `heaps`, which are left empty."""
        lists = cls.allocate(*heaps.shape)
        drain_heaps(heaps, *lists)
        return lists

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        return batches[0] if len(batches) == 1 else cls(*map(np.concatenate, zip(*batches, strict=True)))


def create_heaps(list_count: int, length: int) -> Longs:
    """Return `list_count` empty heaps of `length` keys."""
    heaps = np.empty((list_count, length), np.int64)
    heaps.fill(EMPTY_KEY)
    return heaps


def push_scores(
    scores: Floats, items: Codes, lists: Longs, users: Codes, eligible: Eligibility, heaps: Longs
) -> Floats:
    """Push row r of `scores`, over `items`, to `heaps[lists[r]]`. Return the score that it now takes to enter each."""
    thresholds = np.empty(len(lists), np.float32)
    push_rows(scores, items, lists, users, eligible.arrays, heaps, thresholds)
    return thresholds
