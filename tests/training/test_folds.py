"""Validation folds: what they hold out, and that nothing held out reaches the estimates."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from conftest import create_fast_predictors

import cuvee
from cuvee.blending.segments import COLD_USER, NEXT_EVENT, NEXT_EVENT_REPEATS, REPEATS, SEGMENTS, WARM
from cuvee.data.dataset import ITEM, USER
from cuvee.pipelines.defaults.implicit_feedback import plan_implicit_feedback
from cuvee.protocols import estimate_all
from cuvee.training.folds.lists import ListFolds
from cuvee.training.folds.rows import RowFolds
from cuvee.training.out_of_fold import fit_predictors, validate_fold

POSITION = pl.int_range(pl.len()).over("user").cast(float)


def scramble_items(data, is_changed):
    """Return `data` with random items in the rows `is_changed`."""
    items = np.random.default_rng(0).integers(1, data.sizes[ITEM], len(data), dtype=np.int32)
    return replace(data, codes=(data.codes[USER], np.where(is_changed, items, data.codes[ITEM])))


def test_row_folds_hold_every_segment_and_the_latest_rows(model):
    assert set(model.held_out.frame()["situation"]) == set(SEGMENTS[:NEXT_EVENT])
    data, folds = model.data, RowFolds().split(model.data, 3, 0)
    assert len(folds) == 3
    for fold in folds:
        train = fold.select_training_rows(data)
        assert len(train) > 0.75 * len(data)
        assert all(np.any((train.counts[mode] == 0) & (data.counts[mode] > 0)) for mode in (USER, ITEM))
    assert data.time[folds[0].is_held_out & ~folds[0].is_random].min() > data.time[~folds[0].is_held_out].max()


@pytest.mark.parametrize("ordinal", [False, True])
def test_no_held_out_rating_reaches_its_estimates_or_signals(model, ordinal):
    data, predictors = model.data, create_fast_predictors(4, ordinal=ordinal)
    is_held_out = RowFolds().split(data, 1, 0)[0].is_held_out
    changed = replace(data, target=np.where(is_held_out, 9 - 3 * data.target, data.target))
    before, after = (
        validate_fold(predictors, RowFolds().split(one, 1, 0)[0], 0, False, one) for one in (data, changed)
    )
    assert np.array_equal(after.target, 9 - 3 * before.target)
    assert before.frame().drop("target").equals(after.frame().drop("target"))


def test_list_folds_hold_out_the_latest_periods_and_next_events(shop_model):
    data = shop_model.data
    latest, earlier = (fold.holdout for fold in ListFolds().split(data, 2, 0))
    for holdout in (latest, earlier):
        assert data.time[holdout.is_in_period].min() > data.time[~holdout.is_hidden].max()
    assert data.time[earlier.is_in_period].max() < data.time[latest.is_in_period].min()
    users = data.codes[USER][latest.is_next_event]
    assert len(users) == len(set(users)) == data.sizes[USER] - 1
    assert (data.time[latest.is_next_event] > data.take(~latest.is_hidden).last_times[users]).all()
    assert set(shop_model.held_out.segments) - {COLD_USER} == {WARM, NEXT_EVENT, REPEATS, NEXT_EVENT_REPEATS}


@pytest.mark.parametrize("is_ordinal", [False, True], ids=["timestamps", "order"])
def test_no_held_out_event_reaches_the_estimates_or_signals_of_a_list_fold(shop_model, is_ordinal):
    data = shop_model.data.take(shop_model.data.codes[USER] <= 150)
    if is_ordinal:
        data = replace(data, time=pl.DataFrame({"user": data.codes[USER]}).select(POSITION).to_series().to_numpy())
    predictors, fold = plan_implicit_feedback(data, "best").predictors, ListFolds().split(data, 1, 0)[0]
    changed = scramble_items(data, fold.holdout.is_hidden)
    changed_fold = ListFolds().split(changed, 1, 0)[0]
    table = validate_fold(predictors, changed_fold, 0, False, changed)

    # The held-out events determine which lists are kept, so the same queries are asked of a fit on the original rows.
    train = fold.select_training_rows(data)
    fitted = fit_predictors(predictors, train, 0)
    estimates = [
        estimate_all(fitted, rows.queries) for rows in changed_fold.build_validation_rows(changed, train, fitted)
    ]
    expected = np.vstack([np.hstack([one.values, one.signals]) for one in estimates])
    assert len(expected) > 1000
    np.testing.assert_allclose(np.hstack([table.values, table.signals]), expected, atol=1e-4)


def test_the_trend_of_a_next_event_query_ignores_the_later_events_of_other_users(shop_model):
    data = shop_model.data
    user = int(np.nanargmin(data.last_times))
    items = np.arange(data.sizes[ITEM], dtype=np.int32)
    queries = cuvee.Queries(codes=(np.full_like(items, user), items), is_next_event=True)
    changed = scramble_items(data, data.time > data.last_times[user])
    before, after = (cuvee.Trending().fit(rows, 0) for rows in (data, changed))
    np.testing.assert_equal(before.estimate(queries).values, after.estimate(queries).values)
    period = replace(queries, is_next_event=False)
    assert not np.allclose(before.estimate(period).get_main()[1], after.estimate(period).get_main()[1])


def test_ratings_are_predicted_identically_at_any_thread_count():
    rows = cuvee.generate_ratings(70_000, users=300, items=500).rows  # enough for several batches
    options = {"predictors": create_fast_predictors(2), "chunks": 1, "quiet": True}
    first, second = (cuvee.fit(rows, threads=n, **options).predict(rows.head(20_000), threads=n) for n in (1, 3))
    assert first.equals(second)


def test_lists_are_identical_at_any_thread_count(shop_model, shop_split, shop_items):
    model = cuvee.fit(shop_split[0], items=shop_items, effort="quick", threads=5, quiet=True)
    assert model.recommend().equals(shop_model.recommend())
