"""Folds for implicit feedback: each validation user's candidates, labeled by the user's held-out events."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cuvee.arrays import Codes, Longs, as_codes, as_floats
from cuvee.blending.out_of_fold import HeldOut
from cuvee.blending.segments import assign_list_segments
from cuvee.blending.target_transform import TargetTransform
from cuvee.data.dataset import ITEM, UNKNOWN, USER, Dataset, Queries
from cuvee.data.sparse import Sparse
from cuvee.protocols import Eligibility, FittedPredictor, Predictor, SupportsVectors
from cuvee.retrieval.candidates import choose_retrievers, get_candidate_depth, mask_duplicates, retrieve_candidates
from cuvee.retrieval.top_k import find_top_items
from cuvee.retrieval.tuning import SupportsTuning, ValidationSplit
from cuvee.training.folds.base import FoldStrategy, ValidationRows
from cuvee.training.folds.list_holdouts import MAX_COLD_LISTS, Holdout, hold_out_future, hold_out_pairs, hold_out_tails
from cuvee.utils.parallel import parallel_map, split_range
from cuvee.utils.progress import log_info

_MIN_REPEAT_FRACTION = 0.01
"""With fewer repeats among the held-out events, lists with and without seen items share their weights."""
_REPEAT_LIST_FRACTION = 0.6
"""With repeats there are twice as many kinds of list, so each kind gets fewer lists."""
_MAX_QUERIES_PER_LIST = 6
_EXTRA_CANDIDATE_COUNT = 4
"""Random items, so that the blend sees poor candidates too, and as many cold-start items."""
_MAX_FOLD_COUNT, _MAX_BATCH_COUNT = 16, 5
_LISTS_PER_BATCH = 256


@dataclass(frozen=True)
class ListFold:
    holdout: Holdout
    max_list_count: int
    index: int
    seed: int
    fold_count: int = 1
    """The folds share `max_list_count`, except for the next-event lists, which one fold has alone."""

    def select_training_rows(self, data: Dataset) -> Dataset:
        return data.select_training_rows(~self.holdout.is_hidden)

    def build_validation_rows(
        self, data: Dataset, train: Dataset, predictors: Sequence[FittedPredictor]
    ) -> list[ValidationRows]:
        is_cold = train.counts[USER][data.codes[USER]] == 0
        cold_events = data.take(self.holdout.is_in_period & is_cold & data.is_target_row)
        batches = [(cold_events, data.is_time_ordinal, False, MAX_COLD_LISTS)]
        for is_next_event, is_relevant in enumerate(self.holdout[1:]):
            if is_relevant is None:
                continue
            events = data.take(is_relevant & ~is_cold & data.is_target_row)
            is_repeat = train.seen_pairs.contains(*events.codes[:2])
            counts = train.communicator.all_reduce_sum("repeat count", np.array([is_repeat.sum(), len(events)]))
            has_repeats = counts[0] >= max(_MIN_REPEAT_FRACTION * counts[1], 1)
            list_count = self.max_list_count // (1 if is_next_event else self.fold_count)
            list_count = round(list_count * (_REPEAT_LIST_FRACTION if has_repeats else 1))
            batches.append((events.take(~is_repeat), bool(is_next_event), False, list_count))
            if has_repeats:
                batches.append((events, bool(is_next_event), True, list_count))
        return [self._label_candidates(train, predictors, *batch, number) for number, batch in enumerate(batches)]

    def _label_candidates(
        self,
        train: Dataset,
        predictors: Sequence[FittedPredictor],
        events: Dataset,
        is_next_event: bool,
        include_seen: bool,
        max_count: int,
        number: int,
    ) -> ValidationRows:
        random, communicator = np.random.default_rng([self.seed, number]), train.communicator
        users, first_rows = np.unique(events.codes[USER], return_index=True)
        # A list is asked in the context of its user's first held-out event.
        event_lists = np.searchsorted(users, events.codes[USER])
        is_in_context = np.ones(len(events), np.bool_)
        for contexts in events.codes[ITEM + 1 :]:
            is_in_context &= contexts == contexts[first_rows][event_lists]
        relevant = Sparse.from_pairs(
            events.codes[USER][is_in_context], events.codes[ITEM][is_in_context], train.sizes[:2]
        )
        codes = tuple(codes[first_rows] for codes in events.codes)
        queries = Queries(codes=codes, is_next_event=is_next_event, include_seen=include_seen)
        list_count = max(1, max_count // communicator.partition_count)
        lists, items = _sample_lists(train, predictors, queries, relevant, list_count, random)

        keep_mask = ~train.get_excluded_pairs(include_seen).contains(users[lists], items)
        pairs = queries.take(lists[keep_mask], items[keep_mask])
        lists = lists[keep_mask] * communicator.partition_count + communicator.partition_index
        groups = as_codes((lists * _MAX_BATCH_COUNT + number) * _MAX_FOLD_COUNT + self.index)
        target = as_floats(relevant.contains(*pairs.codes[:2]))
        return ValidationRows(pairs, target, assign_list_segments(train, pairs), np.full_like(groups, -1), groups)


def _sample_lists(
    train: Dataset,
    predictors: Sequence[FittedPredictor],
    queries: Queries,
    relevant: Sparse,
    list_count: int,
    random: np.random.Generator,
) -> tuple[Longs, Codes]:
    """Return the query and the item of each candidate in about `list_count` lists that have a relevant candidate.

    The other lists say nothing about the order, so where hits are rare, more queries are drawn.
    """
    remaining = random.permutation(len(queries))[: _MAX_QUERIES_PER_LIST * list_count]
    all_lists, all_items, missing_count = [np.zeros(0, np.int64)], [np.zeros(0, np.int32)], list_count
    while len(remaining) and missing_count > list_count // 10:
        selected, remaining = np.sort(remaining[:missing_count]), remaining[missing_count:]
        candidates = _list_candidates(train, predictors, queries.take(selected), random)
        rows, items = np.nonzero(candidates)[0], candidates[candidates != UNKNOWN]
        has_positive = np.bincount(rows, relevant.contains(queries.codes[USER][selected[rows]], items)) > 0
        all_lists.append(selected[rows[has_positive[rows]]])
        all_items.append(items[has_positive[rows]])
        missing_count -= int(has_positive.sum())
    lists = np.concatenate(all_lists)
    order = np.argsort(lists, kind="stable")
    return lists[order], np.concatenate(all_items)[order]


def _list_candidates(
    train: Dataset, predictors: Sequence[FittedPredictor], queries: Queries, random: np.random.Generator
) -> Codes:
    eligible = Eligibility.from_dataset(train, queries.include_seen)
    random_items = random.integers(train.sizes[ITEM], size=(len(queries), _EXTRA_CANDIDATE_COUNT), dtype=np.int32)
    cold_items = eligible._replace(allowed=eligible.allowed & (train.counts[ITEM] == 0))
    feature_users = [
        predictor for predictor in predictors if isinstance(predictor, SupportsVectors) and train.modes[ITEM].features
    ]

    retrievers = choose_retrievers(predictors)

    def retrieve_batch(batch: slice) -> Codes:
        selected = queries.take(batch)
        candidates = [random_items[batch], retrieve_candidates(retrievers, selected, get_candidate_depth(10), eligible)]
        candidates += [
            find_top_items(predictor, selected, _EXTRA_CANDIDATE_COUNT, cold_items) for predictor in feature_users[:1]
        ]
        return mask_duplicates(np.hstack(candidates))

    return np.vstack(parallel_map(retrieve_batch, split_range(len(queries), _LISTS_PER_BATCH)))


@dataclass(frozen=True)
class ListFolds(FoldStrategy):
    max_list_count: int = 5000
    """The validation lists of each kind."""
    is_for_choices: bool = False
    """Whether these are a ratings model's lists, whose one fold also holds out the latest rows of earlier users."""

    def split(self, data: Dataset, fold_count: int, seed: int) -> list[ListFold]:
        random = np.random.default_rng(seed)
        if data.time is None:
            holdouts = hold_out_pairs(data, fold_count, random)
        elif self.is_for_choices:
            holdouts = [hold_out_tails(data, self.max_list_count, random)]
        else:
            holdouts = hold_out_future(data, fold_count, self.max_list_count, random)
        folds = []
        for index, holdout in enumerate(holdouts):
            hidden_count = data.communicator.all_reduce_sum("held-out row count", np.count_nonzero(holdout.is_hidden))
            if 0 < hidden_count < data.total_row_count:
                folds.append(ListFold(holdout, self.max_list_count, index, seed + index, len(holdouts)))
        return folds

    def tune(self, predictors: tuple[Predictor, ...], data: Dataset, seed: int) -> tuple[Predictor, ...]:
        split = ValidationSplit(data, seed)
        tuned = data.communicator.map_in_order(
            lambda predictor: predictor.tune(split) if isinstance(predictor, SupportsTuning) else predictor, predictors
        )
        if changed := [repr(new) for old, new in zip(predictors, tuned, strict=True) if repr(new) != repr(old)]:
            log_info(f"Tuned {', '.join(changed)}.")
        return tuple(tuned)

    def fit_transform(self, data: Dataset, table: HeldOut | None) -> TargetTransform:
        return TargetTransform.from_targets(data) if table is None else TargetTransform.from_scores(table.values)
