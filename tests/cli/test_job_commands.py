"""The commands for tasks, labels, rankings and series, with the command lines of the manual."""

import json

import numpy as np
import polars as pl
import pytest

import cuvee


@pytest.fixture
def rows(run_command):
    """Six shops on 30 days, whose sales rise with x."""
    x, noise = np.random.default_rng(0).normal(size=(2, 180))
    table = pl.DataFrame({"shop": np.arange(180) // 30, "day": np.arange(180) % 30, "x": x, "sales": 3 * x + noise})
    table.write_csv("sales.csv")
    pl.DataFrame({"shop": range(6), "area": [1.5, 2.5, 0.5, 4.5, 3.5, 2.0]}).write_csv("shops.csv")
    return table


def test_tasks(run_command, read_output, rows):
    flags = "--regularizer trace --kernel linear --effort quick"
    run_command(f"fit-tasks sales.csv --task shop --target sales --tasks shops.csv {flags} -o sales.cuvee")
    assert np.corrcoef(read_output("predict sales.cuvee sales.csv")["prediction"], rows["sales"])[0, 1] > 0.9
    rows.with_columns(pl.col("x", "sales") * 1.1).write_csv("test.csv")
    assert "rmse" in run_command("evaluate sales.cuvee test.csv").stdout
    expected = cuvee.load("sales.cuvee").kernel(4)
    for part in ("features", "tasks", "weights"):
        assert read_output(f"kernel sales.cuvee --part {part} --most 4").shape == getattr(expected, part).shape
    assert "does not support recommend" in run_command("recommend sales.cuvee", 2).stderr


def test_labels(run_command, read_output, rows):
    documents = rows.select("x", tags=pl.when(pl.col("x") > 0).then(pl.lit("high")).otherwise(pl.lit("low")))
    documents.head(120).write_csv("ours.csv")
    documents.tail(60).write_csv("test.csv")
    documents.tail(60).select("x", desk=pl.col("tags") + " desk").write_csv("theirs.csv")
    run_command("fit-labels ours.csv --labels tags --structured-loss crf --effort quick -o news.cuvee")
    assert (read_output("top-labels news.cuvee test.csv -k 1")["label"] == documents["tags"].tail(60)).mean() > 0.85
    assert len(read_output("predict-label-sets news.cuvee test.csv")) == 60
    assert json.loads(run_command("evaluate news.cuvee test.csv --json").stdout)["predictors"]
    run_command("fit-labels ours.csv theirs.csv --labels tags --labels desk --effort quick -o joint.cuvee")
    assert any({"high", "high desk"} <= set(row) for row in read_output("correspondences joint.cuvee -k 1").rows())


def test_ranking(run_command, read_output, rows):
    judged = rows.select("x", query="day", page="shop", relevance=pl.col("sales").round().clip(0, 3))
    judged.filter(pl.col("query") < 24).write_csv("judged.csv")
    judged.filter(pl.col("query") >= 24).write_csv("test.csv")
    pl.read_csv("shops.csv").rename({"shop": "page"}).write_csv("pages.csv")
    columns = "--query query --item page --target relevance"
    run_command(f"fit-ranking judged.csv {columns} --items pages.csv --effort quick -o rank.cuvee")
    expected = cuvee.load("rank.cuvee").predict("test.csv", items="pages.csv")
    assert read_output("predict rank.cuvee test.csv --items pages.csv")["rank"].to_list() == expected["rank"].to_list()
    assert "ndcg" in run_command("evaluate rank.cuvee test.csv -k 10").stdout


def test_series(run_command, read_output, rows):
    visits = rows.drop("x")
    visits.filter(pl.col("day") < 25).write_csv("visits.csv")
    visits.filter(pl.col("day") >= 25).write_csv("later.csv")
    visits.with_columns(pl.when(pl.col("day") != pl.col("shop")).then("sales")).write_csv("gaps.csv")
    columns = "--series shop --time day --target sales"
    run_command(f"fit-series visits.csv {columns} --static shops.csv --horizon 2 --effort quick -o visits.cuvee")
    assert len(read_output("forecast visits.cuvee visits.csv --horizon 7")) == 6 * 7
    assert len(read_output("predict visits.cuvee visits.csv")) == 6
    assert read_output("fill visits.cuvee gaps.csv").equals(cuvee.load("visits.cuvee").fill("gaps.csv"))
    assert "rmse" in run_command("evaluate visits.cuvee later.csv --horizon 2").stdout


def build_table(job):
    index = np.arange(200)
    feature, noise = np.random.default_rng(0).normal(size=(2, len(index)))
    tables = {
        "tasks": {"task": index % 5, "feature": feature, "target": feature + 0.2 * noise},
        "labels": {"words": [[f"w{i % 4}", f"v{i % 7}"] for i in index], "labels": [[f"t{i % 4}"] for i in index]},
        "ranking": {"query": index // 5, "feature": feature, "relevance": np.rint(1.5 + feature).clip(0, 3)},
        "series": {"series": index % 4, "time": index // 4, "target": index // 4 % 5 + 0.2 * noise},
    }
    return pl.DataFrame(tables[job])


@pytest.mark.parametrize(
    ("job", "commands"),
    [
        ("tasks", ["kernel m --part weights"]),
        ("labels", ["top-labels m t.parquet -k 2", "correspondences m"]),
        ("ranking", []),
        ("series", ["forecast m --horizon 2", "fill m t.parquet"]),
    ],
)
def test_commands_give_the_results_of_python(job, commands, run_command, read_output):
    (table := build_table(job)).write_parquet("t.parquet")
    run_command(f"fit-{job} t.parquet -o m --kernel linear --kernel rbf --effort quick")
    run_command("predict m t.parquet -o p.parquet")
    model = getattr(cuvee, f"fit_{job}")(table, kernels=["linear", "rbf"], effort="quick", quiet=True)
    assert pl.read_parquet("p.parquet").equals(model.predict(table))
    assert "predictor" in run_command("evaluate m t.parquet").stdout
    assert all(read_output(command).height for command in commands)
    assert model.description in run_command("similar m", 2).stderr
    assert "--users" in run_command("predict m t.parquet --users t.parquet", 2).stderr
