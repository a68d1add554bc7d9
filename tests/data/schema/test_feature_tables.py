"""Tables of user and item features, and the stored item table."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from cuvee import storage
from cuvee.data.schema import load
from cuvee.errors import DataError, SettingError

RATINGS = pl.DataFrame({"user": ["ann", "ann", "bob", "cy"], "item": [10, 20, 10, 30], "rating": [4, 1, 2, 5]})
USERS = pl.DataFrame({"id": ["ann", "bob", "cy"], "age": [20, 30, 50]})
ITEMS = pl.DataFrame(
    {
        "year": [2001, 1990, 1990, 2020],
        "item": ["30", "10", "20", "40"],
        "kind": list("abba"),
        "Title": ["C", "A", "B", "D"],
        "tags": [["x"], ["x", "y"], ["y"], None],
        "raw": [{"x": 1}] * 4,
    }
)


def to_dense(features):
    return features.matrix.scipy.toarray()


def get_ids(schema, mode):
    return schema.get_vocabulary(mode).canonical_ids[1:].to_list()


@pytest.mark.parametrize(
    "users",
    [
        pd.DataFrame({"age": [50, 20, 30]}, index=["cy", "ann", "bob"]),
        USERS.rows(),
        pl.concat([USERS, USERS]),
        pl.concat([USERS, pl.DataFrame({"id": "Grand Total", "age": 100})], how="vertical_relaxed"),
    ],
)
def test_equivalent_tables_give_equal_features(users):
    expected = to_dense(load(RATINGS, users=USERS)[1].modes[0].features)
    assert np.array_equal(to_dense(load(RATINGS, users=users)[1].modes[0].features), expected)


def test_rows_of_one_id_are_aggregated():
    features = load(RATINGS, items={"item": [10, 10, 20, 30], "tag": ["a", "b", "a", "b"]})[1].modes[1].features
    np.testing.assert_allclose(to_dense(features)[1:] ** 2, [[0.5, 0.5], [1, 0], [0, 1]], 1e-6)


@pytest.mark.parametrize(
    ("observed", "feature_ids", "expected"),
    [
        (["007", "120"], [7, 120, 42], ["007", "120", "042"]),
        ([7, 120], ["007", "120", "042"], ["7", "120", "42"]),
        (["007", "120"], ["007", "120", "7"], ["007", "120", "7"]),
    ],
)
def test_ids_that_lost_leading_zeros_are_matched(observed, feature_ids, expected):
    schema, _ = load({"user": 1, "item": observed}, items={"item": feature_ids, "price": [1, 2, 3]})
    assert get_ids(schema, 1) == expected
    assert schema.get_item_columns(["price"])[1]["price"].to_list() == [None, 1, 2, 3]


def test_repeating_integers_are_numeric_and_categorical():
    items = {"item": np.arange(200), "brand": np.arange(200) % 50, "price": np.arange(200)}
    features = load(RATINGS, items=items)[1].modes[1].features
    assert features.names == ("brand", "brand (categorical)", "price")
    assert np.count_nonzero(features.groups == 1) == 50


def test_queries_keep_every_row_and_describe_unknown_ids(capsys):
    schema, data = load(RATINGS, items=ITEMS.select("item", "year", "kind"))
    pairs = pl.DataFrame({"item": [20.0, 77.0, None, 88.0], "user": ["cy", "zed", "ann", None]})
    frame, queries = schema.encode_queries(pairs, items={"item": [20, 77], "year": [1, 1990], "kind": "b"})
    assert frame.equals(pairs)
    assert [codes.tolist() for codes in queries.codes] == [[3, 0, 1, 0], [2, 0, 0, 0]]
    assert queries.query_features[1].rows.tolist() == [0, 2, 0, 0]
    assert np.array_equal(to_dense(queries.query_features[1].features)[2], to_dense(data.modes[1].features)[1])
    assert len(schema.encode_queries([])[1]) == 0
    capsys.readouterr()
    schema.encode_queries({"user": "ann", "item": ["tt10"] * 5})
    assert "In 5 of 5 rows the item is unknown" in capsys.readouterr().err
    with pytest.raises(DataError, match="No column 'item'"):
        schema.encode_queries({"user": "ann"})
    with pytest.raises(SettingError, match="without user features"):
        schema.encode_queries(pairs, users=USERS)


def test_item_columns_are_stored_by_code(tmp_path):
    storage.save(load(RATINGS, items=ITEMS)[0], tmp_path / "schema")
    schema = storage.load(tmp_path / "schema")
    assert (schema.title_column, schema.item_table.columns) == ("Title", ("year", "kind", "Title", "tags"))
    assert schema.get_item_columns(["title", "tags"])[1].to_dict(as_series=False) == {
        "title": [None, "A", "B", "C", "D"],
        "tags": [None, ["x", "y"], ["y"], ["x"], None],
    }
    with pytest.raises(SettingError, match=r"No column 'stock'.*'year'"):
        schema.get_item_columns(["stock"])


def test_query_time_items_override_stored_columns():
    schema, _ = load(RATINGS, items=ITEMS)
    items = {"item": [50, 20], "stock": [3, 0], "year": [1999.5, 2000], "tags": ["x|z", "z"]}
    vocabulary, frame = schema.get_item_columns(["stock", "year", "kind", "tags"], items)
    assert vocabulary.canonical_ids[1:].to_list() == ["10", "20", "30", "40", "50"]
    assert frame.to_dict(as_series=False) == {
        "stock": [None, None, 0, None, None, 3],
        "year": [None, 1990, 2000, 2001, 2020, 1999.5],
        "kind": [None, "b", "b", "a", "a", None],
        "tags": [None, ["x", "y"], ["z"], ["x"], None, ["x", "z"]],
    }
    assert not schema.encode_query_features(1, pl.Series([50]), {"item": [50], "stock": [3]}).rows.any()


def test_update_changes_only_the_supplied_item_columns():
    schema, data = load(RATINGS, items=ITEMS)
    before, is_year = to_dense(data.modes[1].features), data.modes[1].features.groups == 0
    items = {"item": [10], "year": [2020], "stock": [4]}
    updated, updated_data = schema.extend(data, items=items)
    after = to_dense(updated_data.modes[1].features)
    assert np.array_equal(after[:, ~is_year], before[:, ~is_year])
    assert np.array_equal(after[:, is_year], before[[0, 4, 2, 3, 4]][:, is_year])
    assert updated.get_item_columns(["year", "stock", "Title"])[1].row(1) == (2020, 4, "A")
    assert updated.extend(updated_data, items=items)[0].item_table is updated.item_table


def test_item_columns_need_no_item_features():
    schema, data = load(RATINGS)
    items = {"item": [20], "stock": [4]}
    assert schema.title_column is None
    assert schema.get_item_columns(["stock"], items)[1]["stock"].to_list() == [None, None, 4, None]
    assert schema.extend(data, items=items)[0].get_item_columns(["stock"])[1]["stock"][2] == 4
