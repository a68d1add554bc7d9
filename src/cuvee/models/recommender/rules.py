"""Business rules on lists, translated from IDs and item columns into masks and sparse matrices."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from cuvee.arrays import Codes, Doubles, Mask, as_codes, concatenate_ranges
from cuvee.data.dataset import ITEM, UNKNOWN, USER
from cuvee.data.encoding.tokens import as_lists, flatten_lists, fold_case
from cuvee.data.encoding.type_inference import find_separator
from cuvee.data.id_arguments import is_file_list, is_table, read_ids, read_pairs
from cuvee.data.io.dataframes import as_series
from cuvee.data.parsing.numbers import InvalidValueError, parse_numbers
from cuvee.data.parsing.options import ParseOptions
from cuvee.data.parsing.timestamps import parse_timestamps
from cuvee.data.sparse import Sparse, expand_indptr
from cuvee.data.vocabulary import Vocabulary
from cuvee.errors import SettingError
from cuvee.models.recommender.catalog import Catalog
from cuvee.options import format_option
from cuvee.retrieval.filters import GroupCaps, ListFilter
from cuvee.utils.formatting import format_names
from cuvee.utils.progress import log_info
from cuvee.utils.validation import check_choice, check_integer


class RuleOptions(NamedTuple):
    """The rule options as the caller gave them."""

    allow: Any = None
    deny: Any = None
    item_filter: Mapping[str, Any] | None = None
    max_per: Mapping[str, int] | None = None


@dataclass(frozen=True)
class Rules:
    allowed: Mask
    """For each code of the catalog."""
    allowed_pairs: Sparse | None = None
    """Lists by items. If it is given, a list can hold nothing else."""
    denied_pairs: Sparse | None = None
    caps: GroupCaps | None = None

    @classmethod
    def build(cls, options: RuleOptions, catalog: Catalog, user_ids: pl.Series | None = None) -> Self:
        """Return the rules for one list for each of `user_ids`. Without `user_ids`, tables of pairs are rejected."""
        allowed = np.ones(catalog.size, np.bool_)
        allowed[UNKNOWN] = False
        allowed_items, allowed_pairs = _read_item_rule("allow", options.allow, catalog, user_ids)
        denied_items, denied_pairs = _read_item_rule("deny", options.deny, catalog, user_ids)
        if allowed_items is not None and allowed_pairs is not None:
            raise SettingError(f"{format_option('allow')} must hold either items or pairs of user and item, got both.")
        if allowed_items is not None:
            allowed &= allowed_items
        if denied_items is not None:
            allowed &= ~denied_items
        for column, condition in _check_mapping("item_filter", options.item_filter).items():
            allowed &= _evaluate_condition(catalog, column, condition)
        return cls(
            allowed, allowed_pairs, denied_pairs, _build_caps(catalog, _check_mapping("max_per", options.max_per))
        )

    def build_list_filter(self, lists: slice, list_length: int) -> ListFilter | None:
        """Return the rules that retrieval applies to the batch `lists`, or None if `allowed` is the only one."""
        if self.denied_pairs is None and self.caps is None:
            return None
        return ListFilter(lists, self.denied_pairs, self.caps, self.allowed, list_length)


def _check_mapping(name: str, value: Any) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise SettingError(f"{format_option(name)} must be a dict whose keys are item columns, got {value!r}.")
    return value or {}


def _read_item_rule(
    name: str, value: Any, catalog: Catalog, user_ids: pl.Series | None
) -> tuple[Mask | None, Sparse | None]:
    """Return the items that `value` names for every list, and those that it names for particular lists."""
    if value is None:
        return None, None
    items: Mask | None = None
    pairs = []
    for source in value if is_file_list(value) else [value]:
        table, source_pairs = read_pairs(source, catalog.schema) if is_table(source) else (source, None)
        ids = read_ids(table, catalog.schema, ITEM) if source_pairs is None else source_pairs[ITEM]
        codes = catalog.vocabulary.encode(ids)
        if np.count_nonzero(codes) < len(codes):
            unknown_ids = ids.filter(codes == UNKNOWN)
            log_info(
                f"Unknown items in {format_option(name)}: {len(unknown_ids):,} of {len(ids):,}, "
                f"such as {unknown_ids[0]!r}."
            )
        if source_pairs is None:
            items = np.zeros(catalog.size, np.bool_) if items is None else items
            items[codes] = True
        elif user_ids is None:
            raise SettingError(f"{format_option(name)} must hold only items here, got a table with a user column.")
        else:
            pairs.append(_assign_pairs_to_lists(source_pairs[USER], codes, user_ids))
    if not pairs or user_ids is None:
        return items, None
    lists, codes = map(np.concatenate, zip(*pairs, strict=True))
    return items, Sparse.from_pairs(lists, codes, (len(user_ids), catalog.size))


def _assign_pairs_to_lists(pair_users: pl.Series, items: Codes, user_ids: pl.Series) -> tuple[Codes, Codes]:
    """Return the list index and the item of each pair. A user who has several lists gets the pair in each."""
    vocabulary, list_users = Vocabulary().extend_and_encode(user_ids)
    order = np.argsort(list_users, kind="stable")
    users = vocabulary.encode(pair_users)
    starts, stops = np.searchsorted(list_users[order], [users, users + 1])
    counts = (stops - starts) * (users != UNKNOWN) * (items != UNKNOWN)
    positions = concatenate_ranges(starts, counts)
    return as_codes(order[positions]), items.repeat(counts)


def _list_values(column: pl.Series) -> tuple[pl.Series, Codes]:
    """Return the case-folded values of an item column, with lists expanded, and the item code of each."""
    separator = find_separator(column)
    if not (separator or column.dtype.is_nested()):
        return fold_case(column), np.arange(len(column), dtype=np.int32)
    values, indptr = flatten_lists(as_lists(column, separator or ""))
    return fold_case(values), expand_indptr(indptr)


def _index_values(catalog: Catalog, name: str) -> tuple[Vocabulary, Sparse]:
    """Return the distinct values of an item column, and the matrix of items by values."""

    def build_index() -> tuple[Vocabulary, Sparse]:
        values, items = _list_values(catalog.get_columns([name]).to_series())
        vocabulary, codes = Vocabulary().extend_and_encode(
            values.cast(pl.Int8) if values.dtype == pl.Boolean else values
        )
        is_present = codes != UNKNOWN
        return vocabulary, Sparse.from_pairs(items[is_present], codes[is_present], (catalog.size, vocabulary.size))

    return catalog.cache_result(("values", name), build_index)


def _evaluate_condition(catalog: Catalog, name: str, condition: Any) -> Mask:
    """Return the items whose column `name` is within {"min": ..., "max": ...}, or has one of the given values."""
    if isinstance(condition, Mapping):
        return _evaluate_bounds(catalog, name, condition)
    is_collection = isinstance(condition, Iterable) and not isinstance(condition, str | bytes)
    requested = fold_case(as_series(name, list(condition) if is_collection else [condition]))
    vocabulary, item_values = _index_values(catalog, name)
    is_requested = np.zeros(vocabulary.size, np.bool_)
    # True, "true" and 1 are one value, since a flag's type depends on the file that it came from.
    strings = requested.cast(pl.String)
    for variant in (requested, strings, strings.replace({"true": "1", "false": "0", "1": "true", "0": "false"})):
        is_requested[vocabulary.encode(variant)] = True
    matches = np.zeros(catalog.size, np.bool_)
    indptr, items, _ = item_values.transposed.arrays
    values = is_requested.nonzero()[0]
    matches[items[concatenate_ranges(indptr[values], indptr[values + 1] - indptr[values])]] = True
    if len(requested) and not matches.any():
        is_numeric = catalog.get_columns([name]).dtypes[0].is_numeric()
        advice = " A range is {'min': 1, 'max': 2}, or 1..2 on the command line." if is_numeric else ""
        value_names = format_names(strings.fill_null("null"))
        log_info(f"No item has {value_names} in column {name!r}, so {format_option('item_filter')} keeps none.{advice}")
    return matches


def _evaluate_bounds(catalog: Catalog, name: str, bounds: Mapping[str, Any]) -> Mask:
    options = catalog.schema.parse_options

    def parse_column() -> tuple[Doubles, bool]:
        column = catalog.get_columns([name]).to_series()
        try:
            return parse_numbers(column, options), False
        except InvalidValueError as error:
            try:
                return parse_timestamps(column, options)[0], True
            except InvalidValueError:
                raise SettingError(f"{format_option('item_filter')} has bounds for {error.detail}") from None

    values, is_time = catalog.cache_result(("numbers", name), parse_column)
    matches = ~np.isnan(values)
    for key, bound in bounds.items():
        compare = (
            np.greater_equal if check_choice("a bound in item_filter", key, ("min", "max")) == "min" else np.less_equal
        )
        if bound is not None:
            limit = _parse_bound(name, bound, is_time, options)
            # A price of 9.99 from a single-precision column must meet the bound 9.99.
            rounded_limit = float(np.float32(limit)) if limit % 1 and not is_time else limit
            matches &= compare(values, limit) | (values == rounded_limit)
    return matches


def _parse_bound(name: str, bound: Any, is_time: bool, options: ParseOptions) -> float:
    if type(bound) in (int, float) and abs(bound) < np.inf and not is_time:
        return float(bound)
    series = as_series(name, [bound])
    try:
        return float((parse_timestamps(series, options)[0] if is_time else parse_numbers(series, options))[0])
    except InvalidValueError:
        expected = "a time" if is_time else "a number"
        raise SettingError(
            f"A bound on {name!r} in {format_option('item_filter')} must be {expected}, got {bound!r}."
        ) from None


def _build_caps(catalog: Catalog, max_per: Mapping[str, int]) -> GroupCaps | None:
    if not max_per:
        return None
    matrices = [_index_values(catalog, name)[1] for name in max_per]
    caps = [check_integer("max_per", cap, 1, 2**24) for cap in max_per.values()]
    caps_by_group = as_codes(caps).repeat([matrix.column_count for matrix in matrices])
    if len(matrices) == 1:
        return GroupCaps(matrices[0], caps_by_group)
    from scipy.sparse import hstack

    return GroupCaps(Sparse.from_scipy(hstack([matrix.scipy for matrix in matrices])), caps_by_group)
