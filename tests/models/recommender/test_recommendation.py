"""Lists for the coming period and for next events, from stored rows, histories and live events."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy.special import logit
from shop_log import TRENDING_ITEMS, collect_lists, compute_overlap, format_item, format_user, get_successor

import cuvee

USERS = list(map(format_user, range(60)))
PAIR = ["user", "item"]
TRENDS = {*TRENDING_ITEMS, *map(get_successor, TRENDING_ITEMS)}


def compute_successor_rate(lists, rows, k=3):
    """Return how often the first `k` items of a list hold the successor of the last item, if it is unseen."""
    histories = collect_lists(rows)
    hits = [
        get_successor(histories[user][-1]) in items[:k]
        for user, items in collect_lists(lists).items()
        if get_successor(histories[user][-1]) not in histories[user]
    ]
    assert len(hits) > 15
    return np.mean(hits)


def test_next_event_lists_follow_the_last_item(shop_model, shop_split):
    next_event, period = shop_model.recommend(USERS, query_time="last_event"), shop_model.recommend(USERS)
    assert compute_successor_rate(next_event, shop_split[0]) > 0.7
    assert compute_overlap(next_event, period, [*PAIR, "rank"]) < 0.9


def test_an_order_column_gives_next_event_lists_by_default(shop_split):
    rows = shop_split[0].with_columns(time=pl.int_range(pl.len()).over("user"))
    model = cuvee.fit(rows, time="time", effort="quick", quiet=True)
    assert model.recommend(USERS).equals(model.recommend(USERS, query_time="last_event"))
    assert compute_successor_rate(model.recommend(USERS), rows) > 0.7
    new = pl.DataFrame({"user": USERS, "item": [format_item(200 + index) for index in range(60)], "time": 99})
    rows = pl.concat([rows, new], how="vertical_relaxed")
    assert compute_successor_rate(model.update(new, quiet=True).recommend(USERS), rows) > 0.6


def test_a_query_time_must_follow_the_training_rows(shop_model, shop_split):
    end = shop_split[0]["time"].max()
    assert compute_overlap(shop_model.recommend(USERS, query_time=end), shop_model.recommend(USERS)) > 0.98
    with pytest.raises(cuvee.SettingError, match="must not precede"):
        shop_model.recommend(USERS, query_time=end - timedelta(days=1))


def test_a_history_with_a_query_time_predicts_the_period(shop_model, shop_split):
    end, history = shop_split[0]["time"].max(), shop_split[0].filter(pl.col("user").is_in(USERS))
    assert compute_overlap(shop_model.recommend(history=history, query_time=end), shop_model.recommend(USERS)) > 0.93
    assert len(shop_model.recommend(history={"item": ["item-003"]}, query_time=end)) == 10
    with pytest.raises(cuvee.SettingError, match="must not precede"):
        shop_model.recommend(history=history.head(5), query_time=end - timedelta(days=1))


def test_unknown_users_get_trending_items(shop_model, shop_split):
    lists = shop_model.recommend(["unknown user", USERS[0]], k=3)
    assert set(lists["item"][:3]) < TRENDS
    assert lists["basis"].to_list() == ["nothing"] * 3 + ["user history"] * 3
    most_popular = shop_split[0]["item"].value_counts(sort=True)["item"][:3]
    assert not set(most_popular) & TRENDS


def test_a_basket_of_unknown_items_is_a_visible_fallback(shop_model):
    for history in ({"item": ["unknown item"]}, []):
        lists = shop_model.recommend(history=history, k=3)
        assert set(lists["item"]) < TRENDS and lists["basis"].to_list() == ["nothing"] * 3


def test_include_seen_ranks_repeats_with_new_items(shop_model, shop_split):
    assert compute_overlap(shop_split[0], shop_model.recommend(USERS)) == 0
    assert 0.1 < compute_overlap(shop_split[0], shop_model.recommend(USERS, include_seen=True)) < 0.9


def test_a_history_is_served_like_a_stored_user(shop_model, shop_split):
    history = shop_split[0].filter(pl.col("user").is_in(USERS))
    folded = shop_model.recommend(history=history)
    assert compute_overlap(folded, shop_model.recommend(USERS, query_time="last_event")) > 0.93
    anonymous = history.filter(user=USERS[3]).drop("user")
    expected = folded.filter(user=USERS[3])
    assert_frame_equal(shop_model.recommend(USERS[3], history=anonymous), expected, rel_tol=1e-3)
    predicted = shop_model.predict(expected.select("item"), history=anonymous)
    np.testing.assert_allclose(predicted["prediction"], expected["score"], rtol=1e-3)
    with pytest.raises(cuvee.DataError, match="has training rows but no rows in history"):
        shop_model.recommend(format_user(70), history=history)


def test_recent_rows_extend_the_stored_rows(shop_model, shop_split):
    recent = pl.DataFrame({"user": USERS, "item": [format_item(200 + index) for index in range(60)]})
    combined = pl.concat([shop_split[0].filter(pl.col("user").is_in(USERS)), recent], how="diagonal")
    lists = shop_model.recommend(USERS, recent=recent)
    assert_frame_equal(lists, shop_model.recommend(USERS, history=combined), rel_tol=1e-3)
    assert compute_overlap(combined, lists) == 0
    assert compute_successor_rate(lists, combined) > 0.6


def test_recent_rows_serve_every_requested_user_in_order(shop_model):
    users = [USERS[2], "new user", USERS[1], "unknown user"]
    recent = {"user": ["new user", USERS[1]], "item": ["item-003", "item-004"]}
    lists = shop_model.recommend(users, k=2, recent=recent, deny={"user": [USERS[2]], "item": [TRENDING_ITEMS[0]]})
    assert lists["user"].to_list() == np.repeat(users, 2).tolist()
    assert lists["basis"].to_list() == ["user history"] * 6 + ["nothing"] * 2
    expected = shop_model.recommend(USERS[2], k=2, query_time="last_event", deny=TRENDING_ITEMS[0])
    assert_frame_equal(lists[:2], expected, rel_tol=1e-3)


def test_empty_recent_rows_give_next_event_lists(shop_model, shop_split):
    expected = shop_model.recommend(USERS[:2], query_time="last_event")
    assert_frame_equal(shop_model.recommend(USERS[:2], recent=shop_split[1].clear()), expected)


def test_recent_rows_without_a_user_column_keep_the_features_of_their_user(model):
    recent = {"item": [3, 7], "rating": [5, 1]}
    named = model.recommend(1, recent=recent | {"user": [1, 1]})
    assert_frame_equal(model.recommend(1, recent=recent), named, abs_tol=1e-4, check_dtypes=False)


def test_rows_without_a_weight_count_like_typical_training_rows(shop_split):
    rows = shop_split[0].unique(PAIR, maintain_order=True).with_columns(seconds=3000)
    solver = cuvee.ALS(confidence=5.0, penalty=30.0, feature_penalty=32.0, iterations=2)
    model = cuvee.fit(rows, weight="seconds", predictors=[cuvee.Factorization(rank=8, solver=solver)], quiet=True)
    basket = {"item": ["item-003", "item-011"]}
    for option in ("history", "recent"):
        actual, expected = (
            model.recommend(USERS[0], **{option: rows}) for rows in (basket, basket | {"seconds": 3000})
        )
        assert_frame_equal(actual, expected)


def test_a_disliked_item_is_never_recommended(shop_split):
    dislikes = pl.DataFrame({"user": USERS, "item": TRENDING_ITEMS[0], "weight": -1})
    rows = shop_split[0].tail(1500).join(dislikes, on=PAIR, how="anti").select(*PAIR, weight=1)
    model = cuvee.fit(pl.concat([rows, dislikes], how="vertical_relaxed"), effort="quick", quiet=True)
    for include_seen in (False, True):
        options = {"k": 1000, "include_seen": include_seen}
        assert TRENDING_ITEMS[0] in model.recommend("unknown user", **options)["item"]
        assert TRENDING_ITEMS[0] not in model.recommend(USERS[:5], **options)["item"]
        assert TRENDING_ITEMS[0] not in model.recommend(history=dislikes.head(5), **options)["item"]
        assert model.recommend(USERS, allow=TRENDING_ITEMS[:1], **options).is_empty()
        assert not set(model.recommend_users(TRENDING_ITEMS[0], **options)["user"]) & set(USERS)


@pytest.fixture(scope="module")
def funnel():
    """Sessions of three views and one cart. The carted item is usually bought some days later, and a view never."""
    random, rows = np.random.default_rng(0), []
    for user in np.arange(400).repeat(4).tolist():
        *viewed, carted = random.choice(120, 4, replace=False).tolist()
        time = 1_700_000_000 + int(random.integers(40 * 86_400))
        rows += [(user, item, "view", time + 2 + index) for index, item in enumerate(viewed)]
        rows.append((user, carted, "cart", time))
        if random.random() < 0.7:
            rows.append((user, carted, "purchase", time + int(random.integers(1, 3 * 86_400))))
    return pl.DataFrame(rows, ["user", "item", "event", "time"], orient="row").sort("time")


def test_event_types_get_learned_values_and_only_target_events_are_seen(funnel, caplog):
    rows = funnel.filter(pl.col("time") < 1_700_000_000 + 38 * 86_400)
    model = cuvee.fit(rows, event="event", target_event="purchase", effort="quick")
    assert "cart event" in caplog.text and "event type" not in caplog.text
    explanation = model.explain(rows.head(3).select(PAIR))
    assert {"cart event count", "nearby items, view event", "own rating"} <= set(explanation["part"])
    assert explanation["rating"].is_null().all()
    values = dict(zip(model.schema.event_names, model.data.event_values, strict=True))
    assert values["view"] < 0.3 < 0.7 < values["cart"] < values["purchase"] == 1
    assert compute_overlap(rows.filter(event="purchase"), model.recommend()) == 0
    session = {"item": [5, 6, 7, 8], "event": ["cart", "view", "view", "purchase"]}
    listed = model.recommend(history=session, k=200)["item"].to_list()
    assert listed[0] == 5 and {6, 7} <= set(listed) and 8 not in listed
    purchased = set(rows.filter(user=0, event="purchase")["item"])
    assert set(range(120)) - set(model.recommend(0, recent={"item": [9]}, k=200)["item"]) == purchased | {9}

    new = pl.DataFrame({"user": 9000, "item": [5, 6], "event": ["cart", "view"], "time": rows["time"].max() + 5})
    assert model.update(new, quiet=True).recommend(9000, k=1)["item"].to_list() == [5]
    assert "last item viewed" in model.evaluate(funnel, quiet=True)["predictor"]


@pytest.mark.parametrize("has_times", [False, True])
def test_context_reorders_implicit_lists(has_times):
    random = np.random.default_rng(0)
    is_evening = random.random(4000) < 0.5
    rows = {
        "user": random.integers(400, size=4000),
        "item": 2 * random.integers(40, size=4000) + (is_evening ^ (random.random(4000) < 0.05)),
        "daypart": np.where(is_evening, "evening", "morning"),
    } | ({"time": 1_700_000_000 + 601 * np.arange(4000)} if has_times else {})
    model = cuvee.fit(rows, context=["daypart"], effort="quick", quiet=True)
    for daypart, parity in (("Evening", 1), ("morning", 0)):
        assert (model.recommend(range(40), context={"daypart": daypart})["item"] % 2 == parity).mean() > 0.9


def test_the_predicted_rating_adds_to_the_log_odds_of_known_users(ratings_list_model, train, monkeypatch):
    users = [train["user"][0], -1]
    lists = ratings_list_model.recommend(users, k=1000, quiet=True)
    monkeypatch.setattr("cuvee.models.recommender.state._RATING_WEIGHT", 0.0)
    both = lists.join(ratings_list_model.recommend(users, k=1000, quiet=True), on=PAIR)
    both = both.with_columns(change=logit(both["score"].to_numpy()) - logit(both["score_right"].to_numpy()))
    known, unknown = (both.filter(pl.col("user") == user) for user in users)
    slope = np.polyfit(known["expected_rating"] / train["rating"].std(), known["change"], 1)[0]
    assert slope == pytest.approx(0.6, abs=0.15)
    assert len(unknown) > 100 and not unknown["change"].abs().max()


def test_because_omits_items_with_low_ratings(ratings_list_model, train):
    lists = ratings_list_model.recommend(train["user"].unique().sort().head(30), because=2)
    reasons = lists.select("user", item="because").explode("item", empty_as_null=False).join(train, on=PAIR)
    assert len(reasons) > len(lists) and reasons["rating"].min() > train["rating"].mean()
    history = {"item": train["item"].head(3), "rating": [1, 1, 1]}
    assert ratings_list_model.recommend(history=history, because=2)["because"].list.len().max() == 0


def test_because_names_the_items_and_titles_of_the_user(shop_model, shop_split, shop_items):
    lists = shop_model.recommend(USERS[:5], because=2)
    assert lists["because"].list.len().max() == 2
    reasons = lists.filter(pl.col("because").list.len() > 0).explode("because", "because_titles", empty_as_null=False)
    reasons = reasons.select("user", item="because", title="because_titles")
    assert compute_overlap(shop_split[0], reasons) == compute_overlap(shop_items, reasons, ["item", "title"]) == 1


def test_ratings_lists_rank_by_choice_or_by_rating(ratings_list_model, train, held_out_ratings):
    model, users = ratings_list_model, train["user"].unique().sort()
    by_choice, by_rating = model.recommend(users), model.recommend(users, rank_by="rating")
    np.testing.assert_allclose(
        by_choice["expected_rating"], model.predict(by_choice.select(PAIR))["prediction"], atol=1e-3
    )
    pairs = users.head(40).to_frame().join(train.select("item").unique(), how="cross")
    scored = model.predict(pairs.join(train, on=PAIR, how="anti")).sort("prediction", descending=True)
    assert compute_overlap(by_rating, scored.group_by("user").head(10)) > 0.98
    assert compute_overlap(train, by_choice) == compute_overlap(train, by_rating) == 0
    liked = held_out_ratings.filter(pl.col("rating") >= 4)
    assert compute_overlap(liked, by_choice) > compute_overlap(liked, by_rating)


def test_a_recent_rating_replaces_the_stored_rating_of_its_item(ratings_list_model, train):
    stored = train.filter(user=1).sort("time")
    recent = stored.head(1).with_columns(rating=6 - pl.col("rating"), time=train["time"].max())
    expected = ratings_list_model.recommend(history=pl.concat([stored[1:], recent], how="vertical_relaxed"))
    assert_frame_equal(ratings_list_model.recommend(recent=recent), expected, abs_tol=1e-3)


def test_a_saved_model_streams_the_same_lists_on_one_thread(shop_model, tmp_path):
    shop_model.save(tmp_path / "model")
    assert cuvee.load(tmp_path / "model").recommend(output=tmp_path / "lists.parquet", threads=1) is None
    assert_frame_equal(pl.read_parquet(tmp_path / "lists.parquet"), shop_model.recommend(threads=3), check_exact=True)


@pytest.mark.parametrize("option", ["users", "history", "recent", "items", "allow", "deny"])
def test_output_cannot_overwrite_an_input(shop_model, tmp_path, option):
    (path := tmp_path / "input.csv").write_text(content := "user,item\ncustomer-001,item-001\n")
    with pytest.raises(cuvee.SettingError, match="input"):
        shop_model.recommend(**{option: path}, output=path)
    assert path.read_text() == content


@pytest.mark.parametrize("pairs", [[("a", "x")], [("a", "x"), ("a", "y")], [("a", "x"), ("b", "y"), ("c", "z")]])
def test_tiny_logs_give_every_eligible_item(pairs):
    model = cuvee.fit(pl.DataFrame(pairs, PAIR, orient="row").with_columns(time=1_700_000_000), quiet=True)
    lists = model.recommend("a")
    assert set(lists["item"]) == {item for user, item in pairs if user != "a"}
    assert lists["score"].is_finite().all()


def test_ties_break_by_id():
    model = cuvee.fit({"user": [1, 2, 3], "item": ["c", "a", "b"]}, predictors=[cuvee.Popularity()], quiet=True)
    assert model.recommend(4, k=2)["item"].to_list() == ["a", "b"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k must"),
        ({"context": {"day": 1}}, "no context 'day'"),
        ({"rank_by": "rating"}, "needs a model of ratings"),
        ({"query_time": "soon"}, "query_time"),
        ({"history": {"item": ["item-001"]}, "recent": {"item": ["item-001"]}}, "not both"),
        ({"users": USERS[:2], "recent": {"item": ["item-001"]}}, "2 users are requested"),
    ],
)
def test_invalid_options_raise(shop_model, options, message):
    with pytest.raises(cuvee.SettingError, match=message):
        shop_model.recommend(**options)
