"""Lengths of time as options give them."""

import re
from datetime import timedelta
from typing import Any

from cuvee.errors import SettingError
from cuvee.options import format_option

_UNIT_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800, "y": 31_557_600}
_DURATION = re.compile(rf"(\d+(?:\.\d+)?) ?({'|'.join(_UNIT_SECONDS)})")


def parse_duration(name: str, value: Any) -> float:
    """Return the option `name` in seconds, from a string such as "7d" or a timedelta. A unit is required."""
    seconds = 0.0
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str) and (match := _DURATION.fullmatch(value.strip().lower())):
        seconds = float(match[1]) * _UNIT_SECONDS[match[2]]
    if not 0 < seconds < float("inf"):
        units = ", ".join(_UNIT_SECONDS)
        raise SettingError(f"{format_option(name)} must be a positive duration such as '7d' ({units}), got {value!r}.")
    return seconds
