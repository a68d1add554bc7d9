"""The dense feature matrix that trees get from the fields."""

from dataclasses import replace
from typing import Self

import numpy as np

from cuvee.arrays import Codes, Floats, as_codes, as_floats
from cuvee.data.dataset import ITEM, USER, Dataset, Features, Mode, Queries
from cuvee.predictors.fields.inputs import TargetScale, find_fields, gather_features
from cuvee.predictors.fields.target_encoding import Cross, CrossTable, Folds, compute_row_statistics
from cuvee.storage.invariants import are_indices_in_range
from cuvee.stored import require, stored
from cuvee.utils.parallel import parallel_map

_MAX_KEY_COUNT = 16_000_000
"""The bound on the keys of all tables together."""
_MAX_DENSE_COLUMNS, _MAX_SPARSE_COLUMNS = 256, 64
_MAX_ROWS_FOR_RATIOS = 200_000
"""Count ratios double the number of columns, and add little where values have many rows."""


@stored("cuvee.selected_features")
class SelectedFeatures:
    """The columns of one mode's features that trees split on."""

    mode: int
    features: Features
    columns: Codes

    @classmethod
    def fit(cls, mode: int, features: Features, max_sparse_columns: int) -> Self:
        """Select the columns that most entities have, which are numbers, and the most frequent of the others."""
        counts = np.bincount(features.matrix.indices, minlength=features.matrix.column_count)
        dense_count = min(int(np.count_nonzero(2 * counts > len(features.matrix))), _MAX_DENSE_COLUMNS)
        columns = np.argsort(-counts, kind="stable")[: dense_count + max_sparse_columns]
        return cls(mode=mode, features=features, columns=as_codes(np.sort(columns)))

    def encode(self, queries: Queries) -> Floats:
        """Return a row for each selected column."""
        return gather_features(self.features, queries, self.mode)[:, self.columns].toarray().T

    def check(self) -> None:
        is_valid = self.columns.ndim == 1 and are_indices_in_range(self.columns, self.features.matrix.column_count)
        require(is_valid, "SelectedFeatures.columns must index the features")


@stored("cuvee.tree_feature_encoder")
class TreeFeatureEncoder:
    """Columns for trees: each cross's mean target and count, ratios of counts, numbers' bins, and features."""

    target_scale: TargetScale
    tables: tuple[CrossTable, ...]
    count_ratios: tuple[tuple[int, int], ...]
    """The indices of the tables of a pair of fields and of one of its fields."""
    binned_modes: tuple[int, ...]
    selected_features: tuple[SelectedFeatures, ...]

    @classmethod
    def fit(cls, data: Dataset, crosses: list[Cross], target_scale: TargetScale) -> Self:
        """Tabulate `crosses` on all rows of `data`."""
        modes = {index: data.modes[index] for index in find_fields(data)}
        pairs = [cross for cross in crosses if len(cross) == 2 and len(data) <= _MAX_ROWS_FOR_RATIOS]
        return cls(
            target_scale=target_scale,
            tables=_fit_tables(data, crosses, target_scale, len(crosses)),
            count_ratios=tuple((crosses.index(pair), crosses.index((mode,))) for pair in pairs for mode in pair),
            binned_modes=tuple(index for index, mode in modes.items() if mode.is_binned),
            selected_features=tuple(
                # The features of a context with IDs are those of one number.
                SelectedFeatures.fit(index, mode.features, 0 if index > ITEM and mode.has_ids else _MAX_SPARSE_COLUMNS)
                for index, mode in modes.items()
                if mode.features and not mode.is_binned
            ),
        )

    def encode(self, queries: Queries) -> Floats:
        """Return a row of features for each query."""
        columns = self._encode_without_tables(queries)
        for index, table in enumerate(self.tables):
            table.encode(queries.codes, columns[2 * index :])
        return self._fill_ratios(columns).T

    def encode_out_of_fold(self, data: Dataset, folds: Folds) -> Floats:
        """Return features for `folds.rows` of the tabulated `data`, none of which depends on its row's target."""
        queries = data.queries.take(folds.rows)
        columns = self._encode_without_tables(queries)
        values = compute_row_statistics(data, self.target_scale, folds.rows)
        parallel_map(
            lambda index: self.tables[index].encode_out_of_fold(queries.codes, values, folds, columns[2 * index :]),
            range(len(self.tables)),
        )
        return self._fill_ratios(columns).T

    def refit(self, data: Dataset) -> Self:
        """Return the encoder with the same columns, and with the statistics and the features of `data`."""
        tables = _fit_tables(data, [table.modes for table in self.tables], self.target_scale, len(self.tables))
        return replace(self._replace_features(dict(enumerate(data.modes))), tables=tables)

    def fold_in_users(self, history: Dataset) -> Self:
        """Return the encoder in which the crosses with the user are tabulated on `history`."""
        crosses = [table.modes for table in self.tables if USER in table.modes]
        user_tables = dict(zip(crosses, _fit_tables(history, crosses, self.target_scale, 1), strict=True))
        tables = tuple(user_tables.get(table.modes, table) for table in self.tables)
        return replace(self._replace_features({USER: history.modes[USER]}), tables=tables)

    def compact(self, modes: tuple[Mode, ...]) -> Self:
        """Return the encoder without the features of entities that queries cannot identify by code."""
        selected_features = tuple(
            selected if modes[selected.mode].has_ids else replace(selected, features=_drop_entities(selected.features))
            for selected in self.selected_features
        )
        return replace(self, selected_features=selected_features)

    def _replace_features(self, modes: dict[int, Mode]) -> Self:
        features = {index: mode.features for index, mode in modes.items() if mode.features}
        selected_features = tuple(
            replace(selected, features=features.get(selected.mode, selected.features))
            for selected in self.selected_features
        )
        return replace(self, selected_features=selected_features)

    def _encode_without_tables(self, queries: Queries) -> Floats:
        """Return the transposed feature matrix, in which the first rows, for tables and ratios, are not yet written."""
        blocks = [as_floats(queries.codes[mode][None]) for mode in self.binned_modes]
        blocks += [selected.encode(queries) for selected in self.selected_features]
        offset = 2 * len(self.tables) + len(self.count_ratios)
        columns = np.empty((offset + sum(map(len, blocks)), len(queries)), np.float32)
        if blocks:
            np.concatenate(blocks, out=columns[offset:])
        return columns

    def _fill_ratios(self, columns: Floats) -> Floats:
        for index, (pair, field) in enumerate(self.count_ratios, 2 * len(self.tables)):
            columns[index] = (columns[2 * pair + 1] + 1) / (columns[2 * field + 1] + 1)
        return columns


def _fit_tables(
    data: Dataset, crosses: list[Cross], target_scale: TargetScale, table_count: int
) -> tuple[CrossTable, ...]:
    row_statistics = compute_row_statistics(data, target_scale)
    return tuple(
        parallel_map(
            lambda cross: CrossTable.fit(data.codes, cross, row_statistics, _MAX_KEY_COUNT // table_count), crosses
        )
    )


def _drop_entities(features: Features) -> Features:
    return replace(features, matrix=features.matrix.empty(1, features.matrix.column_count))
