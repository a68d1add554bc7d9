"""The execution of one call on every partition of a model, and the merging of the results."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter, is_
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import polars as pl

from cuvee.cluster.collectives import WorkerLostError
from cuvee.cluster.model_directory import PartitionFile
from cuvee.cluster.output_directory import create_directory_atomically
from cuvee.cluster.partition_queries import (
    PartitionRequest,
    QueryShard,
    check_fingerprints,
    compute_fingerprint,
    find_user_column,
    is_header_data_row,
    load_model,
    run_query,
)
from cuvee.cluster.shuffle import ROW_INDEX, ChunkedTable, is_dask_frame, read_sample
from cuvee.cluster.worker_pool import WorkerPool, retry_on_worker_failure
from cuvee.data.io import Source, open_table
from cuvee.data.io.writers import write_table
from cuvee.errors import CuveeError
from cuvee.models.recommender.model import Model
from cuvee.utils.atomic_write import PathLike

if TYPE_CHECKING:
    from distributed import Client


class LoadedPartitions(NamedTuple):
    """A pool, and a handle of the model of each of its partitions."""

    pool: WorkerPool
    models: list[Any]


class Dispatcher:
    """Knows where the partitions of a model are, and runs functions on them."""

    def __init__(
        self,
        *,
        loaded: LoadedPartitions | None = None,
        files: Sequence[PartitionFile] = (),
        whole_model: Model | None = None,
        client: Client | None = None,
    ) -> None:
        """Give `loaded`, or the `files` that the workers of `client` load, or a `whole_model` to copy to each."""
        self._loaded, self._files = loaded, files
        self.whole_model, self.client = whole_model, client

    @classmethod
    def from_models(cls, models: list[Model], client: Client | None = None) -> Dispatcher:
        """Return the dispatcher of partitions in this process, or of a single model that is copied to each worker."""
        loaded = LoadedPartitions(WorkerPool(len(models)), models)
        return cls(
            loaded=None if client else loaded, whole_model=models[0] if len(models) == 1 else None, client=client
        )

    @property
    def partition_count(self) -> int:
        """The number of distinct models."""
        return len(self._loaded.models) if self._loaded else max(len(self._files), 1)

    @property
    def local_models(self) -> list[Model]:
        """The models that are in this process."""
        if self.client is None and self._loaded:
            return self._loaded.models
        return [self.whole_model] if self.whole_model else []

    def compute_on_first(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(model, *arguments)`, which is the same on every partition."""
        if self.whole_model:
            return run_query(function, self.whole_model, *arguments)
        return self._run_job(lambda pool, models: pool.compute(run_query, function, models[0], *arguments))

    def map_partitions(
        self,
        function: Callable[..., Any],
        options: dict[str, Any],
        queries: Source = None,
        directory: Path | None = None,
    ) -> list[Any]:
        """Return each partition's `function(model, request)`, unless it is None. `queries` adds a `QueryShard`."""
        queries = self._open_queries(queries)

        def run_tasks(pool: WorkerPool, models: list[Any]) -> list[Any]:
            shards = None if queries is None else _shuffle_queries(pool, models, queries)
            handles = []
            for index, model in enumerate(models):
                request = pool.scatter(PartitionRequest(index, pool.partition_count, options, directory), index)
                handles.append(
                    pool.submit(index, run_query, function, model, request, *([shards[index]] if shards else []))
                )
            return pool.gather(handles)

        return [result for result in self._run_job(run_tasks) if result is not None]

    def collect_table(
        self,
        function: Callable[..., Any],
        options: dict[str, Any],
        queries: Source = None,
        output: PathLike | None = None,
    ) -> pl.DataFrame | None:
        """Return the tables of `map_partitions` merged in request order, or write them to `output`."""
        if output is not None and self.client and str(output) != "-":
            with create_directory_atomically(output) as directory:
                self.map_partitions(function, options, queries, directory)
            return None
        table = pl.concat(self.map_partitions(function, options, queries), how="vertical_relaxed")
        if ROW_INDEX in table.columns:
            table = table.sort(ROW_INDEX, maintain_order=True).drop(ROW_INDEX)
        if output is None:
            return table
        write_table([table], output)
        return None

    def compute_collectively(self, function: Callable[..., Any], options: dict[str, Any], rows: Source = None) -> Any:
        """Return the first partition's `function(communicator, model, shard of rows or None, **options)`."""
        job = partial(_run_collectively, function, options, self._open_queries(rows))
        return self._run_job(lambda pool, models: pool.gather(job(pool, models)[:1])[0])

    def replace_models(self, function: Callable[..., Any], options: dict[str, Any], rows: Source) -> Dispatcher:
        """Return the dispatcher of the models that `function` gives as in `compute_collectively`. None keeps these."""
        rows = self._open_queries(rows)

        def run_tasks(pool: WorkerPool, models: list[Any]) -> Dispatcher:
            new_models = _run_collectively(function, options, rows, pool, models)
            if pool.compute(is_, new_models[0], None):
                return self
            return Dispatcher(loaded=LoadedPartitions(pool, new_models), client=self.client)

        return self._run_job(run_tasks)

    def _open_queries(self, queries: Source) -> Any:
        """Open `queries` before the job, since a stream can be read only once and the job may be retried."""
        if queries is None or is_dask_frame(queries):
            return queries
        return open_table(queries, parse_options=self.compute_on_first(attrgetter("schema.parse_options")))

    def _run_job[Result](self, job: Callable[[WorkerPool, list[Any]], Result]) -> Result:
        if loaded := self._loaded:
            try:
                return loaded.pool.run_job(lambda pool: job(pool, loaded.models))
            except WorkerLostError as error:
                if not self._files:
                    message = (
                        "A worker was lost with its partition of this model. Load the saved model, or fit it again."
                    )
                    raise CuveeError(message) from error
                self._loaded = None
        assert self.client is not None
        return retry_on_worker_failure(
            lambda pool: job(pool, self._load_models(pool)), self.client, len(self._files) or None
        )

    def _load_models(self, pool: WorkerPool) -> list[Any]:
        if self.whole_model:
            return [pool.scatter(self.whole_model)] * pool.partition_count
        models = [pool.submit(index, file.read, load_model) for index, file in enumerate(self._files)]
        fingerprints = pool.gather(
            [pool.submit(index, compute_fingerprint, model) for index, model in enumerate(models)]
        )
        check_fingerprints(fingerprints, self._files[0].directory)
        self._loaded = LoadedPartitions(pool, models)
        return models


def _run_collectively(
    function: Callable[..., Any], options: dict[str, Any], rows: Any, pool: WorkerPool, models: list[Any]
) -> list[Any]:
    shards = [None] * len(models) if rows is None else _shuffle_queries(pool, models, rows)
    inputs = [pool.submit(index, _pack_values, *pair) for index, pair in enumerate(zip(models, shards, strict=True))]
    return pool.run_and_relay_messages(_unpack_and_call, inputs, function, pool.scatter(options))


def _pack_values(*values: Any) -> tuple[Any, ...]:
    return values


def _unpack_and_call(
    communicator: Any, inputs: tuple[Any, ...], function: Callable[..., Any], options: dict[str, Any]
) -> Any:
    return function(communicator, *inputs, **options)


def _shuffle_queries(pool: WorkerPool, models: list[Any], queries: Any) -> list[Any]:
    """Return a handle of each partition's `QueryShard` of `queries`, which is a Table or a Dask frame."""
    if not is_dask_frame(queries) and queries.first_line is not None:
        # Only one partition can recognize a user's ID in what was taken for the header.
        sample = read_sample(queries)
        if any(
            pool.gather([pool.submit(index, is_header_data_row, model, sample) for index, model in enumerate(models)])
        ):
            queries = queries.restore_header_row()
    table = ChunkedTable(queries, pool)
    shards = table.shuffle_by_user(pool.compute(find_user_column, models[0], table.sample))
    return [pool.submit(index, QueryShard.from_rows, rows, table.sample, index) for index, rows in enumerate(shards)]


def merge_user_lists(tables: list[pl.DataFrame], k: int) -> pl.DataFrame:
    """Return the `k` best users for each requested item, given the `k` best of each partition."""
    table = pl.concat(tables, how="vertical_relaxed")
    table = table.sort(ROW_INDEX, "score", "rank", descending=[False, True, False], maintain_order=True)
    table = table.with_columns(rank=pl.int_range(1, pl.len() + 1).over(ROW_INDEX))
    return table.filter(pl.col("rank") <= k).drop(ROW_INDEX)
