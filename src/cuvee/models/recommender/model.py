"""The model that `cuvee.fit` returns. The work of each method is in a module of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self, Unpack

import polars as pl

from cuvee.blending.combiners import resolve_combiner
from cuvee.blending.combiners.base import Combiner
from cuvee.data.event_values import name_event_types
from cuvee.data.io import Source
from cuvee.data.io.conversion import convert_and_align, convert_to_input_type
from cuvee.data.io.writers import write_table
from cuvee.models.base import BaseModel, model_method, use_polars_results
from cuvee.models.evaluation.combiner_comparison import CombinerChoices, compare_combiners
from cuvee.models.evaluation.dispatch import run_evaluation
from cuvee.models.evaluation.pointwise import Breakdown
from cuvee.models.recommender.audience import recommend_users
from cuvee.models.recommender.explanation import explain_queries
from cuvee.models.recommender.feature_importance import compute_importance
from cuvee.models.recommender.fold_in import encode_queries, fold_in_history
from cuvee.models.recommender.prediction import predict_queries
from cuvee.models.recommender.recommendation import ListOptions, recommend_items
from cuvee.models.recommender.rules import RuleOptions
from cuvee.models.recommender.similarity import find_similar, list_vectors
from cuvee.models.recommender.state import ModelState
from cuvee.models.recommender.summary import render_summary
from cuvee.models.recommender.update import check_update_arguments, update_model
from cuvee.models.tables import join_columns
from cuvee.options import CommonOptions, RunOptions
from cuvee.stored import stored
from cuvee.utils.atomic_write import PathLike, check_output
from cuvee.utils.progress import rewrite_messages

type RankBy = Literal["choice", "rating"]


@stored("cuvee.model")
class Model(ModelState, BaseModel):
    """A model of ratings, clicks or events, from `cuvee.fit` or `cuvee.load`.

    Every method takes `threads` and `quiet`, and those that read tables take the read options. A result has the table
    type of the query. Without a query table it is a Polars table, or a pandas one if the model was fitted on pandas.
    """

    description = "a model of users and items"

    @model_method(solving=False)
    def predict(
        self,
        queries: Source,
        *,
        level: float = 0.8,
        probabilities: bool = False,
        history: Source = None,
        users: Source = None,
        items: Source = None,
        **options: Unpack[CommonOptions],
    ) -> Any:
        """Predict the target of each row.

        Parameters
        ----------
        queries
            A table with the user and item columns, and optionally the time and context columns.
        level
            The coverage of the interval from `lower` to `upper`. It bounds a rating, or the probability of a click.
        probabilities
            Whether to add a column with the probability of each rating on a discrete scale.
        history
            The rows of users to fold in, which replace any stored rows of theirs.
        users, items
            Feature tables for IDs that the model does not have.

        Returns
        -------
        The rows of `queries`, in order, with the columns prediction, std, lower, upper and basis.

        Raises
        ------
        DataError
            If a column is missing or a value cannot be parsed.
        """
        model, frame, encoded = encode_queries(self, queries, history, users, items)
        return convert_and_align(join_columns(frame, predict_queries(model, encoded, level, probabilities)), queries)

    @model_method(solving=False)
    def recommend(
        self,
        users: Any = None,
        k: int = 10,
        *,
        history: Source = None,
        recent: Source = None,
        query_time: Any = None,
        include_seen: bool = False,
        context: Mapping[str, Any] | None = None,
        rank_by: RankBy | None = None,
        allow: Any = None,
        deny: Any = None,
        item_filter: Mapping[str, Any] | None = None,
        max_per: Mapping[str, int] | None = None,
        items: Source = None,
        item_columns: Sequence[str] | None = None,
        because: int = 0,
        original_names: bool = False,
        output: PathLike | None = None,
        **options: Unpack[CommonOptions],
    ) -> Any:
        """List each user's best `k` eligible items. Rules apply before the cut, so lists stay full.

        Parameters
        ----------
        users
            One ID, several, or a table of IDs whose other columns are features of unknown users. Default: every user
            of the model, or of `history` or `recent`. Unknown users get non-personalized recommendations.
        k
            The length of each list.
        history
            Rows that replace the stored rows of their users, who may be new. Without a user column they are one user's.
        recent
            Rows that are added to the stored rows of their users, such as a live basket.
        query_time
            "last_event" predicts each user's next event, as `history` and `recent` do. A timestamp predicts the period
            that follows it. Default: the period that follows the training data.
        include_seen
            Whether the items that a user already has are ranked together with the others.
        context
            A value for each context column.
        rank_by
            For a ratings model, "choice" (the default) ranks by how likely the user is to choose and like an item, and
            "rating" by the expected rating alone.
        allow, deny
            Item IDs for every list, or a table with user and item columns for each user's list. A file is a `Path`.
        item_filter
            For columns of the item table, the values to keep, or bounds as {"min": ..., "max": ...}.
        max_per
            For columns of the item table, the maximum number of items with one value in a list.
        items
            An item table with new items, or with fresh values for `item_filter`, `max_per` and `item_columns`.
        item_columns
            Columns of the item table to add to the result.
        because
            The number of the user's items that raised each score most, to add as the column because.
        original_names
            Whether the user and item columns have the names that they had in the training table.
        output
            A file to which the lists are streamed, in bounded memory.

        Returns
        -------
        A table with the columns user, item, rank, score and basis, or None if `output` is given.

        Raises
        ------
        SettingError
            If an option is invalid, or names a column that the model does not have.
        """
        list_options = ListOptions(
            k=k,
            rules=RuleOptions(allow, deny, item_filter, max_per),
            include_seen=include_seen,
            context=context,
            query_time=query_time,
            rank_by=rank_by,
            items=items,
            item_columns=item_columns,
            because=because,
        )
        tables = (
            self._name_id_columns(table, original_names)
            for table in recommend_items(self, users, history, recent, list_options)
        )
        if output is None:
            return convert_to_input_type(pl.concat(tables), users, history, recent)
        if str(output) != "-":
            rule_tables = [source for rule in (allow, deny) for source in (rule if isinstance(rule, list) else [rule])]
            check_output(output, [users, history, recent, items, *rule_tables])
        write_table(tables, output)
        return None

    @model_method(solving=False)
    def recommend_users(
        self,
        items: Any,
        k: int = 100,
        *,
        query_time: Any = None,
        include_seen: bool = False,
        context: Mapping[str, Any] | None = None,
        rank_by: RankBy | None = None,
        allow: Any = None,
        deny: Any = None,
        item_columns: Sequence[str] | None = None,
        original_names: bool = False,
        **options: Unpack[CommonOptions],
    ) -> Any:
        """List the `k` users who are most likely to choose each item.

        For a blend of lists, the score is the log odds in `recommend` plus log(1 + the user's number of items).

        Parameters
        ----------
        items
            One ID, several, or a table of IDs whose other columns are features of new items.
        k
            The length of each list.
        allow, deny
            User IDs for every list, or a table with user and item columns for each item's list.
        query_time, include_seen, context, rank_by, item_columns, original_names
            As in `recommend`.

        Returns
        -------
        A table with the columns item, user, rank, score and basis.

        Raises
        ------
        SettingError
            If an option is invalid.
        """
        list_options = ListOptions(
            k=k,
            rules=RuleOptions(allow, deny),
            include_seen=include_seen,
            context=context,
            query_time=query_time,
            rank_by=rank_by,
            item_columns=item_columns,
        )
        return convert_to_input_type(
            self._name_id_columns(recommend_users(self, items, list_options), original_names), items
        )

    @model_method(solving=False)
    def similar(
        self,
        ids: Any = None,
        k: int = 10,
        *,
        mode: str = "item",
        basket: bool = False,
        allow: Any = None,
        deny: Any = None,
        item_filter: Mapping[str, Any] | None = None,
        max_per: Mapping[str, int] | None = None,
        items: Source = None,
        item_columns: Sequence[str] | None = None,
        **options: Unpack[CommonOptions],
    ) -> Any:
        """List the `k` items or users whose vectors have the highest cosine with each of `ids`.

        Entities with very few rows only fill a list that would otherwise be short.

        Parameters
        ----------
        ids
            One ID or several. Default: all. An unknown ID gets no list.
        k
            The length of each list.
        mode
            "item", "user" or the name of a context column.
        basket
            Whether to give one list for all of `ids` together.
        allow, deny, item_filter, max_per, items, item_columns
            As in `recommend`, for items.

        Returns
        -------
        A table with the columns item (or the mode's name), similar, rank, score and basis.

        Raises
        ------
        DataError
            If every ID is unknown.
        SettingError
            If the model has no factorization.
        """
        rules = RuleOptions(allow, deny, item_filter, max_per)
        return convert_to_input_type(find_similar(self, ids, k, mode, rules, items, item_columns, basket), ids)

    @model_method(solving=False)
    def vectors(self, mode: str | None = None, *, history: Source = None, **options: Unpack[CommonOptions]) -> Any:
        """Return the factorization's embeddings. `update` keeps their basis.

        Parameters
        ----------
        mode
            "item", "user" or the name of a context column. Default: "item", or "user" with `history`.
        history
            The rows of users to fold in, whose vectors are returned.

        Returns
        -------
        A table with the ID, vector and bias of each entity.

        Raises
        ------
        SettingError
            If the model has no factorization.
        """
        if history is None:
            return list_vectors(self, mode or "item")
        return convert_to_input_type(list_vectors(fold_in_history(self, history), mode or "user"), history)

    @model_method()
    def update(
        self,
        data: Source = None,
        *,
        users: Source = None,
        items: Source = None,
        max_age: Any = None,
        delete_users: Any = None,
        **options: Unpack[CommonOptions],
    ) -> Self:
        """Return a new model with rows added or removed. It keeps the hyperparameters and the blend's weights.

        Parameters
        ----------
        data
            New rows. Rows with times that the model already holds are skipped.
        users, items
            Feature tables with new or changed entities.
        max_age
            A duration such as "365d". Rows that are older than this, counted from the latest row, are dropped.
        delete_users
            User IDs whose IDs, rows, features and vectors are removed.

        Returns
        -------
        The updated model, or this model if nothing changed.

        Raises
        ------
        DataError
            If `data` lacks a column that the training table had, or no row would remain.
        """
        check_update_arguments(data, users, items, max_age, delete_users)
        return update_model(self, data, users, items, max_age, delete_users)

    @model_method()
    def evaluate(
        self,
        test: Source = None,
        *,
        by: Breakdown | None = None,
        k: int | None = None,
        include_seen: bool = False,
        query_time: Any = None,
        rank_by: RankBy | None = None,
        history: Source = None,
        level: float = 0.8,
        users: Source = None,
        items: Source = None,
        **options: Unpack[CommonOptions],
    ) -> Any:
        """Score each predictor, the baselines and the blends. The row "local blend" is the model.

        Parameters
        ----------
        test
            Rows that the model was not trained on; training rows among them are left out. Default: held-out training
            rows, which for lists are the latest if there are times.
        by
            Break the model's metrics down by "user" or "item" activity, by "situation" or by "prediction".
        k
            Evaluate the top-`k` lists. Default: 10 for implicit feedback, and the predictions for ratings and clicks.
        include_seen, query_time, rank_by
            As in `recommend`, for the lists.
        history, level, users, items
            As in `predict`.

        Returns
        -------
        A table of metrics.

        Raises
        ------
        DataError
            If no test row can be scored.
        """
        list_options = ListOptions(
            k=k or 10, include_seen=include_seen, query_time=query_time, rank_by=rank_by, items=items
        )
        return run_evaluation(self, test, list_options, k is not None, history, level, users).build_table(by)

    @model_method()
    def evaluate_all(  # type: ignore[override]
        self,
        test: Source = None,
        *,
        k: int | None = None,
        include_seen: bool = False,
        query_time: Any = None,
        rank_by: RankBy | None = None,
        history: Source = None,
        level: float = 0.8,
        users: Source = None,
        items: Source = None,
        **options: Unpack[CommonOptions],
    ) -> dict[str, pl.DataFrame]:
        """Return `evaluate` with each of its breakdowns, and `importance`, as Polars tables by title."""
        list_options = ListOptions(
            k=k or 10, include_seen=include_seen, query_time=query_time, rank_by=rank_by, items=items
        )
        tables = run_evaluation(self, test, list_options, k is not None, history, level, users).build_tables()
        importance = compute_importance(self)
        return tables | ({"features": importance} if len(importance) else {})

    @model_method(solving=False)
    def explain(
        self,
        queries: Source,
        *,
        because: int = 3,
        short: bool = False,
        history: Source = None,
        users: Source = None,
        items: Source = None,
        **options: Unpack[CommonOptions],
    ) -> Any:
        """Break each prediction down into contributions. No other user's rows are shown.

        Parameters
        ----------
        queries, history, users, items
            As in `predict`.
        because
            The number of the user's most influential ratings to add.
        short
            Whether to give only one row for each predictor, and one for the constant.

        Returns
        -------
        A table with each estimate's weight and contribution. The contributions sum to the prediction or, for clicks
        and events, to its log odds.

        Raises
        ------
        DataError
            If a column is missing or a value cannot be parsed.
        """
        result = explain_queries(*encode_queries(self, queries, history, users, items), because, short)
        return convert_and_align(result, queries)

    @model_method()
    def importance(self, **options: Unpack[RunOptions]) -> Any:
        """Rank the feature columns, contexts and pairs of fields by their fraction of the variance in the scores.

        Returns
        -------
        A table with the columns of, feature and share. IDs account for the rest, so the shares need not sum to 1.
        """
        return compute_importance(self)

    @model_method()
    def compare(self, combiners: CombinerChoices = None, test: Source = None, **options: Unpack[CommonOptions]) -> Any:
        """Score combiners on the out-of-fold table, without fitting any predictor again.

        Parameters
        ----------
        combiners
            Combiners or their names, as a list or by label. Default: all.
        test
            The rows to score on. Default: cross-validation.

        Returns
        -------
        A table of metrics, with a row for `global` and for each combiner.

        Raises
        ------
        SettingError
            If the model has no out-of-fold table.
        """
        return compare_combiners(self, combiners, test)

    @model_method()
    def with_combiner(self, combiner: Combiner | str, **options: Unpack[RunOptions]) -> Self:
        """Return the model with another combiner, fitted on the out-of-fold table.

        Parameters
        ----------
        combiner
            A combiner or its name.

        Raises
        ------
        SettingError
            If the model has no out-of-fold table.
        """
        with rewrite_messages(partial(name_event_types, self.schema.event_names)):
            return replace(self, ensemble=self.ensemble.with_combiner(resolve_combiner(combiner), self.seed))

    def __repr__(self) -> str:
        sizes = "".join(f", {mode.size - 1:,} {mode.name}s" for mode in self.data.modes[:2] if mode.has_ids)
        return f"<cuvee.Model of {self.data.feedback}: {len(self.data):,} rows{sizes}>"

    def _repr_html_(self) -> str:
        with use_polars_results():
            return render_summary(self._prepare_for_saving())

    def _name_id_columns(self, table: pl.DataFrame, original_names: bool) -> pl.DataFrame:
        roles = self.schema.roles
        return table.rename({"user": roles.user or "user", "item": roles.item or "item"}) if original_names else table

    def _get_library(self) -> str:
        return self.schema.library

    def _prepare_for_saving(self) -> Self:
        return replace(self, ensemble=self.ensemble.prepare_for_saving())
