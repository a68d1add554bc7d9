"""Compilation of every kernel into the disk cache, for images that are read-only or that must start quickly.

A kernel is compiled for the types of its arguments, so small models are fitted and queried through the public API.
"""

import pkgutil
from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl

from cuvee import api, kernels
from cuvee.cluster.training import fit_on_threads
from cuvee.data.parsing.numbers import CONVERSION_BATCH_SIZE
from cuvee.kernels.cache import get_cache_directories
from cuvee.pipelines.recommender import RecommenderPipeline
from cuvee.training.plan import PlanOverrides
from cuvee.utils.progress import log_info, quietly

_ROW_COUNT = 1500
_MAX_CONTEXT_COUNT = 5
_GIBBS_SHAPES = {15: _MAX_CONTEXT_COUNT, 31: _MAX_CONTEXT_COUNT, 63: 0}
"""For each default rank, the number of contexts up to which the sampler is compiled."""
_SGD_RANKS = range(8, 65, 8)


def precompile_kernels() -> list[str]:
    """Compile the kernels into the cache, and return the names of those that will still be compiled on first use.

    The solvers' kernels are specialized, so a factorization still compiles on first use if it has more than five
    contexts (any context, on partitions), or a rank, an SGD loss or a Tucker core that is not the default.
    """
    with TemporaryDirectory() as directory:
        for name, run_workload in _WORKLOADS.items():
            log_info(f"Compiling the kernels for {name}.")
            with quietly():
                run_workload(Path(directory))
    log_info(f"The kernel cache is in {' or '.join(map(str, get_cache_directories()))}.")
    if missed_names := list_uncompiled_kernels():
        log_info(f"These kernels will be compiled on first use: {', '.join(missed_names)}.")
    return missed_names


def list_uncompiled_kernels() -> list[str]:
    """Return the kernels that this process has neither compiled nor loaded, alone or as part of a calling kernel."""
    dispatchers = {
        value
        for module in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")
        for value in vars(import_module(module.name)).values()
        if hasattr(value, "py_func")
    }
    pending = [dispatcher for dispatcher in dispatchers if dispatcher.signatures]
    uncompiled = dispatchers - set(pending)
    while pending:
        function = pending.pop().py_func
        global_values = [function.__globals__.get(name) for name in function.__code__.co_names]
        callees = {callee for callee in uncompiled if any(callee is value for value in global_values)}
        uncompiled -= callees
        pending += callees
    return sorted(
        f"{dispatcher.__module__.removeprefix('cuvee.kernels.')}.{dispatcher.__name__}"
        for dispatcher in uncompiled
        if not dispatcher.targetoptions.get("forceinline")
    )


def _iterate_copies(model: Any, directory: Path) -> Iterator[Any]:
    """Yield `model` and its loaded copies. Read-only arrays are another type, for which kernels are compiled again."""
    path = directory / f"{len(list(directory.iterdir()))}.cuvee"
    model.save(path)
    yield from (model, api.load(path), api.load(path, mmap=True))


def _query_recommender(fitted: api.Model, rows: pl.DataFrame, directory: Path, **list_options: Any) -> None:
    """Call the query methods and `update` with `rows`, which the model was not trained on."""
    for model in _iterate_copies(fitted, directory):
        model.predict(rows)
        model.explain(rows)
        model.evaluate(rows)
        model.importance()
        model.recommend(because=2, **list_options)
        model.recommend(rows["user"][:1], include_seen=True, allow=rows["item"])
        model.recommend(recent=rows)
        model.recommend_users(rows["item"][:1])
        model.similar()
        model.update(rows)


def _run_reading(directory: Path) -> None:
    """Read a file that is large enough for the kernels of the reader, with string IDs and duplicate pairs."""
    indices, path = pl.int_range(CONVERSION_BATCH_SIZE + 1), directory / "ratings.csv"
    pl.select(user=pl.format("user {}", indices % 50), item=indices % 31, rating=indices % 5 + 1).write_csv(path)
    api.fit(path, predictors=[api.Baseline()])


def _run_ratings(directory: Path) -> None:
    rows, users, items = api.generate_ratings(_ROW_COUNT)
    train, test = api.split(rows)
    _query_recommender(api.fit(train, users=users, items=items, chunks=1), test, directory)
    model = api.fit(train, effort="best", chunks=1)
    model.compare()
    _query_recommender(model, test, directory)
    model = api.fit(train, users=users, items=items, predictors=[api.Factorization(solver="sgd")])
    _query_recommender(model, test, directory)


def _run_clicks(directory: Path) -> None:
    rows, users, items = api.generate_clicks(_ROW_COUNT)
    rows = rows.with_columns(device=pl.col("user") % 3, page=pl.format("page {}", pl.col("item") % 4))
    train, test = api.split(rows)
    _query_recommender(api.fit(train, users=users, items=items, context=True, chunks=1), test, directory)
    factorizations = [api.Factorization(solver="sgd"), api.Factorization(tucker=True)]
    _query_recommender(api.fit(train, context=True, predictors=factorizations, chunks=1), test, directory)
    for model in _iterate_copies(api.fit(train, user=False, item=False, context=True, chunks=1), directory):
        model.evaluate(test)


def _run_factorization_shapes(directory: Path) -> None:
    """Fit the shapes that defaults choose for larger tables: the solvers' kernels are specialized by shape."""
    contexts = {f"context {index}": pl.col("item") % (index + 2) for index in range(_MAX_CONTEXT_COUNT)}
    ratings, _, item_features = api.generate_ratings(_ROW_COUNT)
    rows = ratings.with_columns(**contexts)
    clicks = ratings.select("user", "item", click=pl.col("rating") > 3)
    for rank, max_context_count in _GIBBS_SHAPES.items():
        for context_count in range(max_context_count + 1):
            predictor = api.Factorization(rank=rank, solver=api.Gibbs(sweeps=4))
            api.fit(rows, context=list(contexts)[:context_count], predictors=[predictor])
    for rank, table, items in product(_SGD_RANKS, (ratings, clicks), (None, item_features)):
        api.fit(table, items=items, predictors=[api.Factorization(rank=rank, solver=api.SGD(epochs=1))])


def _run_events(directory: Path) -> None:
    orders, _, products = api.generate_orders(2 * _ROW_COUNT)
    train, test = api.split(orders, "time")
    model = api.fit(train, items=products, effort="best", chunks=1)
    _query_recommender(model, test, directory, max_per={"category": 2})
    train, test = (rows.select(pl.format("user {}", "user"), "item") for rows in (train, test))
    _query_recommender(api.fit(train, chunks=1), test, directory)


def _run_partitions(directory: Path) -> None:
    """Fit the Gibbs sampler on partitions, which has kernels of its own."""
    rows = api.generate_ratings(_ROW_COUNT).rows
    for rank in _GIBBS_SHAPES:
        overrides = PlanOverrides.from_options([api.Factorization(rank=rank, solver=api.Gibbs(sweeps=4))], None, None)
        fit_on_threads(2, rows, {}, RecommenderPipeline(overrides=overrides))


def _generate_examples() -> pl.DataFrame:
    """Return rows with a group, two numeric features, a text and a target."""
    generator = np.random.default_rng(0)
    table = pl.DataFrame(generator.normal(size=(_ROW_COUNT // 3, 3)), ["x", "y", "noise"])
    return table.select(
        "x",
        "y",
        group=pl.int_range(pl.len()) % 25,
        text=pl.format("word{} word{} and more", (3 * pl.col("x")).cast(int), (3 * pl.col("y")).cast(int)),
        target=pl.col("x") + pl.col("y").abs() + pl.col("noise"),
    )


def _run_tasks_and_ranking(directory: Path) -> None:
    examples = _generate_examples()
    graded = examples.with_columns(pl.col("target").round().clip(0, 3))
    for fitted, table in (
        (api.fit_tasks(examples, task="group"), examples),
        (api.fit_ranking(graded, query="group", target="target"), graded),
    ):
        for model in _iterate_copies(fitted, directory):
            model.predict(table)


def _run_labels(directory: Path) -> None:
    labels = pl.concat_list(pl.format(f"{name} {{}}", pl.col(name).cast(int)) for name in ("x", "target"))
    documents = _generate_examples().select("x", "y", "text", labels=labels)
    for options in _LABEL_OPTIONS:
        for model in _iterate_copies(api.fit_labels(documents, **options), directory):
            model.top_labels(documents)
            model.predict_label_sets(documents)


def _run_series(directory: Path) -> None:
    table = _generate_examples().select("target", series=pl.int_range(pl.len()) % 5, time=pl.int_range(pl.len()) // 5)
    for model in _iterate_copies(api.fit_series(table), directory):
        model.forecast(table, 2)
        model.fill(table.with_columns(pl.when(pl.col("target") < 2).then("target")))


_LABEL_OPTIONS: tuple[dict[str, Any], ...] = (
    {"structured_loss": "crf"},
    {"structured_loss": "max_margin", "predictors": [api.LabelTrees(), api.LabelNeighbors()]},
)
_WORKLOADS: dict[str, Callable[[Path], None]] = {
    "reading": _run_reading,
    "ratings": _run_ratings,
    "clicks": _run_clicks,
    "larger tables": _run_factorization_shapes,
    "events": _run_events,
    "partitions": _run_partitions,
    "tasks and ranking": _run_tasks_and_ranking,
    "labels": _run_labels,
    "series": _run_series,
}
