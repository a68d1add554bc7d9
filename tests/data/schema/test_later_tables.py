"""Test rows, histories and updates."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from cuvee import storage
from cuvee.data.schema import find_training_rows, load
from cuvee.errors import DataError

NOW = 1_700_000_000
RATINGS = pl.DataFrame(
    {
        "user": ["ann", "ann", "bob", "cy"],
        "item": [10, 20, 10, 30],
        "rating": [4.0, 0.0, -2.0, 5.0],
        "time": [NOW + 3, NOW, NOW + 2, NOW + 1],
    }
)
USERS = pl.DataFrame({"id": ["ann", "bob", "cy"], "age": [20, 30, 50]})
EVENTS = RATINGS.drop("rating").with_columns(
    action=pl.Series(["view", "buy", "view", "cart"]), plays=pl.Series([1, 2, -1, 3]), site=pl.lit("web")
)
EVENT_OPTIONS = {"event": "action", "target_event": "buy", "weight": "plays", "context": "site"}


def to_dense(features):
    return features.matrix.scipy.toarray()


def test_observations_have_targets():
    schema, _ = load(RATINGS)
    observations = schema.encode_observations({"user": ["zed", "bob"], "item": 10, "rating": [2, None]})
    assert (len(observations.frame), observations.queries.codes[0].tolist()) == (1, [0])
    assert (observations.target.tolist(), observations.weight, observations.event) == ([2], None, None)
    with pytest.raises(DataError, match="the target"):
        schema.encode_observations(RATINGS.drop("rating"))


def test_event_types_and_weights_are_encoded_alike_in_every_table():
    schema, data = load(EVENTS, **EVENT_OPTIONS)
    later = EVENTS.with_columns(pl.col("time") + 10, pl.col("action").str.to_uppercase())
    appended = schema.extend(data, later)[1].take(slice(4, None))
    for rows in (schema.encode_observations(later), schema.encode_history(later)[1], appended):
        assert [schema.event_names[code] for code in rows.event] == EVENTS["action"].to_list()
        assert rows.weight.tolist() == [1, 2, -1, 3]
    assert [schema.event_names[code] for code in schema.encode_history({"item": [10]})[1].event] == ["buy"]
    with pytest.raises(DataError, match="'refund' is not one of the model's event types"):
        schema.extend(data, later.with_columns(action=pl.lit("refund")))


@pytest.mark.parametrize("column", ["time", "plays", "action", "site"])
def test_update_needs_every_column_and_no_table_may_rename_one(column):
    schema, data = load(EVENTS, **EVENT_OPTIONS)
    with pytest.raises(DataError, match=f"No column '{column}'"):
        schema.extend(data, EVENTS.drop(column))
    for encode in (schema.encode_history, schema.encode_observations, lambda rows: schema.extend(data, rows)):
        with pytest.raises(DataError, match="If 'seen_at' is that column"):
            encode(EVENTS.rename({column: "seen_at"}))


def test_decimal_separator_of_training_applies_to_later_files(tmp_path):
    (training := tmp_path / "training.csv").write_text("user;item;rating\n1;1;1.200,5\n1;2;950,25\n")
    (later := tmp_path / "later.csv").write_text("user;item;rating\n1;1;9.250\n")
    schema, data = load(training)
    assert schema.encode_observations(later).target.tolist() == [9250]
    assert schema.extend(data, later)[1].target.tolist() == [950.25, 9250]


def test_decimal_separator_of_features_and_contexts_applies_to_later_files(tmp_path):
    (training := tmp_path / "training.csv").write_text("user;item;price\n1;1;9.250,0\n1;2;9,25\n")
    (later := tmp_path / "later.csv").write_text("user;item;price\n1;3;9.250\n")
    schema, data = load(training, context="price", items=training, feedback="implicit")
    _, data = schema.extend(data, later, items=later)
    assert data.codes[2].tolist() == [2, 1, 2]
    features = to_dense(data.modes[1].features)
    assert features[3] == features[1] != features[2]


def test_history_replaces_the_users(capsys):
    schema, training = load(RATINGS, users=USERS)
    history_schema, data = schema.encode_history([(30, 1), (99, 2), (30, 3)], users={"age": 30})
    data.check()
    assert ([codes.tolist() for codes in data.codes], data.target.tolist()) == ([[1], [3]], [3])
    assert "1 row without a known item" in capsys.readouterr().err
    assert np.array_equal(to_dense(data.modes[0].features), to_dense(training.modes[0].features)[[0, 2]])
    assert history_schema.encode_queries({"item": [10, 20]})[1].codes[0].tolist() == [1, 1]

    history_schema, data = schema.encode_history({"user": ["zed", "cy", "al"], "item": [10, 20, 99], "rating": 1})
    history_schema.check()
    assert history_schema.get_vocabulary(0).decode(data.codes[0]).to_list() == ["zed", "cy"]
    assert np.array_equal(to_dense(data.modes[0].features), to_dense(training.modes[0].features)[[0, 0, 3, 0]])
    assert schema.encode_history([])[1].sizes == (2, 4)


def test_history_without_user_ids_is_one_user(tmp_path):
    schema, _ = load({"user": [1, 2], "sku": ["jam", "tea"]})
    (path := tmp_path / "basket.txt").write_text("honey\njam\n")
    for source in ({"user": [None], "sku": "jam"}, {"user": "", "sku": "jam"}, path):
        assert [codes.tolist() for codes in schema.encode_history(source)[1].codes] == [[1], [1]]


@pytest.mark.parametrize(
    ("top_count", "rating", "is_valid"), [(100, 10, False), (100, 0, False), (100, 5.5, True), (2, 10, True)]
)
def test_later_rating_must_be_on_a_scale_whose_end_is_known(top_count, rating, is_valid):
    stars = np.repeat([1, 3, 5], [100, 100, top_count])
    schema, data = load({"user": np.arange(len(stars)), "item": np.arange(len(stars)) % 7, "rating": stars})
    later = {"user": [1, 2], "item": [3, 3], "rating": [4.0, rating]}
    for encode in (schema.encode_history, lambda rows: schema.extend(data, rows)):
        if is_valid:
            assert rating in encode(later)[1].target
        else:
            with pytest.raises(DataError, match=rf"row 2.*off the model's scale.*missing_values=\[{rating}\]"):
                encode(later)


def test_update_keeps_codes_and_encoders():
    schema, data = load(RATINGS, items={"item": [10, 20, 30, 40], "year": [1990, 1990, 2001, 2020]})
    new_rows = {"user": ["al", "ann"], "item": [5, 10], "rating": [1, 2], "time": [None, None]}
    updated, updated_data = schema.extend(data, new_rows, items={"item": [5, 10], "year": 2020})
    updated.check()
    updated_data.check()
    assert [codes.tolist() for codes in updated_data.codes] == [[1, 2, 3, 4, 1], [2, 1, 3, 5, 1]]
    assert updated_data.target.tolist() == [0, -2, 5, 1, 2]
    expected = to_dense(data.modes[1].features)[[0, 4, 2, 3, 4, 4]]
    assert np.array_equal(to_dense(updated_data.modes[1].features), expected)
    assert schema.sizes == data.sizes == (4, 5)


def test_training_ratings_are_found_by_ids_target_and_time():
    schema, data = load(RATINGS)
    test = {
        "user": ["ann", "ann", "ann", "ann", "zed"],
        "item": [10, 10, 10, 10, 10],
        "rating": [4, 4, 4, 3, 4],
        "time": [NOW + 3, None, NOW + 9, NOW + 3, NOW + 3],
    }
    observations = schema.encode_observations(test)
    assert find_training_rows(observations, data).tolist() == [True, True, False, False, False]
    assert find_training_rows(observations, replace(data, time=None)).tolist() == [True, True, True, False, False]


def test_repeated_event_is_a_training_row_only_at_the_same_time():
    schema, data = load(EVENTS, **EVENT_OPTIONS)
    test = EVENTS.with_columns(time=pl.Series([NOW + 3, None, NOW + 2, NOW + 9]), action=pl.lit("view"))
    assert find_training_rows(schema.encode_observations(test), data).tolist() == [True, False, True, False]
    assert not find_training_rows(schema.encode_observations(EVENTS.drop("time")), data).any()


def test_selecting_users_leaves_no_trace_of_the_others(tmp_path):
    names = ["kept-b", "erased-1", "erased-2", "kept-a"]
    (path := tmp_path / "ratings.csv").write_text(
        "".join(f"{name},7,{i + 1},{name}-phone\n" for i, name in enumerate(names))
    )
    users = {
        "user": names,
        "city": ["oslo", "erasedville", "erasedville", "oslo"],
        "friend": ["erased-1", "x", "x", "erased-1"],
    }
    schema, data = load(path, users=users, context="column_4")
    storage.save((schema, data), tmp_path / "before")
    assert b"erased" in (tmp_path / "before").read_bytes()

    selected, selected_data = schema.select_users(data, np.array([0, 3, 4], np.int32))
    storage.save((selected, selected_data), tmp_path / "after")
    assert b"erased" not in (tmp_path / "after").read_bytes()
    assert selected.get_vocabulary(0).decode(selected_data.codes[0]).to_list() == ["kept-b", "kept-a"]
    assert selected_data.target.tolist() == [1, 4]
    assert np.array_equal(to_dense(selected_data.modes[0].features), to_dense(data.modes[0].features)[[0, 3, 4]])
    assert selected.select_users(selected_data, np.zeros(1, np.int32))[1].sizes[0] == 1
