"""Command-line flags from the definitions in `cuvee.options`, and their values as Python arguments."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from cuvee.errors import SettingError
from cuvee.options import Option, get_flags, get_option

_TYPES: dict[str, type] = {"integer": int, "number": float}
_METAVARS = {"integer": "N", "number": "X", "string": "VALUE", "table": "FILE"}
_BOUND = r"(-?\.?\d[\d:eTZ ./+-]*)?"
"""A number, a timestamp or nothing."""
_RANGE = re.compile(rf"{_BOUND}\.\.{_BOUND}")


def _get_definition(function_name: str, keyword: str) -> Option:
    option = get_option(function_name, keyword)
    assert option is not None, keyword
    return option


def create_flags(function_name: str, keyword: str) -> list[click.Option]:
    """Return the flags that set `keyword`. Each is repeatable, so that a second use is detected instead of winning."""
    option, flags = _get_definition(function_name, keyword), get_flags(keyword)
    if option.kind == "boolean":
        result = [click.Option([*flags, keyword], is_flag=True, help=option.description)]
    else:
        metavar = option.metavar or "|".join(option.choices) or _METAVARS[option.kind]
        description = option.description + " Repeatable." * (option.is_repeatable or option.kind == "mapping")
        value_type = _TYPES.get(option.kind, str)
        result = [click.Option([*flags, keyword], multiple=True, type=value_type, metavar=metavar, help=description)]
    return result + [
        click.Option([switch.flag, f"{keyword}_switch"], is_flag=True, help=switch.description)
        for switch in filter(None, [option.switch])
    ]


def create_single_flag(*flags: str, default: Any = None, **attributes: Any) -> click.Option:
    """Return a flag that has no Python keyword in `cuvee.options`. Giving it twice is an error, as for the others."""
    return click.Option(
        flags,
        multiple=True,
        callback=lambda _, __, values: _get_only_value(flags[0], values) if values else default,
        **attributes,
    )


def _get_only_value(flag: str, values: tuple[Any, ...]) -> Any:
    if len(values) > 1:
        raise SettingError(f"{flag} is given {len(values)} times. Give it once.")
    return values[0]


def convert_values(function_name: str, keywords: Sequence[str], values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` with each option that was given as its Python argument, and without the other options."""
    result = dict(values)
    for keyword in keywords:
        option, value = _get_definition(function_name, keyword), result.pop(keyword)
        if option.switch and result.pop(f"{keyword}_switch"):
            if value:
                raise SettingError(f"Give {get_flags(keyword)[0]} or {option.switch.flag}, not both.")
            result[keyword] = option.switch.value
        elif value:
            result[keyword] = value if option.kind == "boolean" else _convert_value(keyword, option, value)
    return result


def _convert_value(keyword: str, option: Option, values: tuple[Any, ...]) -> Any:
    if option.kind == "mapping":
        return _parse_mapping(keyword, values)
    if option.is_repeatable:
        # An option that takes IDs or tables treats a string as an ID.
        return [_convert_path(keyword, value) if option.kind == "table" else value for value in values if value != ""]
    return _get_only_value(get_flags(keyword)[0], values)


def _convert_path(keyword: str, value: str) -> Path:
    """Return `value` as a path. A user may expect to give an ID instead, so the error explains the option."""
    is_plain_path = value != "-" and not any(character in value for character in "*?[:~")
    if is_plain_path and not Path(value).exists():
        raise SettingError(
            f"{get_flags(keyword)[0]} must name a file, got {value!r}, which does not exist. "
            "To give IDs, write them to a file, one on each line."
        )
    return Path(value)


def _parse_mapping(keyword: str, assignments: tuple[str, ...]) -> dict[str, Any]:
    flag, values_by_column = get_flags(keyword)[0], dict[str, list[str]]()
    for assignment in assignments:
        # A type or a count never has an equals sign, so a further one belongs to the column's name.
        split = assignment.rpartition if keyword in ("types", "max_per") else assignment.partition
        column, separator, value = split("=")
        if not separator:
            raise SettingError(f"{flag} must have the form COLUMN=VALUE, got {assignment!r}.")
        values_by_column.setdefault(column, []).append(value)

    result: dict[str, Any] = {}
    for column, values in values_by_column.items():
        if keyword == "item_filter" and not any(map(_RANGE.fullmatch, values)):
            result[column] = values
        elif len(values) > 1:
            raise SettingError(f"{flag} is given {len(values)} times for the column {column!r}. Give it once.")
        elif keyword == "item_filter":
            minimum, _, maximum = values[0].partition("..")
            result[column] = {"min": minimum or None, "max": maximum or None}
        else:
            result[column] = int(values[0]) if keyword == "max_per" and values[0].isdecimal() else values[0]
    return result
