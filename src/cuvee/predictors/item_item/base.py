"""The fitted form that all item-item methods share: a sparse table, read through profiles of a user's events."""

from abc import ABC, abstractmethod
from dataclasses import fields, replace
from typing import ClassVar, Self

import numpy as np

from cuvee.arrays import Codes, Floats
from cuvee.data.dataset import ITEM, UNKNOWN, USER, Dataset, Queries
from cuvee.data.feedback import IMPLICIT_FEEDBACK
from cuvee.data.sparse import Sparse, build_indptr, expand_indptr
from cuvee.kernels.sparse_matmul import allocate_second_hop, compute_product_entries
from cuvee.predictors.sequences import Profile, Sequences
from cuvee.protocols import Eligibility, Estimates, check_feedback
from cuvee.retrieval.top_k import find_top_products, get_workspace
from cuvee.retrieval.tuning import ValidationSplit
from cuvee.stored import require, stored
from cuvee.utils.parallel import parallel_map, split_by_work
from cuvee.utils.validation import check_range

_TERMS_PER_BATCH = 2**23

ALL_EVENTS = Profile()
LAST_EVENT = Profile(suffix=", last", decay=0.3, max_length=64)
RECENT_EVENTS = Profile(suffix=", recent", decay=0.75, max_length=64)
DECAYED_EVENTS = Profile(suffix=", decayed", decay=0.98, max_length=200)


class ItemItemMethod(ABC):
    """A way to fill the table. A hyperparameter that is None is chosen on held-out events."""

    name: ClassVar[str]
    supported_feedback: ClassVar = IMPLICIT_FEEDBACK
    candidate_fraction: ClassVar[float] = 0.6
    has_second_hop: ClassVar[bool] = False
    """Whether to also read the table through the best items of the first profile."""

    def __post_init__(self) -> None:
        for name, value in self._get_hyperparameters().items():
            if value is not None:
                check_range(name, value, is_inclusive=True)

    @abstractmethod
    def build_table(self, data: Dataset) -> Sparse:
        """Return the matrix of source items by target items."""

    def list_profiles(self, data: Dataset) -> tuple[Profile, ...]:
        """Return the profiles, the main one first."""
        return (ALL_EVENTS,) if data.time is None else (ALL_EVENTS, RECENT_EVENTS)

    def tune(self, split: ValidationSplit) -> Self:
        return self

    def fit(self, data: Dataset, seed: int) -> ItemItemModel:
        check_feedback(self, data)
        is_open = None in self._get_hyperparameters().values()
        method = self.tune(ValidationSplit(data, seed)) if is_open else self
        return method.build_model(data, method.build_table(data))

    def build_model(self, data: Dataset, table: Sparse) -> ItemItemModel:
        profiles = self.list_profiles(data)
        profiles = replace(profiles[0], suffix=""), *profiles[1:]
        return ItemItemModel(method=self, table=table, sequences=Sequences.from_dataset(data), profiles=profiles)

    def _get_hyperparameters(self) -> dict[str, float | None]:
        return {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]


@stored("cuvee.item_item_model")
class ItemItemModel:
    """score(user, item) = Σ profile[user, source] × table[source, item], for each profile."""

    method: ItemItemMethod
    table: Sparse
    sequences: Sequences
    profiles: tuple[Profile, ...]
    normalizes_scores: bool = True
    """Whether scores are divided by their size for the user, so that one blend serves short and long histories."""

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.sequences.sizes

    @property
    def candidate_fraction(self) -> float:
        return self.method.candidate_fraction if self.normalizes_scores else 1.0

    def estimate(self, queries: Queries) -> Estimates:
        runs, names = queries.user_runs, [self.method.name + profile.suffix for profile in self.profiles]
        has_second_hop = self.method.has_second_hop and self.normalizes_scores
        if has_second_hop:
            names.append(f"{self.method.name}, two hops")
        out = np.empty((len(names) + 1, len(queries)), np.float32)
        compute_product_entries(
            self.sequences.build_profiles(self.profiles, runs.users).arrays,
            runs.rows,
            self.table.arrays,
            queries.codes[ITEM][runs.order],
            self.normalizes_scores,
            get_workspace(self.table.column_count),
            allocate_second_hop(has_second_hop),
            out,
        )
        *scores, log_norms = runs.unsort(out)
        signals = {f"{self.method.name} scale": log_norms} if self.normalizes_scores else {}
        return Estimates(dict(zip(names, scores, strict=True)), signals)

    def find_top_items(self, queries: Queries, count: int, eligible: Eligibility) -> Codes:
        users = queries.codes[USER]
        profiles = self.sequences.build_profiles(self.profiles[:1], users)
        return find_top_products(profiles, users, self.table, count, eligible).items

    def find_contributing_items(self, queries: Queries, count: int) -> tuple[Codes, Floats]:
        """Work in batches, since each query copies its user's whole profile."""
        lengths = np.diff(self.sequences.indptr)[queries.codes[USER]]
        batches = split_by_work(build_indptr(lengths), _TERMS_PER_BATCH) or [slice(0)]
        results = parallel_map(lambda batch: self._find_largest_terms(queries.take(batch), count), batches)
        items, contributions = map(np.concatenate, zip(*results, strict=True))
        return items, contributions

    def fold_in_users(self, history: Dataset) -> Self:
        return replace(self, sequences=Sequences.from_dataset(history, self.sequences))

    def refit(self, data: Dataset, seed: int) -> Self:
        return replace(self, table=self.method.build_table(data), sequences=Sequences.from_dataset(data))

    def _find_largest_terms(self, queries: Queries, count: int) -> tuple[Codes, Floats]:
        profiles = self.sequences.build_profiles(self.profiles[:1], queries.codes[USER]).scipy.copy()
        profiles.sum_duplicates()
        terms = profiles * self.table.transposed.scipy[queries.codes[ITEM]]
        rows = expand_indptr(terms.indptr)
        order, positions = np.lexsort((terms.indices, -terms.data, rows)), np.arange(len(rows)) - terms.indptr[rows]
        keep_mask = (positions < count) & (terms.data[order] > 0)
        items, contributions = (
            np.full((len(queries), count), UNKNOWN, np.int32),
            np.zeros((len(queries), count), np.float32),
        )
        items[rows[keep_mask], positions[keep_mask]] = terms.indices[order[keep_mask]]
        contributions[rows[keep_mask], positions[keep_mask]] = terms.data[order[keep_mask]]
        return items, contributions

    def check(self) -> None:
        require(
            self.sequences.item_count == len(self.table) == self.table.column_count, "ItemItemModel.table and the items"
        )
        require(len(self.profiles) > 0, "ItemItemModel.profiles and the estimates")
