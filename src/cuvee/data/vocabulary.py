"""The mapping between IDs and integer codes.

IDs are compared in canonical form: `42`, `"42"`, `42.0` and `"42.0"` are one ID, while `"007"` and `"7"` are two.
"""

import re
from bisect import bisect_left
from dataclasses import field, replace
from functools import cached_property
from unicodedata import normalize

import numpy as np
import polars as pl
from numpy.typing import NDArray

from cuvee.arrays import Codes, Longs, as_codes, as_longs
from cuvee.data.dataset import UNKNOWN
from cuvee.data.id_columns import (
    ID_TYPES,
    INTEGER_PATTERN,
    ZERO_FRACTION_PATTERN,
    canonicalize_ids,
    cast_ids,
    factorize_ids,
    gather_codes,
    gather_rows,
    parse_integer_ids,
)
from cuvee.data.parsing.numbers import CONVERSION_BATCH_SIZE
from cuvee.errors import DataError
from cuvee.storage.invariants import are_indices_in_range, is_valid_indptr
from cuvee.stored import require, stored

_MAX_SCALAR_LOOKUPS = 256
"""Up to this many IDs are looked up one at a time, which is faster than a Polars query."""
_PLAIN_INTEGERS = frozenset({pl.Int32, pl.Int64})
_MAX_EAGER_TABLE_SIZE = 100_000
_TERMINATOR = "\0"
_WHITESPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
"""The characters that Polars strips. By default, `str.strip` also strips the separators U+001C to U+001F."""
_REDACTED_PREFIX = "\x01redacted "


@stored("cuvee.vocabulary")
class Vocabulary:
    """IDs in the order of their codes: in `numbers` if all are integers, and otherwise in `text`."""

    numbers: Longs = field(default_factory=lambda: np.zeros(0, np.int64))
    text: NDArray[np.uint8] = field(default_factory=lambda: np.zeros(0, np.uint8))
    """UTF-8, with a zero byte after each ID."""
    offsets: Longs = field(default_factory=lambda: np.zeros(1, np.int64))
    """The index in `text` at which each ID starts, followed by the length of `text`."""
    order: Longs = field(default_factory=lambda: np.zeros(0, np.int64))
    """The indices that sort the IDs, for binary search."""
    id_type: str = "String"
    """The Polars type that `decode` returns."""

    @staticmethod
    def from_ids(ids: pl.Series) -> Vocabulary:
        """Return a vocabulary whose codes follow the sorted `ids`, whatever their order and type."""
        return Vocabulary().extend(ids)

    @property
    def size(self) -> int:
        """The number of codes, `UNKNOWN` included."""
        return len(self.order) + 1

    @cached_property
    def canonical_ids(self) -> pl.Series:
        """The IDs as strings, indexed by code. The entry of `UNKNOWN` is null."""
        ids = pl.Series(self.text.tobytes().decode().split(_TERMINATOR)[:-1] if len(self.text) else self.numbers)
        return pl.concat([pl.Series([None], dtype=pl.String), ids.cast(pl.String)], rechunk=True)

    @cached_property
    def zero_padded_ids(self) -> pl.Series:
        """The IDs that are digits with a leading zero."""
        if not len(self.text):
            return pl.Series(dtype=pl.String)
        return self.canonical_ids.filter(self.canonical_ids.str.contains(r"^0[0-9]+$"))

    def encode(self, ids: pl.Series) -> Codes:
        """Return the code of each of `ids`, or `UNKNOWN` where it is null or not in the vocabulary."""
        dtype = type(ids.dtype)
        if len(self.numbers) and dtype in _PLAIN_INTEGERS and len(ids) <= CONVERSION_BATCH_SIZE and not ids.has_nulls():
            return self._find_integer_codes(as_longs(ids.to_numpy()))
        if len(ids) <= _MAX_SCALAR_LOOKUPS:
            if dtype is pl.String:
                return as_codes([self._find_code(value) for value in ids.to_list()])
            return self._find_codes(canonicalize_ids(ids))
        distinct, indices = factorize_ids(ids)
        if not (len(self.text) and dtype is pl.String):
            return gather_codes(self._find_codes(canonicalize_ids(distinct)), indices)
        # Most strings are already canonical, and canonicalization is slow.
        codes = self._find_codes(distinct)
        if len(unmatched := np.flatnonzero(codes == UNKNOWN)):
            codes[unmatched] = self._find_codes(canonicalize_ids(distinct.gather(unmatched)))
        return gather_codes(codes, indices)

    def encode_ignoring_case(self, ids: pl.Series) -> Codes:
        """Return `encode(ids)`, except that an ID without an exact match may match in another letter case."""
        codes = self.encode(ids)
        if len(self.text) and len(unmatched := np.flatnonzero(codes == UNKNOWN)):
            lowercase_vocabulary, original_codes = self._lowercase_index
            lowercase_ids = canonicalize_ids(ids.gather(unmatched)).cast(pl.String).str.to_lowercase()
            codes[unmatched] = original_codes[lowercase_vocabulary.encode(lowercase_ids)]
        return codes

    def decode(self, codes: Codes) -> pl.Series:
        """Return the ID of each of `codes`, or null for `UNKNOWN`."""
        if len(self.numbers):
            ids = pl.Series(self.numbers.take(codes - 1))
            if np.count_nonzero(codes) < len(codes):
                ids = ids.scatter(np.flatnonzero(codes == UNKNOWN), None)
        elif len(codes) <= _MAX_SCALAR_LOOKUPS:
            strings = [self._get_bytes(code - 1).decode() if code else None for code in codes.tolist()]
            ids = pl.Series(strings, dtype=pl.String)
        else:
            ids = gather_rows(self.canonical_ids, codes)
        return cast_ids(ids, self.id_type)

    def extend(self, ids: pl.Series) -> Vocabulary:
        """Return a vocabulary with the new IDs among `ids` appended. Existing codes do not change."""
        is_known = self.size > 1 and len(ids) <= _MAX_SCALAR_LOOKUPS and self.encode(ids).all()
        return self if is_known else self.extend_and_encode(ids)[0]

    def extend_and_encode(self, ids: pl.Series) -> tuple[Vocabulary, Codes]:
        """Return `extend(ids)` and the codes of `ids` in it, in one pass over the column."""
        if self.size == 1 and (single := _build_single_id_vocabulary(ids)):
            return single, np.ones(len(ids), np.int32)
        distinct, indices = (ids, None) if len(ids) <= _MAX_SCALAR_LOOKUPS else factorize_ids(ids)
        canonical = canonicalize_ids(distinct)
        codes = self._find_codes(canonical)
        new_ids = canonical if self.size == 1 else canonical.filter(pl.Series(codes == UNKNOWN))
        if new_ids.null_count() == len(new_ids):
            return self, gather_codes(codes, indices)
        extended = self._append_ids(new_ids.drop_nulls(), str(ids.dtype))
        return extended, gather_codes(extended._find_codes(canonical), indices)

    def restrict_to(self, codes: Codes) -> tuple[Vocabulary, Codes]:
        """Return a vocabulary of only the IDs that occur in `codes`, and `codes` renumbered for it."""
        used_codes = as_codes(np.flatnonzero(np.bincount(codes)))
        restricted, renumbered = Vocabulary().extend_and_encode(self.decode(used_codes))
        new_codes = np.zeros(self.size, np.int32)
        new_codes[used_codes] = renumbered
        return restricted, new_codes[codes]

    def select_ids(self, codes: Codes) -> Vocabulary:
        """Return a vocabulary in which the ID of `codes[i]` has the code `i + 1`. `codes` excludes `UNKNOWN`."""
        ids = self.canonical_ids.gather(codes) if len(self.text) else pl.Series(self.numbers[codes - 1])
        return replace(_build_vocabulary(ids), id_type=self.id_type)

    def redact_ids(self, codes: Codes) -> Vocabulary:
        """Return a vocabulary of the same size in which a placeholder replaces the ID of each of `codes`."""
        if not len(codes):
            return self
        ids = self.canonical_ids.clone().scatter(codes, [f"{_REDACTED_PREFIX}{code}" for code in codes])
        return _build_vocabulary(ids[1:])

    def check(self) -> None:
        id_count, string_count = len(self.order), len(self.offsets) - 1
        has_one_representation = (len(self.numbers), string_count) in ((id_count, 0), (0, id_count))
        require(
            has_one_representation and self.id_type in ID_TYPES,
            "Vocabulary must hold numbers or strings of a known id_type",
        )
        require(are_indices_in_range(self.order, id_count), "Vocabulary.order must index the IDs")
        require(is_valid_indptr(self.offsets, len(self.text)), "Vocabulary.offsets must partition Vocabulary.text")
        terminators = np.flatnonzero(self.text == 0)
        require(np.array_equal(terminators + 1, self.offsets[1:]), "each ID must end in its only zero byte")
        encoded = self.text.tobytes()
        require(encoded.decode(errors="ignore").encode() == encoded, "Vocabulary.text must be valid UTF-8")

    def _append_ids(self, new_ids: pl.Series, new_type: str) -> Vocabulary:
        integers = parse_integer_ids(new_ids)
        new_ids = (new_ids if integers.has_nulls() else integers).unique().sort()
        if new_ids.dtype == pl.Int64 and not len(self.text):
            old_ids = pl.Series(self.numbers)
        else:
            old_ids = self.canonical_ids[1:]
        extended = _build_vocabulary(pl.concat([old_ids.rename(new_ids.name), new_ids.cast(old_ids.dtype)]))
        if self.size == 1:
            return replace(extended, id_type=new_type if new_type in ID_TYPES else "String")
        round_trip = canonicalize_ids(cast_ids(new_ids, self.id_type))
        if round_trip.cast(pl.String).equals(new_ids.cast(pl.String)):
            return replace(extended, id_type=self.id_type)
        return replace(extended, id_type="Int64" if len(extended.numbers) else "String")

    def _find_codes(self, canonical: pl.Series) -> Codes:
        if self.size == 1:
            return np.zeros(len(canonical), np.int32)
        if len(self.numbers):
            integers = parse_integer_ids(canonical)
            if not integers.has_nulls():
                return self._find_integer_codes(integers.to_numpy())
            codes = self._find_integer_codes(integers.fill_null(0).to_numpy())
            return as_codes(codes * integers.is_not_null().to_numpy())
        canonical = canonical.cast(pl.String)
        if len(canonical) <= _MAX_SCALAR_LOOKUPS:
            return as_codes([self._find_code(value) for value in canonical.to_list()])
        known = self.canonical_ids.to_frame("id").with_row_index("code")
        matches = canonical.to_frame("id").join(known, on="id", how="left", maintain_order="left")
        return as_codes(matches["code"].fill_null(UNKNOWN).to_numpy())

    def _find_integer_codes(self, ids: Longs) -> Codes:
        is_table_cheap = len(ids) > _MAX_SCALAR_LOOKUPS or 2 < self.size < _MAX_EAGER_TABLE_SIZE
        if is_table_cheap and self._lookup_table is not None:
            return self._lookup_table.take(ids + 1, mode="clip")
        nearest = self.order.take(np.searchsorted(self.numbers, ids, sorter=self.order), mode="clip")
        return as_codes((nearest + 1) * (self.numbers[nearest] == ids))

    def _find_code(self, value: str | None) -> int:
        if value in self._found_codes:
            return self._found_codes[value]
        canonical = _canonicalize_string(value or "")
        if code := self._search_canonical_id(canonical):
            self._found_codes[canonical] = code
        return code

    def _search_canonical_id(self, canonical: str) -> int:
        if len(self.numbers):
            integer = _parse_integer_id(canonical)
            return UNKNOWN if integer is None else int(self._find_integer_codes(np.array([integer]))[0])
        encoded = canonical.encode()
        rank = bisect_left(self.order, encoded, key=self._get_bytes)
        is_present = rank < len(self.order) and self._get_bytes(self.order[rank]) == encoded
        return int(self.order[rank]) + 1 if is_present else UNKNOWN

    def _get_bytes(self, index: int) -> bytes:
        return self.text[self.offsets[index] : self.offsets[index + 1] - 1].tobytes()

    @cached_property
    def _found_codes(self) -> dict[str | None, int]:
        """The codes of all IDs or, in a large vocabulary, of those that earlier searches have found."""
        if self.size > _MAX_EAGER_TABLE_SIZE:
            return {}
        ids = self.text.tobytes().decode().split(_TERMINATOR)[:-1] or map(str, self.numbers.tolist())
        return dict(zip(ids, range(1, self.size), strict=True))

    @cached_property
    def _lookup_table(self) -> Codes | None:
        """The code of each integer ID at the index `ID + 1`, with `UNKNOWN` at both ends. None if IDs are sparse."""
        if self.numbers.min() < 0 or (max_id := int(self.numbers.max())) > 16 * self.size + 2**16:
            return None
        codes = np.zeros(max_id + 3, np.int32)
        codes[self.numbers + 1] = np.arange(1, self.size)
        return codes

    @cached_property
    def _lowercase_index(self) -> tuple[Vocabulary, Codes]:
        """A vocabulary of the lowercase IDs, and for each of its codes the lowest matching code in this one."""
        vocabulary, lowercase_codes = Vocabulary().extend_and_encode(self.canonical_ids.str.to_lowercase())
        return vocabulary, as_codes(np.unique(lowercase_codes, return_index=True)[1])


def _canonicalize_string(value: str) -> str:
    return re.sub(ZERO_FRACTION_PATTERN, r"\1", normalize("NFC", value).strip(_WHITESPACE))


def _parse_integer_id(canonical: str) -> int | None:
    is_integer = len(canonical) <= 20 and re.match(INTEGER_PATTERN, canonical)
    return int(canonical) if is_integer and -(2**63) <= int(canonical) < 2**63 else None


def _build_single_id_vocabulary(ids: pl.Series) -> Vocabulary | None:
    """Return the vocabulary of a short column that repeats one ID, as a live history does, without a Polars query."""
    if not (0 < len(ids) <= _MAX_SCALAR_LOOKUPS and type(ids.dtype) in (pl.String, *_PLAIN_INTEGERS)):
        return None
    value, *others = set(ids.to_list())
    canonical = "" if value is None else _canonicalize_string(str(value))
    if others or not canonical or _TERMINATOR in canonical:
        return None
    order, id_type = np.zeros(1, np.int64), str(ids.dtype)
    if (integer := _parse_integer_id(canonical)) is not None:
        return Vocabulary(numbers=as_longs([integer]), order=order, id_type=id_type)
    text = np.frombuffer(bytearray(canonical + _TERMINATOR, "utf-8"), np.uint8)
    return Vocabulary(text=text, offsets=as_longs([0, len(text)]), order=order, id_type=id_type)


def _build_vocabulary(ids: pl.Series) -> Vocabulary:
    """Return the vocabulary of distinct canonical `ids`, with codes in their order."""
    order = as_longs(ids.arg_sort().to_numpy())
    if ids.dtype == pl.Int64 or ids.is_empty():
        return Vocabulary(numbers=ids.cast(pl.Int64).to_numpy(writable=True), order=order)
    text = np.frombuffer((ids.str.join(_TERMINATOR).item() + _TERMINATOR).encode(), np.uint8).copy()
    offsets = as_longs(np.append(0, np.flatnonzero(text == 0) + 1))
    if len(offsets) != len(ids) + 1:
        raise DataError(f"The IDs in column {ids.name!r} must not contain a zero byte.")
    return Vocabulary(text=text, offsets=offsets, order=order)
