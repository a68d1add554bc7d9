from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
import scipy.sparse
from sklearn.feature_extraction.text import TfidfVectorizer

from cuvee.data.encoding import Encoder, infer_type
from cuvee.data.io import read_table
from cuvee.data.parsing.options import ParseOptions
from cuvee.errors import DataError, SettingError

GENERATOR = np.random.default_rng(0)
WORDS = ["red", "fox", "sea", "old", "night", "war", "song", "city"]
TABLE = pl.DataFrame(
    {
        "price": GENERATOR.lognormal(size=200),
        "floor": GENERATOR.integers(0, 5, 200),
        "new": GENERATOR.random(200) < 0.5,
        "color": GENERATOR.choice(WORDS, 200),
        "tags": [list(map(str, GENERATOR.choice(WORDS, 3, replace=False))) for _ in range(200)],
        "born": [date(2000, 1, 1) + timedelta(int(days)) for days in GENERATOR.integers(0, 5000, 200)],
        "plot": [" ".join(GENERATOR.choice(WORDS, 7)) for _ in range(200)],
        "look": GENERATOR.normal(size=(200, 5)),
    }
)


def encode_dense(table, **options):
    features = Encoder.fit(table, **options).encode(table)
    features.check()
    features.matrix.check()
    return features.matrix.scipy.toarray()


def test_each_column_is_a_group_of_norm_about_one_and_missing_is_zero():
    encoder = Encoder.fit(TABLE)
    features = encoder.encode(pl.concat([TABLE, TABLE.clear(1)]))
    matrix = features.matrix.scipy.toarray()
    assert [column_encoder.kind for column_encoder in encoder.column_encoders] == [
        *["numeric"] * 3,
        "categorical",
        "list",
        "date",
        "text",
        "vector",
    ]
    assert features.names == tuple(TABLE.columns)
    assert not matrix[[0, -1]].any()
    for group in range(TABLE.width):
        assert 0.8 < (matrix[1:-1, features.groups == group] ** 2).sum(axis=1).mean() < 1.2
    assert np.array_equal(encoder.encode(TABLE[5:6]).matrix.scipy.toarray()[1], matrix[6])
    assert not encoder.encode(pl.DataFrame({name: [None] for name in TABLE.columns})).matrix.values.size
    assert len(encoder.encode(TABLE.clear()).matrix) == 1


def test_features_do_not_depend_on_the_unit():
    other = TABLE.with_columns(pl.col("price", "floor", "new").cast(float) * 1.8e5 + 32, pl.col("look") * 1e-3 + 7)
    np.testing.assert_allclose(encode_dense(other), encode_dense(TABLE), atol=1e-5)


@pytest.mark.parametrize("separator", ["|", ", ", ";", None])
def test_string_cells_give_the_features_of_typed_cells(separator):
    strings = {name: pl.Series([str(cell) for cell in TABLE[name].to_list()]) for name in TABLE.columns}
    texts = pl.DataFrame(strings | ({"tags": TABLE["tags"].list.join(separator)} if separator else {}))
    np.testing.assert_allclose(encode_dense(texts), encode_dense(TABLE), atol=1e-6)


def test_linear_map_of_features_fits_a_curve():
    x = GENERATOR.uniform(-1, 1, 500)
    matrix = encode_dense(pl.DataFrame({"x": x}))[1:]
    assert (matrix != 0).sum(axis=1).max() == 3
    assert np.std(matrix @ np.linalg.lstsq(matrix, x**2)[0] - x**2) < 0.05 * np.std(x**2)


def test_rare_flag_is_sparse():
    assert encode_dense(pl.DataFrame({"x": [7] * 9 + [3]})).ravel().tolist() == [0] * 10 + [1]


def test_text_matches_scikit_learn():
    expected = TfidfVectorizer(sublinear_tf=True).fit_transform(TABLE["plot"].to_list()).toarray()
    np.testing.assert_allclose(encode_dense(TABLE.select("plot"))[1:], expected, atol=1e-6)


def test_uninformative_columns_are_dropped():
    table = pl.DataFrame({"one": 1, "same": "a", "link": [f"x/{row}" for row in range(50)], "none": None})
    encoder = Encoder.fit(table)
    assert encoder.unused == tuple(table.columns)
    assert encoder.encode(table).matrix.scipy.shape == (51, 0)


def test_only_used_sparse_indices_get_a_column():
    matrix = scipy.sparse.csr_array(([2.0, 4.0], [5, 2**31 - 2], [0, 1, 1, 2]), shape=(3, 2**31 - 1))
    assert encode_dense(read_table(matrix, as_features=True).drop("id")).tolist() == [[0, 0], [1, 0], [0, 0], [0, 1]]


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("brandId", [1, 2, 2], "categorical"),
        ("paid", [1, 2, 2], "numeric"),
        ("area", ["02134", "94043"], "categorical"),
        ("size", ["38", "40", "XL", "XL", "42", "38", "40"], "categorical"),
        ("released", ["01-Jan-1995", "14-Feb-1997"], "date"),
        ("friends", [[1, 2], [3, 4]], "list"),
        ("flags", [[0, 1, 0], [1, 1, 0]], "vector"),
        ("title", ["Big, The (1988)", "Heat (1995)", "Up, Again (2009)"], "text"),
    ],
)
def test_inferred_types(name, cells, expected):
    assert infer_type(pl.Series(name, cells), ParseOptions()) == expected


def test_declared_types_apply_and_invalid_values_raise():
    assert str(Encoder.fit(TABLE.select("floor", "new"), {"Floor": "categorical", "new": "ignore"})) == (
        "floor (categorical, 5); not used: new"
    )
    with pytest.raises(SettingError, match="must be one of"):
        Encoder.fit(TABLE, {"floor": "ordinal"})
    with pytest.raises(DataError, match=r"Row 8, column 'x': 'about 3'.*give its type"):
        Encoder.fit(pl.DataFrame({"x": [*"1234567", "about 3"]}))
    with pytest.raises(DataError, match=r"Row 3.*vector of 2 numbers"):
        Encoder.fit(pl.DataFrame({"x": [[0.5, 1.0], [1.5, 2.0], [0.5]]}))


@pytest.mark.parametrize("word", ["Unknown", "TBD", "not available"])
def test_placeholder_in_a_numeric_column_is_missing(word):
    numbers = [str(number) for number in range(30)]
    expected = encode_dense(pl.DataFrame({"episodes": [*numbers, None, None]}))
    assert np.array_equal(encode_dense(pl.DataFrame({"episodes": [*numbers, word, word]})), expected)


def test_rare_word_in_a_numeric_column_raises_with_both_readings():
    table = pl.DataFrame({"episodes": [*map(str, range(60)), "varies", "varies"]})
    with pytest.raises(DataError, match=r"'varies'.*missing_values.*types=\{'episodes': 'categorical'\}"):
        Encoder.fit(table)
    assert str(Encoder.fit(table, None, ParseOptions(missing_values=("varies",)))) == "episodes (numeric)"


def test_letter_case_and_mixed_separators_change_no_feature():
    clean = pl.DataFrame({"kind": ["tea", "jam"] * 4, "tags": ["a|b", "a|c", "b|c", "c", "a", "b", "a|b|c", "c|a"]})
    mixed = pl.DataFrame({"kind": ["Tea", "JAM", "tea", "jam"] * 2, "tags": ["A|b", "a; C", *clean["tags"][2:]]})
    assert encode_dense(clean).shape == (9, 5)
    assert np.array_equal(encode_dense(mixed), encode_dense(clean))


def test_separator_within_elements_does_not_split_them():
    table = pl.DataFrame({"authors": ["Lee, A; Roy, B", "Roy, B; Kim, C", "Kim, C; Lee, A", "Lee, A"]})
    assert encode_dense(table).shape[1] == 3
