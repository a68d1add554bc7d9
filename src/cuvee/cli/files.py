"""The commands' model files and output files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cuvee
from cuvee.cli.options import create_single_flag
from cuvee.errors import SettingError

TABLE_OUTPUT = create_single_flag(
    "--output", "-o", metavar="FILE", help="A .csv, .tsv, .parquet or .jsonl file. Default: CSV on standard output."
)
MODEL_OUTPUT = create_single_flag("--output", "-o", metavar="MODEL", required=True, help="Where to save the model.")


def _list_inputs(arguments: tuple[Any, ...], options: dict[str, Any]) -> Iterator[Any]:
    from cuvee.options import OPTIONS

    tables = [value for keyword, value in options.items() if keyword in OPTIONS and OPTIONS[keyword].kind == "table"]
    for value in (*arguments, *tables):
        yield from value if isinstance(value, list | tuple) else [value]


def check_model_output(output: str, *inputs: Any, **options: Any) -> None:
    """Raise SettingError, before any long work, if `output` cannot be written or is one of the inputs."""
    from cuvee.utils.atomic_write import check_output

    if output == "-":
        raise SettingError("--output must be a file for this command, got - (standard output).")
    check_output(output, list(_list_inputs(inputs, options)))


def check_directory_output(output: str, *inputs: Any, **options: Any) -> None:
    """Like `check_model_output`, for a partitioned model, whose directory may replace that of another."""
    from cuvee.cluster.model_directory import is_model_directory
    from cuvee.utils.atomic_write import check_outside_inputs

    if is_model_directory(output):
        check_outside_inputs(output, list(_list_inputs(inputs, options)))
    elif Path(output).expanduser().exists():
        raise SettingError(f"The output {output} already exists. Remove it, or choose a new name.")
    else:
        check_model_output(output.rstrip("/"), *inputs, **options)


def check_table_output(output: str | None, *inputs: Any, **options: Any) -> None:
    """Like `check_model_output`, for a table whose format follows from the extension of `output`."""
    from cuvee.data.io.writers import get_output_format

    get_output_format(output)
    if output not in (None, "-"):
        check_model_output(str(output), *inputs, **options)


def save_model(model: cuvee.BaseModel, output: str) -> None:
    from cuvee.utils.progress import log_info

    model.save(output)
    log_info(f"Saved {output}.")


@contextmanager
def open_model(path: str, scheduler: str | None) -> Iterator[cuvee.BaseModel]:
    """Yield the model at `path`, on the cluster of `scheduler` if it is given. Its methods return Polars tables."""
    from cuvee.cluster import connect_client
    from cuvee.models.base import use_polars_results

    with connect_client(scheduler) as client, use_polars_results():
        yield cuvee.load(path, client=client)


def call_method(model: str, name: str, *arguments: Any, **options: Any) -> Any:
    """Return the result, in Polars, of the method `name` of the model in the file `model`."""
    with open_model(model, options.pop("client", None)) as loaded:
        return loaded.get_method(name)(*arguments, **options)


def write_result(model: str, name: str, output: str | None, *tables: Any, **options: Any) -> None:
    """Write the table that the method `name` returns for `tables` to `output`."""
    from cuvee.data.io.writers import write_table

    check_table_output(output, model, *tables, **options)
    if "client" in options:  # the workers write the output
        call_method(model, name, *tables, output=output or "-", **options)
    else:
        write_table([call_method(model, name, *tables, **options)], output)
