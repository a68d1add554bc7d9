"""Context columns as modes.

A categorical column is a mode with IDs. An integer column whose values repeat has IDs and numeric features. Other
numbers and dates are binned. The entities of a list or text column are its distinct cells, with token features.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from cuvee.arrays import Codes, as_codes
from cuvee.data.dataset import UNKNOWN, Features, Mode, QueryFeatures
from cuvee.data.encoding import Bins, Encoder, FeatureType
from cuvee.data.encoding.type_inference import has_integer_values, has_repeated_values
from cuvee.data.parsing.options import ParseOptions
from cuvee.data.schema.feature_tables import append_feature_rows
from cuvee.data.vocabulary import Vocabulary

_ENCODER_SAMPLE_SIZE = 500_000
_MAX_ORDERED_VALUES = 100_000
"""Integers with more distinct repeated values than this are codes, and get no numeric features."""
_MAX_ORDERED_CONSECUTIVE_VALUES = 10_000
"""The same limit for integers that fill half of their range, as codes do and counts or prices do not."""
_ROW_ID_SAMPLE_SIZE = 200_000
_MIN_ROW_ID_COUNT = 100


class Context(NamedTuple):
    """A context mode and what encodes its column."""

    mode: Mode
    vocabulary: Vocabulary | Bins
    encoder: Encoder | None
    """Computes the features of the values in a `Vocabulary`, if they have any."""

    def encode(self, column: pl.Series) -> Codes:
        """Return the code of each value of `column`, or `UNKNOWN` for a missing or new value."""
        if isinstance(self.vocabulary, Bins):
            return self.vocabulary.encode(column)
        return self.vocabulary.encode_ignoring_case(_build_keys(column))

    def encode_with_features(self, column: pl.Series) -> tuple[Codes, QueryFeatures | None]:
        """Return `encode(column)`, and the features of the new values if there are any."""
        codes = self.encode(column)
        if self.encoder is None or not (is_new := (codes == UNKNOWN) & column.is_not_null().to_numpy()).any():
            return codes, None
        features = self.encoder.encode_rows(column.rename(self.mode.name), np.flatnonzero(is_new))
        return codes, QueryFeatures(features, as_codes(np.cumsum(is_new) * is_new))

    def extend_and_encode(self, column: pl.Series) -> tuple[Context, Codes]:
        """Return the context with the new values of `column` as further entities, and the codes of `column`."""
        codes = self.encode(column)
        if isinstance(self.vocabulary, Bins) or codes.all():
            return self, codes
        new_rows = np.flatnonzero(codes == UNKNOWN)
        vocabulary, codes[new_rows] = self.vocabulary.extend_and_encode(_build_keys(column.gather(new_rows)))
        features = self.mode.features
        if features and self.encoder:
            new_features = _encode_entities(self.encoder, column.rename(self.mode.name), codes, self.mode.size)
            features = append_feature_rows(features, new_features)
        return Context(replace(self.mode, size=vocabulary.size, features=features), vocabulary, self.encoder), codes


def fit_context(
    column: pl.Series, kind: FeatureType, is_declared: bool, options: ParseOptions
) -> tuple[Context, Codes]:
    """Return the context that `column` defines, and its codes. `is_declared` says that the caller chose `kind`."""
    if kind == "numeric" and not is_declared and has_integer_values(column):
        vocabulary, codes = Vocabulary().extend_and_encode(column)
        if has_repeated_values(vocabulary.size - 1, int(np.count_nonzero(codes))):
            encoder = None if _has_nominal_codes(vocabulary) else _fit_encoder(column, kind, options)
            return _build_context(column, vocabulary, codes, encoder, has_ids=True), codes
    if kind == "numeric" or kind == "date":
        bins = Bins.fit(column, "date" if kind == "date" else "numeric", options)
        if features := bins.build_features(column.name):
            mode = Mode(name=column.name, size=bins.size, features=features, has_ids=False, is_binned=True)
            return Context(mode, bins, None), bins.encode(column)
    vocabulary, codes = Vocabulary().extend_and_encode(_build_keys(column))
    encoder = _fit_encoder(column, kind, options) if kind in ("list", "text", "vector") else None
    return _build_context(column, vocabulary, codes, encoder, has_ids=encoder is None), codes


def is_row_identifier(column: pl.Series) -> bool:
    """Return whether the first values of a categorical `column` are all different, so that it predicts nothing."""
    sample = column.head(_ROW_ID_SAMPLE_SIZE).drop_nulls()
    return len(sample) >= _MIN_ROW_ID_COUNT and sample.n_unique() == len(sample)


def _has_nominal_codes(vocabulary: Vocabulary) -> bool:
    """Return whether the integers in `vocabulary` are too many to be a quantity whose order matters."""
    is_consecutive = len(vocabulary.numbers) > 0 and np.ptp(vocabulary.numbers.astype(np.float64)) < 2 * vocabulary.size
    return vocabulary.size > (_MAX_ORDERED_CONSECUTIVE_VALUES if is_consecutive else _MAX_ORDERED_VALUES)


def _fit_encoder(column: pl.Series, kind: FeatureType, options: ParseOptions) -> Encoder | None:
    rows = np.arange(0, len(column), len(column) // _ENCODER_SAMPLE_SIZE + 1)
    encoder = Encoder.fit(column.gather(rows).to_frame(), {column.name: kind}, options)
    return encoder if encoder.column_encoders else None


def _build_context(
    column: pl.Series, vocabulary: Vocabulary, codes: Codes, encoder: Encoder | None, has_ids: bool
) -> Context:
    features = _encode_entities(encoder, column, codes, 1) if encoder else None
    mode = Mode(name=column.name, size=vocabulary.size, features=features, has_ids=has_ids)
    return Context(mode, vocabulary, encoder)


def _encode_entities(encoder: Encoder, column: pl.Series, codes: Codes, first_code: int) -> Features:
    """Return the features of the entities from `first_code` on, each from one of its rows in `column`."""
    example_rows = np.zeros(codes.max(initial=0) + 1, np.int32)
    example_rows[codes] = np.arange(len(codes), dtype=np.int32)
    return encoder.encode_rows(column, example_rows[first_code:])


def _build_keys(column: pl.Series) -> pl.Series:
    """Return a scalar for each cell of `column`: the cell itself, or the JSON form of a list."""
    if not column.dtype.is_nested():
        return column
    keys = pl.when(pl.first().is_not_null()).then(pl.struct(pl.first()).struct.json_encode())
    return column.to_frame("").select(keys).to_series().rename(column.name)
