import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cuvee import generate_clicks, generate_events, generate_ratings
from cuvee.errors import CuveeError
from cuvee.utils.parallel import limit_threads

GENERATORS = [generate_ratings, generate_events, generate_clicks]


@pytest.mark.parametrize("generate", GENERATORS)
@settings(max_examples=15, deadline=None, derandomize=True)
@given(users=st.integers(1, 30), items=st.integers(1, 30), density=st.floats(0, 1))
def test_tables_have_the_requested_shape(generate, users, items, density):
    rows = max(1, round(density * users * items))
    generated = generate(rows, users=users, items=items)
    assert [len(table) for table in generated] == [rows, users, items]
    assert set(generated.rows["user"]) <= set(generated.users["user"]) and set(generated.rows["item"]) <= set(
        generated.items["item"]
    )
    assert generated.rows.equals(generated.rows.sort("user", "time", maintain_order=True))
    assert generate is generate_clicks or generated.rows.n_unique(["user", "item"]) == rows


@pytest.mark.parametrize("generate", GENERATORS)
def test_output_depends_on_the_seed_and_not_on_the_thread_count(generate):
    with limit_threads(1):
        expected = generate(280_000)
    with limit_threads(3):
        assert all(map(pl.DataFrame.equals, expected, generate(280_000), strict=True))
    assert not generate(100, seed=1).rows.equals(generate(100, seed=2).rows)


def test_ratings_have_long_tails_and_session_effects():
    rows, _, items = generate_ratings(100_000)
    assert set(rows["rating"]) == {1, 2, 3, 4, 5}
    assert 3.4 < rows["rating"].mean() < 3.8 and 1.0 < rows["rating"].std() < 1.2
    for mode in ("user", "item"):
        counts = rows[mode].value_counts()["count"]
        assert counts.top_k(len(counts) // 10).sum() > 0.3 * len(rows)
    means = rows.group_by("item").agg(pl.mean("rating")).join(items, on="item")
    assert means.select(pl.corr("rating", "critics")).item() > 0.5
    residual = pl.col("rating") - pl.mean("rating").over("user")
    steps = rows.select(product=residual * residual.shift().over("user"), gap=pl.col("time").diff().dt.total_hours())
    assert steps.filter(gap=0)["product"].mean() > steps.filter(pl.col("gap") > 0)["product"].mean() + 0.02


def test_features_predict_which_pairs_occur():
    rows, users, items = generate_events(50_000)
    pairs = rows.join(users, on="user").join(items, on="item")
    assert pairs.select(pl.corr("age", "year")).item() < -0.1
    assert rows["plays"].min() == 1 and rows["plays"].max() > 20


def test_clicks_have_sparse_and_dense_features():
    rows, users, items = generate_clicks(50_000)
    assert 0.1 < rows["click"].mean() < 0.35
    assert set(users["interests"].list.n_unique()) == {30}
    assert items["content"].dtype == pl.Array(pl.Float32, 100) and rows.n_unique(["user", "item"]) < len(rows)


@pytest.mark.parametrize(
    "options",
    [{"rows": 0}, {"rows": 1.5}, {"rows": 2**40}, {"rows": 5, "seed": -1}, {"rows": 5, "users": 2, "items": 2}],
)
def test_invalid_counts_raise(options):
    with pytest.raises(CuveeError, match=r"(rows|seed) must be"):
        generate_ratings(**options)
