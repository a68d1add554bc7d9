"""The generated order log."""

import polars as pl
import pytest

import cuvee


@pytest.fixture(scope="module")
def lines():
    orders, _, products = cuvee.generate_orders(10_000)
    return orders.join(products, on="item")


@pytest.mark.parametrize("row_count", [1, 2, 500])
def test_tables_are_consistent_and_seeded(row_count):
    orders, users, products = cuvee.generate_orders(row_count, seed=1)
    assert orders.shape == (row_count, 3) and orders.equals(orders.sort("user", "time", maintain_order=True))
    assert products["title"].is_unique().all() and products["price"].min() > 0
    joined = orders.join(users, on="user").join(products, on="item")
    assert len(joined) == row_count and (joined["time"].dt.date() >= joined["joined"]).all()
    assert orders.equals(cuvee.generate_orders(row_count, seed=1).rows)
    assert not orders.equals(cuvee.generate_orders(row_count, seed=2).rows)


def test_consumables_are_bought_again(lines):
    is_repeat = pl.col("time") > pl.col("time").min().over("user", "item")
    repeat_fractions = dict(lines.group_by("category").agg(is_repeat.mean()).iter_rows())
    assert repeat_fractions["coffee"] > 1.5 * repeat_fractions["bags"]


def test_baskets_concentrate_on_a_category(lines):
    pairs = (
        lines.with_row_index().join(lines.with_row_index(), on="user").filter(pl.col("index") < pl.col("index_right"))
    )
    is_same_category = pl.col("category") == pl.col("category_right")
    fractions = dict(pairs.group_by(pl.col("time") == pl.col("time_right")).agg(is_same_category.mean()).iter_rows())
    assert fractions[True] > fractions[False] > 0.2  # independent choices among ten categories give about 0.1


def test_products_are_launched_during_the_period(lines):
    frequent = lines.group_by("item").agg(pl.col("time").min(), pl.len()).filter(pl.col("len") >= 20)
    assert (frequent["time"].dt.month() >= 4).sum() >= 5
