import numpy as np
import pandas as pd
import polars as pl
import pytest

from cuvee.data.io import check_not_wide, open_table, read_table
from cuvee.errors import DataError
from cuvee.options import use_read_options

RANDOM = np.random.default_rng(0)
MATRIX = np.where(RANDOM.random((30, 12)) < 0.4, RANDOM.integers(1, 6, (30, 12)), np.nan)
MATRIX[0, :-1], MATRIX[0, -1], MATRIX[7] = np.nan, 3, np.nan
FRAME = pd.DataFrame(MATRIX)
INDICES = range(30), range(12)
USER_NAMES, USER_NUMBERS = [f"person{index}" for index in range(30)], range(100, 190, 3)
TITLES, ITEM_NUMBERS = [f"Film {index}" for index in range(12)], range(10, 94, 7)
COUNTED = FRAME.fillna(99).set_axis(FRAME.count(axis=1))


def label_matrix(users, items):
    return pd.DataFrame(MATRIX, list(users), list(items))


SOURCES = {
    "array": (MATRIX, *INDICES, None),
    "array with zeros": (np.nan_to_num(MATRIX), *INDICES, [0]),
    "pandas pivot": (label_matrix(USER_NUMBERS, TITLES).rename_axis("user"), USER_NUMBERS, TITLES, None),
    "pandas index without a name": (label_matrix(USER_NAMES, TITLES), USER_NAMES, TITLES, None),
    "file": (label_matrix(USER_NAMES, TITLES).to_csv(index_label="name"), USER_NAMES, TITLES, None),
    "file with integer IDs": (label_matrix(USER_NUMBERS, ITEM_NUMBERS).to_csv(), USER_NUMBERS, ITEM_NUMBERS, None),
    "file without users": (label_matrix(USER_NAMES, TITLES).to_csv(index=False), INDICES[0], TITLES, None),
    "file without a header": (label_matrix(USER_NAMES, TITLES).to_csv(header=False), USER_NAMES, INDICES[1], None),
    "file without IDs": (FRAME.to_csv(header=False, index=False), *INDICES, None),
    "file with a count column": (COUNTED.to_csv(header=False), *INDICES, [99]),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_matrix_is_unpivoted_or_rejected_without_layout(kind, write_file):
    source, users, items, missing_values = SOURCES[kind]
    source = write_file(source) if isinstance(source, str) else source
    with pytest.raises(DataError, match=r"look like a matrix.*layout='wide'.*layout='long'"):
        check_not_wide(open_table(source))
    with use_read_options({"layout": "long"}):
        check_not_wide(open_table(source))
    with use_read_options({"layout": "wide", "missing_values": missing_values}):
        table = read_table(source)
    assert table.columns == ["user", "item", "rating"]
    assert table.rows() == [(users[row], items[column], MATRIX[row, column]) for row, column in np.argwhere(MATRIX > 0)]


def test_zeros_in_a_full_matrix_must_be_declared():
    matrix = np.array([[0, 5, 3], [4, 0, 0]])
    with use_read_options({"layout": "wide"}):
        with pytest.raises(DataError, match=r"50% of the entries.*missing_values=\[0\].*missing_values=\[\]"):
            read_table(matrix)
        with use_read_options({"missing_values": []}):
            assert read_table(matrix)["rating"].to_list() == matrix.ravel().tolist()


def test_wide_layout_leaves_long_tables_and_features_unchanged(ratings):
    with use_read_options({"layout": "wide"}):
        assert read_table(ratings).equals(ratings)
        assert read_table(MATRIX, as_features=True).columns == ["id", "features"]


@pytest.mark.parametrize("column_count", [3, 4, 5, 8])
def test_long_table_of_numbers_is_not_taken_for_a_matrix(column_count):
    upper_bounds = [50, 40, 6, 10**9, 3, 7, 24, 2][:column_count]
    array = np.random.default_rng(1).integers(1, upper_bounds, (500, column_count))
    check_not_wide(open_table(array))
    check_not_wide(open_table(pl.DataFrame(array)))


def test_categorical_codes_are_not_taken_for_a_matrix():
    codes = np.random.default_rng(2).integers(117_000, 119_000, (50, 8))
    check_not_wide(open_table(pl.DataFrame(codes, schema=[f"role_{letter}" for letter in "abcdefgh"])))
