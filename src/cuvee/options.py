"""The one definition of each option, which gives its Python keyword, its command-line flag and its server field.

This module imports no numerical library, so that `cuvee --help` starts quickly.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

type Effort = Literal["quick", "standard", "best"]
type OptionKind = Literal["integer", "number", "boolean", "string", "table", "mapping"]

MAX_THREADS = 256
MAX_FOLDS = 10
MAX_RANK = 512
MAX_PARTITIONS = 256
MAX_EXPLANATION_COUNT = 100
MAX_HORIZON = 1000


@dataclass(frozen=True)
class Switch:
    """A further command-line flag, which gives an option the value True or False."""

    flag: str
    value: bool
    description: str


@dataclass(frozen=True)
class Option:
    """An option's type, valid values and description. Its default is in the signature of the function that takes it."""

    kind: OptionKind
    description: str
    choices: tuple[str, ...] = ()
    minimum: float | None = None
    maximum: float | None = None
    """The bounds are inclusive for an integer and exclusive for a number."""
    is_repeatable: bool = False
    """Whether the flag may be given several times, which gives a list."""
    metavar: str | None = None
    flags: tuple[str, ...] = ()
    """The command-line flags, where they differ from the keyword with hyphens."""
    switch: Switch | None = None


class ReadOptions(TypedDict, total=False):
    """Options that apply to every table that one call reads."""

    encoding: str | None
    delimiter: str | None
    has_header: bool | None
    missing_values: Sequence[Any] | None
    time_format: str | None
    layout: Literal["long", "wide"] | None
    date_order: Literal["dmy", "mdy"] | None
    decimal: Literal[".", ","] | None
    time_unit: Literal["s", "ms", "us", "ns", "days"] | None


class RunOptions(TypedDict, total=False):
    """Options of every public function and method."""

    threads: int | None
    quiet: bool


class CommonOptions(ReadOptions, RunOptions, total=False):
    """Options of every public function and method that reads a table."""


def _define_column(description: str, is_repeatable: bool = False, switch: Switch | None = None) -> Option:
    return Option("string", description, is_repeatable=is_repeatable, metavar="COLUMN", switch=switch)


def _define_role(role: str, description: str) -> Option:
    return _define_column(description, switch=Switch(f"--no-{role}", False, f"The table has no {role} column."))


# A key "function.keyword" overrides the key "keyword" for the function of that name.
OPTIONS: dict[str, Option] = {
    # Reading
    "encoding": Option("string", "The encoding of text files, such as cp1252. Default: UTF-8.", metavar="NAME"),
    "delimiter": Option("string", "The delimiter of text files. Default: inferred.", metavar="TEXT"),
    "has_header": Option(
        "boolean",
        "The first row of a text file names the columns. Default: inferred.",
        switch=Switch("--no-has-header", False, "The first row of a text file is data."),
    ),
    "missing_values": Option("string", "Values that stand for a missing value, such as 0 or 99.", is_repeatable=True),
    "time_format": Option("string", "The strftime format of timestamps. Default: inferred.", metavar="FORMAT"),
    "layout": Option("string", "wide reads a matrix with a row per user and a column per item.", ("long", "wide")),
    "date_order": Option("string", "The order of day and month in dates such as 01/02/2024.", ("dmy", "mdy")),
    "decimal": Option("string", "The decimal separator in numbers such as 1.234.", (".", ",")),
    "time_unit": Option("string", "The unit of numeric timestamps.", ("s", "ms", "us", "ns", "days")),
    # Running
    "threads": Option("integer", "The number of threads. Default: every available core.", (), 1, MAX_THREADS),
    "quiet": Option("boolean", "Show no log messages or progress bars.", flags=("--quiet", "-q")),
    "seed": Option("integer", "The random seed. The same data and seed give the same result.", minimum=0),
    "output": Option("string", "A .csv, .tsv, .parquet or .jsonl file.", metavar="FILE", flags=("--output", "-o")),
    "client": Option("string", "The Dask cluster to run on.", metavar="ADDRESS", flags=("--scheduler",)),
    # Columns
    "user": _define_role("user", "The column of user IDs."),
    "item": _define_role("item", "The column of item IDs."),
    "target": _define_role("target", "The column of values to predict."),
    "time": _define_role("time", "The column of timestamps."),
    "weight": _define_role("weight", "The column of row weights or event counts."),
    "event": _define_role("event", "The column of event types, such as view, cart and purchase."),
    "target_event": Option("string", "The event type to predict.", is_repeatable=True, metavar="VALUE"),
    "context": _define_column(
        "A further column that the target depends on.",
        True,
        Switch("--all-context", True, "Use every other column as a context."),
    ),
    "fit_tasks.target": _define_column("The column of values to predict."),
    "fit_ranking.target": _define_column("The column of relevance grades."),
    "fit_series.target": _define_column("The column of values to forecast."),
    "fit_series.time": _define_column("The column of timestamps or step numbers."),
    "task": _define_column("The column of task IDs."),
    "labels": _define_column("The column of labels; one for all tables, or one for each.", is_repeatable=True),
    "unknown": _define_column("The column that lists the labels whose presence is unknown."),
    "absent": _define_column("The column that lists the labels known to be absent; all others are then unknown."),
    "query": _define_column("The column of query IDs."),
    "series": _define_column("The column of series IDs."),
    "types": Option("mapping", "The type of a feature or context column.", metavar="COLUMN=TYPE"),
    # Feature tables
    "users": Option("table", "A table of user features."),
    "items": Option("table", "A table of item features."),
    "tasks": Option("table", "A table of task features."),
    "queries": Option("table", "A table of query features."),
    "static": Option("table", "A table of series features."),
    # Fitting
    "feedback": Option("string", "The feedback type. Default: inferred.", ("ratings", "clicks", "implicit")),
    "effort": Option("string", "The trade-off of time and accuracy. Default: standard.", ("quick", "standard", "best")),
    "combiner": Option("string", "The combiner that weights the predictors. Default: by effort.", metavar="NAME"),
    "chunks": Option("integer", "The number of validation folds. Default: by row count.", (), 1, MAX_FOLDS),
    "partitions": Option("integer", "The number of partitions by user on a cluster.", (), 2, MAX_PARTITIONS),
    "rank": Option("integer", "The rank of the factorization. Default: by the data's shape.", (), 1, MAX_RANK),
    "regularizer": Option("string", "The learned kernel's regularizer.", ("wishart", "trace", "inverse", "convex")),
    "loss": Option("string", "The factorization's loss. Default: ranking, which is pairwise.", metavar="NAME"),
    "structured_loss": Option("string", "The loss of a model of label dependencies.", ("crf", "max_margin")),
    "kernels": Option(
        "string",
        "A kernel to apply to the features.",
        is_repeatable=True,
        metavar="linear|rbf[:COLUMN,...]",
        flags=("--kernels", "--kernel"),
    ),
    # Predicting
    "level": Option("number", "The coverage of the interval from lower to upper. Default: 0.8.", (), 0, 1),
    "probabilities": Option("boolean", "Add a column with the probability of each rating."),
    "history": Option("table", "Rows that replace the stored rows of their users, who may be new."),
    "recent": Option("table", "Rows that are added to the stored rows of their users."),
    "k": Option("integer", "The length of each list.", minimum=1, flags=("-k", "--k")),
    "because": Option("integer", "The number of the user's items to give as reasons.", (), 0, MAX_EXPLANATION_COUNT),
    "short": Option("boolean", "Give one row for each predictor, without the user's ratings."),
    "mode": Option("string", "item, user or the name of a context column. Default: item.", metavar="NAME"),
    "basket": Option("boolean", "Treat the IDs as one basket, and give one list for it."),
    "horizon": Option("integer", "The number of steps to forecast.", (), 1, MAX_HORIZON),
    "most": Option("integer", "The maximum number of features and of tasks. Default: 500.", minimum=1),
    # Recommending
    "recommend.users": Option("table", "A table of the users to recommend for, with any features."),
    "recommend.context": Option("mapping", "The value of a context column.", metavar="COLUMN=VALUE"),
    "recommend_users.items": Option("table", "A table of the items to find users for, with any features."),
    "allow": Option("table", "A table of the eligible items; with a user column, per user.", is_repeatable=True),
    "deny": Option("table", "A table of items to exclude; with a user column, per user.", is_repeatable=True),
    "include_seen": Option("boolean", "Treat the items that a user already has as eligible."),
    "item_filter": Option(
        "mapping", "A value or range to keep in a column of the item table.", metavar="COLUMN=VALUE|MIN..MAX"
    ),
    "max_per": Option("mapping", "The maximum number of items with one value in a column.", metavar="COLUMN=COUNT"),
    "item_columns": _define_column("A column of the item table to add to the result.", is_repeatable=True),
    "query_time": Option(
        "string", "last_event, or a timestamp. Default: the end of the training data.", metavar="TIME"
    ),
    "rank_by": Option("string", "The order of a ratings model's lists. Default: choice.", ("choice", "rating")),
    "recommend_users.context": Option("mapping", "The value of a context column.", metavar="COLUMN=VALUE"),
    "recommend_users.allow": Option(
        "table", "The users to choose from; with an item column, per item.", is_repeatable=True
    ),
    "recommend_users.deny": Option("table", "The users to exclude; with an item column, per item.", is_repeatable=True),
    "original_names": Option("boolean", "Name the user and item columns as in the training table."),
    # Evaluating
    "train": Option("table", "The training rows, for the protocol of evaluate."),
    "windows": Option("table", "The result of backtest, to plot."),
    "evaluate.by": Option("string", "Break the metrics down.", ("user", "item", "situation", "prediction")),
    "set": Option("string", "The label set that the test rows hold.", metavar="NAME"),
    "split.by": Option(
        "string", "The rule that selects test rows.", ("random", "time", "last_event", "user", "new users", "new items")
    ),
    "share": Option("number", "The fraction of the rows that are test rows. Default: 0.1.", (), 0, 1),
    "cutoff": Option("string", "The time at which the test rows start.", metavar="TIME"),
    "window": Option("string", "The length of each test window, such as 7d.", metavar="DURATION"),
    "window_count": Option("integer", "The number of test windows.", (), 1, 100),
    # Updating
    "max_age": Option("string", "Drop the rows that are older than this, such as 365d.", metavar="DURATION"),
    "delete_users": Option("table", "A table of the users to remove from the model.", is_repeatable=True),
}

_is_command_line: ContextVar[bool] = ContextVar("is_command_line", default=False)
_read_options: ContextVar[ReadOptions | None] = ContextVar("read_options", default=None)
_NO_VALUE: Any = object()


def get_option(function_name: str, keyword: str) -> Option | None:
    """Return the definition of `keyword` for the function `function_name`, or None if it has none."""
    return OPTIONS.get(f"{function_name}.{keyword}") or OPTIONS.get(keyword)


def get_flags(keyword: str) -> tuple[str, ...]:
    """Return the command-line flags of `keyword`."""
    option = OPTIONS.get(keyword)
    return (option.flags if option else ()) or (f"--{keyword.replace('_', '-')}",)


def format_option(keyword: str, value: Any = _NO_VALUE) -> str:
    """Return an option as the caller would type it: `time='day'` in Python, `--time day` on the command line."""
    if not _is_command_line.get():
        return keyword if value is _NO_VALUE else f"{keyword}={value!r}"
    flag = get_flags(keyword)[0]
    if (switch := keyword in OPTIONS and OPTIONS[keyword].switch) and value is switch.value:
        return switch.flag
    if value is _NO_VALUE or value is True:
        return flag
    from shlex import quote

    if isinstance(value, Mapping):
        value = [f"{name}={entry}" for name, entry in value.items()]
    values = (value or [""]) if isinstance(value, list | tuple) else [value]
    return " ".join(f"{flag} {quote(str(entry))}" for entry in values)


@contextmanager
def use_flag_names() -> Iterator[None]:
    """Make `format_option` return command-line flags."""
    with _is_command_line.set(True):
        yield


def get_read_options() -> ReadOptions:
    """Return the read options of the current public call. An option that was not given is absent."""
    return _read_options.get() or {}


@contextmanager
def use_read_options(options: ReadOptions) -> Iterator[None]:
    """Apply `options`, over those of an enclosing call, to every table that is read in the block."""
    with _read_options.set(get_read_options() | options):
        yield
