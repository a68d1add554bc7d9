"""Reading a table in chunks, and sending each row to the partition of its user."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from xxhash import xxh3_64_intdigest

from cuvee.arrays import Longs
from cuvee.cluster.tasks import copy_aligned
from cuvee.cluster.worker_pool import DaskWorkerPool, WorkerPool
from cuvee.data.io import Source, Table, open_table
from cuvee.data.vocabulary import Vocabulary
from cuvee.utils.parallel import split_range

_MAX_CHUNK_ROWS = 2_000_000
_SAMPLE_ROW_COUNT = 1000
ROW_INDEX = "\0row_index"
"""The column with each shuffled row's index in the input."""


def get_partition_indices(user_ids: pl.Series, partition_count: int) -> Longs:
    """Return the partition of each ID, from a hash of its canonical form. Saved models depend on this hash."""
    vocabulary, codes = Vocabulary().extend_and_encode(user_ids)
    indices = [xxh3_64_intdigest(canonical_id or "") % partition_count for canonical_id in vocabulary.canonical_ids]
    return np.array(indices, np.int64)[codes]


def is_dask_frame(source: Source) -> bool:
    """Return whether `source` is a Dask DataFrame, without importing Dask."""
    return hasattr(type(source), "to_delayed") and hasattr(source, "columns")


def read_into_memory(source: Source, as_features: bool = False) -> Table:
    """Read a small table in this process, since the workers may not see its file."""
    table = open_table(source, as_features=as_features)
    return replace(table, rows=table.frame)


class ChunkedTable:
    """A table whose chunks the workers read. Only Parquet files and Dask frames do not pass through this process."""

    sample: Table
    """The first rows."""

    def __init__(self, source: Any, pool: WorkerPool) -> None:
        self._pool = pool
        if is_dask_frame(source) and isinstance(pool, DaskWorkerPool):
            frames = pool.client.compute(source.to_delayed())
            self._chunks = [pool.submit(index, _read_pandas_frame, frame) for index, frame in enumerate(frames)]
            self._row_counts = pool.gather(
                [pool.submit(index, _count_rows, chunk) for index, chunk in enumerate(self._chunks)]
            )
            first_index = next((index for index, count in enumerate(self._row_counts) if count), 0)
            self.sample = pool.compute(read_sample, self._chunks[first_index])
            return
        table = open_table(source)
        self.sample = read_sample(table)
        chunk_size = min(table.row_count // pool.partition_count + 1, _MAX_CHUNK_ROWS)
        slices = split_range(table.row_count, chunk_size) or [slice(0, 0)]
        self._row_counts = [rows.stop - rows.start for rows in slices]
        chunks = [replace(table, rows=table.rows[rows], blank_row_mask=None) for rows in slices]
        is_lazy = isinstance(table.rows, pl.LazyFrame)
        self._chunks = [chunk if is_lazy else pool.scatter(chunk, index) for index, chunk in enumerate(chunks)]

    def shuffle_by_user(self, user_column: str | None, columns: Sequence[str] | None = None) -> list[Any]:
        """Return a handle of each partition's rows, with `columns`, or else with all columns and `ROW_INDEX`.

        Without a `user_column`, the first partition gets all rows. This releases the chunks, so call it only once.
        """
        pool, partition_indices = self._pool, range(self._pool.partition_count)
        chunks, self._chunks = self._chunks, []
        offsets = np.cumsum([0, *self._row_counts]).tolist()
        shards_by_chunk = []
        for index, chunk in enumerate(chunks):
            shards = pool.submit(index, _split_chunk, chunk, offsets[index], user_column, columns, pool.partition_count)
            shards_by_chunk.append(
                [pool.submit(index, list.__getitem__, shards, target) for target in partition_indices]
            )
        shards_by_partition = zip(*shards_by_chunk, strict=True)
        return [pool.submit(index, _concatenate_shards, *shards) for index, shards in enumerate(shards_by_partition)]


def _read_pandas_frame(frame: Any) -> Table:
    return open_table(copy_aligned(frame))


def _count_rows(table: Table) -> int:
    return table.row_count


def read_sample(table: Table) -> Table:
    """Return the first rows of `table`, in memory."""
    return read_into_memory(replace(table, rows=table.rows.head(_SAMPLE_ROW_COUNT), blank_row_mask=None))


def _split_chunk(
    chunk: Table, row_offset: int, user_column: str | None, columns: Sequence[str] | None, partition_count: int
) -> list[pl.DataFrame]:
    if columns:
        rows = replace(chunk, rows=chunk.rows.select(pl.nth([chunk.columns.index(name) for name in columns]))).frame
    else:
        rows = chunk.frame.with_columns(pl.Series(ROW_INDEX, row_offset + np.arange(chunk.row_count)))
    partition_indices = np.zeros(len(rows), np.int64)
    if user_column is not None:
        partition_indices = get_partition_indices(rows[user_column], partition_count)
    return [rows.filter(partition_indices == index) for index in range(partition_count)]


def _concatenate_shards(*shards: pl.DataFrame) -> pl.DataFrame:
    return pl.concat(shards, how="vertical_relaxed", rechunk=True)
