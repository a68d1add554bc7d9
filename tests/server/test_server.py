"""Real servers on loopback, each in its own processes."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import polars as pl
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import cuvee
from cuvee.cluster.training import fit_on_threads
from cuvee.pipelines.recommender import RecommenderPipeline
from cuvee.server import runner
from cuvee.training.plan import PlanOverrides

TIMEOUT = 200
TOKEN = "a-secret-for-this-test"
PAIRS = [{"user": "1", "item": 2}, {"user": "unknown", "item": 3}]
HISTORY = [{"item": 1, "rating": 5}, {"item": 7, "rating": 2}]
PARTITIONED_PREDICTOR = cuvee.Factorization(rank=15, solver=cuvee.Gibbs(sweeps=4))
SCRIPT_WITHOUT_MAIN_GUARD = """
import sys
import numpy as np
import cuvee

@cuvee.storable("constant")
class Constant:
    def fit(self, data, seed):
        return self

    def estimate(self, queries):
        return cuvee.Estimates({"constant": np.full(len(queries), 2.5)})

print("script started", file=sys.stderr)
cuvee.fit(cuvee.generate_ratings(1000).rows, predictors=[Constant()], quiet=True).save(sys.argv[1])
cuvee.serve(sys.argv[1], port=0, workers=2, access_log=True)
"""


@dataclass
class Server:
    process: subprocess.Popen
    directory: Path
    token: str
    port: int = 0

    @property
    def model_path(self):
        return self.directory / "served.cuvee"

    def read_log(self):
        return (self.directory / "log").read_text()

    def get_workers(self):
        return psutil.Process(self.process.pid).children()

    def send_request(self, route, body=None, method=None, **headers):
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.token}"} | headers
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)) as connection:
            contents = json.dumps(body) if isinstance(body, dict) else body
            connection.request(method or ("GET" if body is None else "POST"), route, contents, headers)
            response = connection.getresponse()
            text = response.read().decode()
            return response.status, json.loads(text) if text and "json" in response.getheader("Content-Type") else text

    def read_metric(self, name, **labels):
        samples = [
            s for family in text_string_to_metric_families(self.send_request("/metrics")[1]) for s in family.samples
        ]
        return sum(
            sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()
        )

    @contextmanager
    def use_model(self, model, original_path):
        self.replace_model(model.save)
        try:
            yield
        finally:
            self.replace_model(lambda path: shutil.copy(original_path, path))

    def replace_model(self, write_file):
        health = self.send_request("/health")
        write_file(self.model_path)
        wait_until(lambda: self.send_request("/health") != health)


@contextmanager
def start_server(directory, arguments, token=""):
    (temporary_directory := directory / "temporary").mkdir()
    environment = os.environ | {"CUVEE_TOKEN": token, "TMPDIR": str(temporary_directory)}
    command = [sys.executable, *arguments]
    with (directory / "log").open("w") as log, subprocess.Popen(command, stderr=log, env=environment) as process:
        server = Server(process, directory, token)
        try:
            wait_until(lambda: "Serving" in server.read_log() or process.poll())
            assert process.poll() is None, server.read_log()
            server.port = int(re.search(r"127\.0\.0\.1:(\d+)", server.read_log())[1])
            yield server
        finally:
            process.terminate()
    assert not list(temporary_directory.glob("cuvee-*"))
    assert "Traceback" not in server.read_log()


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def get_rows(table):
    return json.loads(table.write_json())


def call_library(model, method_name, body):
    is_table = {name: isinstance(value, list) and value and isinstance(value[0], dict) for name, value in body.items()}
    arguments = {name: pl.DataFrame(value, strict=False) if is_table[name] else value for name, value in body.items()}
    rows = get_rows(getattr(model, method_name)(**arguments))
    assert rows
    return rows


@pytest.fixture(scope="module")
def server(model_file, tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    path = shutil.copy(model_file, directory / "served.cuvee")
    with start_server(directory, ["-m", "cuvee", "serve", path, "--port", "0"]) as running_server:
        yield running_server


@pytest.mark.parametrize(
    ("method_name", "body"),
    [
        ("predict", {"queries": PAIRS, "level": 0.5, "probabilities": True}),
        (
            "predict",
            {"queries": [{"user": 1, "item": 999}], "items": [{"item": 999, "genres": ["Drama"], "year": 1990}]},
        ),
        ("predict", {"queries": [{"item": 3}], "history": HISTORY}),
        ("explain", {"queries": PAIRS, "because": 2}),
        ("recommend", {"users": [5]}),
        ("recommend", {"users": [5, "6", "unknown"], "k": 3, "allow": list(range(50)), "deny": [3], "because": 2}),
        ("recommend", {"users": [{"user": "new", "age": 30}], "include_seen": True}),
        ("recommend", {"history": HISTORY}),
        ("recommend", {"history": []}),
        ("similar", {"ids": [4, 9], "k": 3, "mode": "user"}),
        ("recommend", {"users": [5], "recent": HISTORY, "query_time": "last_event"}),
        ("recommend", {"recent": [{"user": 5, "item": 1, "rating": 5}], "query_time": 2_000_000_000}),
        ("recommend", {"users": [5, 6], "deny": [{"user": 5, "item": item} for item in range(150)]}),
        (
            "recommend",
            {"users": [5], "item_filter": {"year": {"min": 1990}}, "max_per": {"genres": 2}, "item_columns": ["year"]},
        ),
        ("recommend_users", {"items": [4, 9], "k": 3, "deny": [1]}),
        ("similar", {"ids": [4, 9, "unknown"], "basket": True, "item_filter": {"genres": ["Drama"]}}),
        (
            "explain",
            {"queries": [{"user": 1, "item": 2, "time": "2024.31.01"}], "time_format": "%Y.%d.%m", "short": True},
        ),
    ],
)
def test_response_equals_the_library_result(server, model, method_name, body):
    assert server.send_request(f"/{method_name}", body) == (200, call_library(model, method_name, body))


@pytest.mark.parametrize(
    ("method_name", "body", "field"),
    [
        ("predict", {}, "queries"),
        ("predict", {"queries": "served.cuvee"}, "queries"),
        ("predict", {"queries": ["served.cuvee"]}, "queries"),
        ("predict", {"queries": PAIRS * 501}, "queries"),
        ("predict", {"queries": [{"user": 1}], "level": 0.5}, "queries"),
        ("predict", {"queries": [{"user": 1, "item": 1, "time": "soon"}]}, "queries"),
        ("predict", {"queries": [{f"{row} {key}": 1 for key in range(5)} for row in range(900)]}, "queries"),
        ("predict", {"queries": PAIRS, "level": float("nan")}, "level"),
        ("explain", {"queries": [{"item": 1}], "history": [{"item": 1, "rating": "good"}]}, "history"),
        ("recommend", {}, "users"),
        ("recommend", {"users": [1], "k": 0}, "k"),
        ("recommend", {"users": [1], "k": 1001}, "k"),
        ("recommend", {"users": list(range(200)), "k": 1000}, "k"),
        ("recommend", {"users": ["x" * 2_000_000], "k": 1000}, "users"),
        ("recommend", {"users": [{"user": "x" * 2_000_000}], "k": 1000}, "users"),
        ("recommend", {"users": [10**30]}, "users"),
        ("recommend", {"users": [1], "output": "lists.csv"}, "output"),
        ("recommend", {"users": [1], "threads": 8}, "threads"),
        ("recommend", {"users": [1], "k": 3, "context": {"mood": "calm"}}, "context"),
        ("recommend", {"history": ["served.cuvee"]}, "history"),
        ("recommend", {"history": [{"item": 1}], "k": 3}, "history"),
        ("recommend", {"history": [{"user": user, "item": 1, "rating": 3} for user in range(1001)]}, "history"),
        ("similar", {"k": 3}, "ids"),
        ("similar", {"ids": [1], "mode": "color"}, "mode"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_request_names_its_field(server, method_name, body, field):
    status, response = server.send_request(f"/{method_name}", body)
    assert (status, response["detail"][0]["loc"][:2]) == (422, ["body", field])


def test_id_that_names_a_file_is_not_read(server, tmp_path):
    (path := tmp_path / "users.csv").write_text("user\n5\n")
    status, rows = server.send_request("/recommend", {"users": [str(path)], "k": 1, "deny": [str(path)]})
    assert (status, [row["user"] for row in rows]) == (200, [str(path)])


def test_invalid_bodies_and_hosts_are_rejected(server):
    assert server.send_request("/recommend", b"{oops")[0] == 422
    assert server.send_request("/recommend", {"users": ["\ud800"]})[0] == 422
    assert server.send_request("/recommend", b"{}", **{"Content-Type": "text/plain"})[0] == 415
    assert server.send_request("/recommend", b"", **{"Content-Length": str(2**21 + 1)})[0] == 413
    assert server.send_request("/recommend", iter([b" " * (2**21 + 1)]))[0] == 413  # An iterator is sent chunked.
    assert server.send_request("/top_labels", {})[0] == 404
    assert server.send_request("/health", Host="shop.example")[0] == 403


def test_health_and_documentation_routes(server):
    assert server.send_request("/health", Host="[::1]:80")[1]["status"] == "ok"
    assert server.send_request("/health", method="HEAD") == (200, "")
    assert "swagger" in server.send_request("/docs")[1]
    document = server.send_request("/openapi.json")[1]
    assert {"/predict", "/recommend", "/similar", "/explain", "/health", "/metrics"} <= set(document["paths"])
    k = document["components"]["schemas"]["recommend_request"]["properties"]["k"]
    assert (k["default"], k["minimum"], k["maximum"]) == (10, 1, 1000)


def test_metrics_count_predictions_by_basis(server, model):
    basis = model.predict(PAIRS)["basis"][1]
    count = server.read_metric("cuvee_results_total", route="/predict", basis=basis)
    server.send_request("/predict", {"queries": PAIRS * 3})
    assert server.read_metric("cuvee_results_total", route="/predict", basis=basis) == count + 3
    assert 0 < server.read_metric("cuvee_model_age_seconds") <= time.time() - server.model_path.stat().st_mtime + 1e-3


def fit_other_model(kind):
    """Return a model of another task type and the name of one of its methods."""
    x = np.random.default_rng(0).normal(size=240)
    table = pl.DataFrame({"group": np.arange(240) % 12, "x": x, "y": (x > 0).astype(int)})
    if kind == "labels":
        documents = table.select("x", tags=pl.format("tag{}", "y"))
        return cuvee.fit_labels(documents, labels="tags", effort="quick", quiet=True), "top_labels"
    if kind == "tasks":
        return cuvee.fit_tasks(table, task="group", target="y", effort="quick", quiet=True), "predict"
    return cuvee.fit_ranking(table, query="group", target="y", effort="quick", quiet=True), "predict"


@pytest.mark.parametrize("kind", ["labels", "tasks", "ranking"])
def test_models_of_other_task_types_are_served(server, model_file, kind):
    model, method_name = fit_other_model(kind)
    body = {"table": [{"group": 1, "x": 0.5}, {"group": 1, "x": -2.0}]}
    with server.use_model(model, model_file):
        assert server.send_request(f"/{method_name}", body) == (200, call_library(model, method_name, body))
        assert server.send_request("/recommend", {"users": [5]})[0] == 404


def test_partitioned_model_is_served_and_replaced_without_a_failed_request(server, model_file, train):
    pipeline = RecommenderPipeline(overrides=PlanOverrides.from_options([PARTITIONED_PREDICTOR], None, None))
    model = fit_on_threads(2, train[::4], {}, pipeline)
    updated = model.update(delete_users=[1])
    requests = [
        ("predict", {"queries": PAIRS}),
        ("explain", {"queries": PAIRS, "short": True}),
        ("recommend", {"users": [4, 1, 2, 3], "k": 2, "deny": [{"user": 2, "item": 5}]}),
        ("recommend", {"history": HISTORY}),
        ("recommend_users", {"items": [5], "k": 3}),
        ("similar", {"ids": [2, 3], "mode": "user"}),
    ]

    def save_directory(path):
        path.unlink()
        model.save(path)

    def restore_file(path):
        shutil.rmtree(path)
        shutil.copy(model_file, path)

    def request_basis(user):
        status, rows = server.send_request("/recommend", {"users": [user], "k": 1})
        assert (status, rows[0]["user"]) == (200, user)
        return rows[0]["basis"]

    server.replace_model(save_directory)
    try:
        for name, body in requests:
            assert server.send_request(f"/{name}", body) == (200, call_library(model, name, body))
        assert server.send_request("/recommend", {"users": [1], "output": "lists"})[0] == 422
        assert server.read_metric("cuvee_results_total", route="/similar", basis="user history") >= 2
        with ThreadPoolExecutor(5) as pool:
            assert request_basis(1) == "user history"
            saving = pool.submit(updated.save, server.model_path)
            wait_until(lambda: [*pool.map(request_basis, [1, 2, 3, 4])] == ["nothing", *["user history"] * 3])
            saving.result()
    finally:
        server.replace_model(restore_file)


@pytest.mark.skipif(sys.platform != "linux", reason="It inspects the workers' memory maps.")
def test_life_cycle_of_several_workers(model, model_file, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT_WITHOUT_MAIN_GUARD)
    body = {"queries": [{"user": 1, "item": 2}]}
    new_prediction = pytest.approx(model.predict(body["queries"])["prediction"][0])
    with start_server(tmp_path, [script, tmp_path / "served.cuvee"], TOKEN) as server, ThreadPoolExecutor(4) as pool:

        def request_prediction(_=None):
            status, rows = server.send_request("/predict", body)
            assert status == 200, rows
            assert rows[0]["prediction"] in (2.5, new_prediction)
            return rows[0]["prediction"]

        def get_mapped_paths():
            return [
                entry.path
                for worker in server.get_workers()
                for entry in worker.memory_maps()
                if ".cuvee" in entry.path
            ]

        # The token, the access log and the metrics of both workers.
        assert server.send_request("/health", Authorization="")[0] == 200
        assert server.send_request("/metrics", Authorization="")[0] == 401
        assert server.send_request("/predict", body, Authorization=f"Bearer {TOKEN}x")[0] == 401
        for worker in server.get_workers():
            worker.suspend()  # The other worker must accept these requests.
            assert set(pool.map(request_prediction, range(5))) == {2.5}
            worker.resume()
        assert server.read_metric("cuvee_requests_total", route="/predict", status="200") == 10
        assert server.read_metric("cuvee_request_duration_seconds_count", route="/predict") == 11
        assert server.read_log().count("127.0.0.1 POST /predict 200") == 10
        assert server.read_log().count("script started") == 1

        # A truncated file is ignored, and a valid one replaces the model without a failed request.
        server.model_path.write_bytes(model_file.read_bytes()[:5000])
        wait_until(lambda: "truncated" in server.read_log())
        assert request_prediction() == 2.5
        previous_paths = get_mapped_paths()
        shutil.copy(model_file, server.model_path)
        wait_until(
            lambda: (
                request_prediction()
                and not set(get_mapped_paths()) & {f"{previous_paths[0]} (deleted)", *previous_paths}
            )
        )
        assert list(pool.map(request_prediction, range(4))) == [new_prediction] * 4
        assert len(get_mapped_paths()) == 2 and len(set(get_mapped_paths())) == 1

        # A killed worker is replaced, and no worker outlives a killed parent.
        (killed_worker, _) = server.get_workers()
        killed_worker.kill()
        wait_until(lambda: killed_worker not in server.get_workers() and len(get_mapped_paths()) == 2)
        wait_until(lambda: len(list(tmp_path.glob("temporary/*/ready-*"))) == 2)
        workers = server.get_workers()
        server.process.kill()
        wait_until(lambda: not any(map(is_running, workers)))


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_worker_that_fails_during_startup_is_not_restarted(model_file, tmp_path, monkeypatch):
    (executable := tmp_path / "python").write_text(f"#!/bin/sh\necho started >> {tmp_path}/starts\nexit 3\n")
    executable.chmod(0o700)
    monkeypatch.setattr(runner.sys, "executable", str(executable))
    with pytest.raises(cuvee.CuveeError, match="exited with status 3 during startup"):
        cuvee.serve(model_file, port=0)
    assert (tmp_path / "starts").read_text() == "started\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host": "0.0.0.0"}, "CUVEE_TOKEN"),
        ({"host": ""}, "CUVEE_TOKEN"),
        ({"token": "short"}, "too short"),
        ({"workers": 0}, "workers must be"),
        ({"port": 70_000}, "port must be"),
    ],
)
def test_invalid_settings_are_rejected_before_a_socket_opens(model_file, monkeypatch, options, message):
    monkeypatch.delenv("CUVEE_TOKEN", raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("a socket was requested"))
    with pytest.raises(cuvee.SettingError, match=message):
        cuvee.serve(model_file, **options)


def test_startup_errors_name_their_cause(server, model_file, monkeypatch):
    with pytest.raises(cuvee.SettingError, match="Choose another host or port"):
        cuvee.serve(model_file, port=server.port)
    with pytest.raises(cuvee.ModelFileError, match="log: it is not a cuvee model"):
        cuvee.serve(server.directory / "log", port=0)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(cuvee.CuveeError, match=r'pip install "\.\[server\]"'):
        cuvee.serve(model_file, port=0)
