"""The tasks that answer a query on one partition. A partition is an ordinary model of its users and all items."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from xxhash import xxh3_64_intdigest

from cuvee import storage
from cuvee.cluster.model_directory import MODEL_SUFFIX
from cuvee.cluster.output_directory import get_partition_file_name
from cuvee.cluster.shuffle import ROW_INDEX, get_partition_indices
from cuvee.data.dataset import ITEM, USER
from cuvee.data.id_arguments import read_ids
from cuvee.data.io import Table
from cuvee.data.io.writers import write_table
from cuvee.data.schema.table_matching import open_later_table
from cuvee.data.vocabulary import Vocabulary
from cuvee.errors import ModelFileError, SettingError
from cuvee.models.base import use_polars_results
from cuvee.models.recommender.model import Model

_ID_CODE = "\0code"


class PartitionRequest(NamedTuple):
    """One partition's share of a call."""

    partition_index: int
    partition_count: int
    options: dict[str, Any]
    """The keywords of the model's method."""
    output_directory: Path | None = None

    def get_output_path(self, suffix: str = ".parquet") -> Path | None:
        """Return the file that this partition writes, or None if it returns its result."""
        if self.output_directory is None:
            return None
        if not self.output_directory.is_dir():
            raise SettingError(f"A worker cannot see {self.output_directory.parent}. Use a shared file system.")
        return self.output_directory / get_partition_file_name(self.partition_index, self.partition_count, suffix)

    def select_local_ids(self, user_ids: pl.Series) -> np.ndarray:
        """Return which of `user_ids` belong to this partition."""
        return get_partition_indices(user_ids, self.partition_count) == self.partition_index


class QueryShard(NamedTuple):
    """The rows of a table of queries whose users belong to one partition."""

    table: Table
    row_indices: pl.Series
    """The index of each row in the whole table."""

    @classmethod
    def from_rows(cls, rows: pl.DataFrame, sample: Table, partition_index: int) -> QueryShard:
        """Return the shard of the shuffled `rows` of the table whose first rows are `sample`."""
        name = f"partition {partition_index + 1} of {sample.name}"
        return cls(Table(rows.drop(ROW_INDEX), name, sample.has_header), rows[ROW_INDEX])


def load_model(path: Path, mmap: bool = False) -> Model:
    """Return the recommender in the file `path`."""
    if not isinstance(loaded := storage.load(path, mmap=mmap), Model):
        raise ModelFileError(f"Cannot load {path} as a partitioned model: it holds no model of users and items.")
    return loaded


def compute_fingerprint(model: Model) -> tuple[object, ...]:
    """Return values that all partitions of one model share, and that an update or a fit on other rows changes."""
    item_counts = xxh3_64_intdigest(model.data.counts[ITEM].tobytes())
    return model.seed, model.data.sizes[ITEM:], item_counts, model.blend.names


def check_fingerprints(fingerprints: list[tuple[object, ...]], directory: Path) -> None:
    """Raise ModelFileError unless the partitions in `directory` have equal `fingerprints`."""
    if len(set(fingerprints)) > 1:
        raise ModelFileError(f"Cannot load {directory}: its files are partitions of different models.")


def run_query(function: Any, *arguments: Any) -> Any:
    """Return `function(*arguments)`, in which the methods of a model return Polars tables."""
    with use_polars_results():
        return function(*arguments)


def find_user_column(model: Model, sample: Table) -> str | None:
    """Return the user column of the table whose first rows are `sample`."""
    return model.schema.roles.match_table(sample).user


def is_header_data_row(model: Model, sample: Table) -> bool:
    """Return whether the inferred header of the table whose first rows are `sample` is in fact its first row."""
    return open_later_table(model.schema, sample).row_count > sample.row_count


def predict_shard(model: Model, request: PartitionRequest, shard: QueryShard) -> pl.DataFrame | None:
    """Return or write the predictions for `shard`."""
    predictions = model.predict(shard.table, **request.options)
    if (path := request.get_output_path()) is None:
        return predictions.with_columns(shard.row_indices)
    write_table([predictions], path)
    return None


def explain_shard(model: Model, request: PartitionRequest, shard: QueryShard) -> pl.DataFrame:
    """Return the explanations for `shard`, with row numbers that refer to the whole table."""
    explanations = model.explain(shard.table, **request.options)
    row_indices = shard.row_indices.gather(explanations["row"])
    return explanations.with_columns(row_indices, row=row_indices)


def recommend_items(model: Model, request: PartitionRequest) -> pl.DataFrame | None:
    """Return or write the lists of the requested users who belong to this partition."""
    options = dict(request.options)
    users, output_path = options.pop("users"), request.get_output_path()
    events = next((options[name] for name in ("history", "recent") if options[name] is not None), None)
    schema = model.schema if events is None else model.schema.encode_history(events)[0]
    if schema.roles.user is None:
        # The events are one user's, and only that user's partition has their stored rows.
        if not _is_responsible_for_single_user(model, request, users):
            return None
        return model.recommend(users, output=output_path, **options)

    if users is None:
        user_ids = schema.get_vocabulary(USER).decode(np.arange(1, schema.sizes[USER], dtype=np.int32))
    else:
        user_ids = read_ids(users, model.schema, USER)
    is_local = request.select_local_ids(user_ids)
    # If no user is requested, the first partition gives the empty table.
    if not is_local.any() and (request.partition_index > 0 or len(user_ids)):
        return None
    has_features = isinstance(users, Table) and len(users.columns) > 1
    local_users = (
        replace(users, rows=users.frame.filter(is_local), blank_row_mask=None)
        if has_features
        else user_ids.filter(is_local)
    )
    lists = model.recommend(local_users, output=output_path, **options)
    return None if lists is None else _add_request_indices(lists, None if users is None else user_ids)


def _is_responsible_for_single_user(model: Model, request: PartitionRequest, users: Any) -> bool:
    has_ids = users is not None and not (isinstance(users, Table) and find_user_column(model, users) is None)
    if has_ids and len(user_ids := read_ids(users, model.schema, USER)):
        return bool(request.select_local_ids(user_ids)[0])
    return request.partition_index == 0


def recommend_users(model: Model, request: PartitionRequest) -> pl.DataFrame:
    """Return the best users of this partition for each requested item."""
    lists = model.recommend_users(**request.options)
    return _add_request_indices(lists, read_ids(request.options["items"], model.schema, ITEM))


def list_user_vectors(model: Model, request: PartitionRequest) -> pl.DataFrame:
    """Return the vectors of the users who belong to this partition."""
    vectors = model.vectors(**request.options)
    return _add_request_indices(vectors.filter(request.select_local_ids(vectors.to_series())), None)


def compute_weighted_importance(model: Model, request: PartitionRequest) -> pl.DataFrame:
    """Return the importances among this partition's rows, weighted by its fraction of all rows."""
    return model.importance().with_columns(pl.col("share") * (len(model.data) / model.data.counts[ITEM].sum()))


def save_partition(model: Model, request: PartitionRequest) -> None:
    """Write the partition's model file."""
    path = request.get_output_path(MODEL_SUFFIX)
    assert path is not None
    model.save(path)


def _add_request_indices(lists: pl.DataFrame, requested_ids: pl.Series | None) -> pl.DataFrame:
    """Add `ROW_INDEX`: the index in `requested_ids` of the ID in the first column or, without them, that ID."""
    if requested_ids is None:
        return lists.with_columns(lists.to_series().alias(ROW_INDEX))
    vocabulary, codes = Vocabulary().extend_and_encode(requested_ids)
    requests = pl.DataFrame({_ID_CODE: codes, ROW_INDEX: np.arange(len(codes))})
    # An ID that is requested twice has two equal lists, each of which would match both requests.
    coded = lists.with_columns(pl.Series(_ID_CODE, vocabulary.encode(lists.to_series())))
    distinct = coded.unique([_ID_CODE, "rank"], maintain_order=True)
    return distinct.join(requests, on=_ID_CODE, maintain_order="left").drop(_ID_CODE)
