"""Partitioned models in this process, compared with NumPy, with their own predictions and with one machine."""

import inspect
import shutil
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from conftest import compute_rmse
from polars.testing import assert_frame_equal

import cuvee
from cuvee.cluster import PartitionedModel, spread
from cuvee.cluster.shuffle import get_partition_indices
from cuvee.cluster.training import fit_on_threads
from cuvee.pipelines.recommender import RecommenderPipeline
from cuvee.storage import container
from cuvee.training.plan import PlanOverrides

GIBBS = cuvee.Factorization(rank=15, solver=cuvee.Gibbs(sweeps=16, history=False))
ALS = cuvee.Factorization(rank=16, solver=cuvee.ALS(confidence=1.5, penalty=4, feature_penalty=4))


def fit_partitions(rows, predictors, partition_count=2, combiner=None, **load_options):
    pipeline = RecommenderPipeline(overrides=PlanOverrides.from_options(predictors, combiner, combiner and 1))
    return fit_on_threads(partition_count, rows, load_options, pipeline)


def select_partition(rows, index, partition_count=2):
    return rows.filter(get_partition_indices(rows["user"], partition_count) == index)


def get_unit_vectors(model, mode):
    table = model.vectors(mode)
    vectors = table["vector"].to_numpy()
    return table[mode], vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def read_contents(directory):
    """Return the bytes of every file under `directory`, and of the decompressed arrays of its model files."""
    contents = [path.read_bytes() for path in directory.rglob("*") if path.is_file()]
    for path in directory.glob("*.cuvee"):
        description, arrays, _ = container.read(path, use_mmap=False)
        contents += [repr(description).encode(), *(array.tobytes() for array in arrays)]
    return b"".join(contents)


@pytest.fixture(scope="module")
def ratings_model(train, generated_ratings):
    return fit_partitions(train, [GIBBS, cuvee.Baseline()], 2, "global", items=generated_ratings.items)


@pytest.fixture(scope="module")
def orders():
    rows, _, products = cuvee.generate_orders(6000)
    return *cuvee.split(rows, "time"), products


@pytest.fixture(scope="module")
def shop_model(orders):
    return fit_partitions(
        orders[0], [ALS, cuvee.Popularity(), cuvee.RandomWalk(discount=0.4)], 2, "global", items=orders[2]
    )


@pytest.fixture
def small_model(train):
    return fit_partitions(train[::4], [cuvee.Baseline()])


def test_methods_have_the_parameters_of_the_model():
    expected, actual = (inspect.signature(cls.recommend).parameters for cls in (cuvee.Model, PartitionedModel))
    assert actual == expected
    assert inspect.signature(PartitionedModel.predict).parameters["output"].default is None


@pytest.mark.parametrize("predictor", [GIBBS, ALS], ids=["gibbs", "als"])
def test_updates_keep_the_basis_and_the_accuracy_of_a_refit(predictor, train, held_out_ratings):
    is_implicit = predictor is ALS
    rows = train.sample(fraction=1, shuffle=True, seed=0)
    if is_implicit:
        rows, held_out_ratings = rows.drop("rating"), held_out_ratings.drop("rating")
    # The updates bring every row of one user and of one item.
    is_later = (pl.int_range(pl.len()) % 100 == 0) | (pl.col("user") == 50) | (pl.col("item") == 50)
    model = first = fit_partitions(rows.filter(~is_later), [predictor])
    for index in range(2):
        model = model.update(rows.filter(is_later)[index::2])

    assert sum(model.count_rows()) == len(rows)
    assert model.recommend([50], k=1)["basis"].to_list() == ["user history"]
    assert_frame_equal(*(partition.vectors() for partition in model.local_partitions), abs_tol=1e-4)
    (old_ids, old_vectors), (new_ids, new_vectors) = (get_unit_vectors(each, "item") for each in (first, model))
    assert new_ids.head(len(old_ids)).equals(old_ids) and 50 in new_ids
    # A chain this short is noisy. Vectors in another basis would have a cosine near 0.
    assert np.median((old_vectors * new_vectors[: len(old_ids)]).sum(axis=1)) > (0.95 if is_implicit else 0.85)
    metric, tolerance = ("ndcg", 0.05) if is_implicit else ("rmse", 0.015)
    actual, expected = (
        each.evaluate(held_out_ratings)[metric][-1] for each in (model, fit_partitions(rows, [predictor]))
    )
    assert actual == pytest.approx(expected, rel=tolerance)


def test_update_of_one_partition_gives_the_model_of_one_machine(train):
    def add_context(rows):
        return rows.with_columns(day=pl.format("day {}", pl.col("item") % 3))

    rows, options = add_context(train[::3]), {"predictors": [cuvee.Baseline()], "context": ["day"]}
    early_rows = rows.filter(pl.col("time") < rows["time"].quantile(0.9))
    new_rows = select_partition(rows, 1).sort("time").tail(5).with_columns(pl.col("item") + 1000, day=pl.lit("holiday"))
    max_age = new_rows["time"].max() - rows["time"].median()
    actual, expected = (
        model.update(new_rows, max_age=max_age if isinstance(max_age, timedelta) else timedelta(seconds=max_age))
        for model in (fit_partitions(early_rows, **options), cuvee.fit(early_rows, **options))
    )
    assert sum(actual.count_rows()) == len(expected.data) < 0.6 * len(rows)
    queries = pl.concat([rows[:50], new_rows, new_rows.with_columns(user=select_partition(rows, 0)["user"][:5])])
    columns = ["prediction", "basis"]
    assert_frame_equal(actual.predict(queries)[columns], expected.predict(queries)[columns], abs_tol=0.01)


def test_update_without_new_rows_returns_the_model_and_invalid_updates_raise(small_model, train):
    assert small_model.update(train[::4], delete_users=["nobody"]) is small_model
    with pytest.raises(cuvee.SettingError, match="update needs new rows"):
        small_model.update()
    with pytest.raises(cuvee.DataError, match="would leave a partition without rows"):
        small_model.update(delete_users=select_partition(train, 0)["user"])
    with pytest.raises(cuvee.DataError, match="good"):
        small_model.update(train[:1].with_columns(rating=pl.lit("good")))


def test_deleted_users_are_in_no_file_of_the_directory(train, tmp_path):
    name = pl.format("person{}x", "user")
    rows = train[::3].with_columns(user=name, device=pl.format("phone of {}", name))
    ids = rows["user"].unique().sort()
    deleted = select_partition(ids.to_frame(), 0)["user"][:2].to_list()
    # Users of both partitions name the deleted ones, and one deleted user is the only one with a token.
    users = pl.DataFrame({"user": ids, "referrer": (deleted * len(ids))[: len(ids)]})
    model = fit_partitions(rows, [GIBBS], context=["device"], users=users, types={"device": "categorical"})
    model.save(tmp_path / "model")
    (tmp_path / "model" / ".cuvee-killed").mkdir()
    shutil.copy(tmp_path / "model" / "part-001-of-002.cuvee", tmp_path / "model" / ".cuvee-killed")
    assert all(user.encode() in read_contents(tmp_path / "model") for user in deleted)

    new_users = pl.DataFrame({"user": ["newcomer"], "referrer": ["nobody"]})
    cuvee.load(tmp_path / "model").update(users=new_users, delete_users=deleted).save(tmp_path / "model")
    contents = read_contents(tmp_path / "model")
    assert [user for user in ids if user.encode() not in contents] == deleted
    assert cuvee.load(tmp_path / "model").vectors("user")["user"].to_list().count("newcomer") == 1


@pytest.mark.parametrize(
    ("method_name", "call_number", "is_committed"),
    [("rename", 1, False), ("unlink", 2, True), ("replace", 1, True), ("replace", 3, True)],
)
def test_interrupted_save_leaves_one_whole_version(
    small_model, train, tmp_path, monkeypatch, method_name, call_number, is_committed
):
    new_model, calls = fit_partitions(train[::5], [cuvee.Baseline()], 3), []
    small_model.save(tmp_path)
    method = getattr(Path, method_name)

    def call_or_fail(path, *arguments, **keywords):
        is_outer_step = path.parent == tmp_path or path.parent.name == "pending-version"
        calls.extend([path] * is_outer_step)
        if is_outer_step and len(calls) == call_number:
            raise OSError("Disk failure")
        return method(path, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(Path, method_name, call_or_fail)
        with pytest.raises(cuvee.CuveeError, match="Disk failure"):
            new_model.save(tmp_path)
    assert cuvee.load(tmp_path).count_rows() == (new_model if is_committed else small_model).count_rows()
    small_model.save(tmp_path)
    assert cuvee.load(tmp_path).count_rows() == small_model.count_rows()
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["part-001-of-002.cuvee", "part-002-of-002.cuvee"]


def test_load_during_a_save_gives_the_new_version(small_model, train, tmp_path, monkeypatch):
    pending_models, load = [small_model.update(train[1::4])], cuvee.storage.load
    expected = pending_models[0].count_rows()
    small_model.save(tmp_path)

    def load_and_replace(path, **options):
        model = load(path, **options)
        if pending_models:
            pending_models.pop().save(tmp_path)
        return model

    monkeypatch.setattr("cuvee.storage.load", load_and_replace)
    assert cuvee.load(tmp_path).count_rows() == expected


def test_directory_of_other_files_or_of_two_models_is_rejected(small_model, train, tmp_path):
    small_model.save(tmp_path / "old")
    with pytest.raises(cuvee.SettingError, match="not an empty directory"):
        small_model.save(tmp_path)
    small_model.update(train[1::4]).save(tmp_path / "new")
    shutil.copy(tmp_path / "new" / "part-001-of-002.cuvee", tmp_path / "old")
    with pytest.raises(cuvee.ModelFileError, match="partitions of different models"):
        cuvee.load(tmp_path / "old")


def test_spread_model_is_updated_and_saved_whole(train, tmp_path):
    model = cuvee.fit(train[::4], predictors=[cuvee.Baseline()])
    spread(model, None).update(train[1::4]).save(tmp_path / "model.cuvee")
    assert_frame_equal(cuvee.load(tmp_path / "model.cuvee").predict(train), model.update(train[1::4]).predict(train))


def test_similar_users_are_the_nearest_of_all_partitions(ratings_model, train):
    ids, vectors = get_unit_vectors(ratings_model, "user")
    penalties = 3 * (train["user"].value_counts().sort("user")["count"].to_numpy() < 5)  # Such users come last.
    cosines = vectors @ vectors.T - 9 * np.eye(len(ids)) - penalties
    lists = ratings_model.similar(k=3, mode="user")
    assert lists["user"].to_list() == np.repeat(ids, 3).tolist()
    assert lists["similar"].to_list() == ids.gather(np.argsort(-cosines)[:, :3].ravel()).to_list()
    expected = pl.concat([lists.filter(user=9), lists.filter(user=2)])
    assert_frame_equal(ratings_model.similar(["9", "unknown", "2"], k=3, mode="user"), expected, abs_tol=1e-5)
    basket_scores = vectors[5:] @ vectors[:5].mean(axis=0) - penalties[5:]
    basket = ratings_model.similar(ids[:5], k=4, mode="user", basket=True)
    assert basket["similar"].to_list() == ids[5:].gather(np.argsort(-basket_scores)[:4]).to_list()
    with pytest.raises(cuvee.DataError, match="no user 'unknown'"):
        ratings_model.similar(["unknown"], mode="user")
    with pytest.raises(cuvee.SettingError, match="apply only with mode='item'"):
        ratings_model.similar([1], mode="user", deny=[2])


@pytest.mark.parametrize("partition_index", [None, 0, 1])
def test_breakdown_by_user_activity_uses_the_quintiles_of_all_users(
    ratings_model, train, held_out_ratings, partition_index
):
    test = held_out_ratings if partition_index is None else select_partition(held_out_ratings, partition_index)
    counts = train["user"].value_counts()
    edge = np.quantile(counts["count"], 0.2, method="inverted_cdf")
    rows = ratings_model.predict(test).join(counts.filter(pl.col("count") <= edge), on="user")
    actual = ratings_model.evaluate(test, by="user").filter(users="least active")
    assert actual["rows"].item() == len(rows)
    assert actual["rmse"].item() == pytest.approx(compute_rmse(rows["prediction"], rows["rating"]), abs=1e-5)


def test_evaluation_without_test_rows_covers_all_partitions(ratings_model, shop_model):
    tables = ratings_model.evaluate_all()
    local_tables = [partition.evaluate(by="situation") for partition in ratings_model.local_partitions]
    assert tables["by situation"]["rows"].sum() == pl.concat(local_tables)["rows"].sum()
    shares = [partition.importance().sort("feature")["share"] for partition in ratings_model.local_partitions]
    expected = np.average(shares, axis=0, weights=ratings_model.count_rows())
    assert tables["features"].sort("feature")["share"].to_numpy() == pytest.approx(expected)
    assert shop_model.evaluate()["users"][0] > max(each.evaluate()["users"][0] for each in shop_model.local_partitions)


@pytest.mark.parametrize("partition_index", [None, 1])
def test_list_metrics_and_baselines_equal_those_of_one_machine(shop_model, orders, partition_index):
    train, test, products = orders
    test = test if partition_index is None else select_partition(test, partition_index)
    actual = shop_model.evaluate(test, include_seen=True)
    expected = cuvee.fit(train, items=products, predictors=[cuvee.Popularity()]).evaluate(test, include_seen=True)
    is_baseline = pl.col("predictor").is_in(["popularity", "recent popularity", "buy again"])
    columns = ["predictor", "ndcg", "recall", "coverage", "novelty", "users", "unscored"]
    assert_frame_equal(actual.filter(is_baseline)[columns], expected.filter(is_baseline)[columns])
    lists = shop_model.recommend(include_seen=True)
    external = cuvee.evaluate_recommendations(lists, test, train=train, include_seen=True)
    assert actual["ndcg"][-1] == pytest.approx(external["ndcg"].item())


def test_rules_select_from_the_ranking_of_the_whole_catalog(orders):
    train, _, products = orders
    shop_model = fit_partitions(train, [ALS], items=products)
    users = train["user"].unique().sort()[:12]
    fresh = products.select("item", stock=pl.int_range(pl.len()) % 3)
    ranking = shop_model.recommend(users, k=len(products), item_columns=["category"]).join(
        fresh, on="item", maintain_order="left"
    )
    denied = ranking.filter(pl.col("rank") <= 2).select("user", "item")
    is_under_cap = pl.int_range(pl.len()).over("user", "category") < 1
    expected = (
        ranking.filter(pl.col("rank") > 2, pl.col("stock") > 0)
        .filter(is_under_cap)
        .group_by("user", maintain_order=True)
        .head(4)
    )
    rules = {"item_filter": {"stock": {"min": 1}}, "max_per": {"category": 1}, "items": fresh}
    actual = shop_model.recommend(users, k=4, deny=denied, item_columns=["category", "stock"], **rules)
    assert_frame_equal(actual.drop("rank"), expected.select(actual.columns).drop("rank"), abs_tol=1e-5)
    assert_frame_equal(shop_model.recommend(users, allow=denied).select("user", "item"), denied)
    audience = shop_model.recommend_users(denied["item"].unique(), allow=denied)
    assert_frame_equal(audience.select("user", "item"), denied, check_row_order=False)
    similar = shop_model.similar(denied["item"][:2], k=3, basket=True, item_columns=["category", "stock"], **rules)
    assert similar["category"].n_unique() == 3 and similar["stock"].min() >= 1


def test_history_vectors_and_short_explanations_come_from_the_users_partitions(ratings_model, train):
    history = train.filter(pl.col("user") <= 6)
    assert_frame_equal(
        ratings_model.vectors(history=history), ratings_model.local_partitions[1].vectors(history=history), abs_tol=1e-4
    )
    queries = history.unique("user", maintain_order=True).select("user", "item")
    totals = (
        ratings_model.explain(queries, short=True)
        .group_by("row", maintain_order=True)
        .agg(pl.col("contribution").sum())
    )
    assert totals["contribution"].to_numpy() == pytest.approx(ratings_model.predict(queries)["prediction"], abs=1e-4)
