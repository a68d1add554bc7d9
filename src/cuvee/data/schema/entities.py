"""The modes of the task, label, ranking and series models, whose entities have IDs, features or both."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from cuvee.arrays import Codes, as_codes
from cuvee.data.column_names import find_column
from cuvee.data.dataset import UNKNOWN, Features, Mode, Queries, QueryFeatures
from cuvee.data.encoding import Encoder
from cuvee.data.encoding.kernel_approximation import KernelMap, LinearKernel, apply_kernel_maps
from cuvee.data.io import Source, Table
from cuvee.data.parsing.numbers import reject_values
from cuvee.data.parsing.options import ParseOptions
from cuvee.data.schema.feature_tables import FeatureTable, fit_table_encoder, gather_with_nulls, take_feature_rows
from cuvee.data.vocabulary import Vocabulary
from cuvee.errors import DataError
from cuvee.stored import stored
from cuvee.utils.formatting import format_names
from cuvee.utils.progress import log_info

_MAX_DISTINCT_ID_FRACTION = 0.9
"""With more distinct IDs per row than this, nearly every column is constant within an ID."""


class EncodingOptions(NamedTuple):
    """The options that determine how columns become features."""

    types: Mapping[str, str]
    parse_options: ParseOptions
    kernels: tuple[LinearKernel, ...]
    seed: int


class ModeQueries(NamedTuple):
    """The codes of some queries in one mode, and the features of those whose code is `UNKNOWN`."""

    codes: Codes
    query_features: QueryFeatures | None


def build_queries(*modes: ModeQueries) -> Queries:
    """Return the queries that have these codes and features in each mode."""
    query_features = {index: mode.query_features for index, mode in enumerate(modes) if mode.query_features}
    return Queries(codes=tuple(mode.codes for mode in modes), query_features=query_features)


def build_row_queries(features: Features) -> ModeQueries:
    """Return a query for each row of `features` after row 0."""
    rows = np.arange(1, len(features.matrix), dtype=np.int32)
    return ModeQueries(np.zeros_like(rows), QueryFeatures(features, rows))


@stored("cuvee.inputs")
class InputEncoder:
    """An encoder of columns, followed by any kernel maps."""

    encoder: Encoder
    maps: tuple[KernelMap, ...]

    @classmethod
    def fit_rows(cls, table: Table, excluded: Sequence[str], encoding: EncodingOptions, name: str) -> tuple[Self, Mode]:
        """Return an encoder of the columns not in `excluded`, and a mode in which each row is an entity."""
        inputs, features = cls.fit(replace(table, rows=table.frame.drop(excluded)), encoding, name)
        if features is None:
            raise DataError(f"No column of {table.name} besides {format_names(excluded)} can serve as a feature.")
        return inputs, Mode(name=name, size=table.row_count + 1, features=features, has_ids=False)

    @classmethod
    def fit(
        cls, table: Table, encoding: EncodingOptions, name: str, integer_categories: bool = False
    ) -> tuple[Self, Features | None]:
        """Return an encoder of the columns of `table`, and their features if any column is informative."""
        encoder = fit_table_encoder(table, encoding.types, encoding.parse_options, integer_categories)
        if table.columns:
            log_info(f"Features of each {name}: {encoder}.")
        if not encoder.column_encoders:
            return cls(encoder=encoder, maps=()), None
        with table.locate_errors():
            features = encoder.encode(table.frame)
        maps = tuple(KernelMap.fit(kernel, features, encoding.seed) for kernel in encoding.kernels)
        return cls(encoder=encoder, maps=maps), apply_kernel_maps(maps, features)

    def __call__(self, table: Table) -> Features:
        """Return an empty row followed by the features of each row of `table`, which must have every column."""
        for column in self.encoder.columns:
            table.require_column(column, "a feature")
        with table.locate_errors():
            return apply_kernel_maps(self.maps, self.encoder.encode(table.frame))


@stored("cuvee.entities")
class EntityEncoder:
    """Entities with IDs. Their features come from a feature table and from static columns of the main table."""

    name: str
    column: str
    ids: Vocabulary
    inputs: InputEncoder

    @classmethod
    def fit(
        cls,
        table: Table,
        column: str,
        name: str,
        feature_source: Source,
        encoding: EncodingOptions,
        static_columns: Sequence[str] = (),
    ) -> tuple[Self, Mode, Codes]:
        """Return an encoder of the entities in `column`, their mode, and the code of each row of `table`."""
        ids, codes = Vocabulary().extend_and_encode(table[column])
        with table.locate_errors():
            reject_values(table[column], codes == UNKNOWN, f"names no {name}. Give it an ID, or drop the row.")
        feature_table = None if feature_source is None else FeatureTable.read(feature_source, name, column, ids)
        if feature_table:
            feature_table.check_overlap(ids, name)
            ids = ids.extend(feature_table.ids)
        entity_ids = ids.decode(np.arange(1, ids.size, dtype=np.int32))
        rows = _find_example_rows(codes, ids.size)[1:]
        entities = _join_columns(entity_ids, table, static_columns, rows, feature_table)
        inputs, features = InputEncoder.fit(entities.table, encoding, name, integer_categories=True)
        mode = Mode(name=name, size=ids.size, features=features)
        return cls(name=name, column=column, ids=ids, inputs=inputs), mode, codes

    def encode_queries(self, table: Table, feature_source: Source = None) -> ModeQueries:
        """Return the queries of `table`. Its static columns and `feature_source` describe unknown IDs."""
        encoder, feature_table = self.inputs.encoder, None
        if feature_source is not None:
            feature_table = FeatureTable.read(feature_source, self.name, self.column, self.ids, encoder)
            if not encoder.columns:
                raise DataError(f"The model has no {self.name} features, so {feature_table.table.name} cannot be used.")
            feature_table.check_features(encoder)
        static_columns = [match for name in encoder.columns if (match := find_column(table.columns, name))]
        if len(static_columns) == len(encoder.columns) > 0 and not find_column(table.columns, self.column):
            return build_row_queries(self.inputs(table))

        ids = table[table.require_column(self.column, f"the {self.name}")]
        codes = self.ids.encode(ids)
        unknown_rows = as_codes(np.flatnonzero(codes == UNKNOWN))
        if not (len(unknown_rows) and (feature_table or static_columns)):
            return ModeQueries(codes, None)
        entities = _join_columns(ids.gather(unknown_rows), table, static_columns, unknown_rows + 1, feature_table)
        features = entities.encode(encoder)
        has_features = np.diff(features.matrix.indptr)[1:] > 0
        feature_rows = np.zeros(len(codes), np.int32)
        feature_rows[unknown_rows] = np.arange(1, len(unknown_rows) + 1) * has_features
        return ModeQueries(codes, QueryFeatures(apply_kernel_maps(self.inputs.maps, features), feature_rows))


def _find_example_rows(codes: Codes, size: int) -> Codes:
    """Return, for each code below `size`, the number from 1 of a row that has it, or 0."""
    rows = np.zeros(size, np.int32)
    rows[codes] = np.arange(1, len(codes) + 1)
    return rows


def _join_columns(
    ids: pl.Series, table: Table, static_columns: Sequence[str], rows: Codes, feature_table: FeatureTable | None
) -> FeatureTable:
    """Return, for `ids`, the `static_columns` of `table` at the row numbers `rows` and those of `feature_table`."""
    columns = {name: gather_with_nulls(table[name], rows) for name in static_columns}
    if feature_table:
        feature_rows = feature_table.find_rows(ids)
        columns |= {column.name: gather_with_nulls(column, feature_rows) for column in feature_table.table.frame}
    source_name = feature_table.table.name if feature_table else table.name
    return FeatureTable(ids, Table(pl.DataFrame(columns), f"the features from {source_name}"))


def sample_features(features: Features, max_count: int) -> Features:
    """Return the empty row 0 and up to `max_count` evenly spaced other rows of `features`."""
    entity_count = len(features.matrix) - 1
    step = -(-entity_count // max_count)
    return take_feature_rows(features, as_codes(np.append(0, np.arange(1, entity_count + 1, step))))


def find_static_columns(table: Table, id_column: str, excluded: Sequence[str]) -> list[str]:
    """Return the columns not in `excluded` that have one value for each ID, provided that IDs recur."""
    vocabulary, codes = Vocabulary().extend_and_encode(table[id_column])
    if vocabulary.size > _MAX_DISTINCT_ID_FRACTION * len(codes) + 1:
        return []
    example_rows = _find_example_rows(codes, vocabulary.size)[codes] - 1
    columns = (table[name] for name in table.columns if name not in excluded)
    return [
        column.name for column in columns if column.dtype != pl.Object and column.equals(column.gather(example_rows))
    ]
