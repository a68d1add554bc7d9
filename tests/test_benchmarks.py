import importlib
import json
import os
import shutil
import subprocess
import sys
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest

PROJECT_DIRECTORY = Path(__file__).parents[1]
sys.path.append(str(PROJECT_DIRECTORY))  # `benchmarks` is not installed

from benchmarks import splits  # noqa: E402
from benchmarks.__main__ import SUITES, select_names  # noqa: E402
from benchmarks.competitors import boosting, lists  # noqa: E402
from benchmarks.competitors.event_log import EventLog  # noqa: E402
from benchmarks.datasets import GENERATORS  # noqa: E402
from benchmarks.definitions import Clock, Data, GeneratedData  # noqa: E402
from benchmarks.metrics import score_users  # noqa: E402
from benchmarks.suites import event_types  # noqa: E402

EXAMPLE_SUITE = """
from benchmarks.definitions import Benchmark, Competitor, Search
from benchmarks.metrics import compute_negative_rmse
from benchmarks.splits import split_randomly

def predict_constant(data, clock, value):
    with clock("fit"):
        return [value] * len(data.test)

def raise_error(data, clock):
    raise KeyError

SEARCH = Search({"value": (1, 2, 3, 4, 5)}, split_randomly, compute_negative_rmse)
COMPETITORS = [
    Competitor("constant", predict_constant, "polars", search=SEARCH),
    Competitor("missing", predict_constant, "not_installed"),
    Competitor("broken", raise_error, "polars"),
]
BENCHMARKS = [Benchmark("tiny", COMPETITORS), Benchmark("absent", COMPETITORS)]
"""


def build_events(*rows: tuple) -> pl.DataFrame:
    """Return events from tuples of user, item and day, and optionally an event type."""
    table = pl.DataFrame(rows, ["user", "item", "time", "event"][: len(rows[0])], orient="row")
    return table.with_columns(time=datetime(2026, 1, 1) + pl.col("time") * timedelta(days=1))


def group_lists(table: pl.DataFrame) -> dict:
    return dict(table.sort("rank").group_by("user").agg("item").rows())


SHOP = Data(
    build_events(
        (1, "old", 0), (2, "old", 0), (3, "old", 0), (3, "old", 1), (1, "new", 9), (2, "new", 10), (3, "rare", 9)
    ),
    build_events((1, "rare", 11), (3, "new", 11), (4, "new", 11)),
)


def test_suite_is_tuned_on_training_rows_and_reports_failures(tmp_path):
    ignored = shutil.ignore_patterns("data", "results")
    copy = shutil.copytree(PROJECT_DIRECTORY / "benchmarks", tmp_path / "benchmarks", ignore=ignored)
    (copy / "suites" / "example.py").write_text(EXAMPLE_SUITE)
    (data_directory := tmp_path / "sets" / "tiny").mkdir(parents=True)
    Data(pl.DataFrame({"rating": [1, 5] + [2] * 198}), pl.DataFrame({"rating": [5, 5]})).write(data_directory)
    command, environment = [sys.executable, "-m", "benchmarks", "example"], os.environ | {"CUVEE_DATA": "sets"}
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    (results_path,) = (copy / "results").glob("example-*.json")
    constant, missing, broken = json.loads(results_path.read_text())["results"]
    assert (constant["settings"], constant["RMSE"]) == ("value=2", 3)
    assert "| 3.0000 |" in process.stdout and constant["peak (MiB)"] > 10
    assert "pip install" in missing["note"] and "put train.parquet" in process.stdout
    assert broken["failed"] and process.returncode == 1


@pytest.mark.parametrize("suite", SUITES)
def test_suite_imports_and_names_existing_generators(suite):
    benchmarks = importlib.import_module(f"benchmarks.suites.{suite}").BENCHMARKS
    assert benchmarks
    assert {benchmark.data.kind for benchmark in benchmarks if isinstance(benchmark.data, GeneratedData)} <= {
        *GENERATORS
    }


def test_exact_name_takes_precedence_over_pattern():
    names = ["cuvee", "cuvee, quick", "cmfrec", "EASE"]
    assert select_names(names, ["cuvee", "ease"]) == {"cuvee", "EASE"}
    assert select_names(names, ["cuvee|cmfrec"]) == {"cuvee", "cuvee, quick", "cmfrec"}


def test_list_metrics_match_hand_worked_case():
    test = pl.DataFrame({"user": [1, 1, 1, 1, 2], "item": ["b", "b", "c", "unlisted", "a"]})
    recommendations = pl.DataFrame({"user": [1, 1, 1], "item": ["a", "b", "c"], "rank": [1, 2, 3]})
    first, second = score_users(test, recommendations, k=2).sort("user").drop("user").rows()
    assert first == pytest.approx((1 / (1 + np.log2(3)), 1 / 3, 1, 1 / 2))
    assert second == (0, 0, 0, 0)


@pytest.mark.parametrize(
    ("run", "include_seen", "expected"),
    [
        (lists.run_popularity, False, {1: ["rare"], 3: ["new"], 4: ["old", "new"]}),
        (partial(lists.run_popularity, window=5), False, {1: ["rare"], 3: ["new"], 4: ["new", "rare"]}),
        (
            partial(lists.run_buy_again, frequency_exponent=1),
            True,
            {1: ["old", "new"], 3: ["old", "rare"], 4: ["old", "new"]},
        ),
        (partial(lists.run_buy_again, half_life=1), True, {1: ["new", "old"], 3: ["rare", "old"], 4: ["new", "rare"]}),
    ],
)
def test_simple_baselines_match_hand_worked_lists(run, include_seen, expected):
    assert group_lists(run(EventLog.from_data(SHOP, 2, include_seen), Clock())) == expected


def test_ease_matches_ridge_regression_and_does_not_fit_history():
    matrix = np.random.default_rng(0).random((41, 8)) < 0.4
    events = pl.DataFrame(np.argwhere(matrix), ["user", "item"], orient="row")
    train, history = events.filter(pl.col("user") < 40), events.filter(pl.col("user") == 40)
    log = EventLog.from_data(Data(train, history.head(1), history=history), 3, include_seen=False)

    scores, unseen_items = {}, np.flatnonzero(~matrix[40])
    for item in unseen_items:
        inputs = np.delete(matrix, item, axis=1).astype(float)
        weights = np.linalg.solve(inputs[:40].T @ inputs[:40] + 2 * np.eye(7), inputs[:40].T @ matrix[:40, item])
        scores[item] = inputs[40] @ weights
    assert 3 < len(unseen_items) < 8
    expected = sorted(scores, key=scores.get, reverse=True)[:3]
    assert group_lists(lists.run_ease(log, Clock(), regularization=2)) == {40: expected}


def test_validation_splits_hold_out_later_events():
    events = pl.DataFrame({"user": np.arange(100) % 10, "item": np.arange(100), "time": np.arange(100)})
    data = Data(events.with_columns(rating=3 + pl.col("item") % 2), events.clear())
    assert splits.split_by_time(data).test["item"].to_list() == list(range(90, 100))
    assert splits.split_last_events(data).test["item"].to_list() == list(range(90, 100))
    liked = splits.split_latest_liked(data)
    assert (len(liked.train), liked.test["item"].to_list()) == (80, list(range(81, 100, 2)))
    sessions = splits.split_sessions(data)
    assert (len(sessions.train), len(sessions.history), len(sessions.test)) == (90, 9, 1)
    assert sessions.test["user"][0] not in sessions.train["user"]
    assert sessions.history["time"].max() < sessions.test["time"][0]


def test_rolling_windows_test_later_purchases_of_known_users():
    train = build_events((1, "a", 0, "view"), (1, "b", 1, "view"), (1, "a", 20, "purchase"), (2, "b", 20, "purchase"))
    test = build_events((2, "c", 39, "view"), (2, "c", 40, "purchase"))
    first, second = event_types.iterate_windows(Data(train, test), 2)
    assert (len(first.train), first.test.select("user", "item").rows()) == (2, [(1, "a")])
    assert (len(second.train), second.test.select("user", "item").rows()) == (4, [(2, "c")])
    assert group_lists(event_types.run_last_viewed(first, Clock(), item_count=1)) == {1: ["b", "a"]}


def test_mean_rating_feature_excludes_own_rating():
    table = pl.DataFrame({"user": np.arange(100) % 4})
    codes, ratings = Data(table, table.head(4)).encode_ids("user"), np.full(100, 3.0)
    ratings[0] = 100
    training_means, test_means = boosting.compute_mean_ratings(codes, ratings)
    assert training_means[0] == pytest.approx(3)
    assert test_means[0] > 6
