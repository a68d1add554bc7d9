"""The binning of a numeric context."""

import numpy as np
import polars as pl

from cuvee.arrays import Codes, Doubles, Mask
from cuvee.data.dataset import UNKNOWN, Features
from cuvee.data.encoding.encoder import Encoder
from cuvee.data.encoding.numeric import NumericKind, parse_values
from cuvee.data.parsing.numbers import CONVERSION_BATCH_SIZE
from cuvee.data.parsing.options import ParseOptions
from cuvee.stored import require, stored
from cuvee.utils.parallel import parallel_map, split_range

_MAX_BIN_COUNT = 64
_SAMPLE_SIZE = 1_000_000
_EDGE_FRACTION = 0.4999
"""An edge is just short of halfway between two centers, so that rounding does not decide the bin of a midpoint."""


@stored("cuvee.bins")
class Bins:
    """A value's code is that of the nearest center. The centers are quantiles, or all values if they are few."""

    kind: NumericKind
    parse_options: ParseOptions
    centers: Doubles

    @staticmethod
    def fit(column: pl.Series, kind: NumericKind, options: ParseOptions) -> Bins:
        """Return the bins of `column`."""
        values, options = parse_values(column, kind, options)
        values = values[~np.isnan(values)]
        sample = values[:: len(values) // _SAMPLE_SIZE + 1]
        centers = np.unique(sample)
        if len(centers) > _MAX_BIN_COUNT:
            levels = (np.arange(_MAX_BIN_COUNT) + 0.5) / _MAX_BIN_COUNT
            centers = np.unique(np.quantile(sample, levels, method="nearest"))
        return Bins(kind=kind, parse_options=options, centers=centers)

    @property
    def size(self) -> int:
        """The number of codes, `UNKNOWN` included."""
        return len(self.centers) + 1

    def encode(self, column: pl.Series) -> Codes:
        """Return the code of each value of `column`, or `UNKNOWN` where it is missing."""
        values, _ = parse_values(column, self.kind, self.parse_options)
        edges = self.centers[:-1] + _EDGE_FRACTION * np.diff(self.centers)
        codes = np.empty(len(values), np.int32)

        def encode_batch(batch: slice) -> None:
            is_missing = np.isnan(values[batch]) | (self.size == 1)
            codes[batch] = np.where(is_missing, UNKNOWN, np.searchsorted(edges, values[batch]) + 1)

        parallel_map(encode_batch, split_range(len(values), CONVERSION_BATCH_SIZE))
        return codes

    def decode(self, codes: Codes) -> pl.Series:
        """Return the center of each of `codes`, or null for `UNKNOWN`."""
        return pl.Series(np.append(np.nan, self.centers)[codes], nan_to_null=True)

    def find_values_in_range(self, column: pl.Series) -> Mask:
        """Return whether each value of `column` is between the first and the last center."""
        values, _ = parse_values(column, self.kind, self.parse_options)
        return (values >= self.centers.min(initial=np.inf)) & (values <= self.centers.max(initial=-np.inf))

    def build_features(self, name: str) -> Features | None:
        """Return numeric features for each code, or None if there are fewer than two bins."""
        table = pl.DataFrame({name: self.centers})
        encoder = Encoder.fit(table, {name: "numeric"})
        return encoder.encode(table) if encoder.column_encoders else None

    def check(self) -> None:
        require(self.centers.ndim == 1, "Bins.centers must be one-dimensional")
