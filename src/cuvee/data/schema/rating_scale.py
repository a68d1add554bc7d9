"""Checks of target values against the rating scale that the other values imply."""

import numpy as np

from cuvee.arrays import Doubles, Floats, Longs, as_floats
from cuvee.data.dataset import MAX_LEVELS
from cuvee.data.io import Table
from cuvee.data.parsing.numbers import reject_values
from cuvee.options import format_option

UNBOUNDED = as_floats([-np.inf, np.inf])
_MIN_ROW_COUNT = 100
"""Fewer ratings than this do not determine a scale."""
_MIN_END_COUNT = 20
_OUTLIER_DISTANCE = 20
"""A value is an outlier if it is this many scale lengths beyond an end of a discrete scale."""
_MIN_SPIKE_RATIO = 5
"""A value next to the scale is a likely missing-value code if it is this many times as frequent as its neighbor."""
_SENTINELS = (-9999, -999, -99, -9, 9, 99, 999, 9999, 99999)


def check_missing_value_codes(table: Table, column: str, target: Floats) -> None:
    """Raise DataError if the lowest or highest value of `target` looks like a code for "not rated"."""
    levels, counts = _count_levels(target)
    if counts.sum() < _MIN_ROW_COUNT or len(levels) < 3:
        return
    # Negation makes the highest value the lowest, so that one test serves both ends.
    for sign, ordered_levels, ordered_counts in ((1, levels, counts), (-1, -levels[::-1], counts[::-1])):
        code = sign * ordered_levels[0]
        if _is_missing_value_code(code, ordered_levels, ordered_counts):
            others = levels[levels != code]
            problem = (
                f"is in {ordered_counts[0] / counts.sum():.1%} of the rows and far from the other ratings, which are "
                f"from {others[0]:g} to {others[-1]:g}. Pass {_format_missing_value(code)} if it means "
                f"not rated, or {format_option('missing_values', [])} if it is a rating."
            )
            with table.locate_errors():
                reject_values(table[column], target == code, problem)


def _count_levels(target: Floats) -> tuple[Doubles, Longs]:
    levels, counts = np.unique(target, return_counts=True)
    is_present = ~np.isnan(levels)
    return levels[is_present].astype(np.float64), counts[is_present]


def _is_missing_value_code(code: float, levels: Doubles, counts: Longs) -> bool:
    """Return whether `levels[0]`, whose value in the table is `code`, does not belong with the other levels."""
    scale, scale_counts = levels[1:], counts[1:]
    gap, length, max_step = scale[0] - levels[0], scale[-1] - scale[0], np.diff(scale).max()
    is_discrete = len(scale) <= MAX_LEVELS
    if len(scale) > 2 and is_discrete and gap > _OUTLIER_DISTANCE * length:
        return True
    if not is_discrete and counts[0] < 3:
        return False
    if code in _SENTINELS:
        return bool(gap >= length and gap > 2 * max_step)
    if code not in (0, -1) or code != levels[0] or scale[0] < 0 or len(scale) < 3:
        return False
    if gap > 1.5 * max_step:
        return True
    # Counts and relevance grades also peak at 0, but unlike ratings they fall from there on.
    is_top_heavy = np.average(scale, weights=scale_counts) > scale[0] + length / 2
    is_spike = counts[0] > _MIN_SPIKE_RATIO * scale_counts[0]
    return bool(is_discrete and is_spike and (is_top_heavy or code == -1))


def compute_rating_bounds(target: Floats) -> Floats:
    """Return the exclusive bounds of later ratings: a quarter of a discrete scale's length beyond each end.

    An end that few rows reach may not be the end of the scale, and gives no bound. A positive scale excludes 0.
    """
    levels, counts = _count_levels(target)
    if not 2 < len(levels) <= MAX_LEVELS:
        return UNBOUNDED
    is_frequent = counts[[0, -1]] >= max(_MIN_END_COUNT, counts.sum() / 100)
    margins = np.array([-1, 1]) * np.ptp(levels) / 4
    bounds = as_floats(np.where(is_frequent, levels[[0, -1]] + margins, UNBOUNDED))
    if levels[0] > 0 and counts.sum() >= _MIN_ROW_COUNT:
        bounds[0] = max(bounds[0], 0)
    return bounds


def check_rating_bounds(table: Table, column: str, target: Floats, bounds: Floats, allows_zero: bool) -> None:
    """Raise DataError if a value of `target` is not strictly between `bounds`."""
    is_outside = (target <= bounds[0]) | (target >= bounds[1])
    if allows_zero:
        is_outside &= target != 0
    if is_outside.any():
        option = _format_missing_value(float(target[is_outside.argmax()]))
        problem = f"is off the model's scale. Pass {option} if it means not rated; otherwise convert it or refit."
        with table.locate_errors():
            reject_values(table[column], is_outside, problem)


def _format_missing_value(value: float) -> str:
    return format_option("missing_values", [int(value) if value.is_integer() else float(f"{value:g}")])
