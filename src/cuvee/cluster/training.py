"""`fit` and `backtest` on a cluster: as tasks if the rows fit on one worker, and otherwise partitioned by user."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from operator import call, itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import polars as pl

from cuvee.cluster.connection import check_client, get_worker_thread_counts
from cuvee.cluster.dispatcher import Dispatcher, LoadedPartitions
from cuvee.cluster.partition_loading import infer_partition_roles, load_partition
from cuvee.cluster.partitioned_model import PartitionedModel
from cuvee.cluster.shuffle import ChunkedTable, is_dask_frame, read_into_memory
from cuvee.cluster.tasks import copy_aligned
from cuvee.cluster.worker_pool import DaskWorkerPool, WorkerPool, retry_on_worker_failure
from cuvee.data.dataset import Dataset
from cuvee.data.io import Source, open_table
from cuvee.data.limits import MAX_ROWS
from cuvee.data.schema import Schema, load
from cuvee.data.shard import detach_shard, synchronize_shard
from cuvee.errors import SettingError
from cuvee.models.recommender.model import Model
from cuvee.options import MAX_PARTITIONS
from cuvee.pipelines.backtest import Backtest
from cuvee.pipelines.recommender import RecommenderPipeline
from cuvee.protocols import Predictor, SupportsPartitions
from cuvee.training.executors import Task
from cuvee.training.plan import Plan, describe_settings
from cuvee.utils import memory
from cuvee.utils.collectives import Communicator
from cuvee.utils.progress import log_info

if TYPE_CHECKING:
    from distributed import Client


_BYTES_PER_ROW = 400
"""The memory of an unpartitioned fit, with a margin, since Dask pauses a worker well below its limit."""


def fit_on_cluster(
    client: Any,
    partition_count: int | None,
    source: Source,
    load_options: dict[str, Any],
    pipeline: RecommenderPipeline,
) -> Model | PartitionedModel:
    """Return the model of `source`, which is partitioned if `partition_count` is given or its rows require it."""

    def fit_whole(schema: Schema, data: Dataset) -> Model | PartitionedModel:
        return pipeline.train_model(schema, data, partial(_run_on_cluster, client))

    return _run_training(
        client, partition_count, source, load_options, pipeline, fit_whole, partial(_fit_partitions, pipeline)
    )


def fit_on_threads(
    partition_count: int, source: Source, load_options: dict[str, Any], pipeline: RecommenderPipeline
) -> PartitionedModel:
    """Return the partitioned model that a cluster would fit, computed in this process without Dask."""
    pool = WorkerPool(partition_count)
    return _fit_partitions(pipeline, pool, _load_partitions(source, _read_feature_tables(load_options), pipeline, pool))


def backtest_on_cluster(
    client: Any,
    partition_count: int | None,
    source: Source,
    load_options: dict[str, Any],
    pipeline: RecommenderPipeline,
    backtest: Backtest,
) -> pl.DataFrame:
    """Return the metrics of `backtest`, whose models are fitted as `fit_on_cluster` would fit them."""

    def backtest_whole(schema: Schema, data: Dataset) -> pl.DataFrame:
        return backtest.run(data, partial(pipeline.train_model, schema, executor=partial(_run_on_cluster, client)))

    def backtest_partitions(pool: DaskWorkerPool, partitions: list[Any]) -> pl.DataFrame:
        tables = pool.run_and_relay_messages(_backtest_partition, partitions, pipeline, backtest)
        return cast(pl.DataFrame, pool.gather(tables[:1])[0])

    return _run_training(client, partition_count, source, load_options, pipeline, backtest_whole, backtest_partitions)


def _run_training[Result](
    client: Any,
    partition_count: int | None,
    source: Source,
    load_options: dict[str, Any],
    pipeline: RecommenderPipeline,
    train_whole: Callable[[Schema, Dataset], Result],
    train_partitions: Callable[[DaskWorkerPool, list[Any]], Result],
) -> Result:
    """Load `source`, and call `train_whole` with its rows or `train_partitions` with a handle of each `_Partition`."""
    client = check_client(client)
    worker_count = len(get_worker_thread_counts(client))
    source = source if is_dask_frame(source) else open_table(source)
    if partition_count is None and _fits_in_memory(client, source):
        rows = copy_aligned(client.compute(source).result()) if is_dask_frame(source) else source
        return train_whole(*load(rows, **load_options))
    load_options = _read_feature_tables(load_options)

    def run_job(pool: DaskWorkerPool) -> Result:
        return train_partitions(pool, _load_partitions(source, load_options, pipeline, pool))

    return retry_on_worker_failure(run_job, client, partition_count or min(max(worker_count, 2), MAX_PARTITIONS))


def _read_feature_tables(load_options: dict[str, Any]) -> dict[str, Any]:
    return load_options | {
        name: read_into_memory(table, as_features=True)
        for name in ("users", "items")
        if (table := load_options.get(name)) is not None
    }


def _fits_in_memory(client: Client, source: Any) -> bool:
    """Return whether a fit of all rows has enough memory on every worker, and here, where the model is assembled."""
    row_count = client.compute(source.map_partitions(len).sum()).result() if is_dask_frame(source) else source.row_count
    limits = [worker["memory_limit"] for worker in client.scheduler_info(n_workers=-1)["workers"].values()]
    available = [
        memory.get_available_memory(),
        *client.run(memory.get_available_memory).values(),
        *filter(None, limits),
    ]
    return bool(row_count <= MAX_ROWS and row_count * _BYTES_PER_ROW <= min(available))


def _run_on_cluster(client: Client, data: Dataset, tasks: Sequence[Task]) -> list[Any]:
    """The executor that gives each worker a copy of `data`, and runs each task on any free worker."""

    def run_tasks(pool: DaskWorkerPool) -> list[Any]:
        rows = pool.scatter(detach_shard(data))  # The copy omits the cached properties.
        return pool.gather([pool.submit(None, call, pool.scatter(task), rows) for task in tasks])

    return retry_on_worker_failure(run_tasks, client, None)


class _Partition(NamedTuple):
    schema: Schema
    data: Dataset
    plan: Plan


def _load_partitions(
    source: Source, load_options: dict[str, Any], pipeline: RecommenderPipeline, pool: WorkerPool
) -> list[Any]:
    table = ChunkedTable(source, pool)
    roles = infer_partition_roles(table.sample, load_options)
    shards = table.shuffle_by_user(str(roles.user), [name for name in table.sample.columns if name in roles.columns])
    load_arguments = table.sample.name, roles, pool.scatter(load_options)
    partitions = pool.run_collectively(_prepare_partition, shards, pipeline, *load_arguments)
    log_info(pool.compute(_describe_partition, partitions[0]))
    return partitions


def _fit_partitions(pipeline: RecommenderPipeline, pool: WorkerPool, partitions: list[Any]) -> PartitionedModel:
    results = pool.run_collectively(_train_partition, partitions, pipeline)
    models = [pool.submit(index, itemgetter(0), result) for index, result in enumerate(results)]
    omissions = pool.compute(itemgetter(1), results[0])
    _log_omissions(omissions)
    pool.wait_for_futures(models)
    return PartitionedModel(Dispatcher(loaded=LoadedPartitions(pool, models), client=pool.client), omissions)


def _prepare_partition(
    communicator: Communicator, rows: pl.DataFrame, pipeline: RecommenderPipeline, *load_arguments: Any
) -> _Partition:
    schema, data = load_partition(communicator, rows, *load_arguments)
    shard = synchronize_shard(data, communicator)
    return _Partition(schema, data, _adapt_plan(pipeline.build_plan(shard), shard, {}))


def _describe_partition(partition: _Partition) -> str:
    return f"{partition.schema.summary}\nFitting {partition.plan}."


def _train_partition(
    communicator: Communicator, partition: _Partition, pipeline: RecommenderPipeline
) -> tuple[Model, tuple[str, ...]]:
    """Return the partition's model, and descriptions of what it leaves out."""
    shard, omissions = synchronize_shard(partition.data, communicator), dict[str, None]()
    model = pipeline.train_model(partition.schema, shard, adapt_plan=partial(_adapt_plan, omissions=omissions))
    return replace(model, data=detach_shard(shard)), tuple(omissions)


def _backtest_partition(
    communicator: Communicator, partition: _Partition, pipeline: RecommenderPipeline, backtest: Backtest
) -> pl.DataFrame:
    omissions: dict[str, None] = {}
    train_model = partial(pipeline.train_model, partition.schema, adapt_plan=partial(_adapt_plan, omissions=omissions))
    table = backtest.run(synchronize_shard(partition.data, communicator), train_model)
    _log_omissions(omissions)
    return table


def _log_omissions(omissions: Collection[str]) -> None:
    if omissions:
        log_info(f"Left out, since they need all rows on one worker: {', '.join(omissions)}.")


def _adapt_plan(plan: Plan, data: Dataset, omissions: dict[str, None]) -> Plan:
    """Return `plan` with the predictors that can be fitted on partitions, and add the others to `omissions`."""

    def adapt_predictors(predictors: Sequence[Predictor]) -> tuple[Predictor, ...]:
        adapted_predictors = []
        for predictor in predictors:
            adapted, descriptions = (
                predictor.adapt_to_partitions(data) if isinstance(predictor, SupportsPartitions) else (None, ())
            )
            if adapted is None:
                descriptions = descriptions or (describe_settings(predictor),)
            else:
                adapted_predictors.append(adapted)
            omissions.update(dict.fromkeys(descriptions))
        return tuple(adapted_predictors)

    if not (predictors := adapt_predictors(plan.predictors)):
        raise SettingError(
            f"predictors must include one that supports partitions, such as Factorization with the solver gibbs or "
            f"als, got {', '.join(omissions)}."
        )
    fold_predictors = adapt_predictors(plan.fold_predictors or ()) or None
    return replace(plan, predictors=predictors, fold_predictors=fold_predictors)
