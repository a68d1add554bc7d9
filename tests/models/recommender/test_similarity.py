"""`similar`, `vectors` and `recommend_users`."""

import numpy as np
import polars as pl
import pytest
from shop_log import collect_lists, format_item, format_user, get_category

import cuvee

ITEMS = [format_item(index) for index in range(8)]


def compute_cosines(model, ids, mode="item"):
    """Return the other entities by descending cosine with the sum of the unit vectors of `ids`."""
    table = model.vectors(mode)
    vectors = table["vector"].to_numpy() / np.linalg.norm(table["vector"].to_numpy(), axis=1, keepdims=True)
    is_query = table[mode].is_in(ids).to_numpy()
    query = vectors[is_query].sum(axis=0)
    cosines = table.select(mode, cosine=pl.Series(vectors @ query / np.linalg.norm(query)))
    return cosines.filter(~is_query).sort("cosine", descending=True)


@pytest.fixture(scope="module")
def frequent_items(shop_split):
    return shop_split[0].group_by("item").len().filter(pl.col("len") >= 5)["item"].to_list()


@pytest.mark.parametrize("ids", [ITEMS[:1], ITEMS[:3]], ids=["one item", "basket"])
def test_similar_ranks_frequent_items_by_cosine(shop_model, frequent_items, ids):
    expected = compute_cosines(shop_model, ids).filter(pl.col("item").is_in(frequent_items)).head(10)
    actual = shop_model.similar(ids, basket=len(ids) > 1)
    assert actual["similar"].to_list() == expected["item"].to_list()
    np.testing.assert_allclose(actual["score"], expected["cosine"], atol=1e-5)


def test_items_with_few_rows_only_fill_a_short_list(shop_model, shop_items, frequent_items):
    neighbors = shop_model.similar(ITEMS[0], k=10**6)["similar"]
    assert len(neighbors) == len(shop_items) - 1 > len(frequent_items)
    assert set(neighbors[: len(frequent_items) - 1]) == set(frequent_items) - {ITEMS[0]}


def test_similar_applies_the_rules_before_the_cutoff(shop_model, shop_items, frequent_items):
    eligible = compute_cosines(shop_model, ITEMS[:1]).join(shop_items, on="item", maintain_order="left")
    eligible = eligible.filter(pl.col("item").is_in(frequent_items), brand="acme")
    expected = eligible[1:].filter(pl.int_range(pl.len()).over("category") < 2).head(10)
    actual = shop_model.similar(
        ITEMS[0],
        deny=eligible["item"][0],
        item_filter={"brand": "acme"},
        max_per={"category": 2},
        item_columns=["title"],
    )
    assert actual.select("similar", "title").rows() == expected.select("item", "title").rows()


def test_similar_users_are_ranked_by_cosine(shop_model):
    expected = compute_cosines(shop_model, [format_user(4)], "user").head(3)
    assert shop_model.similar(format_user(4), k=3, mode="user")["similar"].to_list() == expected["user"].to_list()


def test_an_unknown_id_does_not_fail_a_batch(shop_model):
    assert shop_model.similar([ITEMS[0], "unknown item", ITEMS[1]]).equals(shop_model.similar(ITEMS[:2]))
    with pytest.raises(cuvee.DataError, match="no item 'unknown item'"):
        shop_model.similar("unknown item")


@pytest.mark.parametrize("basket", [False, True])
def test_no_ids_give_no_list(shop_model, basket):
    assert shop_model.similar([], basket=basket).is_empty()


def test_a_new_item_is_similar_to_its_category(shop_model, shop_items):
    new = shop_items[3].with_columns(item=pl.lit("new item"))
    neighbors = shop_model.similar("new item", items=new, item_columns=["category"])
    assert (neighbors["category"] == "c3").mean() >= 0.8
    assert set(neighbors["basis"]) == {"item features"}


def test_the_vector_of_a_history_is_that_of_its_user(shop_model, shop_split):
    history = shop_split[0].filter(user=format_user(5))
    folded = shop_model.vectors(history=history.with_columns(user=pl.lit("copy")))
    assert folded["user"].to_list() == ["copy"]
    first, second = folded["vector"][0], shop_model.vectors("user").filter(user=format_user(5))["vector"][0]
    assert np.dot(first, second) / np.linalg.norm(first) / np.linalg.norm(second) > 0.95


def test_audience_equals_scoring_every_user_without_the_item(shop_model, shop_split):
    pairs = shop_split[0].select("user").unique().join(pl.DataFrame({"item": ITEMS}), how="cross")
    scored = shop_model.predict(pairs.join(shop_split[0], on=["user", "item"], how="anti"))
    activity = shop_split[0].group_by("user").agg(item_count=pl.n_unique("item"))
    odds = pl.col("prediction") / (1 - pl.col("prediction"))
    scored = scored.join(activity, on="user").with_columns(score=odds.log() + pl.col("item_count").log1p())
    expected = scored.sort("score", descending=True).group_by("item").head(5).sort("item", maintain_order=True)
    actual = shop_model.recommend_users(ITEMS, k=5, item_columns=["title"])
    assert actual.columns == ["item", "user", "rank", "score", "basis", "title"]
    assert actual.select("item", "user").rows() == expected.select("item", "user").rows()
    np.testing.assert_allclose(actual["score"], expected["score"], atol=1e-3)


@pytest.mark.parametrize("max_pairs", [2_000_000, 1], ids=["exhaustive", "retrieved"])
def test_audience_prefers_the_category_of_the_item(shop_model, monkeypatch, max_pairs):
    monkeypatch.setattr("cuvee.models.recommender.audience._MAX_EXHAUSTIVE_PAIRS", max_pairs)
    audience = shop_model.recommend_users([format_item(index) for index in range(24, 40)], k=5)
    is_match = [get_category(item) == get_category(user) for item, user in audience["item", "user"].iter_rows()]
    assert len(is_match) == 80 and np.mean(is_match) > 0.7  # random users give 0.125


def test_audience_rules_take_users_or_pairs(shop_model):
    def list_users(**rules):
        return collect_lists(shop_model.recommend_users(ITEMS[:2], k=4, **rules), "item", "user")

    first, second = list_users().values()
    denied = list_users(deny={"user": [first[0]], "item": [ITEMS[0]]})
    assert (denied[ITEMS[0]][:3], denied[ITEMS[1]]) == (first[1:], second)
    assert list_users(allow=[first[3], first[1]])[ITEMS[0]] == [first[1], first[3]]


def test_audience_reports_the_basis_of_new_and_unknown_items(shop_model, shop_items):
    new = shop_items[3].with_columns(item=pl.lit("new item"))
    assert set(shop_model.recommend_users(new, k=3)["basis"]) == {"item features"}
    bases = shop_model.recommend_users(["unknown item", ITEMS[0]], k=1)["basis"]
    assert bases.to_list() == ["nothing", "item history"]
    assert shop_model.recommend_users([]).is_empty()
    assert shop_model.recommend_users("unknown item", allow={"user": [format_user(1)], "item": ["other"]}).is_empty()


def test_similar_requires_item_ids():
    impressions = {"site": ["news", "shop"] * 20, "click": [0, 1, 1, 0] * 10}
    predictors = [cuvee.FieldFactorization(max_epochs=1)]
    model = cuvee.fit(impressions, user=False, item=False, context=True, predictors=predictors, quiet=True)
    with pytest.raises(cuvee.SettingError, match="similar needs item IDs, but the model was fitted with item=False"):
        model.similar(["news"])
    with pytest.raises(cuvee.SettingError, match="vectors needs item IDs"):
        model.vectors("item")
    with pytest.raises(cuvee.SettingError, match="delete_users needs user IDs"):
        model.update(delete_users=["1"])
