import io
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta, timezone

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from cuvee.data.io import read_table
from cuvee.errors import DataError

CONVERSIONS = {
    "LazyFrame": lambda table: table.lazy(),
    "Arrow table": lambda table: table.to_arrow(),
    "Arrow batch": lambda table: table.to_arrow().to_batches()[0],
    "Arrow reader": lambda table: table.to_arrow().to_reader(max_chunksize=2),
    "dicts": lambda table: table.to_dicts(),
    "dict of lists": lambda table: table.to_dict(as_series=False),
    "tuples": lambda table: table.rows(),
    "named tuples": lambda table: list(table.to_pandas().itertuples(index=False)),
    "pandas": lambda table: table.to_pandas(),
    "pandas with Arrow types": lambda table: table.to_pandas(use_pyarrow_extension_array=True),
    "pandas with nullable types": lambda table: table.to_pandas().convert_dtypes(),
    "pandas index": lambda table: table.to_pandas().set_index(["user", "item"]),
    "pandas categories": lambda table: table.to_pandas().astype("category"),
    "pandas without names": lambda table: pd.DataFrame(table.rows()),
    "object array": lambda table: table.to_pandas().to_numpy(),
    "text stream": lambda table: io.StringIO(table.write_csv()),
}


@pytest.mark.parametrize("kind", CONVERSIONS)
def test_in_memory_sources_give_the_same_rows(kind, ratings):
    assert read_table(CONVERSIONS[kind](ratings)).rows() == ratings.rows()


@pytest.mark.parametrize("driver", [sqlite3, duckdb])
def test_database_cursor(driver, ratings):
    with closing(driver.connect(":memory:")) as connection:
        cursor = connection.execute('create table ratings ("user" integer, item text, rating double)')
        cursor.executemany("insert into ratings values (?, ?, ?)", ratings.rows())
        assert read_table(connection.execute("select * from ratings")).equals(ratings)


def test_duckdb_relation_and_arrow_result():
    query = "select 7 as item, interval 3 day as age, 1 as id, 2 as id"
    with duckdb.connect() as connection:
        assert read_table(connection.sql(query))["item"].to_list() == [7]
        assert read_table(connection.sql(query).arrow())["item"].to_list() == [7]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pd.to_datetime(["2024-01-01T05:30+05:30", None]), datetime(2024, 1, 1, tzinfo=UTC)),
        (pd.PeriodIndex(["2024-02", None], freq="M"), datetime(2024, 2, 1)),
        (pd.Series([pd.Period("2024Q2"), None], dtype=object), datetime(2024, 4, 1)),
        (np.array([90, "NaT"], "timedelta64[s]"), timedelta(seconds=90)),
        (pd.arrays.SparseArray([2.5, np.nan]), 2.5),
        (pd.cut([1, 9], [0, 5]), "(0, 5]"),
        (pd.Series([1j, None], dtype=object), "1j"),
        (pd.Series([7, pd.NA], dtype=object), 7),
        (pd.array([2**60 + 1, None]), 2**60 + 1),
    ],
)
def test_pandas_column_types(column, expected):
    assert read_table(pd.DataFrame({"value": column})).fill_nan(None)["value"].to_list() == [expected, None]


def test_fixed_offsets_outside_pandas():
    time = datetime(2024, 1, 1, 5, 30, tzinfo=timezone(timedelta(hours=5, minutes=30)))
    assert read_table({"time": [time]}).item() == read_table(pa.table({"time": [time]})).item() == time


@pytest.mark.parametrize(
    "values", [[{"a": 1}, {"a": [2]}], [object(), object()], [2**200, 1], [[1], [{"a": 1}]], [1j, 2]]
)
def test_unused_column_of_any_type_is_accepted(values):
    assert read_table(pd.DataFrame({"user": [1, 2], "extra": values}))["user"].to_list() == [1, 2]


def test_mixed_types_lose_no_digit():
    assert read_table({"id": [2**60 + 1, 2.5, None]})["id"].to_list() == [str(2**60 + 1), "2.5", None]
    assert read_table({"id": [2**60 + 1, None]})["id"].to_list() == [2**60 + 1, None]


def test_unaligned_array():
    assert read_table({"user": np.frombuffer(bytes(17), np.int64, offset=1)}).rows() == [(0,), (0,)]


def test_scalar_fills_its_column():
    assert read_table({"user": "ann", "item": pl.Series([1, 2])}).rows() == [("ann", 1), ("ann", 2)]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (5, "type int"),
        ([(1, 2), (3,)], "Row 2 has 1 values"),
        ({"user": [1, 2], "item": [1]}, "'item' has 1 values"),
        (pd.DataFrame([[1, 2]], columns=["rating", "rating"]), "two columns are named 'rating'"),
    ],
)
def test_invalid_objects_are_rejected(source, message):
    with pytest.raises(DataError, match=message):
        read_table(source)
