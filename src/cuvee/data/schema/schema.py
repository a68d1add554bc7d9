"""The schema, which encodes later tables with the codes of the training table."""

from collections.abc import Sequence
from typing import Self

import polars as pl

from cuvee.arrays import Codes
from cuvee.data.column_names import find_column
from cuvee.data.dataset import ITEM, Dataset, Queries, QueryFeatures
from cuvee.data.io import Source
from cuvee.data.schema import histories, observations, queries, updates, user_selection
from cuvee.data.schema.base import BaseSchema
from cuvee.data.schema.item_table import build_item_column, find_title_column, list_item_columns
from cuvee.data.vocabulary import Vocabulary
from cuvee.errors import SettingError
from cuvee.options import format_option
from cuvee.stored import stored
from cuvee.utils.collectives import LOCAL_COMMUNICATOR, Communicator
from cuvee.utils.formatting import format_names


@stored("cuvee.schema")
class Schema(BaseSchema):
    """The columns, IDs and formats of a training table, with a method for each kind of later table."""

    @property
    def title_column(self) -> str | None:
        """The column of the item table that is named like a title, a name or a description."""
        return find_title_column(self.item_table.columns) if self.item_table else None

    def encode_queries(
        self, source: Source, *, users: Source = None, items: Source = None
    ) -> tuple[pl.DataFrame, Queries]:
        """Return the table `source` and its rows as queries. `users` and `items` describe unknown IDs."""
        return queries.encode_queries(self, source, users, items)

    def encode_query_features(self, mode: int, ids: pl.Series, source: Source) -> QueryFeatures:
        """Return the features in the table `source` of those of `ids` that are not in the model."""
        self.get_encoder(mode)
        return queries.encode_query_features(self, mode, ids, self.read_feature_table(mode, source))

    def encode_context(self, mode: int, values: pl.Series) -> tuple[Codes, QueryFeatures | None]:
        """Return the codes of `values` in the context `mode`, and the features of any new values."""
        return self.get_context(mode).encode_with_features(values)

    def encode_observations(
        self, source: Source, *, users: Source = None, items: Source = None, allows_empty: bool = False
    ) -> observations.Observations:
        """Return the test rows of `source` that have a target and a nonzero weight. A partition may have none."""
        return observations.encode_observations(self, source, users, items, allows_empty)

    def encode_history(self, source: Source, *, users: Source = None) -> tuple[Self, Dataset]:
        """Return a schema with only the users of `source`, and their rows. Without a user column, the one ID is 0."""
        return histories.encode_history(self, source, users)

    def extend(
        self,
        data: Dataset,
        source: Source = None,
        *,
        users: Source = None,
        items: Source = None,
        communicator: Communicator = LOCAL_COMMUNICATOR,
    ) -> tuple[Self, Dataset]:
        """Return the schema and `data` with new rows appended and features updated. Codes and encoders stay."""
        return updates.extend(self, data, source, users, items, communicator)

    def select_users(
        self, data: Dataset, user_codes: Codes, communicator: Communicator = LOCAL_COMMUNICATOR
    ) -> tuple[Self, Dataset]:
        """Return the schema and `data` with only the users `user_codes`, which ascend from 0, renumbered."""
        return user_selection.select_users(self, data, user_codes, communicator)

    def get_item_columns(self, names: Sequence[str], items: Source = None) -> tuple[Vocabulary, pl.DataFrame]:
        """Return the item vocabulary and the columns `names` of the item table, with a row for each code.

        The table `items` overrides the stored values of the items and columns that it has, and adds new ones.
        """
        vocabulary = self.get_vocabulary(ITEM)
        fresh_table = None if items is None else self.read_feature_table(ITEM, items)
        if fresh_table:
            vocabulary = vocabulary.extend(fresh_table.ids)
        available = list_item_columns(self.item_table, fresh_table)
        columns = []
        for name in dict.fromkeys(names):
            if (match := find_column(available, name)) is None:
                raise SettingError(
                    f"No column {name!r} in the item table, whose columns are {format_names(available) or 'none'}. "
                    f"Pass a table that has it as {format_option('items')}."
                )
            columns.append(build_item_column(match, self.item_table, fresh_table, vocabulary).rename(name))
        return vocabulary, pl.DataFrame(columns)
