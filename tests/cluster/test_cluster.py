"""A real scheduler and worker processes, on loopback."""

import os
import shutil
import signal
import socket
import sys
import time

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from conftest import compute_rmse
from distributed import Client, LocalCluster
from polars.testing import assert_frame_equal

import cuvee
from cuvee.cli import main
from cuvee.cluster import connect_client, spread
from cuvee.cluster.shuffle import get_partition_indices
from cuvee.cluster.worker_pool import DaskWorkerPool
from cuvee.errors import SettingError

GIBBS = cuvee.Factorization(rank=15, solver=cuvee.Gibbs(sweeps=12, history=False))
BLEND = {"predictors": [GIBBS, cuvee.Baseline(), cuvee.Sittings()], "chunks": 1, "combiner": "global", "quiet": True}
FAST = {"predictors": [cuvee.Factorization(rank=15, solver=cuvee.Gibbs(sweeps=2))], "quiet": True}
USERS = [7, 3, 99_999, 250, 3]
RECENT = pl.DataFrame({"user": [7, 7, 250], "item": [1, 2, 3], "rating": [5, 1, 4]})


@pytest.fixture(scope="module")
def client():
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": scheduler}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def parquet_directory(train, tmp_path_factory):
    path = tmp_path_factory.mktemp("ratings")
    for index, rows in enumerate(train.sample(fraction=1, shuffle=True, seed=0).iter_slices(5000)):
        rows.write_parquet(path / f"part-{index}.parquet")
    return path


@pytest.fixture(scope="module")
def partitioned(client, parquet_directory, generated_ratings):
    return cuvee.fit(
        parquet_directory,
        users=generated_ratings.users,
        items=generated_ratings.items,
        client=client,
        partitions=3,
        **BLEND,
    )


@pytest.fixture(scope="module")
def saved_directory(partitioned, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved")  # It exists already, as a mount point would.
    partitioned.save(path)
    return path


@pytest.fixture(scope="module")
def local(saved_directory):
    return cuvee.load(saved_directory)


@pytest.fixture(scope="module")
def partitions(saved_directory):
    return [cuvee.load(path) for path in sorted(saved_directory.iterdir())]


@pytest.fixture
def run_command(tmp_path, capsys, monkeypatch):
    def run_and_read_log(*arguments):
        monkeypatch.setattr(sys, "argv", ["cuvee", *arguments])
        with pytest.raises(SystemExit, match=r"^0$"):
            main()
        return capsys.readouterr().err

    monkeypatch.chdir(tmp_path)
    return run_and_read_log


def read_sorted(directory):
    return pl.read_parquet(directory).sort("user", "item")


def get_partition(partitions, user_id):
    return partitions[get_partition_indices(pl.Series([user_id]), len(partitions))[0]]


def test_fit_as_tasks_equals_the_local_fit(client, train, held_out_ratings):
    options = BLEND | {"predictors": [*FAST["predictors"], cuvee.Baseline()], "chunks": 2}
    remote = cuvee.fit(dd.from_pandas(train.to_pandas(), npartitions=3), client=client, **options)
    assert_frame_equal(
        remote.predict(held_out_ratings), cuvee.fit(train, **options).predict(held_out_ratings), check_exact=True
    )


def test_partitioned_fit_is_as_accurate_as_the_local_fit(
    partitioned, parquet_directory, generated_ratings, held_out_ratings
):
    expected = cuvee.fit(
        parquet_directory, users=generated_ratings.users, items=generated_ratings.items, **BLEND
    ).predict(held_out_ratings)
    actual = partitioned.predict(held_out_ratings)
    assert_frame_equal(
        actual.select(*held_out_ratings.columns, "basis"), expected.select(*held_out_ratings.columns, "basis")
    )
    error = compute_rmse(actual["prediction"], held_out_ratings["rating"])
    assert error == pytest.approx(compute_rmse(expected["prediction"], held_out_ratings["rating"]), rel=0.02)
    assert partitioned.evaluate(held_out_ratings)["rmse"][-1] == pytest.approx(error, abs=1e-5)


def test_each_user_is_in_one_partition_with_all_their_rows(partitioned, partitions, train):
    user_ids = [model.schema.get_vocabulary(0).decode(model.data.codes[0]).rename("user") for model in partitions]
    assert pl.concat(user_ids).sort().equals(train["user"].sort())
    assert sum(ids.n_unique() for ids in user_ids) == train["user"].n_unique()
    assert partitioned.count_rows() == [len(ids) for ids in user_ids]
    with pytest.raises(cuvee.SettingError, match="partition"):
        partitions[0].update(train)


def test_partition_index_depends_only_on_the_canonical_id():
    indices = get_partition_indices(pl.Series([1, 2, 3, 42, None]), 7).tolist()
    assert indices == get_partition_indices(pl.Series(["1", " 2", "3.0", "42", None]), 7).tolist()
    assert get_partition_indices(pl.Series(range(8000)), 4).tolist().count(0) == pytest.approx(2000, rel=0.06)


def test_saved_directory_gives_the_same_results_without_a_cluster(partitioned, local, train, held_out_ratings):
    assert isinstance(local, cuvee.BaseModel)
    assert_frame_equal(local.predict(held_out_ratings), partitioned.predict(held_out_ratings))
    assert_frame_equal(local.recommend(USERS, k=3), partitioned.recommend(USERS, k=3))
    assert local.recommend(k=20).join(train, on=["user", "item"]).is_empty()
    assert local.vectors("user")["user"].to_list() == list(range(1, 301))
    with pytest.raises(cuvee.SettingError, match="partitioned model, which does not support compare"):
        local.get_method("compare")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"recent": RECENT, "query_time": "last_event"},
        {"deny": pl.DataFrame({"user": [7] * 150, "item": range(150)}), "original_names": True},
        {"item_filter": {"year": {"min": 1990}}, "max_per": {"genres": 1}, "item_columns": ["year"], "because": 1},
    ],
    ids=["plain", "recent", "pairs", "rules"],
)
def test_each_list_comes_from_the_partition_of_its_user(local, partitions, options):
    expected = [get_partition(partitions, user).recommend([user], k=3, **options) for user in USERS]
    assert_frame_equal(
        local.recommend(USERS, k=3, **options), pl.concat(expected, how="vertical_relaxed"), abs_tol=1e-5
    )


def test_events_without_a_user_column_go_to_the_partition_of_the_requested_user(local, partitions):
    events = RECENT.drop("user")
    for user in (1, 2, 3, 4, 5):
        expected = get_partition(partitions, user).recommend([user], recent=events)
        assert_frame_equal(local.recommend([user], recent=events), expected)
    assert_frame_equal(local.recommend(history=events), partitions[0].recommend(history=events))
    queries = pl.DataFrame({"item": [5, 6]})
    assert_frame_equal(local.predict(queries, history=events), partitions[0].predict(queries, history=events))


def test_string_is_a_user_id_and_not_a_path(local):
    assert local.recommend("u1", k=2).select("user", "basis").rows() == [("u1", "nothing")] * 2
    assert local.recommend("7", k=1)["basis"].to_list() == ["user history"]


def test_audience_holds_the_best_users_of_all_partitions(local, partitions):
    lists = pl.concat(model.recommend_users([5, 9], k=300) for model in partitions)
    best_users = {item: lists.filter(item=item).sort("score", descending=True)["user"][:4].to_list() for item in (5, 9)}
    audience = local.recommend_users([9, 5, 9], k=4)
    assert audience["user"].to_list() == best_users[9] + best_users[5] + best_users[9]
    assert audience["rank"].to_list() == [1, 2, 3, 4] * 3


def test_similar_takes_filters(local, partitions):
    options = {"k": 3, "item_filter": {"year": {"max": 1995}}, "deny": [2], "basket": True}
    assert_frame_equal(local.similar([1, 4], **options), partitions[1].similar([1, 4], **options))


def test_explanation_rows_refer_to_the_whole_table(local, held_out_ratings):
    queries = held_out_ratings.sample(12, seed=0)
    rows = local.explain(queries).select("row", "user", "item").unique(maintain_order=True)
    assert rows.rows() == queries.with_row_index().select("index", "user", "item").rows()


def test_evaluation_weights_rows_and_skips_a_partition_without_test_rows(local, train, held_out_ratings):
    is_first = [get_partition_indices(rows["user"], 3) == 0 for rows in (train, held_out_ratings)]
    test = held_out_ratings.filter(~is_first[1])
    expected = compute_rmse(local.predict(test)["prediction"], test["rating"])
    assert local.evaluate(pl.concat([test, train.filter(is_first[0])]))["rmse"][-1] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(cuvee.DataError, match="are training rows"):
        local.evaluate(train)


def test_workers_write_a_parquet_file_each(client, partitions, parquet_directory, train, tmp_path):
    model = partitions[0]
    replicated = spread(model, client)
    replicated.predict(parquet_directory, output=tmp_path / "predictions")
    replicated.recommend(k=3, output=tmp_path / "lists")
    assert len(list((tmp_path / "lists").glob("*.parquet"))) == 2
    assert_frame_equal(read_sorted(tmp_path / "predictions"), model.predict(train).sort("user", "item"))
    assert_frame_equal(read_sorted(tmp_path / "lists"), model.recommend(k=3).sort("user", "item"))
    with pytest.raises(cuvee.SettingError, match="already exists"):
        replicated.recommend(output=parquet_directory)
    with pytest.raises(cuvee.SettingError, match="inside the input directory"):
        replicated.predict(parquet_directory, output=parquet_directory / "predictions")
    with pytest.raises(cuvee.SettingError, match="no context 'mood'"):
        replicated.recommend(context={"mood": 1}, output=tmp_path / "failed")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["lists", "predictions"]


def test_command_line_fits_and_queries_on_the_cluster(client, train, run_command):
    flags = "--scheduler", client.scheduler.address
    train.head(1500).write_parquet("ratings.parquet")
    log = run_command("fit", "ratings.parquet", "-o", "model", "--partitions", "2", "--effort", "quick", *flags)
    assert "2 partitions" in log and "Left out" in log
    run_command("predict", "model", "ratings.parquet", "-o", "predictions", *flags)
    run_command("recommend", "model", "-k", "2", "-o", "lists", *flags)
    model = cuvee.load("model")
    assert_frame_equal(read_sorted("predictions"), model.predict("ratings.parquet").sort("user", "item"))
    assert_frame_equal(read_sorted("lists"), model.recommend(k=2).sort("user", "item"))


def test_command_line_updates_a_directory_alike_with_and_without_a_cluster(
    client, saved_directory, held_out_ratings, run_command
):
    held_out_ratings.with_columns(pl.col("item") + 3).write_csv("new.csv")
    for name, flags in (("remote", ["--scheduler", client.scheduler.address]), ("local", [])):
        shutil.copytree(saved_directory, name)
        log = run_command("update", name, "new.csv", "--delete-user", "7", "-o", name, *flags)
        assert log.count("Deleting 1 user.") == 1
    remote, local = cuvee.load("remote", client=client), cuvee.load("local")
    assert 7 not in local.vectors("user")["user"]
    assert_frame_equal(remote.predict("new.csv"), local.predict("new.csv"))
    assert_frame_equal(remote.similar([1, 2], mode="user"), local.similar([1, 2], mode="user"))


def test_backtest_on_partitions_has_the_baselines_of_one_machine(client):
    rows = cuvee.generate_orders(4000).rows
    options = {"window": "20d", "window_count": 2, "predictors": [cuvee.Popularity()], "include_seen": True}
    actual = cuvee.backtest(rows, client=client, partitions=2, **options)
    assert_frame_equal(actual.drop("auc"), cuvee.backtest(rows, **options).drop("auc"), abs_tol=0.01)


def test_arguments_may_be_files_feature_tables_and_pandas_frames(local, partitions, tmp_path):
    (tmp_path / "allowed.csv").write_text("item\n4\n5\n6\n")
    users = pl.DataFrame({"user": ["new 1", "new 2", "new 3"], "age": [20, 40, 60]})
    options = {"k": 2, "allow": tmp_path / "allowed.csv"}
    expected = [get_partition(partitions, row["user"][0]).recommend(row, **options) for row in users.iter_slices(1)]
    assert_frame_equal(local.recommend(users, **options), pl.concat(expected), abs_tol=1e-5)
    queries = pd.DataFrame({"user": [9, 2, 5], "item": 1}, index=["c", "a", "b"])
    predictions = local.predict(queries)
    pd.testing.assert_frame_equal(predictions[["user", "item"]], queries)
    (tmp_path / "queries.csv").write_text("9,1\n2,1\n5,1\n")
    assert local.predict(tmp_path / "queries.csv")["prediction"].to_list() == predictions["prediction"].tolist()


def test_event_types_from_a_dask_frame_with_string_ids(client):
    rows = cuvee.generate_events(15_000, users=600, items=150).rows
    kind = pl.when(pl.int_range(pl.len()) == 77).then(pl.lit("cart")).when(pl.col("plays") > 1).then(pl.lit("purchase"))
    rows = rows.select(pl.format("u{}", "user").alias("user"), "item", kind=kind.otherwise(pl.lit("view")))
    train, test = cuvee.split(rows, share=0.2)
    als = cuvee.Factorization(rank=16, solver=cuvee.ALS(confidence=1.5))
    options = {"predictors": [als, cuvee.Popularity()], "event": "kind", "target_event": "purchase", "chunks": 1}
    model = cuvee.fit(dd.from_pandas(train.to_pandas(), npartitions=3), client=client, partitions=2, **options)
    expected = cuvee.fit(train, **options).evaluate(test)["ndcg"][-1]
    assert model.evaluate(test)["ndcg"][-1] == pytest.approx(expected, rel=0.1)


def test_dask_frame_with_unaligned_arrays(client, partitioned, held_out_ratings):
    def create_unaligned_frame(start):
        ids = np.frombuffer(bytearray(81), np.int64, 10, offset=1)
        ids[:] = np.arange(start, start + 10)
        return pd.DataFrame({"user": ids, "item": ids}, copy=False)

    queries = dd.from_map(create_unaligned_frame, [1, 11], meta={"user": "int64", "item": "int64"})
    expected = partitioned.predict(pl.DataFrame({"user": range(1, 21), "item": range(1, 21)}))
    assert_frame_equal(partitioned.predict(queries), expected)


def test_workers_apply_the_read_options_of_the_call(partitioned):
    queries = pl.DataFrame({"user": [1, 2, 3, 4], "item": 5, "time": "2024.31.01"})
    expected = partitioned.predict(queries.with_columns(time=pl.lit("2024-01-31")))["prediction"]
    assert partitioned.predict(queries, time_format="%Y.%d.%m")["prediction"].equals(expected)


def test_contexts_and_a_rare_click_are_read_alike_by_all_partitions(client, train):
    index = pl.int_range(pl.len())
    rows = train.with_columns(rating=(index == 7).cast(int), day=pl.format("d{}", index % 900), heat=index / 7)
    model = cuvee.fit(rows.head(-500), context=["day", "heat"], client=client, partitions=2, **FAST)
    assert len(model.vectors("day")) == 900
    assert "log_loss" in model.evaluate(rows.tail(500)).columns


@pytest.mark.parametrize(
    ("row_count", "options", "message"),
    [
        (100, {"partitions": 2}, "Lower partitions"),
        (None, {"partitions": 0}, "partitions must"),
        (None, {"partitions": 2, "predictors": [cuvee.Neighbours()]}, "supports partitions, .* got Neighbours"),
        (None, {"partitions": 2, "user": False}, "partitioned by user"),
        (None, {"partitions": 2, "client": None}, "needs a cluster"),
        (None, {"client": "somewhere"}, "distributed.Client"),
    ],
)
def test_invalid_settings_give_one_clear_error(client, train, row_count, options, message):
    with pytest.raises(cuvee.CuveeError, match=message):
        cuvee.fit(train[:row_count], **FAST | {"client": client} | options)


def test_partitions_that_wait_for_a_failed_one_end(client, train):
    def count_blocked_tasks():
        import traceback

        stacks = map(traceback.extract_stack, sys._current_frames().values())
        return sum(frame.name == "run_partition" for stack in stacks for frame in stack)

    ratings = pl.when(pl.int_range(pl.len()) == 9001).then(pl.lit("good")).otherwise(pl.col("rating").cast(str))
    with pytest.raises(cuvee.DataError, match="good"):
        cuvee.fit(train.with_columns(rating=ratings), client=client, partitions=2, **FAST)

    def fail_on_one_partition(communicator, _):
        communicator.all_gather("result", 1 / communicator.partition_index)

    pool = DaskWorkerPool(client, 2)
    with pytest.raises(ZeroDivisionError, match="division"):
        pool.run_collectively(fail_on_one_partition, [pool.scatter(None, index) for index in range(2)])
    deadline = time.monotonic() + 60
    while any(client.run(count_blocked_tasks).values()):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_extra_collective_call_raises_instead_of_blocking(client):
    def call_on_one_partition(communicator, _):
        if communicator.partition_index == 1:
            communicator.all_reduce_sum("gradient", 1)

    pool = DaskWorkerPool(client, 2)
    with pytest.raises(cuvee.CuveeError, match=r"same collective calls.*'gradient'"):
        pool.run_collectively(call_on_one_partition, [pool.scatter(None, index) for index in range(2)])


def test_scheduler_without_cuvee_gives_one_clear_error(client, partitions, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuvee", None)  # The scheduler runs in this process.
    with pytest.raises(SettingError, match="The Dask scheduler cannot import cuvee"):
        spread(partitions[0], client)


def test_unreachable_scheduler_and_missing_library_are_named(monkeypatch):
    with socket.socket() as closed_port, dask.config.set({"distributed.comm.timeouts.connect": "200ms"}):
        closed_port.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed_port.getsockname()[1]}"
        with pytest.raises(cuvee.SettingError, match="Cannot reach"), connect_client(address):
            pass
        monkeypatch.setitem(sys.modules, "distributed", None)
        with pytest.raises(cuvee.CuveeError, match=r"\[cluster\]"), connect_client(address):
            pass


def test_rows_that_exceed_the_memory_of_a_worker_are_partitioned(client, parquet_directory, monkeypatch):
    monkeypatch.setattr("cuvee.cluster.training._BYTES_PER_ROW", 2**40)
    assert cuvee.fit(parquet_directory, client=client, predictors=[cuvee.Baseline()]).partition_count == 2


def test_worker_failure_during_a_fit_does_not_change_the_model(client, train, held_out_ratings, capsys):
    """This test comes last, since the models of earlier tests lose a partition."""

    def kill_worker_in_a_later_collective_call():
        from cuvee.cluster.collectives import DaskCommunicator

        exchange_messages = DaskCommunicator.exchange_messages

        def exchange_or_exit(communicator, name, payloads):
            if communicator._sequence_number == 20:
                os.kill(os.getpid(), signal.SIGKILL)
            return exchange_messages(communicator, name, payloads)

        DaskCommunicator.exchange_messages = exchange_or_exit

    model = cuvee.fit(train, client=client, partitions=2, **FAST)
    expected = model.predict(held_out_ratings)
    client.run(kill_worker_in_a_later_collective_call, workers=[max(client.nthreads())])
    refitted = cuvee.fit(train, client=client, partitions=2, **FAST | {"quiet": False})
    assert "Restarting the job" in capsys.readouterr().err
    assert_frame_equal(refitted.predict(held_out_ratings), expected, check_exact=True)
    with pytest.raises(cuvee.CuveeError, match="lost with its partition"):
        model.predict(held_out_ratings)
