"""The commands that write a model."""

from pathlib import Path
from typing import Any

from click import Argument, Option

import cuvee
from cuvee.cli.app import COMMON_OPTIONS, DATA_FILES, MODEL_FILE, command
from cuvee.cli.files import MODEL_OUTPUT, check_directory_output, check_model_output, open_model, save_model
from cuvee.errors import SettingError

RECOMMENDER_OPTIONS = (
    "user item target time weight event target_event context users items feedback types effort combiner chunks seed"
)
_JOB_OPTIONS = f"effort combiner kernels types seed {COMMON_OPTIONS}"
_TABLE = Argument(["table"])


@command(DATA_FILES, MODEL_OUTPUT, options=f"{RECOMMENDER_OPTIONS} client partitions {COMMON_OPTIONS}")
def fit(data: str | list[str], output: str, client: str | None = None, **options: Any) -> None:
    """Fit a model to a table of ratings, clicks or events. Columns with common names are found without options."""
    from cuvee.cluster import connect_client

    is_partitioned = client and "partitions" in options
    (check_directory_output if is_partitioned else check_model_output)(output, data, **options)
    if client and not is_partitioned and Path(output).expanduser().exists():  # a directory cannot replace a file
        raise SettingError(f"The output {output} already exists. Remove it, or choose a new name.")
    with connect_client(client) as connection:
        save_model(cuvee.fit(data, client=connection, **options), output)


@command(
    MODEL_FILE,
    Argument(["data"], required=False),
    MODEL_OUTPUT,
    Option(["--delete-user", "user_ids"], multiple=True, metavar="ID", help="A user to remove. Repeatable."),
    options=f"users items max_age delete_users client {COMMON_OPTIONS}",
)
def update(
    model: str, data: str | None, output: str, user_ids: tuple[str, ...], client: str | None = None, **options: Any
) -> None:
    """Add or remove rows, users and items. The output may be the model's file or directory."""
    from cuvee.utils.file_lock import lock_file

    if user_ids and "delete_users" in options:
        raise SettingError("Give --delete-user or --delete-users, not both.")
    (check_directory_output if Path(model).expanduser().is_dir() else check_model_output)(output, data, **options)
    if user_ids:
        options["delete_users"] = list(user_ids)
    # The model is loaded under the lock, so that concurrent updates keep each other's rows.
    with lock_file(output), open_model(model, client) as loaded:
        save_model(loaded.get_method("update")(data, **options), output)


@command(_TABLE, MODEL_OUTPUT, options=f"task target tasks regularizer rank {_JOB_OPTIONS}")
def fit_tasks(table: str, output: str, **options: Any) -> None:
    """Fit many related tasks. Every other column is a feature."""
    check_model_output(output, table, **options)
    save_model(cuvee.fit_tasks(table, **options), output)


@command(
    Argument(["tables"], nargs=-1, required=True),
    MODEL_OUTPUT,
    options=f"labels unknown absent structured_loss {_JOB_OPTIONS}",
)
def fit_labels(tables: tuple[str, ...], output: str, **options: Any) -> None:
    """Fit the labels of documents, in one table or several. Every other column is a feature."""
    check_model_output(output, tables, **options)
    save_model(cuvee.fit_labels(list(tables), **options), output)


@command(_TABLE, MODEL_OUTPUT, options=f"query item target queries items loss rank {_JOB_OPTIONS}")
def fit_ranking(table: str, output: str, **options: Any) -> None:
    """Fit the order of each query's items."""
    check_model_output(output, table, **options)
    save_model(cuvee.fit_ranking(table, **options), output)


@command(_TABLE, MODEL_OUTPUT, options=f"series time target static horizon {_JOB_OPTIONS}")
def fit_series(table: str, output: str, **options: Any) -> None:
    """Fit many related series, to forecast them and to fill their gaps."""
    check_model_output(output, table, **options)
    save_model(cuvee.fit_series(table, **options), output)
