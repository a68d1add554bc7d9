"""Training tables: the summary, feedback types, event types and codes for missing ratings."""

import numpy as np
import polars as pl
import pytest

from cuvee.data.schema import load
from cuvee.errors import DataError, SettingError

NOW = 1_700_000_000
RATINGS = pl.DataFrame(
    {
        "userId": ["ann", "ann", "bob", "cy"],
        "movie_id": [10, 20, 10, 30],
        "Rating": [4.0, 0.0, -2.0, 5.0],
        "timestamp": [NOW + 3, NOW, NOW + 2, NOW + 1],
    }
)
ITEMS = pl.DataFrame({"year": [2001, 1990, 1990, 2020], "movieId": ["30", "10", "20", "40"], "kind": list("abba")})
EVENTS = pl.DataFrame({"user": [1, 1, 2, 2], "item": [5, 5, 5, 6], "what": ["view", "Purchase", "cart", "VIEW"]})


def build_ratings(target):
    rows = np.arange(len(target))
    return pl.DataFrame({"user": rows, "item": rows % 7, "rating": target})


def test_summary_describes_each_column(capsys):
    extra_rows = [(None, 10, 1.0, NOW), ("dee", 50, None, NOW), ("ann", 10, 1.0, NOW)]
    table = pl.concat([RATINGS, pl.DataFrame(extra_rows, RATINGS.schema, orient="row")]).with_columns(note=pl.lit("x"))
    schema, data = load(table, items=ITEMS)
    assert [codes.tolist() for codes in data.codes] == [[1, 1, 2, 3], [1, 2, 1, 3]]
    assert (data.target.tolist(), data.time.tolist()) == ([4, 0, -2, 5], RATINGS["timestamp"].to_list())
    assert schema.sizes == data.sizes == (4, 5)
    assert capsys.readouterr().err == schema.summary + "\n"
    assert schema.summary.split("\n  ") == [
        "Read 4 ratings from the table (feedback: ratings)",
        "user: userId, 3 users",
        "item: movie_id, 3 items",
        "target: Rating, from -2 to 5",
        "time: timestamp, from 2023-11-14 to 2023-11-14",
        "not used: 'note'",
        "left out: 1 row without a user, 1 row without a target",
        "repeated pairs: 1 row, the latest rating counts",
        "item features, by movieId, for 3 of the items and 1 more: year (numeric), kind (categorical, 2)",
    ]


def test_summary_names_another_encoding_with_affected_ids(tmp_path):
    (path := tmp_path / "ratings.csv").write_bytes("user,item,rating\nZoé,1,4\nann,2,3\n".encode("cp1252"))
    summary = load(path)[0].summary
    assert "cp1252" in summary and "sample IDs in that encoding: 'Zoé'" in summary


def test_schema_records_the_table_library():
    tables = RATINGS, RATINGS.to_pandas(), RATINGS.to_arrow()
    assert [load(table)[0].library for table in tables] == ["polars", "pandas", "arrow"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "stars"}, "No column 'stars'"),
        ({"user": "movie_id", "item": "movie_id"}, "two roles"),
        ({"time": True}, "time must be a column name or False, got True"),
        ({"feedback": "clicks"}, "row 1, column 'Rating': 4.0 is not a click"),
        ({"feedback": "stars"}, "feedback must be one of"),
        ({"items": {"item": [7, 8], "year": [1, 2]}}, "holds none of the items"),
        ({"items": {"year": [10, 10], "price": [1, 2]}}, "which column"),
        ({"items": ITEMS, "types": {"yaer": "numeric"}}, "'yaer'"),
        ({"items": ITEMS, "item": False}, "items requires item IDs"),
        ({"user": False, "target": False}, "requires a target"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises((DataError, SettingError), match=message):
        load(RATINGS, **options)


@pytest.mark.parametrize("constant", [1, 5])
def test_constant_target_is_implicit_feedback(constant):
    schema, data = load(RATINGS.with_columns(Rating=constant))
    assert (data.feedback, data.target.tolist(), schema.roles.target) == ("implicit", [1] * 4, None)
    assert load(RATINGS.with_columns(Rating=constant), feedback="ratings")[1].target.tolist() == [constant] * 4


def test_later_zeros_of_a_constant_target_are_not_events():
    schema, _ = load(RATINGS.with_columns(Rating=1))
    later = RATINGS.with_columns(Rating=pl.Series([1, 0, 0, 1]))
    assert schema.encode_observations(later).frame["userId"].to_list() == ["ann", "cy"]
    assert len(schema.encode_history(later.drop("Rating"))[1]) == 4


def test_negative_weight_of_a_rating_raises():
    with pytest.raises(DataError, match=r"row 3.*is negative"):
        load(RATINGS.with_columns(weight=pl.col("Rating")))


def test_target_of_zeros_raises():
    with pytest.raises(DataError, match="is 0 in every row"):
        load(RATINGS.with_columns(Rating=0))


@pytest.mark.parametrize("labels", [[-1, 1, -1], [0, 1, 0], [False, True, False]])
def test_binary_target_is_clicks_with_repeated_impressions(labels):
    table = {"user": 1, "item": 2, "label": labels}
    schema, data = load(table)
    assert (data.feedback, data.target.tolist()) == ("clicks", [0, 1, 0])
    assert schema.encode_observations(table).target.tolist() == [0, 1, 0]


def test_implicit_log_keeps_order_repeats_and_negative_weights():
    data = load({"user": [2, 1, 2, 1], "item": [5, 5, 5, 6], "weight": [3, 1, -1, -1]})[1]
    assert (data.codes[0].tolist(), data.weight.tolist()) == ([2, 1, 2, 1], [3, 1, -1, -1])
    assert data.pairs.scipy.toarray()[1:, 1:].tolist() == [[1, 0], [2, 0]]
    with pytest.raises(DataError, match="more than 0"):
        load({"user": 1, "item": 5, "weight": [1, -1]})


@pytest.mark.parametrize("options", [{"event": "what"}, {}])
def test_event_types_ignore_letter_case(options):
    schema, data = load(EVENTS, target_event=["purchase", "cart"], **options)
    assert [schema.event_names[code].lower() for code in data.event] == ["view", "purchase", "cart", "view"]
    assert data.is_target_event[data.event].tolist() == [False, True, True, False]


def test_event_types_can_be_integers():
    table = EVENTS.drop("what").with_columns(behavior_type=pl.Series([1, 4, 1, None]))
    with pytest.raises(DataError, match="looks like event types: '1', '4'"):
        load(table)
    data = load(table, event="behavior_type", target_event=4)[1]
    assert data.is_target_event[data.event].tolist() == [False, True, False]


def test_unnamed_event_column_raises_with_a_suggestion():
    with pytest.raises(DataError, match=r"'what'.*'cart'.*event='what'.*target_event='Purchase'.*event=False"):
        load(EVENTS)
    with pytest.raises(DataError, match="looks like event types"):
        load(EVENTS.with_columns(rating=1))
    assert load(EVENTS, event=False)[1].event is None
    assert load(EVENTS.with_columns(what=pl.Series(["tv", "web", "tv", "app"])))[1].event is None


@pytest.mark.parametrize("target_event", [None, "refund"])
def test_target_event_must_be_a_type_in_the_column(target_event):
    with pytest.raises(SettingError, match=r"target_event must be one or more of.*'cart'"):
        load(EVENTS, event="what", target_event=target_event)


@pytest.mark.parametrize(
    ("ratings", "code", "count"),
    [
        (np.repeat([6, 7, 8, 9, 10], 30), 0, 200),
        (np.repeat([1, 2, 3, 4, 5], [5, 15, 40, 60, 50]), 0, 100),
        (np.repeat([1, 2, 3, 4, 5], 30), -1, 4),
        (np.repeat([1, 2, 3, 4, 5], 30), 99, 5),
        (np.repeat([1, 2, 3, 4, 5], 30), NOW, 1),
        (np.linspace(-10, 10, 150), 99, 60),
    ],
)
def test_code_for_not_rated_raises_until_it_is_declared(ratings, code, count):
    table = build_ratings(np.append(ratings, [code] * count))
    with pytest.raises(DataError, match=rf"missing_values=\[{code}\].*missing_values=\[\]"):
        load(table)
    schema, data = load(table, missing_values=[code])
    np.testing.assert_allclose(data.target, ratings, rtol=1e-6)
    assert len(schema.encode_history(table)[1]) == len(ratings)
    assert len(load(table, missing_values=[])[1]) == len(table)


@pytest.mark.parametrize(
    "ratings",
    [
        np.repeat([0, 1, 2, 3, 4], [500, 60, 30, 10, 5]),
        np.repeat([0, 1, 2, 3, 4, 5], [10, 20, 30, 60, 80, 50]),
        np.repeat([-1, 0, 1], 50),
        np.repeat([0, 25, 50, 75, 100], 30),
        np.arange(200) % 100,
        np.random.default_rng(0).lognormal(3, 1.5, 1000).round(),
        np.append(np.zeros(300), np.random.default_rng(0).lognormal(3, 1, 300)),
    ],
)
def test_ordinary_scales_have_no_missing_value_code(ratings):
    assert len(load(build_ratings(ratings))[1]) == len(ratings)


def test_missing_rating_of_zero_keeps_zeros_in_other_columns():
    table = build_ratings([0, 3, 4, 5]).with_columns(weight=pl.Series([1, 0, 1, 1]), heat=pl.Series([1.5, 1.5, 0, 2]))
    data = load(table, context="heat", missing_values=[0])[1]
    assert (data.target.tolist(), data.codes[2].tolist()) == ([4, 5], [1, 3])
