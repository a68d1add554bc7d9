"""The quality of a model's lists: beside each of its predictors, and beside the simple baselines."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl

from cuvee.arrays import Codes, Doubles, as_codes, sort_unique
from cuvee.blending.blend import Blend
from cuvee.data.dataset import ITEM, UNKNOWN, USER, Dataset
from cuvee.data.io import Source, open_table
from cuvee.data.schema import find_training_rows
from cuvee.data.sparse import Sparse
from cuvee.errors import NoTestRowsError, SettingError
from cuvee.metrics.ranking import compute_catalog_metrics, score_lists
from cuvee.metrics.significance import compute_mean_difference
from cuvee.models.evaluation.baselines import ListBaseline, build_baselines
from cuvee.models.evaluation.list_auc import compute_list_aucs
from cuvee.models.evaluation.pointwise import ACTIVITY_LABELS, check_new_rows
from cuvee.models.recommender.catalog import Catalog
from cuvee.models.recommender.ranking import Ranker
from cuvee.models.recommender.recommendation import ListOptions, build_list_queries, check_has_ids, select_scorer
from cuvee.models.recommender.rules import Rules
from cuvee.models.recommender.state import ModelState
from cuvee.options import format_option
from cuvee.protocols import FittedPredictor
from cuvee.retrieval.candidates import select_retrievers
from cuvee.retrieval.heaps import TopK
from cuvee.retrieval.top_k import find_top_items
from cuvee.training.model_selection import GLOBAL_BLEND, LOCAL_BLEND
from cuvee.utils.collectives import LOCAL_COMMUNICATOR, Communicator
from cuvee.utils.progress import log_info, track_progress


@dataclass(frozen=True)
class ListEvaluation:
    """A model's lists for the users of some test rows, from which several tables can be built.

    If the users are divided among partitions, the methods are collective, and their metrics cover all partitions.
    """

    model: ModelState
    trained: ModelState
    """`model` before any fold-in."""
    ranker: Ranker
    relevant: Sparse
    """By the model's users. An item that it cannot list has a code beyond its catalog, and counts as a miss."""
    unscored_count: int
    cutoff: int
    communicator: Communicator

    @classmethod
    def from_test(
        cls,
        model: ModelState,
        trained: ModelState,
        test: Source,
        options: ListOptions,
        users: Source = None,
        communicator: Communicator = LOCAL_COMMUNICATOR,
    ) -> Self:
        """Evaluate on the table `test`, for `model`, which is `trained` with any history folded in."""
        table = open_table(test)
        observations = model.schema.encode_observations(
            table, users=users, allows_empty=communicator.partition_count > 1
        )
        frame, roles = observations.frame, model.schema.roles.match_table(table)
        catalog = Catalog.build(model.schema, options.items)
        user_codes = observations.queries.codes[USER]
        if roles.user:
            user_codes = model.schema.get_vocabulary(USER).extend_and_encode(frame[roles.user])[1]
        item_codes = catalog.vocabulary.extend_and_encode(frame[str(roles.item)])[1]
        rows = Dataset(
            modes=(),
            codes=(user_codes, item_codes),
            target=observations.target,
            weight=observations.weight,
            event=observations.event,
            is_target_event=model.data.is_target_event,
        )
        is_new = ~find_training_rows(observations, model.data)
        check_new_rows(is_new, communicator)
        return cls.from_rows(model, trained, rows.take(is_new), options, catalog, communicator)

    @classmethod
    def from_rows(
        cls,
        model: ModelState,
        trained: ModelState,
        rows: Dataset,
        options: ListOptions,
        catalog: Catalog | None = None,
        communicator: Communicator = LOCAL_COMMUNICATOR,
    ) -> Self:
        """Evaluate on encoded `rows`, in which unknown users and items may have codes beyond the model's."""
        check_has_ids(model, "An evaluation of lists", ITEM)
        catalog, (users, items) = catalog or Catalog.build(model.schema), rows.codes[:2]
        known_users = as_codes(users * (users < model.data.sizes[USER]))
        is_relevant = model.find_relevant_rows(rows) & (model.data.counts[USER][known_users] > 0) & (items != UNKNOWN)
        is_excluded = is_relevant & model.data.get_excluded_pairs(options.include_seen).contains(known_users, items)
        advice = f"To count items that their user already has, give {format_option('include_seen', True)}."
        shape = model.data.sizes[USER], max(catalog.size, int(items.max(initial=0)) + 1)
        relevant = Sparse.from_pairs(known_users[is_relevant & ~is_excluded], items[is_relevant & ~is_excluded], shape)
        scored_users = as_codes(np.flatnonzero(np.diff(relevant.indptr)))
        unscored_count = len(sort_unique(users[users != UNKNOWN])) - len(scored_users)
        local_counts = np.array([len(scored_users), unscored_count, is_relevant.sum(), is_excluded.sum()])
        scored_count, unscored_count, relevant_count, excluded_count = communicator.all_reduce_sum(
            "test counts", local_counts
        ).tolist()
        has_repeats = excluded_count > 0 and not options.include_seen
        if not scored_count:
            message = "No user in the test rows is both known to the model and has a relevant, eligible item."
            raise NoTestRowsError(f"{message} {advice}" if has_repeats else message)
        if has_repeats:
            log_info(f"Left out {excluded_count:,} repeats among {relevant_count:,} relevant rows. {advice}")
        queries = build_list_queries(model, scored_users, options, is_folded_in=model is not trained)
        rules = Rules(np.arange(catalog.size) != UNKNOWN)
        ranker = Ranker(select_scorer(model, options.rank_by), queries, min(options.k, catalog.size), catalog, rules)
        return cls(model, trained, ranker, relevant, unscored_count, options.k, communicator)

    @property
    def users(self) -> Codes:
        return self.ranker.queries.codes[USER]

    @cached_property
    def lists(self) -> TopK:
        """The model's lists."""
        return self.ranker.rank_all()[0]

    @cached_property
    def user_count(self) -> int:
        """The number of scored users in all partitions."""
        return int(self.communicator.all_reduce_sum("scored user count", len(self.users)))

    @cached_property
    def baselines(self) -> list[ListBaseline]:
        data = self.trained.data
        histories = self.model.list_scorer.data
        return build_baselines(data, histories, self.trained.find_relevant_rows(data), self.ranker.queries.include_seen)

    @property
    def model_name(self) -> str:
        """The name of the model's row."""
        return LOCAL_BLEND if self.ranker.scorer.ensemble.has_fitted_blend else "model"

    def build_tables(self) -> dict[str, pl.DataFrame]:
        """Return every breakdown by title."""
        return {"predictors": self.build_table(), "by user activity": self.build_table("user")}

    def build_table(self, by: str | None = None) -> pl.DataFrame:
        """Return the metrics of each predictor, baseline and blend or, with `by`, of each quintile of the users."""
        if by == "user":
            return self._build_activity_table()
        if by is not None:
            raise SettingError(f"{format_option('by')} must be 'user' for lists, got {by!r}.")
        ensemble, predictors = self.ranker.scorer.ensemble, dict[str, FittedPredictor]()
        baselines = {baseline.name: baseline for baseline in self.baselines}
        for predictor in select_retrievers(ensemble.predictors):
            name = predictor.estimate(self.ranker.scorer.data.queries.take(slice(1))).get_main()[0]
            if name not in baselines:
                number = sum(other.rstrip(" 0123456789") == name for other in predictors)
                predictors[f"{name} {number + 1}" if number else name] = predictor
        blends = {GLOBAL_BLEND: ensemble.blend.with_global_weights()} if ensemble.has_fitted_blend else {}
        rows = self.score_methods({**predictors, **baselines}, blends | {self.model_name: ensemble.blend})
        return self.tabulate_rows("predictor", rows)

    def tabulate_rows(self, label: str, rows: dict[str, dict[str, Any]]) -> pl.DataFrame:
        """Return the named `rows` of metrics as a table, with the numbers of scored and unscored users."""
        table = pl.DataFrame([{label: name, **metrics} for name, metrics in rows.items()])
        return table.with_columns(users=self.user_count, unscored=self.unscored_count)

    def score_methods(
        self, predictors: Mapping[str, FittedPredictor], blends: Mapping[str, Blend]
    ) -> dict[str, dict[str, Any]]:
        """Return the metrics of each of `predictors` alone, and of each of `blends` in place of the model's.

        `difference` is the model's NDCG less the method's.
        """
        ranker, data = self.ranker, self.trained.data
        # All blends share one pass over the candidates, which also gives the model's own lists.
        others = [blend for blend in blends.values() if blend is not ranker.scorer.ensemble.blend]
        if others:
            vars(self)["lists"], *other_lists = ranker.rank_all([ranker.scorer.ensemble.blend, *others])
        lists = [
            find_top_items(predictor, ranker.queries, ranker.k, ranker.eligibility)
            if len(self.users)
            else self.lists.items
            for predictor in track_progress(predictors.values(), "Evaluating")
        ]
        lists += [
            (other_lists[others.index(blend)] if blend in others else self.lists).items for blend in blends.values()
        ]
        aucs = compute_list_aucs(ranker, self.relevant, [*predictors.values()], [*blends.values()], self.communicator)
        model_ndcg = self._score_users(self.lists.items)["ndcg"]
        local_counts = np.bincount(data.pairs.indices, minlength=ranker.catalog.size)
        user_counts = data.communicator.all_reduce_sum("item user counts", local_counts)
        user_count = data.communicator.all_reduce_sum("active user count", np.count_nonzero(data.counts[USER]))
        rows = {}
        for name, items, auc in zip([*predictors, *blends], lists, aucs, strict=True):
            by_user = self._score_users(items)
            listed_items = self.communicator.all_concatenate("lists", items.ravel())
            rows[name] = {
                **{metric: float(values.mean()) for metric, values in by_user.items()},
                "auc": auc,
                **compute_catalog_metrics(listed_items, user_counts, user_count),
                **compute_mean_difference(model_ndcg - by_user["ndcg"])._asdict(),
            }
        return rows

    def _score_users(self, items: Codes) -> dict[str, Doubles]:
        local_metrics = score_lists(items, self.users, self.relevant, self.cutoff)
        return {name: self.communicator.all_concatenate(name, values) for name, values in local_metrics.items()}

    def _build_activity_table(self) -> pl.DataFrame:
        counts = self.communicator.all_concatenate("user activity", self.model.data.counts[USER][self.users])
        quintiles = np.searchsorted(np.quantile(counts, np.arange(1, 5) / 5, method="inverted_cdf"), counts)
        by_user = pl.DataFrame({"users": quintiles, **self._score_users(self.lists.items)})
        table = by_user.group_by("users").agg(pl.len().alias("lists"), pl.all().mean()).sort("users")
        return table.with_columns(users=pl.Series(ACTIVITY_LABELS[1:]).gather(table["users"]))
