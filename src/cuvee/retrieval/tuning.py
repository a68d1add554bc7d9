"""Choosing hyperparameters by the lists that they give on held-out events."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, Self, runtime_checkable

import numpy as np

from cuvee.arrays import Codes, Mask, as_codes
from cuvee.data.dataset import ITEM, USER, Dataset
from cuvee.data.sparse import Sparse
from cuvee.metrics.ranking import score_lists
from cuvee.protocols import Eligibility, FittedPredictor
from cuvee.retrieval.top_k import build_user_queries, find_top_items
from cuvee.utils.coordinate_search import run_coordinate_search

_MAX_VALIDATION_USERS = 3000
_LIST_LENGTH = 20
"""Longer lists than users ask for make the comparison less noisy."""


@dataclass(frozen=True)
class ValidationSplit:
    """Events to fit on, and the further items that some validation users chose. Both are computed on first use."""

    data: Dataset
    seed: int

    @cached_property
    def train(self) -> Dataset:
        """On a cluster, the first use is a collective operation."""
        return self.data.select_training_rows(~self._is_held_out)

    @cached_property
    def relevant(self) -> Sparse:
        """Users by items: the held-out target events on items that are new to their user."""
        test = self.data.take(self._is_held_out)
        return test.take(test.is_target_row & ~self.train.seen_pairs.contains(test.codes[USER], test.codes[ITEM])).pairs

    @cached_property
    def users(self) -> Codes:
        is_scored = (np.diff(self.relevant.indptr) > 0) & (self.train.counts[USER] > 0)
        users = np.random.default_rng(self.seed).permutation(np.flatnonzero(is_scored))
        return as_codes(np.sort(users[: _MAX_VALIDATION_USERS // self.data.communicator.partition_count]))

    @cached_property
    def _is_held_out(self) -> Mask:
        """The latest tenth of the events, or each user's last if times are no clock, or a random tenth of the pairs."""
        if self.data.time is None:
            return hash_pairs(self.data, self.seed, 10) == 0
        if self.data.is_time_ordinal:
            return self.data.find_last_events()
        return self.data.time > np.nanquantile(self.data.time, 0.9)

    def compute_ndcg(self, predictor: FittedPredictor) -> float:
        """Return the mean NDCG of the lists of `predictor` over the validation users."""
        communicator = self.train.communicator
        if not communicator.all_reduce_sum("validation user count", len(self.users)):
            return 0.0
        queries = build_user_queries(self.users, len(self.train.modes))
        items = find_top_items(predictor, queries, _LIST_LENGTH, Eligibility.from_dataset(self.train))
        ndcg = score_lists(items, self.users, self.relevant, _LIST_LENGTH)["ndcg"]
        return float(communicator.all_concatenate("validation NDCG", ndcg).mean())

    def search_settings(
        self, fit: Callable[..., FittedPredictor], *grids: tuple[Sequence[float], float | None]
    ) -> tuple[float, ...]:
        """Return the arguments of `fit` with the best NDCG. Each of `grids` is (candidates, fixed value or None)."""
        candidates = [grid if fixed is None else [fixed] for grid, fixed in grids]
        return run_coordinate_search(lambda *settings: self.compute_ndcg(fit(*settings)), *candidates)


@runtime_checkable
class SupportsTuning(Protocol):
    """A predictor that can choose its hyperparameters."""

    def tune(self, split: ValidationSplit) -> Self:
        """Return the predictor with no hyperparameter left open."""


def hash_pairs(data: Dataset, seed: int, bucket_count: int) -> Codes:
    """Return a random bucket for each row, the same for all rows of one user and item."""
    random = np.random.default_rng(seed)
    users, items = (random.integers(2**32, size=size, dtype=np.uint32) | 1 for size in data.sizes[:2])
    return as_codes((users[data.codes[USER]] * items[data.codes[ITEM]] >> 12) % bucket_count)
