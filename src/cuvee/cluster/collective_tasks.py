"""The tasks that all partitions of a fitted model run together, exchanging statistics through a communicator."""

from dataclasses import replace
from typing import Any

import polars as pl

from cuvee.cluster.partition_loading import select_local_users
from cuvee.cluster.partition_queries import QueryShard
from cuvee.data.shard import synchronize_shard
from cuvee.models.evaluation.dispatch import run_evaluation
from cuvee.models.evaluation.pointwise import Breakdown, PointwiseEvaluation
from cuvee.models.recommender import similarity
from cuvee.models.recommender.model import Model
from cuvee.models.recommender.recommendation import ListOptions
from cuvee.models.recommender.update import update_model
from cuvee.utils.collectives import Communicator


def update_partition(
    communicator: Communicator, model: Model, shard: QueryShard | None, *, users: Any, **options: Any
) -> Model | None:
    """Return the partition's model after `Model.update`, or None if no partition has changed."""
    local_users = select_local_users(communicator, model.schema, users)
    updated = update_model(model, shard and shard.table, local_users, **options, communicator=communicator)
    return None if updated is model else updated


def find_similar_users(communicator: Communicator, model: Model, _: None, **options: Any) -> pl.DataFrame:
    """Return, on the first partition, the result of `Model.similar` among the users of all partitions."""
    return similarity.find_similar_users(model, **options, communicator=communicator)


def evaluate_partition(
    communicator: Communicator,
    model: Model,
    shard: QueryShard | None,
    *,
    by: Breakdown | None = None,
    has_all_breakdowns: bool = False,
    k: int | None,
    history: Any,
    level: float,
    users: Any,
    **options: Any,
) -> pl.DataFrame | dict[str, pl.DataFrame] | None:
    """Return, on the first partition, the result of `Model.evaluate`, or its tables for every breakdown."""
    if model.data.global_counts is not None:  # Otherwise this is a copy of a whole model.
        model = replace(model, data=synchronize_shard(model.data, communicator))
    list_options = ListOptions(k=k or 10, **options)
    test = shard and shard.table
    evaluation = run_evaluation(model, test, list_options, k is not None, history, level, users, communicator)
    if communicator.partition_index > 0 and isinstance(evaluation, PointwiseEvaluation):
        return None  # The first partition has gathered these rows.
    return evaluation.build_tables() if has_all_breakdowns else evaluation.build_table(by)
