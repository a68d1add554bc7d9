"""Features from numbers and dates."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

import numpy as np
import polars as pl

from cuvee.arrays import Doubles
from cuvee.data.parsing.numbers import find_decimal_separators, is_string_column, parse_numbers
from cuvee.data.parsing.options import DecimalSeparator, ParseOptions
from cuvee.data.parsing.timestamps import parse_timestamps
from cuvee.stored import require, stored

if TYPE_CHECKING:
    from scipy.sparse import csr_array

type NumericKind = Literal["numeric", "date", "year"]

YEAR_IN_TITLE_PATTERN = r"\(((?:18|19|20)\d\d)\)\s*$"
MAX_VALUE_KNOTS = 24
"""A column with up to this many distinct values gets a knot at each, so that they also work as categories."""
_QUANTILE_KNOT_COUNT = 8
_MAX_RARE_FRACTION = 0.2
_MAX_STANDARD_SCORE = 6.0
"""The linear term is clipped here, so that one outlier cannot dominate a fit."""
_TERM_WEIGHT = 0.75
"""The weight of the linear term and of the hat functions, which gives them a joint norm of about 1."""
_PLACEHOLDER_PATTERN = (
    r"(?i)^\s*(unknown|unk|missing|unspecified|undefined|unavailable|unrated|tb[acd]|n\.?[ad]\.?|no data"
    r"|not (available|applicable|known|specified|given|set|rated))\s*$"
)


def clear_placeholders(column: pl.Series) -> pl.Series:
    """Return `column` with null for words such as "Unknown", which stand for a missing number or date."""
    if not is_string_column(column):
        return column
    text = pl.first().cast(pl.String)
    return column.to_frame().select(pl.when(~text.str.contains(_PLACEHOLDER_PATTERN)).then(text)).to_series()


def parse_values(column: pl.Series, kind: NumericKind, options: ParseOptions) -> tuple[Doubles, ParseOptions]:
    """Return the numbers in `column`, with NaN where missing, and `options` with the formats that it determined."""
    if kind == "year":
        return parse_numbers(column.cast(pl.String).str.extract(YEAR_IN_TITLE_PATTERN), options), options
    column = clear_placeholders(column)
    if kind == "date":
        return parse_timestamps(column, options)
    if options.decimal is None and is_string_column(column):
        separators = find_decimal_separators([column])
        options = replace(options, decimal=separators.pop() if len(separators) == 1 else None)
    return parse_numbers(column, options), options


def find_stored_separator(options: Iterable[ParseOptions]) -> DecimalSeparator | None:
    """Return the first decimal separator that any of `options` has."""
    return next((entry.decimal for entry in options if entry.decimal), None)


@stored("cuvee.numeric_encoder")
class Numeric:
    """The feature `(x - mean) / scale`, and hat functions that interpolate between knots so that curves can be learned.

    A column of two values has no knots. If one of them is rare, the feature is 1 for it and 0 for the other.
    """

    column: str
    kind: NumericKind
    parse_options: ParseOptions
    mean: float
    scale: float
    knots: Doubles

    @staticmethod
    def fit(column: pl.Series, kind: NumericKind, options: ParseOptions) -> Numeric | None:
        """Return an encoder of `column`, or None if it is constant."""
        values, options = parse_values(column, kind, options)
        values = np.sort(values[~np.isnan(values)])
        knots = np.unique(values)
        if len(knots) < 2:
            return None
        max_magnitude = np.abs(knots).max()
        normalized = values / max_magnitude  # The squares of these cannot overflow.
        mean, scale = normalized.mean() * max_magnitude, normalized.std() * max_magnitude
        if len(knots) == 2:
            upper_fraction = np.mean(values == knots[1])
            if abs(upper_fraction - 0.5) > 0.5 - _MAX_RARE_FRACTION:
                mean, rare_value = knots if upper_fraction < 0.5 else knots[::-1]
                scale = rare_value - mean
            knots = knots[:0]
        elif len(knots) > MAX_VALUE_KNOTS:
            knots = _select_quantile_knots(values, knots)
        return Numeric(
            column=column.name, kind=kind, parse_options=options, mean=float(mean), scale=float(scale), knots=knots
        )

    @property
    def feature_count(self) -> int:
        """The number of feature columns."""
        return 1 + len(self.knots)

    def encode(self, column: pl.Series) -> csr_array:
        """Return a row of features for each value of `column`."""
        return self.encode_values(parse_values(column, self.kind, self.parse_options)[0])

    def encode_values(self, values: Doubles) -> csr_array:
        """Return a row of features for each of `values`, which is empty for NaN."""
        from scipy.sparse import csr_array

        is_present = ~np.isnan(values)
        present = values[is_present]
        linear = np.clip((present - self.mean) / self.scale, -_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE)
        if len(self.knots):
            left = np.clip(np.searchsorted(self.knots, present, side="right") - 1, 0, len(self.knots) - 2)
            fraction = np.clip((present - self.knots[left]) / np.diff(self.knots)[left], 0, 1)
            entries = _TERM_WEIGHT * np.stack([linear, 1 - fraction, fraction], axis=1)
            indices = np.stack([np.zeros_like(left), left + 1, left + 2], axis=1)
        else:
            entries, indices = linear[:, None], np.zeros((len(present), 1), np.int32)
        entries[np.abs(entries) < 1e-9] = 0  # Rounding errors would make the sparsity depend on the unit.
        indptr = np.append(0, np.cumsum(is_present)) * entries.shape[1]
        arrays = entries.astype(np.float32).ravel(), indices.ravel(), indptr
        matrix = csr_array(arrays, shape=(len(values), self.feature_count))
        matrix.eliminate_zeros()
        return matrix

    def check(self) -> None:
        has_increasing_knots = self.knots.ndim == 1 and len(self.knots) != 1 and np.all(np.diff(self.knots) > 0)
        require(
            has_increasing_knots and np.isfinite([self.mean, self.scale, *self.knots]).all() and self.scale,
            "Numeric must have a finite mean, a nonzero scale and increasing knots",
        )


def _select_quantile_knots(values: Doubles, distinct_values: Doubles) -> Doubles:
    levels = np.linspace(0, 1, _QUANTILE_KNOT_COUNT)
    knots = np.unique(np.quantile(values, levels, method="nearest"))
    if len(knots) > _QUANTILE_KNOT_COUNT // 2:
        return knots
    # One value fills most rows, so the quantiles of the rows do not cover the other values.
    return np.union1d(knots, np.quantile(distinct_values, levels, method="nearest"))
