"""Lists under rules equal those from scoring the whole catalog and filtering it.

Retrieval is exact for a single predictor. A blend orders only its predictors' candidates, which may omit a good item.
"""

from collections import Counter
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from shop_log import collect_lists, compute_overlap, format_item, format_user

import cuvee

USERS = [*map(format_user, range(40)), "unknown user"]
PAIR = ["user", "item"]


@pytest.fixture(scope="module")
def exact_model(shop_split, shop_items):
    solver = cuvee.ALS(confidence=5.0, penalty=10.0, feature_penalty=32.0, iterations=3)
    predictors = [cuvee.Factorization(rank=16, solver=solver)]
    return cuvee.fit(shop_split[0], items=shop_items, predictors=predictors, quiet=True)


@pytest.fixture(scope="module")
def scored(exact_model, shop_split, shop_items):
    return score_catalog(exact_model, shop_split, shop_items)


def score_catalog(model, shop_split, shop_items):
    """Return every unseen item of each user with its item columns, best first."""
    pairs = pl.DataFrame({"user": USERS}).join(shop_items.select("item"), how="cross")
    predicted = model.predict(pairs.join(shop_split[0], on=PAIR, how="anti"))
    return predicted.join(shop_items, on="item").sort("user", "prediction", descending=[False, True])


def take_top(scored, k=10, max_per=None):
    """Return the first `k` rows of each user that exceed no cap."""
    counts, keep_mask = Counter(), []
    for row in scored.iter_rows(named=True):
        limits = {row["user"]: k} | {(row["user"], name, row[name]): cap for name, cap in (max_per or {}).items()}
        keep_mask.append(all(counts[key] < limit for key, limit in limits.items()))
        counts.update(list(limits) if keep_mask[-1] else [])
    return scored.filter(keep_mask)


def assert_same_lists(actual, expected, min_overlap=1):
    assert Counter(actual["user"]) == Counter(expected["user"])
    assert compute_overlap(actual, expected) >= min_overlap
    shared = actual.join(expected, on=PAIR)
    np.testing.assert_allclose(shared["score"], shared["prediction"], rtol=1e-3, atol=1e-6)
    assert actual.select((pl.col("rank") == pl.int_range(1, pl.len() + 1)).over("user").all()).item()
    assert actual.select((pl.col("score").diff().over("user") <= 0).all()).item()


def test_lists_without_rules_are_the_best_unseen_items(exact_model, scored):
    lists = exact_model.recommend(USERS)
    assert lists.columns == ["user", "item", "rank", "score", "basis"]
    assert lists["user"].unique(maintain_order=True).to_list() == USERS
    assert_same_lists(lists, take_top(scored))


@pytest.mark.parametrize(
    ("item_filter", "condition"),
    [
        ({"brand": "RARE"}, pl.col("brand") == "rare"),
        ({"brand": ["bolt", "rare"]}, pl.col("brand") != "acme"),
        ({"price": {"min": 10.5, "max": 70.5}}, pl.col("price").is_between(10.5, 70.5)),
        ({"Price": {"max": 50}, "brand": ["acme"]}, (pl.col("price") <= 50) & (pl.col("brand") == "acme")),
    ],
    ids=["1% of the items", "values", "inclusive bounds", "two columns"],
)
def test_item_filter_applies_before_the_cutoff(exact_model, scored, item_filter, condition):
    assert_same_lists(exact_model.recommend(USERS, item_filter=item_filter), take_top(scored.filter(condition)))


@pytest.mark.parametrize("max_per", [{"category": 1}, {"category": 2}, {"category": 3, "brand": 5}], ids=str)
def test_max_per_caps_each_value(exact_model, scored, max_per):
    assert_same_lists(exact_model.recommend(USERS, max_per=max_per), take_top(scored, 10, max_per))


@pytest.mark.parametrize("denied_count", [3, 5, 70, 150])
def test_denied_pairs_apply_to_their_own_user(exact_model, scored, denied_count):
    denied = take_top(scored, denied_count).filter(pl.col("user") != USERS[0]).select(PAIR)
    expected = take_top(scored.join(denied, on=PAIR, how="anti", maintain_order="left"))
    assert_same_lists(exact_model.recommend(USERS, deny=denied), expected)


def test_denials_a_filter_and_a_cap_combine(exact_model, scored):
    denied = take_top(scored, 5).select(PAIR)
    lists = exact_model.recommend(USERS, deny=denied, item_filter={"price": {"max": 60}}, max_per={"category": 3})
    eligible = scored.join(denied, on=PAIR, how="anti", maintain_order="left").filter(pl.col("price") <= 60)
    assert_same_lists(lists, take_top(eligible, 10, {"category": 3}))


@pytest.mark.parametrize(
    ("max_price", "cap", "min_overlap"), [(100, 10, 0.97), (60, 3, 0.95), (10, 3, 0.99), (1, 3, 1)]
)
def test_a_blend_gives_full_lists_that_obey_the_rules(shop_model, shop_split, shop_items, max_price, cap, min_overlap):
    scored = score_catalog(shop_model, shop_split, shop_items)
    denied = take_top(scored, 2).select(PAIR)
    rules = {"deny": denied, "item_filter": {"price": {"max": max_price}}, "max_per": {"category": cap}}
    lists = shop_model.recommend(USERS, item_columns=["category"], **rules)
    eligible = scored.join(denied, on=PAIR, how="anti", maintain_order="left").filter(pl.col("price") <= max_price)
    assert compute_overlap(eligible, lists) == 1 and lists.group_by("user", "category").len()["len"].max() <= cap
    assert_same_lists(lists, take_top(eligible, 10, {"category": cap}), min_overlap)


def test_allowed_pairs_are_the_only_candidates(exact_model, shop_split, scored):
    allowed = scored.filter(pl.col("user") != USERS[1]).gather_every(11)
    pairs = pl.concat([allowed.select(PAIR), shop_split[0].select(PAIR)])
    assert_same_lists(exact_model.recommend(USERS, allow=pairs), take_top(allowed))


def test_allowed_and_denied_items_apply_to_every_user(exact_model, scored):
    allowed, denied = list(map(format_item, range(60))), format_item(0)
    lists = exact_model.recommend(USERS, allow=[*allowed, "unknown item"], deny=denied)
    assert_same_lists(lists, take_top(scored.filter(pl.col("item").is_in(allowed[1:]))))
    assert exact_model.recommend(USERS, allow=[]).is_empty()
    assert exact_model.recommend([]).columns == lists.columns


def test_a_user_who_is_requested_twice_gets_the_denials_twice(exact_model, scored):
    denied = take_top(scored, 1).select(PAIR)
    lists = exact_model.recommend([USERS[0], USERS[1], USERS[0]], k=3, deny=denied)
    assert lists[:3].equals(lists[6:]) and lists.join(denied, on=PAIR).is_empty()


def test_fresh_item_values_replace_the_stored_ones_for_one_call(exact_model, shop_items, scored):
    fresh = shop_items.head(300).select("item", price=100 - pl.col("price"), in_stock=pl.int_range(300) % 4 > 0)
    lists = exact_model.recommend(
        USERS, items=fresh, item_filter={"in_stock": True, "price": {"max": 70}}, item_columns=["price", "title"]
    )
    eligible = fresh.filter("in_stock", pl.col("price") <= 70)
    assert_same_lists(lists, take_top(scored.join(eligible, on="item", how="semi", maintain_order="left")))
    assert lists.join(fresh, on=["item", "price"], how="anti").is_empty()
    assert lists.join(shop_items, on=["item", "title"], how="anti").is_empty()
    stored = exact_model.recommend(USERS, item_columns=["price"])
    assert stored.join(shop_items, on=["item", "price"], how="anti").is_empty()


def test_filter_reads_lists_dates_and_single_precision_numbers(exact_model, shop_items):
    fresh = shop_items.head(6).select(
        "item",
        tags=pl.Series([["red", "wool"], ["red"], ["blue"], [], ["wool"], None]),
        added=pl.Series([date(2024, 1, 1) + timedelta(days=day) for day in range(6)]),
    )

    fresh = fresh.with_columns(price=pl.Series([9.99, 9.98, 20, 5, 5, 5], dtype=pl.Float32))

    def list_items(**rules):
        return sorted(exact_model.recommend("unknown user", items=fresh, **rules)["item"])

    assert list_items(item_filter={"price": {"min": 9.99, "max": 10}}) == ["item-000"]
    assert list_items(item_filter={"tags": "wool"}) == ["item-000", "item-004"]
    assert list_items(item_filter={"added": {"min": "2024-01-05"}}) == ["item-004", "item-005"]
    assert len(list_items(item_filter={"tags": "red"}, max_per={"tags": 1})) == 1


def test_a_value_between_a_bound_and_its_single_precision_rounding_is_outside(exact_model, shop_items):
    fresh = shop_items.head(2).select("item", cost=pl.Series([16_777_217.25, 16_777_217.75]))
    lists = exact_model.recommend("nobody", items=fresh, item_filter={"cost": {"max": 16_777_217.5}}, quiet=True)
    assert lists["item"].to_list() == [fresh["item"][0]]


def test_new_items_compete_under_the_rules(exact_model, shop_items):
    new = shop_items.head(16).with_columns(item="new " + pl.col("item"), brand=pl.lit("novel"))
    lists = exact_model.recommend(USERS[:4], items=new, item_filter={"brand": "novel"}, max_per={"category": 1})
    assert [len(items) for items in collect_lists(lists).values()] == [8] * 4
    predicted = exact_model.predict(lists.select(PAIR), items=new)["prediction"]
    np.testing.assert_allclose(lists["score"], predicted, rtol=1e-3, atol=1e-6)


def test_rules_cover_the_items_that_an_update_added(shop_split, shop_items):
    model = cuvee.fit(shop_split[0].head(500), items=shop_items, predictors=[cuvee.Popularity()], quiet=True)
    rules = {"item_filter": {"price": {"min": 0}}, "max_per": {"category": 1}}
    before = model.recommend("unknown user", **rules)
    updated = model.update(shop_split[1].head(50).with_columns(item=pl.lit("undescribed item")), quiet=True)
    assert updated.recommend("unknown user", **rules)["item"].equals(before["item"])
    assert updated.recommend("unknown user", max_per={"category": 1})["item"][0] == "undescribed item"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"item_filter": {"color": "red"}}, "color"),
        ({"item_filter": {"price": {"below": 3}}}, "below"),
        ({"item_filter": {"price": {"max": "cheap"}}}, "must be a number, got 'cheap'"),
        ({"item_filter": {"brand": {"max": 3}}}, "bounds for"),
        ({"item_filter": ["price"]}, "item_filter"),
        ({"max_per": {"category": 0}}, "max_per must be"),
        ({"item_columns": ["score"], "items": {"item": ["item-000"], "score": [1]}}, "column of the result"),
    ],
)
def test_invalid_rules_raise(exact_model, options, message):
    with pytest.raises(cuvee.SettingError, match=message):
        exact_model.recommend(USERS[0], **options)


@pytest.mark.parametrize(("column", "value", "has_advice"), [("brand", "acmi", False), ("price", "<2", True)])
def test_filter_that_matches_no_item_is_logged(exact_model, caplog, column, value, has_advice):
    assert exact_model.recommend(USERS[0], item_filter={column: value}).is_empty()
    assert f"No item has {value!r} in column {column!r}" in caplog.text and ("A range" in caplog.text) == has_advice
