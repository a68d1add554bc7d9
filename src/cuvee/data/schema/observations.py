"""The encoding of test rows, and the detection of those that were trained on."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from cuvee.arrays import Codes, Floats, Mask
from cuvee.data.dataset import ITEM, USER, Dataset, Queries
from cuvee.data.io import Source
from cuvee.data.schema.base import BaseSchema
from cuvee.data.schema.queries import encode_query_modes
from cuvee.data.schema.replay_detection import (
    are_members,
    compute_duplicate_fraction,
    find_replayed_rows,
    has_coarse_times,
    hash_rows,
)
from cuvee.data.schema.table_matching import match_observation_columns, open_later_table, read_later_values
from cuvee.errors import DataError
from cuvee.utils import progress
from cuvee.utils.parallel import split_range

_BATCH_SIZE = 2**22
_MAX_DUPLICATE_FRACTION = 0.01
"""If fewer training rows than this have a duplicate, a test row that equals one is a copy, even with a coarse time."""


class Observations(NamedTuple):
    """Test rows as a table and in codes."""

    frame: pl.DataFrame
    queries: Queries
    target: Floats
    """1 for implicit feedback."""
    weight: Floats | None
    event: Codes | None


def encode_observations(
    schema: BaseSchema, source: Source, users: Source, items: Source, allows_empty: bool
) -> Observations:
    """Return the rows of `source` that have a target and a nonzero weight."""
    table = open_later_table(schema, source)
    roles = match_observation_columns(schema, table)
    values = read_later_values(schema, table, roles)
    queries = replace(encode_query_modes(schema, table, roles, users, items), time=values.time)
    rows, reasons = values.find_usable_rows({})
    values = values.take(rows)
    if not (len(values.target) or allows_empty):
        raise DataError(f"There are no rows with a target in {table.name}.")
    if reasons:
        progress.log_info(f"Left out of the test rows: {', '.join(reasons)}.")
    frame = table.frame if isinstance(rows, slice) else table.frame.filter(rows)
    return Observations(frame, queries.take(rows), values.target, values.weight, values.event)


def find_training_rows(observations: Observations, data: Dataset) -> Mask:
    """Return which of `observations` are rows of the training data `data`.

    Such a row has the IDs, context and target of a training row, and its time if both have one. Impressions and events
    recur, so they count only if both have a time.
    """
    test = Dataset(
        modes=data.modes,
        codes=observations.queries.codes,
        target=observations.target,
        weight=observations.weight,
        time=observations.queries.time,
        event=observations.event,
    )
    is_candidate = np.ones(len(data), np.bool_)
    for mode in (USER, ITEM):
        is_tested = np.zeros(data.sizes[mode], np.bool_)
        is_tested[test.codes[mode]] = True
        is_candidate &= is_tested[data.codes[mode]]
    if data.feedback_type.keeps_latest_duplicate and data.modes[USER].has_ids and data.modes[ITEM].has_ids:
        return _find_training_ratings(test, data, np.flatnonzero(is_candidate))
    if test.time is None or data.time is None:
        return np.zeros(len(test), np.bool_)
    in_period = data.time >= np.fmin.reduce(test.time, initial=np.inf)
    training_hashes = hash_rows(data.take(is_candidate & in_period))
    if has_coarse_times(test.time) and compute_duplicate_fraction(training_hashes) > _MAX_DUPLICATE_FRACTION:
        return find_replayed_rows(test, data)
    return are_members(hash_rows(test), training_hashes) & ~np.isnan(test.time)


def _find_training_ratings(test: Dataset, data: Dataset, candidate_rows: np.ndarray) -> Mask:
    def build_keys(rows: Dataset) -> pl.DataFrame:
        time = np.full(len(rows), np.nan) if rows.time is None else rows.time
        return pl.DataFrame({"hash": hash_rows(rows, include_time=False), "time": time})

    test_keys = build_keys(test).with_row_index("row")
    is_trained_on = np.zeros(len(test), np.bool_)
    for batch in split_range(len(candidate_rows), _BATCH_SIZE):
        pairs = test_keys.join(build_keys(data.take(candidate_rows[batch])), on="hash")
        gap = (pl.col("time") - pl.col("time_right")).abs()
        is_trained_on[pairs.filter(gap.is_nan() | (gap < 1e-3))["row"].to_numpy()] = True
    return is_trained_on
