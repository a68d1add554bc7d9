"""The commands that write a model's predictions for the rows of a table."""

from typing import Any

from click import Argument, Choice

from cuvee.cli.app import COMMON_OPTIONS, FEATURE_TABLES, MODEL_FILE, RUN_OPTIONS, command
from cuvee.cli.files import TABLE_OUTPUT, call_method, check_table_output, write_result
from cuvee.cli.options import create_single_flag

_TABLE = Argument(["table"])
_KERNEL_TABLES = ("features", "tasks", "weights")


@command(
    MODEL_FILE,
    _TABLE,
    TABLE_OUTPUT,
    options=f"level probabilities history {FEATURE_TABLES} client {COMMON_OPTIONS}",
)
def predict(model: str, table: str, output: str | None, **options: Any) -> None:
    """Add a prediction to each row, with its interval where the model has one."""
    write_result(model, "predict", output, table, **options)


@command(MODEL_FILE, _TABLE, TABLE_OUTPUT, options=f"because short history users items {COMMON_OPTIONS}")
def explain(model: str, table: str, output: str | None, **options: Any) -> None:
    """Show each predictor's contribution to a prediction, and the user's most influential ratings."""
    write_result(model, "explain", output, table, **options)


@command(MODEL_FILE, _TABLE, TABLE_OUTPUT, options=f"k {COMMON_OPTIONS}")
def top_labels(model: str, table: str, output: str | None, **options: Any) -> None:
    """List each document's most probable labels."""
    write_result(model, "top_labels", output, table, **options)


@command(MODEL_FILE, _TABLE, TABLE_OUTPUT, options=COMMON_OPTIONS)
def predict_label_sets(model: str, table: str, output: str | None, **options: Any) -> None:
    """Predict each document's set of labels."""
    write_result(model, "predict_label_sets", output, table, **options)


@command(MODEL_FILE, TABLE_OUTPUT, options=f"k {RUN_OPTIONS}")
def correspondences(model: str, output: str | None, **options: Any) -> None:
    """List the labels of other sets that are most correlated with each label."""
    write_result(model, "correspondences", output, **options)


@command(
    MODEL_FILE,
    TABLE_OUTPUT,
    create_single_flag("--part", type=Choice(_KERNEL_TABLES), default="features", help="The table to write."),
    options=f"most {RUN_OPTIONS}",
)
def kernel(model: str, output: str | None, part: str, **options: Any) -> None:
    """Write the learned kernel over features, the similarity of the tasks, or the kernels' weights."""
    from cuvee.data.io.writers import write_table

    check_table_output(output, model)
    write_table([call_method(model, "kernel", **options)[_KERNEL_TABLES.index(part)]], output)


@command(
    MODEL_FILE, Argument(["history"], required=False), TABLE_OUTPUT, options=f"horizon level static {COMMON_OPTIONS}"
)
def forecast(model: str, history: str | None, output: str | None, **options: Any) -> None:
    """Forecast each series from HISTORY, or from the training table, with an interval."""
    write_result(model, "forecast", output, history, **options)


@command(MODEL_FILE, _TABLE, TABLE_OUTPUT, options=COMMON_OPTIONS)
def fill(model: str, table: str, output: str | None, **options: Any) -> None:
    """Estimate the missing values of related series."""
    write_result(model, "fill", output, table, **options)
