"""The description of how the training data was read."""

from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from cuvee.data.dataset import ITEM, USER, Dataset
from cuvee.data.encoding import Bins
from cuvee.data.io import Table
from cuvee.data.parsing.numbers import format_value
from cuvee.data.schema.base import FIRST_CONTEXT, BaseSchema
from cuvee.data.schema.role_candidates import format_id_options
from cuvee.options import format_option
from cuvee.utils.formatting import format_count, format_date, format_names

LINE_SEPARATOR = "\n  "
_SAMPLE_PREFIX = "sample IDs"
"""Starts every line that quotes IDs, so that such lines can be removed with the users."""
_SAMPLE_ID_COUNT = 3


def describe_table(table: Table, schema: BaseSchema, data: Dataset) -> Iterator[str]:
    """Yield the lines that describe the main table."""
    roles = schema.roles
    yield f"Read {format_count(len(data), data.feedback_type.row_noun)} from {table.name} (feedback: {data.feedback})"
    for mode, column in zip(data.modes, (roles.user, roles.item), strict=False):
        if column:
            yield f"{mode.name}: {column}, {format_count(mode.size - 1, mode.name)}"
    if not table.has_header and roles.user and roles.item:
        user_ids, item_ids = (_format_ids(_get_first_ids(schema, mode)) for mode in (USER, ITEM))
        swap_options = format_id_options(roles.item, roles.user)
        yield f"{_SAMPLE_PREFIX}: users {user_ids}; items {item_ids}. To swap them, pass {swap_options}"
    for index in range(FIRST_CONTEXT, len(data.modes)):
        yield _describe_context(schema, index)
    yield from _describe_values(schema, data)
    if unused := roles.get_unused_columns(table):
        yield f"not used: {format_names(unused)}"


def describe_encoding(table: Table, id_columns: Iterable[pl.Series]) -> Iterator[str]:
    """Yield the table's encoding if it is not UTF-8, with some of the IDs in `id_columns` that depend on it."""
    if table.encoding is None:
        return
    yield f"encoding of {table.name}: {table.encoding}. If that is wrong, pass {format_option('encoding', 'NAME')}"
    ids = pl.concat([pl.Series(dtype=pl.String), *(column.cast(pl.String).rename("") for column in id_columns)])
    if len(affected := ids.filter(ids.str.contains(r"[^\x00-\x7f]"))):
        yield f"{_SAMPLE_PREFIX} in that encoding: {_format_ids(affected)}"


def remove_sample_ids(summary: str) -> str:
    """Return `summary` without the lines that quote IDs."""
    return LINE_SEPARATOR.join(line for line in summary.split(LINE_SEPARATOR) if not line.startswith(_SAMPLE_PREFIX))


def _get_first_ids(schema: BaseSchema, mode: int) -> pl.Series:
    codes = np.arange(1, min(schema.sizes[mode], _SAMPLE_ID_COUNT + 1), dtype=np.int32)
    return schema.get_vocabulary(mode).decode(codes)


def _format_ids(ids: pl.Series) -> str:
    return ", ".join(map(format_value, ids.head(_SAMPLE_ID_COUNT)))


def _describe_context(schema: BaseSchema, index: int) -> str:
    mode, vocabulary, encoder = schema.get_context(index)
    if isinstance(vocabulary, Bins):
        return f"context: {mode.name}, numeric, {format_count(mode.size - 1, 'bin')}"
    kind = "categorical"
    if encoder:
        kind = "categorical and numeric" if mode.has_ids else encoder.column_encoders[0].kind
    return f"context: {mode.name}, {kind}, {format_count(mode.size - 1, 'value')}"


def _describe_values(schema: BaseSchema, data: Dataset) -> Iterator[str]:
    roles = schema.roles
    if data.feedback_type.has_binary_target:
        yield f"target: {roles.target}, {data.target.mean(dtype=np.float64):.2%} clicked"
    elif roles.target:
        yield f"target: {roles.target}, from {data.target.min():g} to {data.target.max():g}"
    elif roles.indicator:
        yield f"target: none, because {roles.indicator} is constant"
    if data.event is not None and data.is_target_event is not None:
        counts = np.bincount(data.event, minlength=len(schema.event_names))
        types = zip(schema.event_names, counts, data.is_target_event, strict=True)
        descriptions = (f"{count:,} {name}{' (target)' if is_target else ''}" for name, count, is_target in types)
        yield f"event: {roles.event}, {', '.join(descriptions)}"
    if data.weight is not None:
        yield f"weight: {roles.weight}, from {data.weight.min():g} to {data.weight.max():g}"
        if negative_count := np.count_nonzero(data.weight < 0):
            yield f"returns or dislikes: {format_count(negative_count, 'row')} with a negative weight"
    if data.time is not None:
        columns = f"{roles.time} and {roles.clock}" if roles.clock else roles.time
        period = f"{format_date(np.fmin.reduce(data.time))} to {format_date(np.fmax.reduce(data.time))}"
        date_order = schema.parse_options.date_order
        yield f"time: {columns}, from {period}" + (f" (date order {date_order})" if date_order else "")
