"""A recommender whose users are divided among partitions."""

import os
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import polars as pl

from cuvee import storage
from cuvee.cluster import collective_tasks, partition_queries
from cuvee.cluster.connection import check_client
from cuvee.cluster.dispatcher import Dispatcher, merge_user_lists
from cuvee.cluster.forwarding import inherit_parameters, prepare_options
from cuvee.cluster.model_directory import find_model_files, read_model_files, write_model_directory
from cuvee.data.dataset import USER
from cuvee.data.io import Source
from cuvee.data.io.conversion import convert_and_align, convert_to_input_type
from cuvee.errors import SettingError
from cuvee.models.base import BaseModel, use_polars_results
from cuvee.models.recommender.model import Model
from cuvee.models.recommender.similarity import check_no_item_options, find_mode
from cuvee.models.recommender.update import check_update_arguments
from cuvee.utils.atomic_write import PathLike, check_outside_inputs
from cuvee.utils.formatting import format_count

if TYPE_CHECKING:
    from distributed import Client


@dataclass(frozen=True, eq=False)
class PartitionedModel(BaseModel):
    """A model from `cuvee.fit` on partitions, from `cuvee.load` of a directory or with a client, or from `spread`.

    Each partition is a `cuvee.Model` of its own users and all items, and the methods have that class's parameters.
    On a cluster, `output` is a new directory in which each partition writes a Parquet file.

    Attributes
    ----------
    left_out
        Descriptions of the predictors and features that the fit omitted because they cannot be partitioned.
    """

    description = "a partitioned model"

    _dispatcher: Dispatcher
    left_out: tuple[str, ...] = ()

    @property
    def partition_count(self) -> int:
        """The number of partitions, which is 1 for a whole model that `spread` copies to each worker."""
        return self._dispatcher.partition_count

    @property
    def local_partitions(self) -> list[Model]:
        """The partitions that are in this process, which are all of them if there is no cluster."""
        return self._dispatcher.local_models

    def count_rows(self) -> list[int]:
        """Return the number of training rows in each partition."""
        return self._dispatcher.map_partitions(lambda model, _: len(model.data), {})[: self.partition_count]

    @inherit_parameters(solving=False)
    def predict(self, queries: Source, *, output: PathLike | None = None, **options: Any) -> Any:
        """Predict the target of each row, as `Model.predict` does, or write the result to `output` and return None."""
        if output is not None:
            check_outside_inputs(output, [queries])
        arguments = prepare_options("predict", output, **options)
        table = self._dispatcher.collect_table(partition_queries.predict_shard, arguments, queries, output)
        return None if table is None else convert_and_align(table, queries)

    @inherit_parameters(solving=False)
    def recommend(self, output: PathLike | None, **options: Any) -> Any:
        """List each user's best items, as `Model.recommend` does. Without `users`, the lists are sorted by ID."""
        arguments = prepare_options("recommend", output, **options)
        table = self._dispatcher.collect_table(partition_queries.recommend_items, arguments, output=output)
        if table is None:
            return None
        return convert_to_input_type(table, options["users"], options["history"], options["recent"])

    @inherit_parameters(solving=False)
    def recommend_users(self, **options: Any) -> Any:
        """List the best users of all partitions for each item, as `Model.recommend_users` does."""
        if self._dispatcher.whole_model:
            return convert_to_input_type(self._call_first("recommend_users", options), options["items"])
        arguments = prepare_options("recommend_users", **options)
        tables = self._dispatcher.map_partitions(partition_queries.recommend_users, arguments)
        return convert_to_input_type(merge_user_lists(tables, options["k"]), options["items"])

    @inherit_parameters(solving=False)
    def similar(self, ids: Any, k: int, mode: str, basket: bool, **options: Any) -> Any:
        """List the nearest items or users, as `Model.similar` does. Without `ids`, users are sorted by ID."""
        if self._is_partitioned_mode(mode):
            check_no_item_options(mode, *options.values())
            arguments = prepare_options("similar", ids=ids, k=k, basket=basket)
            table = self._dispatcher.compute_collectively(collective_tasks.find_similar_users, arguments)
        else:
            table = self._call_first("similar", {"ids": ids, "k": k, "mode": mode, "basket": basket, **options})
        return convert_to_input_type(table, ids)

    @inherit_parameters(solving=False)
    def vectors(self, mode: str | None, history: Source) -> Any:
        """Return the embeddings, as `Model.vectors` does. The users of several partitions are sorted by ID."""
        mode = mode or ("item" if history is None else "user")
        options = {"mode": mode, "history": history}
        if self._is_partitioned_mode(mode):
            arguments = prepare_options("vectors", **options)
            table = self._dispatcher.collect_table(partition_queries.list_user_vectors, arguments)
        else:
            table = self._call_first("vectors", options)
        assert table is not None
        return convert_to_input_type(table, history)

    @inherit_parameters()
    def update(self, data: Source, **options: Any) -> Self:
        """Return a new model with rows added or removed, as `Model.update` does. Users keep their partitions."""
        check_update_arguments(data, *options.values())
        dispatcher = self._dispatcher
        if dispatcher.whole_model:
            dispatcher = Dispatcher.from_models([dispatcher.whole_model.update(data, **options)], dispatcher.client)
        else:
            arguments = prepare_options("update", **options)
            dispatcher = dispatcher.replace_models(collective_tasks.update_partition, arguments, data)
        return self if dispatcher is self._dispatcher else replace(self, _dispatcher=dispatcher)

    @inherit_parameters()
    def evaluate(self, test: Source, **options: Any) -> Any:
        """Score the predictors, the baselines and the blends over all partitions, as `Model.evaluate` does."""
        if self._dispatcher.whole_model and test is None:
            return self._call_first("evaluate", options)
        arguments = prepare_options("evaluate", **options)
        return self._dispatcher.compute_collectively(collective_tasks.evaluate_partition, arguments, test)

    @inherit_parameters()
    def evaluate_all(self, test: Source, **options: Any) -> Any:
        """Return `evaluate` with each of its breakdowns, and `importance`, as Polars tables by title."""
        if self._dispatcher.whole_model and test is None:
            return self._call_first("evaluate_all", options)
        arguments = prepare_options("evaluate_all", **options) | {"has_all_breakdowns": True}
        tables = self._dispatcher.compute_collectively(collective_tasks.evaluate_partition, arguments, test)
        with use_polars_results():
            importance = self.importance()
        return tables | ({"features": importance} if len(importance) else {})

    @inherit_parameters(solving=False)
    def explain(self, queries: Source, **options: Any) -> Any:
        """Break each prediction down into contributions, as `Model.explain` does."""
        arguments = prepare_options("explain", **options)
        table = self._dispatcher.collect_table(partition_queries.explain_shard, arguments, queries)
        assert table is not None
        return convert_and_align(table, queries)

    @inherit_parameters()
    def importance(self) -> Any:
        """Return the mean of the partitions' `Model.importance`, weighted by their row counts."""
        if self._dispatcher.whole_model:
            return self._call_first("importance", {})
        table = pl.concat(self._dispatcher.map_partitions(partition_queries.compute_weighted_importance, {}))
        shares = table.group_by("of", "feature", maintain_order=True).sum()
        return shares.sort("share", descending=True, maintain_order=True)

    def save(self, path: storage.PathOrFile) -> None:
        """Write a file for each partition to the directory `path`. A whole model from `spread` is one ordinary file.

        The directory must be new or empty, or hold a partitioned model, which is then replaced atomically.
        """
        if self._dispatcher.whole_model:
            self._dispatcher.whole_model.save(path)
            return
        if not isinstance(path, str | os.PathLike):
            raise SettingError(f"path must name a directory for a partitioned model, got {type(path).__name__}.")
        with write_model_directory(path) as directory:
            self._dispatcher.map_partitions(partition_queries.save_partition, {}, directory=directory)

    def __repr__(self) -> str:
        return f"<cuvee.cluster.PartitionedModel with {format_count(self.partition_count, 'partition')}>"

    def _call_first(self, method_name: str, options: dict[str, Any]) -> Any:
        """Return the result of a method that is the same on every partition."""
        return self._dispatcher.compute_on_first(methodcaller(method_name, **prepare_options(method_name, **options)))

    def _is_partitioned_mode(self, mode_name: str) -> bool:
        """Return whether `mode_name` names the users, and they are divided among several models."""
        return self.partition_count > 1 and self._dispatcher.compute_on_first(find_mode, mode_name) == USER

    def _get_library(self) -> str:
        return self.local_partitions[0].schema.library if self.local_partitions else "polars"


def load_directory(directory: Path, mmap: bool = False) -> PartitionedModel:
    """Return the partitioned model in `directory`, with all its partitions in this process."""
    models = read_model_files(directory, partial(partition_queries.load_model, mmap=mmap))
    partition_queries.check_fingerprints(list(map(partition_queries.compute_fingerprint, models)), directory)
    return PartitionedModel(Dispatcher.from_models(models))


def spread(model: Model | storage.PathOrFile, client: Client | None) -> PartitionedModel:
    """Return a model whose queries run on the workers of a cluster, each for a shard of the users.

    Parameters
    ----------
    model
        A model from `cuvee.fit`, its file, or the directory of a partitioned model. Each worker gets a copy of a whole
        model, and reads its partitions of a directory from the same path.
    client
        The Dask client. With None, the partitions are loaded into this process.

    Returns
    -------
    The partitioned model.

    Raises
    ------
    SettingError
        If `model` is not a model of users and items, or the cluster does not have this version of cuvee.
    ModelFileError
        If a file cannot be loaded, or a partition's file is missing.
    """
    client = None if client is None else check_client(client)
    if isinstance(model, str | os.PathLike) and (directory := Path(model).expanduser()).is_dir():
        if client is None:
            return load_directory(directory)
        return PartitionedModel(Dispatcher(files=find_model_files(directory), client=client))
    whole_model = model if isinstance(model, BaseModel) else storage.load(model)
    if not isinstance(whole_model, Model):
        raise SettingError(f"model must be a model of users and items, got {type(whole_model).__name__}.")
    return PartitionedModel(Dispatcher.from_models([whole_model], client))
