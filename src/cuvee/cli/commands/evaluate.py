"""The commands that measure a model."""

from typing import Any

from click import Argument

import cuvee
from cuvee.cli.app import COMMON_OPTIONS, DATA_FILES, FEATURE_TABLES, MODEL_FILE, RUN_OPTIONS, command
from cuvee.cli.commands.fit import RECOMMENDER_OPTIONS
from cuvee.cli.files import call_method, check_model_output, check_table_output
from cuvee.cli.options import create_single_flag
from cuvee.cli.output import JSON_FLAG, print_tables

_TEST = Argument(["test"], required=False)


@command(
    MODEL_FILE,
    _TEST,
    JSON_FLAG,
    options=f"k include_seen query_time rank_by level history set horizon {FEATURE_TABLES} client {COMMON_OPTIONS}",
)
def evaluate(model: str, test: str | None, as_json: bool, **options: Any) -> None:
    """Score the model, its predictors and the baselines on TEST, or on held-out training rows.

    Where the predictors are blended, the row "local blend" is the model.
    """
    print_tables(call_method(model, "evaluate_all", test, **options), as_json)


@command(
    DATA_FILES,
    JSON_FLAG,
    create_single_flag("--output", "-o", metavar="FILE", help="Write the table to this file instead of printing it."),
    options=f"window window_count k include_seen {RECOMMENDER_OPTIONS} client partitions {COMMON_OPTIONS}",
)
def backtest(
    data: str | list[str], as_json: bool, output: str | None, client: str | None = None, **options: Any
) -> None:
    """Fit and score on each of the last windows of a log, beside the baselines."""
    from cuvee.cluster import connect_client
    from cuvee.data.io.writers import write_table

    check_table_output(output, data, **options)
    with connect_client(client) as connection:
        table = cuvee.backtest(data, client=connection, **options)
    if output:
        write_table([table], output)
    elif as_json:
        print_tables({"backtest": table}, as_json)
    else:
        windows = table.partition_by("start", "end", as_dict=True, include_key=False)
        print_tables({f"backtest from {start} to {end}": rows for (start, end), rows in windows.items()})


@command(
    Argument(["recommendations"]),
    Argument(["test"]),
    JSON_FLAG,
    options=f"k train include_seen user item {COMMON_OPTIONS}",
)
def evaluate_recommendations(recommendations: str, test: str, as_json: bool, **options: Any) -> None:
    """Score any recommender's lists: a table of user, item and rank."""
    print_tables({"lists": cuvee.evaluate_recommendations(recommendations, test, **options)}, as_json)


@command(MODEL_FILE, JSON_FLAG, options=RUN_OPTIONS)
def importance(model: str, as_json: bool, **options: Any) -> None:
    """Show how much each feature column and context contributes."""
    print_tables({"features": call_method(model, "importance", **options)}, as_json)


@command(MODEL_FILE, _TEST, JSON_FLAG, options=COMMON_OPTIONS)
def compare(model: str, test: str | None, as_json: bool, **options: Any) -> None:
    """Score every combiner, without fitting the predictors again."""
    print_tables({"combiners": call_method(model, "compare", test=test, **options)}, as_json)


@command(
    MODEL_FILE,
    _TEST,
    create_single_flag(
        "--output", "-o", metavar="FILE", default="report.html", help="The page to write. Default: report.html."
    ),
    options=f"include_seen windows users items {COMMON_OPTIONS}",
)
def report(model: str, test: str | None, output: str, **options: Any) -> None:
    """Write one page that shows how far the model can be trusted."""
    from cuvee.utils.progress import log_info

    check_model_output(output, model)
    cuvee.report(cuvee.load(model), test, output, **options)
    log_info(f"Wrote {output}.")
