"""`update`: new rows, expired rows and deleted users."""

import io
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from conftest import create_fast_predictors
from polars.testing import assert_frame_equal
from shop_log import compute_overlap, format_user

import cuvee

USERS = list(map(format_user, range(40)))


def serialize_model(model):
    model.save(buffer := io.BytesIO())
    return buffer.getvalue()


def compute_median_cosine(first, second):
    vectors = first.vectors().join(second.vectors(), on="item")
    old, new = vectors["vector"].to_numpy(), vectors["vector_right"].to_numpy()
    return np.median((old * new).sum(axis=1) / np.linalg.norm(old, axis=1) / np.linalg.norm(new, axis=1))


def test_update_adds_new_ids_once_and_leaves_the_old_model_unchanged(shop_model, shop_split):
    new = (
        shop_split[1]
        .head(3)
        .with_columns(user=pl.lit("new user"), item=pl.Series(["new item", "item-001", "item-009"]))
    )
    before, updated = shop_model.recommend(USERS), shop_model.update(new, quiet=True)
    assert updated.update(new, quiet=True) is updated
    assert compute_overlap(updated.recommend("new user", k=1000), new) == 0
    assert updated.recommend(USERS[0], allow=["new item"])["item"].to_list() == ["new item"]
    assert_frame_equal(shop_model.recommend(USERS), before)


def test_update_moves_the_trend(shop_model, shop_split):
    new = shop_split[1].with_columns(
        item=pl.when(pl.int_range(pl.len()) % 2 == 0).then(pl.lit("hit")).otherwise("item")
    )
    updated = shop_model.update(new, quiet=True)
    assert updated.recommend("unknown user", k=1)["item"].to_list() == ["hit"]
    assert compute_overlap(updated.recommend(new["user"].unique()), new) == 0


def test_nightly_updates_keep_the_basis_of_the_vectors(shop_model, shop_split):
    updated = shop_model
    for rows in shop_split[1].iter_slices(len(shop_split[1]) // 7 + 1):
        updated = updated.update(rows, quiet=True)
    assert len(updated.data) == sum(map(len, shop_split))
    assert compute_median_cosine(shop_model, updated) > 0.95


def test_max_age_counts_from_the_latest_row(shop_model, shop_log, shop_split):
    updated = shop_model.update(shop_split[1], max_age="20d", quiet=True)
    recent = shop_log.filter(pl.col("time") >= pl.col("time").max() - timedelta(days=20))
    assert len(updated.data) == len(recent)
    listed = set(updated.recommend(USERS[0], k=1000)["item"])
    assert set(shop_log["item"]) - listed == set(recent.filter(user=USERS[0])["item"])
    assert updated.update(max_age="20d", quiet=True) is updated


def test_deleted_users_leave_no_id_in_the_file(shop_model, shop_split):
    deleted, kept = USERS[::2], USERS[1::2]
    new = shop_split[1].head(2).with_columns(user=pl.Series(["late deleted user", "late kept user"]))
    updated = shop_model.update(new, delete_users=[*deleted, "late deleted user", "unknown user"], quiet=True)
    before, after = serialize_model(shop_model), serialize_model(updated)
    assert all(user.encode() in before for user in deleted) and b"late kept user" in after
    assert not any(user.encode() in after for user in [*deleted, "late deleted user"])

    loaded = cuvee.load(io.BytesIO(after))
    assert set(loaded.recommend(deleted)["basis"]) == {"nothing"}
    assert len(loaded.data) == len(shop_split[0].filter(~pl.col("user").is_in(deleted))) + 1
    assert compute_overlap(loaded.recommend(kept), shop_model.recommend(kept)) > 0.75


def test_deleting_raters_removes_their_features_and_out_of_fold_rows(generated_ratings, train, held_out_ratings):
    def rename_users(table):
        return table.with_columns(user=pl.format("rater-{}-id", "user"))

    users = rename_users(generated_ratings.users).with_columns(
        employer=pl.when(pl.int_range(pl.len()) < 30).then(pl.lit("private firm")).otherwise(pl.lit("state"))
    )
    model = cuvee.fit(rename_users(train), users=users, effort="quick", quiet=True)
    deleted = users["user"][:30].to_list()
    updated = model.update(delete_users=deleted, quiet=True)
    before, after = serialize_model(model), serialize_model(updated)
    assert all(value.encode() in before for value in [*deleted, "private firm"])
    assert not any(value.encode() in after for value in [*deleted, "private firm"])
    assert 0 < len(updated.held_out) < len(model.held_out)
    np.testing.assert_array_equal(updated.held_out.target, updated.data.target[updated.held_out.rows])
    queries = rename_users(held_out_ratings).filter(~pl.col("user").is_in(deleted))
    assert np.corrcoef([one.predict(queries)["prediction"] for one in (model, updated)])[0, 1] > 0.95
    assert compute_overlap(updated.recommend(users["user"][30:60]), model.recommend(users["user"][30:60])) > 0.7


def test_a_changed_rating_keeps_the_out_of_fold_rows_aligned(ratings_list_model, train):
    changed = train.head(200).with_columns(rating=6 - pl.col("rating"), time=train["time"].max() + timedelta(days=1))
    old, new = ratings_list_model, ratings_list_model.update(changed, quiet=True)
    assert len(new.data) == len(old.data)
    for old_codes, new_codes in zip(old.data.codes, new.data.codes, strict=True):
        np.testing.assert_array_equal(new_codes[new.held_out.rows], old_codes[old.held_out.rows])


@pytest.mark.parametrize(
    ("generate", "metric"), [(cuvee.generate_ratings, "rmse"), (cuvee.generate_clicks, "log_loss")]
)
def test_many_small_updates_stay_close_to_a_refit(generate, metric):
    rows, test = cuvee.split(generate(9000, users=120, items=80).rows, share=0.35)
    options = {"predictors": create_fast_predictors(16)[::2], "chunks": 2, "quiet": True}
    model = cuvee.fit(rows[600:], **options)
    for batch in rows[:600].iter_slices(20):
        model = model.update(batch, quiet=True)
    assert model.evaluate(test)[metric][-1] < 1.01 * cuvee.fit(rows, **options).evaluate(test)[metric][-1]


def test_max_age_requires_a_unit(shop_model):
    with pytest.raises(cuvee.SettingError, match=r"max_age must be a positive duration .* got 180"):
        shop_model.update(max_age=180)


def test_invalid_updates_raise(shop_model):
    with pytest.raises(cuvee.SettingError, match="got none of them"):
        shop_model.update()
    with pytest.raises(cuvee.DataError, match="without rows"):
        shop_model.update(delete_users=shop_model.vectors("user")["user"], quiet=True)
    untimed = cuvee.fit({"user": [1, 2], "item": [1, 2]}, predictors=[cuvee.Popularity()], quiet=True)
    with pytest.raises(cuvee.SettingError, match="time column"):
        untimed.update(max_age="1d")
