"""Values as text for log messages and errors."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import SupportsInt


def format_names(names: Iterable[str], max_count: int = 12) -> str:
    """Return the first `max_count` of `names`, quoted and separated by commas, and the number of the others."""
    quoted = [repr(name[:40]) for name in names]
    return ", ".join(quoted[:max_count]) + (f" and {len(quoted) - max_count:,} more" if len(quoted) > max_count else "")


def format_count(count: SupportsInt, noun: str) -> str:
    """Return `count` followed by `noun` in the singular or the plural."""
    return f"{int(count):,} {noun}{'' if int(count) == 1 else 's'}"


def format_date(seconds: float) -> str:
    """Return the UTC date of a Unix timestamp in ISO format."""
    return f"{datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds):%Y-%m-%d}"
