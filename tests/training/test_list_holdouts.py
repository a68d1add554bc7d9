import numpy as np
import pytest
from event_datasets import build_events

from cuvee.training.folds.list_holdouts import hold_out_future, hold_out_pairs

RANDOM = np.random.default_rng(0)
USERS = np.arange(1, 201).repeat(20)
ITEMS = RANDOM.permuted(np.tile(np.arange(1, 101), (200, 1)), axis=1)[:, :20].ravel()
WEIGHTS = RANDOM.random(len(USERS), np.float32) + 1
IS_TAIL = np.tile(np.arange(20) >= 17, 200)


def hold_out(order):
    data = build_events(USERS, ITEMS[order], weight=WEIGHTS[order])
    return hold_out_pairs(data, 1, np.random.default_rng(0))[0].is_in_period


def test_an_unsorted_log_holds_out_each_users_last_rows():
    assert (hold_out(slice(None)) == IS_TAIL).all()


@pytest.mark.parametrize(
    "key", [ITEMS, -ITEMS, -WEIGHTS, RANDOM.permutation(101)[ITEMS]], ids=["ID", "descending ID", "weight", "title"]
)
def test_a_sorted_log_holds_out_random_pairs(key):
    is_held_out = hold_out(np.lexsort((key, USERS)))
    assert is_held_out[IS_TAIL].mean() == pytest.approx(0.1, abs=0.05)
    assert is_held_out[~IS_TAIL].mean() == pytest.approx(0.1, abs=0.03)


def test_a_small_log_gets_every_period_even_if_the_first_has_enough_users():
    time = np.random.default_rng(0).permutation(20_000) * 60.0 + 1e9
    data = build_events(np.arange(1, 1001).repeat(20), np.tile(ITEMS, 5), time=time)
    holdouts = hold_out_future(data, 6, 100, np.random.default_rng(0))
    assert [holdout.is_in_period.sum() for holdout in holdouts] == pytest.approx([1000] * 6, abs=1)
    assert np.sum([holdout.is_in_period for holdout in holdouts], axis=0).max() == 1
