"""Operations on columns of IDs: canonical forms, type conversion and factorization."""

from typing import cast

import numpy as np
import polars as pl

from cuvee.arrays import Codes, Longs, as_longs
from cuvee.data.parsing.numbers import CONVERSION_BATCH_SIZE
from cuvee.errors import DataError
from cuvee.kernels.indexing import factorize_hashes
from cuvee.utils import parallel

ZERO_FRACTION_PATTERN = r"^(-?[0-9]+)\.0+$"
INTEGER_PATTERN = r"^(0|-?[1-9][0-9]*)$"
_INTEGER_TYPES = (pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.Int128, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64)
_TIME_TYPES = (pl.Date, pl.Datetime("ms"), pl.Datetime("us"), pl.Datetime("ns"))
ID_TYPES = {
    str(dtype): dtype for dtype in (*_INTEGER_TYPES, *_TIME_TYPES, pl.Float32, pl.Float64, pl.Boolean, pl.String)
}
"""The types in which IDs can be returned, by name."""


def factorize_ids(ids: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return `(distinct, indices)` such that `distinct[indices]` equals `ids`."""
    _check_id_type(ids)
    if ids.dtype.is_integer() and ids.dtype != pl.Int128 and not ids.has_nulls():
        min_id, max_id = cast(int, ids.min()), cast(int, ids.max())
        if min_id >= 0 and max_id < 4 * len(ids):
            is_present = np.zeros(max_id + 1, np.bool_)
            for batch in parallel.split_range(len(ids), CONVERSION_BATCH_SIZE):
                is_present[ids[batch].to_numpy()] = True
            # Absent integers are filled with `min_id`, so that the IDs are their own indices.
            return pl.Series(ids.name, np.where(is_present, np.arange(max_id + 1), min_id), ids.dtype), ids
    if len(ids) > CONVERSION_BATCH_SIZE:
        return _factorize_by_hash(ids)
    column = ids.to_frame("id").lazy()
    distinct = column.unique().collect()
    indexed = distinct.lazy().with_row_index("index")
    indices = column.join(indexed, on="id", how="left", nulls_equal=True, maintain_order="left").select("index")
    return distinct["id"].rename(ids.name), indices.collect()["index"]


def _factorize_by_hash(ids: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Factorize by 64-bit hashes, which is faster than a join. Ten million IDs collide with probability 3e-6."""
    indices, slots, hashes = np.empty(len(ids), np.int32), np.empty(0, np.int32), np.empty(0, np.int64)
    distinct_count, distinct_batches = 0, []
    for batch in parallel.split_range(len(ids), CONVERSION_BATCH_SIZE):
        if distinct_count + CONVERSION_BATCH_SIZE > len(hashes):
            capacity = 1 << (distinct_count + CONVERSION_BATCH_SIZE).bit_length()
            old_hashes = hashes[:distinct_count]
            slots, hashes = np.full(2 * capacity, -1, np.int32), np.empty(capacity, np.int64)
            factorize_hashes(old_hashes, slots, hashes, 0, np.empty(distinct_count, np.int32))
        previous_count, batch_indices = distinct_count, indices[batch]
        batch_hashes = as_longs(ids[batch].hash().to_numpy().view(np.int64))
        distinct_count = factorize_hashes(batch_hashes, slots, hashes, distinct_count, batch_indices)
        if distinct_count > previous_count:
            new_rows = np.flatnonzero(batch_indices >= previous_count)
            example_rows = np.empty(distinct_count - previous_count, np.int64)
            example_rows[batch_indices[new_rows] - previous_count] = new_rows
            distinct_batches.append(ids[batch].gather(example_rows))
    return pl.concat(distinct_batches, rechunk=True), pl.Series(indices)


def gather_rows(column: pl.Series, rows: Codes | Longs) -> pl.Series:
    """Return `column[rows]` for non-negative `rows`. Polars is several times slower on a few signed indices."""
    return column.new_from_index(0, len(rows)) if len(column) == 1 else column[pl.Series(rows.astype(np.uint32))]


def gather_codes(codes: Codes, indices: pl.Series | None) -> Codes:
    """Return `codes[indices]`, or `codes` if `indices` is None. Batches avoid a copy of a long `indices`."""
    if indices is None:
        return codes
    result = np.empty(len(indices), np.int32)
    batches = parallel.split_range(len(result), CONVERSION_BATCH_SIZE)
    parallel.parallel_map(lambda batch: codes.take(indices[batch].to_numpy(), out=result[batch], mode="clip"), batches)
    return result


def canonicalize_ids(ids: pl.Series) -> pl.Series:
    """Return `ids` in canonical form, as Int64 or String, with null for an empty ID."""
    if ids.dtype == pl.Int64:
        return ids
    if ids.dtype.is_signed_integer() and ids.dtype != pl.Int128:
        return ids.cast(pl.Int64)
    _check_id_type(ids)
    if ids.dtype == pl.Binary:
        return ids.bin.encode("hex")
    if ids.dtype.is_float():
        ids = ids.fill_nan(None)
        if (ids.cast(pl.Float64).abs() > (2.0**24 if ids.dtype == pl.Float32 else 2.0**53)).any():
            raise DataError(
                f"Column {ids.name!r} holds IDs too long for {ids.dtype}, so their last digits are lost. "
                "Load them as integers or as strings."
            )
        if (ids == ids.floor()).all():
            return ids.cast(pl.Int64)
    if ids.dtype == pl.Datetime:
        ids = ids.dt.to_string("%F %T%.f").str.strip_suffix(" 00:00:00")
    text = pl.first().cast(pl.String).str.normalize("NFC").str.strip_chars().str.replace(ZERO_FRACTION_PATTERN, "$1")
    return ids.to_frame().select(pl.when(text != "").then(text)).to_series()


def parse_integer_ids(canonical: pl.Series) -> pl.Series:
    """Return canonical IDs as Int64, with null for those that are not the canonical form of a 64-bit integer."""
    if canonical.dtype == pl.Int64:
        return canonical
    integers = pl.when(pl.first().str.contains(INTEGER_PATTERN)).then(pl.first().cast(pl.Int64, strict=False))
    return canonical.to_frame().select(integers).to_series()


def cast_ids(canonical: pl.Series, type_name: str) -> pl.Series:
    """Return canonical IDs in the type `ID_TYPES[type_name]`."""
    dtype = ID_TYPES[type_name]
    if canonical.dtype == dtype:
        return canonical
    if dtype == pl.Boolean:
        return canonical.cast(pl.String) == "true"
    if dtype in _TIME_TYPES:
        timestamps = canonical.cast(pl.String).str.replace(r"^(.{10})$", "$1 00:00:00")
        unit = getattr(dtype, "time_unit", "us")
        return timestamps.str.to_datetime("%F %T%.f", time_unit=unit, strict=False).cast(dtype)  # type: ignore[arg-type]
    return canonical.cast(dtype, strict=False)


def _check_id_type(ids: pl.Series) -> None:
    if ids.dtype.is_nested() or ids.dtype in (pl.Object, pl.Duration):
        raise DataError(f"The IDs in column {ids.name!r} must be numbers or strings, got values of type {ids.dtype}.")
