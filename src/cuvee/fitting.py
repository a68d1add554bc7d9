"""`fit` and `backtest`, which read a table of users and items and train on this machine or on a cluster."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Unpack, cast

from cuvee.blending.combiners.base import Combiner
from cuvee.data.durations import parse_duration
from cuvee.data.feedback import FeedbackName
from cuvee.data.io import Source
from cuvee.data.io.conversion import convert_to_input_type
from cuvee.data.schema import ColumnChoice, load
from cuvee.errors import SettingError
from cuvee.models.recommender.model import Model
from cuvee.models.recommender.recommendation import ListOptions
from cuvee.options import CommonOptions, Effort, format_option
from cuvee.pipelines.backtest import Backtest
from cuvee.pipelines.recommender import RecommenderPipeline
from cuvee.protocols import Predictor
from cuvee.training.plan import PlanOverrides
from cuvee.utils.entry_points import entry_point


@entry_point()
def fit(
    data: Source,
    *,
    user: ColumnChoice = None,
    item: ColumnChoice = None,
    target: ColumnChoice = None,
    time: ColumnChoice = None,
    weight: ColumnChoice = None,
    event: ColumnChoice = None,
    target_event: Any = None,
    context: Sequence[str] | bool = (),
    users: Source = None,
    items: Source = None,
    feedback: FeedbackName | None = None,
    types: Mapping[str, str] | None = None,
    effort: Effort = "standard",
    predictors: Sequence[Predictor] | None = None,
    combiner: Combiner | str | None = None,
    chunks: int | None = None,
    seed: int = 0,
    client: Any = None,
    partitions: int | None = None,
    **options: Unpack[CommonOptions],
) -> Model:
    """Fit a model to a table of ratings, clicks or events.

    Parameters
    ----------
    data
        A table, or the path of one.
    user, item, target, time, weight
        The column in each role. Default: found by its name. False says that no column has the role.
    event, target_event
        The column of event types, and the type or types to predict. The value of each other type is learned.
    context
        Further columns that the target depends on. True makes every other column one.
    users, items
        Feature tables.
    feedback
        "ratings", "clicks" or "implicit". Default: inferred from the target.
    types
        The type of each feature or context column whose type should not be inferred.
    effort
        "quick", "standard" or "best".
    predictors, combiner, chunks
        The predictors, the combiner and the number of validation folds. Default: by `effort` and the data's shape.
        One predictor and no combiner is fitted alone.
    seed
        The random seed. The same data and seed give the same model with any number of threads.
    client, partitions
        A Dask client to run on, and the number of partitions by user. Default: as many as the rows need.

    Returns
    -------
    The model. If the rows are partitioned, it is a `cuvee.cluster.PartitionedModel`, which has the same methods.

    Raises
    ------
    DataError
        If a table cannot be read, or has two interpretations.
    SettingError
        If an option is invalid.
    """
    pipeline = RecommenderPipeline(effort, PlanOverrides.from_options(predictors, combiner, chunks), seed)
    load_options: dict[str, Any] = {
        "user": user,
        "item": item,
        "target": target,
        "time": time,
        "weight": weight,
        "context": context,
        "event": event,
        "target_event": target_event,
        "users": users,
        "items": items,
        "feedback": feedback,
        "types": types,
    }
    _check_partitions(client, partitions)
    if client is not None:
        from cuvee.cluster.training import fit_on_cluster

        return cast(Model, fit_on_cluster(client, partitions, data, load_options, pipeline))
    return pipeline.train_model(*load(data, **load_options))


@entry_point()
def backtest(
    data: Source,
    window: Any = "7d",
    window_count: int = 4,
    *,
    k: int = 10,
    include_seen: bool = False,
    user: ColumnChoice = None,
    item: ColumnChoice = None,
    target: ColumnChoice = None,
    time: ColumnChoice = None,
    weight: ColumnChoice = None,
    event: ColumnChoice = None,
    target_event: Any = None,
    context: Sequence[str] | bool = (),
    users: Source = None,
    items: Source = None,
    feedback: FeedbackName | None = None,
    types: Mapping[str, str] | None = None,
    effort: Effort = "standard",
    predictors: Sequence[Predictor] | None = None,
    combiner: Combiner | str | None = None,
    chunks: int | None = None,
    seed: int = 0,
    client: Any = None,
    partitions: int | None = None,
    **options: Unpack[CommonOptions],
) -> Any:
    """For each of the last windows of a log, fit on the rows before it, and score the lists beside the baselines.

    Parameters
    ----------
    data
        A table with times, or the path of one.
    window
        The length of each test window, such as "7d".
    window_count
        The number of consecutive windows. The last one ends with the log.
    k, include_seen
        As in `Model.recommend`.
    user, item, target, time, weight, event, target_event, context, users, items, feedback, types
        As in `fit`.
    effort, predictors, combiner, chunks, seed, client, partitions
        As in `fit`.

    Returns
    -------
    A table with a row for each window and method: start, end, method, and the metrics of `Model.evaluate`.

    Raises
    ------
    DataError
        If the table has no times, or does not reach back before the first window.
    """
    windows = Backtest(parse_duration("window", window), window_count, ListOptions(k=k, include_seen=include_seen))
    pipeline = RecommenderPipeline(effort, PlanOverrides.from_options(predictors, combiner, chunks), seed)
    load_options: dict[str, Any] = {
        "user": user,
        "item": item,
        "target": target,
        "time": time,
        "weight": weight,
        "context": context,
        "event": event,
        "target_event": target_event,
        "users": users,
        "items": items,
        "feedback": feedback,
        "types": types,
    }
    _check_partitions(client, partitions)
    if client is None:
        schema, rows = load(data, **load_options)
        table = windows.run(rows, partial(pipeline.train_model, schema))
    else:
        from cuvee.cluster.training import backtest_on_cluster

        table = backtest_on_cluster(client, partitions, data, load_options, pipeline, windows)
    return convert_to_input_type(table, data)


def _check_partitions(client: Any, partitions: int | None) -> None:
    if client is None and partitions is not None:
        raise SettingError(f"{format_option('partitions')} needs a cluster. Give {format_option('client')} too.")
