"""The items that one call can list: the model's items, any new ones, and their columns."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl

from cuvee.arrays import Codes, Longs, as_codes
from cuvee.data.dataset import ITEM, Queries, QueryFeatures
from cuvee.data.io import Source
from cuvee.data.schema import Schema
from cuvee.data.schema.feature_tables import FeatureTable
from cuvee.data.vocabulary import Vocabulary
from cuvee.errors import SettingError
from cuvee.options import format_option

_CACHED_RESULTS: WeakKeyDictionary[object, dict[Hashable, Any]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Catalog:
    schema: Schema
    vocabulary: Vocabulary
    """The model's items, followed by the new ones."""
    fresh_table: FeatureTable | None
    """The query-time item table."""
    new_features: QueryFeatures | None
    """With a row index for each code of `vocabulary`."""

    @classmethod
    def build(cls, schema: Schema, items: Source = None) -> Self:
        """Return the catalog with the rows of `items`. New items are listed only if they can have features."""
        known = schema.get_vocabulary(ITEM)
        if items is None:
            return cls(schema, known, None, None)
        table = schema.read_feature_table(ITEM, items)
        vocabulary = known.extend(table.ids)
        if vocabulary.size == known.size or schema.encoders[ITEM] is None:
            return cls(schema, known, table, None)
        new_ids = vocabulary.decode(np.arange(known.size, vocabulary.size, dtype=np.int32))
        features, rows = schema.encode_query_features(ITEM, new_ids, table)
        return cls(schema, vocabulary, table, QueryFeatures(features, as_codes(np.pad(rows, (known.size, 0)))))

    @property
    def size(self) -> int:
        return self.vocabulary.size

    @property
    def known_size(self) -> int:
        return self.schema.sizes[ITEM]

    def pair_queries(self, queries: Queries, rows: Longs, items: Codes) -> Queries:
        """Return the `rows` of `queries` paired with `items`. A new item is given by its features."""
        if self.new_features is None:
            return queries.take(rows, items)
        pairs = queries.take(rows, as_codes(items * (items < self.known_size)))
        pairs.query_features[ITEM] = QueryFeatures(self.new_features.features, self.new_features.rows[items])
        return pairs

    def get_columns(self, names: Sequence[str]) -> pl.DataFrame:
        """Return the item table's columns `names`, with a row for each code."""
        return self.schema.get_item_columns(list(names), self.fresh_table)[1].head(self.size)

    def cache_result[Result](self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Return `compute()`, which depends only on the item columns. For the stored columns it is computed once."""
        if self.fresh_table is not None or self.schema.item_table is None:
            return compute()
        results = _CACHED_RESULTS.setdefault(self.schema.item_table, {})
        key = key, self.size  # an update can add items and keep the item table
        if key not in results:
            results[key] = compute()
        return results[key]

    def append_columns(self, result: pl.DataFrame, items: Codes, names: Sequence[str] | str | None) -> pl.DataFrame:
        """Return `result`, whose rows are about `items`, with the item table's columns `names`."""
        if not names:
            return result
        names = [names] if isinstance(names, str) else list(names)
        if collisions := [name for name in names if name in result.columns]:
            raise SettingError(
                f"{format_option('item_columns')} names {collisions[0]!r}, which is a column of the result. "
                "Rename it in the item table."
            )
        return result.hstack(self.get_columns(names)[items])
