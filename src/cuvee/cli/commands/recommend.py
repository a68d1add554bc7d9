"""The commands that write lists and vectors."""

from pathlib import Path
from typing import Any

from click import Argument

from cuvee.cli.app import COMMON_OPTIONS, MODEL_FILE, command
from cuvee.cli.files import TABLE_OUTPUT, call_method, check_table_output, write_result
from cuvee.errors import SettingError

_QUERY_OPTIONS = "k query_time include_seen context rank_by allow deny item_columns original_names"


def _select_ids(ids: tuple[str, ...], table: str | None, flag: str) -> list[str] | Path | None:
    if ids and table:
        raise SettingError(f"Give IDs or {flag}, not both.")
    return Path(table) if table else list(ids) or None


@command(
    MODEL_FILE,
    Argument(["ids"], nargs=-1, metavar="[USER]..."),
    TABLE_OUTPUT,
    options=f"users history recent {_QUERY_OPTIONS} item_filter max_per items because client {COMMON_OPTIONS}",
)
def recommend(model: str, ids: tuple[str, ...], output: str | None, users: str | None = None, **options: Any) -> None:
    """List the best items of each USER, or of every user."""
    check_table_output(output, model, users, **options)
    call_method(model, "recommend", _select_ids(ids, users, "--users"), output=output or "-", **options)


@command(
    MODEL_FILE,
    Argument(["ids"], nargs=-1, metavar="[ITEM]..."),
    TABLE_OUTPUT,
    options=f"items {_QUERY_OPTIONS} {COMMON_OPTIONS}",
)
def recommend_users(
    model: str, ids: tuple[str, ...], output: str | None, items: str | None = None, **options: Any
) -> None:
    """List the best audience for each ITEM."""
    if (requested := _select_ids(ids, items, "--items")) is None:
        raise SettingError("Give item IDs or --items, got neither.")
    write_result(model, "recommend_users", output, requested, **options)


@command(
    MODEL_FILE,
    Argument(["ids"], nargs=-1, metavar="[ID]..."),
    TABLE_OUTPUT,
    options=f"k mode basket allow deny item_filter max_per items item_columns {COMMON_OPTIONS}",
)
def similar(model: str, ids: tuple[str, ...], output: str | None, **options: Any) -> None:
    """List the items or users that are most similar to each ID, or to every one."""
    write_result(model, "similar", output, list(ids) or None, **options)


@command(MODEL_FILE, TABLE_OUTPUT, options=f"mode history {COMMON_OPTIONS}")
def vectors(model: str, output: str | None, **options: Any) -> None:
    """Write the vector of each item or user."""
    write_result(model, "vectors", output, **options)
