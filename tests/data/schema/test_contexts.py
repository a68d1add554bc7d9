"""Context columns, and tables of fields without users or items."""

import numpy as np
import polars as pl
import pytest

from cuvee import storage
from cuvee.data.schema import load
from cuvee.errors import DataError, SettingError

ROWS = np.arange(500)
HEAT = np.linspace(-10, 30, 500)
FIELDS = pl.DataFrame(
    {
        "request_id": ROWS,
        "click": ROWS % 3 == 0,
        "site": pl.Series(["News", "Shop"] * 250),
        "tag": ROWS % 100 * 7,
        "heat": HEAT,
        "topics": [["a", "b"], ["b"], ["c"], None, ["a"]] * 100,
        "raw": [{"x": 1}] * 500,
    }
)
RATINGS = FIELDS.select("site", "heat", user=1, item=ROWS, rating=ROWS % 5)


@pytest.fixture(scope="module")
def fields():
    return load(FIELDS, user=False, item=False, context=True)


def to_dense(features):
    return features.matrix.scipy.toarray()


def test_each_field_is_a_mode_of_its_type(fields, tmp_path):
    schema, data = fields
    assert [(mode.name, mode.size, mode.has_ids, mode.features is not None) for mode in data.modes] == [
        ("user", 2, False, False),
        ("item", 2, False, False),
        ("site", 3, True, False),
        ("tag", 101, True, True),
        ("heat", 65, False, True),
        ("topics", 5, False, True),
    ]
    assert (data.feedback, len(data), set(data.codes[0]), set(data.codes[1])) == ("clicks", 500, {1}, {1})
    assert (to_dense(data.modes[5].features)[data.codes[5][:4]] > 0).tolist() == [
        [1, 1, 0],
        [0, 1, 0],
        [0, 0, 1],
        [0, 0, 0],
    ]
    storage.save(schema, tmp_path / "schema")
    queries = storage.load(tmp_path / "schema").encode_queries(FIELDS.drop("click"))[1]
    assert np.array_equal(queries.codes, data.codes) and not queries.query_features


def test_parquet_fields_equal_those_in_memory(fields, tmp_path):
    FIELDS.write_parquet(path := tmp_path / "log.parquet")
    assert np.array_equal(load(path, user=False, item=False, context=True)[1].codes, fields[1].codes)


def test_new_cells_and_integers_get_query_features(fields):
    schema, data = fields
    queries = schema.encode_queries({"tag": [7, 8, None], "topics": [["b"], ["b", "a"], None]})[1]
    assert [queries.codes[mode][1:].tolist() for mode in (3, 5)] == [[0, 0], [0, 0]]
    assert [queries.query_features[mode].rows.tolist() for mode in (3, 5)] == [[0, 1, 0], [0, 1, 0]]
    assert np.array_equal(
        to_dense(queries.query_features[5].features)[1], to_dense(data.modes[5].features)[data.codes[5][0]]
    )
    linear_terms = to_dense(data.modes[3].features)[:, 0]
    assert linear_terms[2] < to_dense(queries.query_features[3].features)[1, 0] < linear_terms[3]


def test_update_adds_context_entities_with_features(fields):
    new_rows = FIELDS.head(2).with_columns(site=pl.Series(["NEWS", "blog"]), tag=8, topics=["b", "a"])
    schema, data = fields[0].extend(fields[1], new_rows)
    schema.check()
    assert data.sizes == (2, 2, 4, 102, 65, 6)
    assert data.codes[2][-2:].tolist() == [1, 3]
    topics = to_dense(data.modes[5].features)
    assert np.array_equal(topics[data.codes[5][-1]], topics[data.codes[5][0]])


def test_ratings_with_all_fields_are_not_deduplicated():
    table = {"user": 1, "item": 2, "site": "a", "rating": [3, 5]}
    assert load(table, context="site")[1].target.tolist() == [5]
    schema, data = load(table, context=True)
    assert schema.extend(data, table)[1].target.tolist() == [3, 5, 3, 5]


def test_history_needs_user_ids(fields):
    with pytest.raises(SettingError, match="history requires user IDs"):
        fields[0].encode_history(FIELDS)


@pytest.mark.parametrize("dtype", [pl.Int32, pl.Float64, pl.String])
def test_repeating_integers_have_ids_unless_declared_numeric(dtype):
    table = RATINGS.with_columns(tag=FIELDS["tag"].cast(dtype))
    assert load(table, context="tag")[1].codes[2].tolist() == (ROWS % 100 + 1).tolist()
    assert load(table, context="tag", types={"tag": "numeric"})[1].sizes[2] == 65


@pytest.mark.parametrize(("step", "has_features"), [(1, False), (7, True)])
def test_many_consecutive_integers_have_ids_only(step, has_features):
    rows = np.arange(24_000)
    mode = load({"user": 1, "item": 1, "click": rows % 2, "tag": rows // 2 * step}, context="tag")[1].modes[2]
    assert (mode.size, mode.has_ids, mode.features is not None) == (12_001, True, has_features)


def test_numeric_context_is_binned_whatever_its_unit():
    schema, data = load(RATINGS, context="heat")
    assert np.all(np.diff(data.codes[2]) >= 0)
    assert np.array_equal(load(RATINGS.with_columns(heat=HEAT * 1.8 + 32), context="heat")[1].codes[2], data.codes[2])
    assert schema.encode_queries({"user": 1, "item": 2, "heat": [-99, None, 99]})[1].codes[2].tolist() == [1, 0, 64]
    with pytest.raises(DataError, match="Name the columns"):
        schema.encode_queries([(1, 2, 15.0)])


def test_context_values_match_in_any_letter_case():
    schema, _ = load(RATINGS, context="site")
    assert schema.encode_context(2, pl.Series(["SHOP", "news", "other", None]))[0].tolist() == [2, 1, 0, 0]


@pytest.mark.parametrize("name", ["site", "heat"])
def test_renamed_context_raises_and_absent_context_is_missing(name):
    schema, _ = load(RATINGS, context=name)
    for encode in (schema.encode_queries, schema.encode_observations):
        with pytest.raises(DataError, match=f"No column '{name}'.*If 'renamed' is that column"):
            encode(RATINGS.rename({name: "renamed"}))
        assert not encode(RATINGS.drop(name).with_columns(note=pl.lit("x")))[1].codes[2].any()
