"""`fit_ranking`: learning to order each query's items from graded relevance."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Unpack

import numpy as np

from cuvee.arrays import as_floats
from cuvee.blending.combiners.base import Combiner
from cuvee.blending.combiners.feature_weighted import FeatureWeighted
from cuvee.data.dataset import ITEM, USER, Dataset, Mode
from cuvee.data.io import Source, Table
from cuvee.data.io.conversion import get_table_library
from cuvee.data.schema.entities import EncodingOptions, EntityEncoder, InputEncoder, find_static_columns
from cuvee.errors import DataError, SettingError
from cuvee.models.learning_to_rank import RankingModel
from cuvee.models.tables import read_targets
from cuvee.options import CommonOptions, Effort, format_option
from cuvee.pipelines.options import FitOptions, Kernels
from cuvee.predictors.factorization.predictor import Factorization
from cuvee.predictors.factorization.sgd import SGD
from cuvee.predictors.fields.listwise import RankingBoosting
from cuvee.predictors.group_mean import GroupMean
from cuvee.protocols import Predictor
from cuvee.training.folds.queries import QueryFolds
from cuvee.training.plan import Plan
from cuvee.training.trainer import train
from cuvee.utils.entry_points import entry_point

_LISTWISE_LOSS = "ranking"
_ROWS_FOR_ONE_FOLD = 60_000
_MAX_FOLD_COUNT = 3


@entry_point()
def fit_ranking(
    table: Source,
    *,
    query: str = "query",
    item: str | None = None,
    target: str = "relevance",
    queries: Source = None,
    items: Source = None,
    loss: str = _LISTWISE_LOSS,
    rank: int | None = None,
    effort: Effort = "standard",
    kernels: Kernels = (),
    predictors: Sequence[Predictor] | None = None,
    combiner: Combiner | str | None = None,
    types: Mapping[str, str] | None = None,
    seed: int = 0,
    **options: Unpack[CommonOptions],
) -> RankingModel:
    """Learn to order each query's items from their graded relevance.

    Parameters
    ----------
    table
        A row for each judged pair of a query and an item. A column that has no role is a feature: of the query or of
        the item if it is constant within each one, and otherwise of the pair.
    query, item, target
        The columns of the query's ID, the item's ID and the relevance. Without `item`, items have only features.
    queries, items
        Tables of features, by ID.
    loss
        The factorization's loss. With "ranking", the trees and the blend are fitted to the order within each query
        too. With any other, they estimate the relevance.
    rank
        The dimension of the factorization's vectors.
    effort
        "quick" fits the factorization alone, "standard" blends it with boosted trees, and "best" adds a second
        factorization under the squared loss and trains the trees on more rows.
    kernels
        Kernel approximations to apply to the features.
    predictors, combiner
        Replacements for those that `effort` chooses.
    types
        The type of any feature column, by name.
    seed
        The same table and seed give the same model at any number of threads.

    Returns
    -------
    RankingModel

    Raises
    ------
    SettingError
        If an option is invalid.
    DataError
        If a column is missing or cannot be read, or if the items have neither IDs nor features.
    """
    fit_options = FitOptions.from_keywords(kernels, predictors, combiner, types, seed)
    encoding, factorization = fit_options.encoding, Factorization(rank=rank, solver=SGD(loss=loss))
    if items is not None and not item:
        raise SettingError(f"{format_option('items')} requires {format_option('item')}, the column of the items' IDs.")
    rows, (query_table, item_table) = fit_options.open_tables(table, queries, items)
    query, target = rows.require_column(query, "the query"), rows.require_column(target, "the relevance")
    item = item and rows.require_column(item, "the item")
    used_columns = [column for column in (query, item, target) if column]
    if len(set(used_columns)) < len(used_columns):
        raise SettingError(f"query, item and target must be different columns, got {used_columns}.")
    relevance = read_targets(rows, target, encoding.parse_options)

    entity_encoders, modes, codes = {}, [], []
    for name, column, feature_table in (("query", query, query_table), ("item", item, item_table)):
        if column:
            static_columns = find_static_columns(rows, column, used_columns)
            used_columns += static_columns
            entity_encoders[name], mode, mode_codes = EntityEncoder.fit(
                rows, column, name, feature_table, encoding, static_columns
            )
            modes.append(mode)
            codes.append(mode_codes)
    pair_encoder, pair_mode = _encode_pairs(rows, used_columns, encoding)
    if pair_mode:
        modes.append(pair_mode)
        codes.append(np.arange(1, rows.row_count + 1, dtype=np.int32))
    elif not item:
        raise DataError(
            f"The items of {rows.name} have no features. Name the column of their IDs with {format_option('item')}."
        )
    data = Dataset(modes=tuple(modes), codes=tuple(codes), target=as_floats(relevance)).take(~np.isnan(relevance))

    is_listwise = loss == _LISTWISE_LOSS
    plan = _plan_ranking(data, effort, factorization, is_listwise).with_overrides(fit_options.overrides)
    if item:
        plan = replace(plan, predictors=(*plan.predictors, GroupMean(name="item mean", mode=ITEM)))
    ensemble = train(data, plan, QueryFolds(is_listwise), seed, compact=True)
    return RankingModel(
        queries=entity_encoders["query"],
        items=entity_encoders.get("item"),
        pairs=pair_encoder if pair_mode else None,
        target=target,
        parse_options=encoding.parse_options,
        predictors=ensemble.predictors,
        blend=None if ensemble.out_of_fold is None else ensemble.blend,
        has_rows=data.counts[USER] > 0,
        library=get_table_library(table),
    )


def _encode_pairs(rows: Table, used_columns: list[str], encoding: EncodingOptions) -> tuple[InputEncoder, Mode | None]:
    """Return the encoder of the remaining columns, and a mode with an entity for each row if they give features."""
    encoder, features = InputEncoder.fit(
        Table(rows.frame.drop(used_columns), rows.name, types=rows.types), encoding, "pair"
    )
    if features is None:
        return encoder, None
    return encoder, Mode(name="pair", size=rows.row_count + 1, features=features, has_ids=False)


def _plan_ranking(data: Dataset, effort: Effort, factorization: Factorization, is_listwise: bool) -> Plan:
    fold_count = min(_MAX_FOLD_COUNT, math.ceil(_ROWS_FOR_ONE_FOLD / len(data)))
    if effort == "quick":
        return Plan(predictors=(factorization,), combiner=None, fold_count=fold_count)
    trees = RankingBoosting(is_listwise=is_listwise)
    if effort == "standard":
        return Plan(predictors=(factorization, trees), combiner=FeatureWeighted(), fold_count=fold_count)
    pointwise = [replace(factorization, solver=SGD(loss="squared"))] if is_listwise else []
    predictors: tuple[Predictor, ...] = factorization, replace(trees, max_rows=4 * trees.max_rows), *pointwise
    return Plan(predictors=predictors, combiner=FeatureWeighted(), fold_count=_MAX_FOLD_COUNT)
