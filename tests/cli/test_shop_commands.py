"""The commands for an order log, as the tutorial uses them."""

import json
import re
import shutil
import subprocess
import sys
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import polars as pl
import pytest

import cuvee

TUTORIAL = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text("utf-8")


@pytest.fixture(scope="module")
def shop_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shop")
    orders, _, products = cuvee.generate_orders(2000)
    train, test = cuvee.split(orders, "time")
    for name, table in {"orders": train, "today": test, "products": products}.items():
        table.write_csv(directory / f"{name}.csv")
    cuvee.fit(train, items=products, effort="quick", quiet=True).save(directory / "shop.cuvee")
    return directory


@pytest.fixture
def shop(run_command, shop_directory, tmp_path):
    shutil.copytree(shop_directory, tmp_path, dirs_exist_ok=True)
    return cuvee.load(shop_directory / "shop.cuvee")


def test_tutorial_commands_run(run_command, read_output, shop):
    lines = re.findall(r"^cuvee (?!serve)(.+)", TUTORIAL.partition("## The same steps")[2], re.MULTILINE)
    assert [run_command(line).status for line in lines] == [0] * 5
    assert "of 2 windows" in Path("report.html").read_text("utf-8")
    assert read_output("recommend shop.cuvee 1 7 -k 1")["basis"].to_list() == ["user history", "nothing"]


def test_tutorial_requests_are_served(shop):
    bodies = re.findall(r"^curl localhost:8000/recommend --json '(.+)'", TUTORIAL, re.MULTILINE)
    command = [sys.executable, "-m", "cuvee", "serve", "shop.cuvee", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(int(match[1]) for line in server.stderr if (match := re.search(r"127\.0\.0\.1:(\d+)", line)))
            connection, responses = HTTPConnection("127.0.0.1", port, timeout=120), []
            for body in bodies:
                connection.request("POST", "/recommend", body, {"Content-Type": "application/json"})
                responses.append(pl.DataFrame(json.load(connection.getresponse())))
            connection.close()
        finally:
            server.terminate()
    assert [table["title"].count() for table in responses] == [3, 3]


def test_rules_equal_the_library(read_output, shop):
    filters = "--item-filter price=5..20 --item-filter category=tea --item-filter category=bath --max-per category=2"
    rules = {"item_filter": {"price": {"min": 5, "max": 20}, "category": ["tea", "bath"]}, "max_per": {"category": 2}}
    lists = read_output(f"recommend shop.cuvee 1 2 {filters} --item-columns title --include-seen --because 1")
    expected = shop.recommend([1, 2], **rules, item_columns=["title"], include_seen=True)
    assert len(lists) == 8 and lists["title"].equals(expected["title"])
    similar = read_output(f"similar shop.cuvee 1 2 --basket {filters}")
    assert similar["similar"].equals(shop.similar([1, 2], basket=True, **rules)["similar"])


def test_users_come_from_files(read_output, shop):
    Path("basket.csv").write_text("user,item\n1,5\n")
    for flag in ("recent", "history"):
        expected = shop.recommend(**{flag: "basket.csv"})["item"]
        assert read_output(f"recommend shop.cuvee --{flag} basket.csv")["item"].equals(expected)
    Path("users.csv").write_text("user\n2\n")
    expected = shop.recommend(2, query_time="last_event")["item"]
    assert read_output("recommend shop.cuvee --users users.csv --query-time last_event")["item"].equals(expected)
    expected = shop.recommend_users(5, 3, deny=[2])["user"]
    assert read_output("recommend-users shop.cuvee 5 -k 3 --deny users.csv")["user"].equals(expected)


def test_users_in_a_file_are_deleted(run_command, read_output, shop):
    Path("users.csv").write_text("user\n2\n")
    run_command("update shop.cuvee --delete-users users.csv -o new.cuvee")
    assert set(shop.recommend(k=1)["user"]) - set(read_output("recommend new.cuvee -k 1")["user"]) == {2}


def test_written_lists_score_as_the_model_does(run_command, shop):
    run_command("recommend shop.cuvee -o lists.parquet")
    result = run_command("evaluate-recommendations lists.parquet today.csv --train orders.csv --json")
    assert json.loads(result.stdout)["lists"][-1]["ndcg"] == pytest.approx(shop.evaluate("today.csv")["ndcg"][-1])


def test_demo_ends_with_titled_lists_and_baselines(run_command, monkeypatch):
    ratings, orders = cuvee.generate_ratings(600), cuvee.generate_orders(1000)
    monkeypatch.setattr(cuvee.api, "generate_ratings", lambda rows, seed: ratings)
    monkeypatch.setattr(cuvee.api, "generate_orders", lambda rows, seed: orders)
    monkeypatch.setattr(cuvee.api, "fit", partial(cuvee.fit, effort="quick"))
    metrics, _, lists = run_command("demo").stdout.partition("Lists for two customers")
    assert re.search(r"baseline +buy again", metrics) and re.search(r"cuvee +(local blend|model)", metrics)
    assert sum(title in lists for title in orders.items["title"]) >= 4


def test_backtest_prints_a_table_for_each_window(run_command, shop):
    output = run_command("backtest orders.csv --window 14d --window-count 2 --effort quick").stdout
    assert output.count("Backtest from 2025-") == output.count(" model ") == 2
