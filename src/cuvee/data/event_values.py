"""What each event type is worth as evidence of interest, relative to a target event, and how it is displayed."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cuvee.arrays import as_floats
from cuvee.data.dataset import ITEM, USER, Dataset

_MIN_VALUE = 0.02


def learn_event_values(data: Dataset) -> Dataset:
    """Return `data` with a value for each event type: the square root of the rate at which its pairs convert.

    A pair converts if it also has a target event. These values weight the histories. The blend separately learns a
    weight for each type's own estimates, which may be negative.
    """
    if data.event is None or data.is_target_event is None:
        return data
    type_count = len(data.is_target_event)
    keys = (data.codes[USER].astype(np.int64) * data.sizes[ITEM] + data.codes[ITEM]) * type_count + data.event
    rows = np.unique(keys, return_index=True)[1]
    has_converted = data.take(data.is_target_row).pairs.contains(data.codes[USER][rows], data.codes[ITEM][rows])
    local_counts = np.array([np.bincount(data.event[rows], weights, type_count) for weights in (has_converted, None)])
    conversions, totals = data.communicator.all_reduce_sum("conversions by event type", local_counts)
    values = np.maximum(np.sqrt(conversions / (totals + 1)), _MIN_VALUE)
    return replace(data, event_values=as_floats(np.where(data.is_target_event, 1, values)))


def name_event_types(event_names: Sequence[str], text: str) -> str:
    """Return `text` with "view event" for "event type 2". Predictors see only codes, so estimates are named by them."""
    names = {f"event type {code}": f"{name} event" for code, name in enumerate(event_names)}
    return re.sub(r"event type \d+", lambda match: names.get(match[0], match[0]), text)
