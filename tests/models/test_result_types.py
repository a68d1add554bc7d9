"""The conventions that every method of a model follows: table types, column names, `quiet` and NumPy integers."""

import inspect
import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from conftest import create_fast_predictors

import cuvee

QUERIES = {"customer": [1, 2], "film": [3, 4]}
CALLS = {
    "predict": lambda model, **options: model.predict(QUERIES, **options),
    "explain": lambda model, **options: model.explain(QUERIES, because=np.int8(2), **options),
    "recommend": lambda model, **options: model.recommend(np.array([1, 9999]), np.int64(3), **options),
    "recommend_users": lambda model, **options: model.recommend_users([np.int32(3), 9999], k=np.uint8(3), **options),
    "similar": lambda model, **options: model.similar([3, 9999], k=np.int16(2), **options),
    "vectors": lambda model, **options: model.vectors(**options),
    "evaluate": lambda model, **options: model.evaluate(k=np.int64(3), **options),
    "importance": lambda model, **options: model.importance(**options),
    "compare": lambda model, **options: model.compare(["global"], **options),
}


@pytest.fixture(scope="module")
def pandas_model(train):
    rows = train.gather_every(8).rename({"user": "customer", "item": "film"}).to_pandas()
    options = {"chunks": np.int64(2), "seed": np.uint32(7), "threads": np.int64(1), "quiet": True}
    cuvee.fit(rows, user="customer", item="film", predictors=create_fast_predictors(3), **options).save(
        file := io.BytesIO()
    )
    return cuvee.load(io.BytesIO(file.getvalue()))


def test_every_method_that_returns_a_table_is_tested():
    methods = {name for name, value in vars(cuvee.Model).items() if inspect.isfunction(value) and name[0] != "_"}
    assert methods == {*CALLS, "update", "with_combiner", "evaluate_all"}


@pytest.mark.parametrize("name", CALLS)
def test_a_model_fitted_on_pandas_returns_pandas_quietly(pandas_model, name, capsys):
    assert isinstance(CALLS[name](pandas_model, quiet=True, threads=np.int64(2)), pd.DataFrame)
    assert capsys.readouterr() == ("", "")


def test_derived_models_return_pandas_and_quiet_silences_their_messages(pandas_model, capsys):
    for derive in (
        lambda **options: pandas_model.update(delete_users=np.int64(2), **options),
        lambda **options: pandas_model.with_combiner("global", **options),
    ):
        derive()
        assert capsys.readouterr().err
        assert isinstance(derive(quiet=True).recommend(1), pd.DataFrame)
        assert capsys.readouterr() == ("", "")


def test_a_query_table_determines_the_result_type(pandas_model, model):
    assert isinstance(pandas_model.predict(pl.DataFrame(QUERIES)), pl.DataFrame)
    users = pd.Series([1, 2], dtype="string")
    lists = model.recommend(users.unique(), k=3, deny=users.values[:0])
    assert lists["item"].tolist() == model.recommend([1, 2], k=3)["item"].to_list()
    assert isinstance(lists, pd.DataFrame)
    assert isinstance(model.recommend(history=pd.DataFrame({"item": [3], "rating": [5]})), pd.DataFrame)
    assert isinstance(model.similar(pd.Series([3])), pd.DataFrame)
    assert isinstance(model.vectors(history=pd.DataFrame({"item": [3], "rating": [5]})), pd.DataFrame)


def test_lists_can_keep_the_column_names_of_the_training_table(pandas_model):
    lists = pandas_model.recommend([1], original_names=True)
    assert list(lists.columns[:3]) == ["customer", "film", "rank"]
    assert list(pandas_model.recommend_users([3], original_names=True).columns[:2]) == ["film", "customer"]
    assert not set(pandas_model.recommend([1], deny=lists)["item"]) & set(lists["film"])


@pytest.mark.parametrize("convert", [pl.DataFrame.clone, pl.DataFrame.to_pandas, pl.DataFrame.to_arrow])
def test_predictions_keep_the_table_type_the_row_order_and_the_id_types(train, convert):
    rows = train.head(600).select(
        user=pl.format("u{}", "user"), item=pl.col("item").cast(pl.UInt64) + 2**60, rating="rating"
    )
    options, queries = {"predictors": [cuvee.Baseline()], "quiet": True}, rows.sample(50, seed=0, shuffle=True)
    model = cuvee.fit(convert(rows), **options)
    predicted = model.predict(convert(queries))
    assert type(predicted) is type(convert(rows)) is type(model.explain(convert(queries)))
    predicted = pl.DataFrame(predicted)
    assert predicted.select(rows.columns).equals(queries) and predicted.schema["item"] == pl.UInt64
    assert predicted["prediction"].equals(cuvee.fit(rows, **options).predict(queries)["prediction"])


def test_a_pandas_index_is_kept(model):
    queries = pd.DataFrame({"user": [2, 1], "item": [5, 5]}, index=["b", "a"])
    assert model.predict(queries).index.tolist() == ["b", "a"]
