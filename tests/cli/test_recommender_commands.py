"""The commands for a model of ratings, and the behavior that all commands share."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import cuvee
from cuvee.predictors.factorization.gibbs.chain import Chain
from cuvee.utils.file_lock import lock_file

CUVEE = [sys.executable, "-m", "cuvee"]


@pytest.fixture(autouse=True)
def write_files(run_command, train, held_out_ratings, model_file):
    train.head(1000).write_csv("train.csv")
    held_out_ratings.head(300).write_csv("test.csv")
    shutil.copy(model_file, "my.cuvee")


def read_files():
    return {path: path.read_bytes() for path in Path().iterdir() if path.suffix != ".lock"}


def test_fit_and_predict_equal_the_library(run_command, read_output):
    result = run_command("fit train.csv -o new.cuvee --effort quick --seed 3")
    assert result.stdout == "" and "1,000 ratings" in result.stderr
    expected = cuvee.fit("train.csv", effort="quick", seed=3).predict("test.csv", level=0.5)
    assert read_output("predict new.cuvee test.csv --level 0.5")["lower"].equals(expected["lower"])
    assert run_command("predict new.cuvee test.csv --level 0.5 -o out.parquet").stdout == ""
    assert pl.read_parquet("out.parquet").equals(expected)


def test_fit_takes_several_files_and_read_options(run_command):
    Path("a.txt").write_text("1;1;2,5;01/02/2024\n1;2;99;01/02/2024\n")
    Path("b.txt").write_text("2;1;4,5;03/02/2024\n2;2;3;03/02/2024\n")
    flags = "--delimiter ';' --no-has-header --decimal , --missing-values 99 --date-order dmy --threads 1 -q"
    assert run_command(f"fit a.txt b.txt -o new.cuvee --effort quick {flags}").stderr == ""
    model = cuvee.load("new.cuvee")
    assert sorted(model.data.target) == [2.5, 3, 4.5] and "2024-02-01 to 2024-02-03" in model.schema.summary


def test_switches_set_true_and_false(run_command):
    pl.read_csv("train.csv").drop("time").with_columns(
        device=pl.col("item") % 2 == 0, weight=pl.col("item") % 3 + 1
    ).write_csv("devices.csv")
    run_command("fit devices.csv -o new.cuvee --effort quick --no-weight --all-context --types device=categorical")
    data = cuvee.load("new.cuvee").data
    assert data.weight is None and [mode.name for mode in data.modes] == ["user", "item", "device", "weight"]


def test_evaluate_prints_tables_or_json(run_command, model):
    expected = model.evaluate("test.csv")["rmse"][-1]
    tables = json.loads(run_command("evaluate my.cuvee test.csv --json").stdout)
    assert tables["predictors"][-1]["rmse"] == pytest.approx(expected)
    assert f"{expected:.4f}" in run_command("evaluate my.cuvee test.csv").stdout
    assert "local blend" in run_command("evaluate my.cuvee").stdout
    assert "ndcg" in run_command("evaluate my.cuvee test.csv -k 5 --rank-by rating").stdout


def test_importance_and_compare_print_json(run_command, model):
    assert json.loads(run_command("importance my.cuvee --json").stdout)["features"] == model.importance().to_dicts()
    cuvee.fit("train.csv", effort="quick").save("small.cuvee")
    assert json.loads(run_command("compare small.cuvee test.csv --json").stdout)["combiners"][0]["rmse"] > 0


def test_explain_sums_to_the_prediction(read_output):
    for flags in ("--because 1", "--short"):
        rows = read_output(f"explain my.cuvee test.csv {flags}").filter(row=0)
        assert rows["contribution"].sum() == pytest.approx(rows["prediction"][0])
        assert (rows["part"][-1] == "own rating") == (flags != "--short")


def test_similar_and_vectors_equal_the_library(run_command, read_output, model):
    assert read_output("similar my.cuvee 3 -k 4 --mode user")["similar"].equals(
        model.similar(3, 4, mode="user")["similar"]
    )
    run_command("vectors my.cuvee -o vectors.parquet")
    assert pl.read_parquet("vectors.parquet").equals(model.vectors())


def test_every_file_of_denied_items_is_applied(read_output, model):
    first, second, third = model.recommend([1], k=3)["item"]
    for name, text in {"a.txt": f"{first}\n", "b.csv": f"item\n{second}\n", "none.txt": ""}.items():
        Path(name).write_text(text)
    assert read_output("recommend my.cuvee 1 -k 1 --deny a.txt --deny b.csv --deny none.txt")["item"].item() == third


def test_split_writes_both_parts(run_command):
    run_command("split train.csv early.csv late.csv --by time --share 0.2")
    early, late = (pl.read_csv(name) for name in ("early.csv", "late.csv"))
    assert len(late) == len(cuvee.split("train.csv", "time", share=0.2)[1]) == 1000 - len(early)
    assert early["time"].max() < late["time"].min()
    run_command("split train.csv early.csv late.csv --by time --cutoff 2023-01-01")
    assert pl.read_csv("early.csv")["time"].max() < "2023" < pl.read_csv("late.csv")["time"].min()


@pytest.mark.parametrize(
    ("line", "file_text", "message"),
    [
        ("fit bad.csv -o my.cuvee --target score", "user,item,rating\n1,2,3\n", "'score'"),
        ("fit bad.csv -o my.cuvee", "user,item,rating\n", "no rows"),
        ("fit bad.csv -o my.cuvee", "", "bad.csv"),
        ("fit bad.csv -o my.cuvee", "user,item,rating\n1,2,3\n1,3,good\n", "good"),
        ("fit bad.csv -o my.cuvee", "user,item,rating\n1,2,3\n1,3,inf\n", "inf"),
        ("fit bad.csv -o my.cuvee", "user,item,time\n1,2,01/02/2024\n1,3,03/04/2024\n", "--date-order"),
        ("fit absent.csv -o my.cuvee", "", "absent.csv"),
        ("fit train.csv -o my.cuvee --combiner forest", "", "--combiner must be"),
        ("fit train.csv -o my.cuvee --effort high", "", "--effort must be"),
        ("fit train.csv -o my.cuvee --chunks 0", "", "--chunks must be"),
        ("fit train.csv -o my.cuvee --partitions 2", "", "Give --scheduler"),
        ("fit train.csv -o my.cuvee --time time --no-time", "", "--time or --no-time"),
        ("fit train.csv -o my.cuvee --types text", "", "--types must have the form"),
        ("fit train.csv -o my.cuvee -o new.cuvee", "", "--output is given 2 times"),
        ("fit train.csv -o -", "", "--output must be a file"),
        ("fit train.csv -o train.csv", "", "also an input"),
        ("backtest train.csv --window soon", "", "--window must be"),
        ("backtest train.csv --window 9999d", "", "--window-count"),
        ("update my.cuvee -o my.cuvee --max-age old", "", "--max-age must be"),
        ("predict my.cuvee bad.csv", "user,color\n1,red\n", "'item'"),
        ("predict bad.csv test.csv", "user,item\n", "not a cuvee model"),
        ("predict my.cuvee test.csv --level 80", "", "--level must be"),
        ("predict my.cuvee test.csv --static train.csv", "", "--static is not an option"),
        ("predict my.cuvee test.csv --history train.csv --history test.csv", "", "--history is given 2 times"),
        ("predict my.cuvee test.csv -o test.csv", "", "also an input"),
        ("explain my.cuvee test.csv -o ./test.csv", "", "also an input"),
        ("recommend my.cuvee 1 -k 0", "", "-k must be"),
        ("recommend my.cuvee 1 --users test.csv", "", "IDs or --users"),
        ("recommend my.cuvee 1 --max-per year=few", "", "--max-per must be"),
        ("recommend my.cuvee 1 --item-filter year=..2000 --item-filter year=1990", "", "--item-filter is given 2"),
        ("recommend my.cuvee 1 --deny 42", "", "--deny must name a file, got '42'"),
        ("recommend my.cuvee 1 --deny bad.csv -o bad.csv", "item\n1\n", "also an input"),
        ("recommend-users my.cuvee", "", "--items"),
        ("forecast my.cuvee", "", "does not support forecast"),
        ("report my.cuvee -o report.pdf", "", "--output must end with .html"),
        ("split train.csv same.csv same.csv", "", "different files"),
        ("split train.csv train.csv new.csv", "", "also an input"),
    ],
)
def test_error_is_one_line_and_changes_no_file(run_command, line, file_text, message):
    Path("bad.csv").write_text(file_text)
    files = read_files()
    result = run_command(f"{line} -q", 2)
    assert result.stdout == "" and result.stderr.startswith("Error: ") and result.stderr.count("\n") == 1
    assert message in result.stderr
    assert read_files() == files


def test_corrupt_model_is_rejected(run_command, model_file):
    Path("my.cuvee").write_bytes(model_file.read_bytes()[:-4] + b"oops")
    assert "corrupt" in run_command("evaluate my.cuvee", 2).stderr


@pytest.mark.parametrize(("exception", "status"), [(KeyboardInterrupt, 130), (MemoryError, 2)])
def test_aborted_fit_keeps_the_previous_model(run_command, monkeypatch, exception, status):
    def raise_exception(*arguments):
        raise exception

    monkeypatch.setattr(Chain, "__init__", raise_exception)
    files = read_files()
    run_command("fit train.csv -o my.cuvee", status)
    assert read_files() == files


def test_concurrent_updates_keep_each_others_rows():
    cuvee.fit({"user": [1, 1, 2], "item": [1, 2, 1], "rating": [3, 4, 5]}, predictors=[cuvee.Baseline()]).save("m")
    processes = []
    with lock_file("m"):  # Both processes start while the file is unchanged, so they would both load that version.
        for user in (101, 102):
            Path(f"{user}.csv").write_text(f"user,item,rating\n{user},1,4\n")
            command = [*CUVEE, "update", "m", f"{user}.csv", "-o", "m"]
            processes.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        first_lines = [process.stderr.readline() for process in processes]
    for process, first_line in zip(processes, first_lines, strict=True):
        stderr = process.communicate(timeout=120)[1]
        assert process.returncode == 0 and "Waiting" in first_line, stderr
    assert set(cuvee.load("m").recommend(k=1, include_seen=True)["user"]) == {1, 2, 101, 102}


def test_closed_pipe_prints_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    command = [*CUVEE, "predict", "my.cuvee", "-"]
    result = subprocess.run(command, input=b"user,item\n1,2\n", stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert result.stderr == b""
