"""Columns of event types, such as view, cart and purchase."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from cuvee.arrays import Codes, Mask, as_codes
from cuvee.data.column_names import find_column, normalize_name
from cuvee.data.io import Table
from cuvee.data.io.dataframes import as_series
from cuvee.data.parsing.numbers import is_string_column, reject_values
from cuvee.data.schema.column_content import read_sample
from cuvee.data.vocabulary import Vocabulary
from cuvee.errors import DataError, SettingError
from cuvee.options import format_option
from cuvee.utils.formatting import format_names

MISSING_EVENT = -1
MAX_EVENT_TYPES = 100
_MAX_DETECTED_TYPES = 20
_COLUMN_NAMES = tuple(
    f"{stem}{suffix}"
    for stem in ("event", "action", "behavior", "behaviour", "interaction", "feedback", "activity")
    for suffix in ("", "type", "name", "kind")
)
_CONVERSION_NAMES = ("purchase", "transaction", "buy", "order", "checkout", "conversion", "like", "favorite")
"""Common names of a target event, the most likely first."""
_EVENT_NAMES = frozenset(
    (
        *_CONVERSION_NAMES,
        *("view", "pageview", "pv", "impression", "click", "cart", "addtocart", "removefromcart", "wishlist", "fav"),
        *("dislike", "skip", "play", "share", "bookmark", "follow", "comment", "return", "refund", "read", "star"),
        *("viewed", "clicked", "purchased", "bought", "liked", "disliked"),
    )
)


def check_no_event_column(table: Table, columns: Sequence[str]) -> None:
    """Raise DataError if one of the unused `columns` looks like event types, which would all count alike."""
    for column in columns:
        if names := _detect_event_names(table, column):
            suggestion = find_column(names, *_CONVERSION_NAMES) or names[-1]
            raise DataError(
                f"Column {column!r} of {table.name} looks like event types: {format_names(names)}. Pass "
                f"{format_option('event', column)} with the type to predict, such as "
                f"{format_option('target_event', suggestion)}, or {format_option('event', False)} to count all rows "
                "alike."
            )


def _detect_event_names(table: Table, column: str) -> tuple[str, ...]:
    """Return the values of `column` if there are several and its name or they suggest event types."""
    sample = read_sample(table, column)
    if not (is_string_column(sample) or sample.dtype.is_integer()) or sample.n_unique() > _MAX_DETECTED_TYPES:
        return ()
    values = sample.unique().cast(pl.String)
    known_count = sum(normalize_name(value) in _EVENT_NAMES for value in values)
    if normalize_name(column) not in _COLUMN_NAMES and known_count <= len(values) / 2:
        return ()
    names = _get_distinct_names(table[column])
    return names if 1 < len(names) <= _MAX_DETECTED_TYPES else ()


def find_event_column(table: Table, columns: Sequence[str]) -> str:
    """Return the only one of `columns` that looks like event types."""
    matches = [column for column in columns if _detect_event_names(table, column)]
    if len(matches) != 1:
        raise SettingError(
            f"{format_option('target_event')} requires {format_option('event')}, the column of event types. "
            f"The unused columns of {table.name} are {format_names(columns) or 'none'}."
        )
    return matches[0]


def _get_distinct_names(column: pl.Series) -> tuple[str, ...]:
    """Return the sorted canonical values of `column`, with one of those that differ only in letter case."""
    values = Vocabulary.from_ids(column).canonical_ids[1:]
    return tuple(values.filter(values.str.to_lowercase().is_first_distinct()))


def fit_event_types(column: pl.Series, target_event: Any) -> tuple[tuple[str, ...], Mask]:
    """Return the names of the event types in `column`, and for each whether `target_event` lists it."""
    names = _get_distinct_names(column)
    if len(names) > MAX_EVENT_TYPES:
        raise DataError(
            f"{format_option('event', column.name)} must have at most {MAX_EVENT_TYPES} types, got {len(names):,}."
        )
    requested = list_target_events(target_event)
    indices = _find_event_indices(as_series("target_event", requested), names)
    if not requested or (indices == MISSING_EVENT).any():
        raise SettingError(
            f"{format_option('target_event')} must be one or more of the types in column {column.name!r} "
            f"({format_names(names)}), got {target_event!r}."
        )
    return names, np.isin(np.arange(len(names)), indices)


def list_target_events(target_event: Any) -> list[Any]:
    """Return `target_event`, which is None, one value or several, as a list."""
    if target_event is None:
        return []
    is_collection = hasattr(target_event, "__iter__") and not isinstance(target_event, str)
    return list(target_event) if is_collection else [target_event]


def encode_events(column: pl.Series, names: Sequence[str]) -> Codes:
    """Return the index in `names` of each value of `column`, or `MISSING_EVENT` for an empty one."""
    indices = _find_event_indices(column, names)
    if (is_missing := indices == MISSING_EVENT).any():
        has_value = Vocabulary().extend_and_encode(column)[1] > 0
        problem = f"is not one of the model's event types ({format_names(names)}). Remove the row, or refit the model."
        reject_values(column, is_missing & has_value, problem)
    return indices


def _find_event_indices(values: pl.Series, names: Sequence[str]) -> Codes:
    vocabulary, name_codes = Vocabulary().extend_and_encode(pl.Series(names, dtype=pl.String))
    indices = np.full(vocabulary.size, MISSING_EVENT, np.int32)
    indices[name_codes] = np.arange(len(names))
    return as_codes(indices[vocabulary.encode_ignoring_case(values)])
