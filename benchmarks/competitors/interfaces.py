"""A workload's calls through Python, the command line and the server. Each skips the methods that it lacks."""

import http.client
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

import cuvee
from benchmarks.competitors.workloads import LIST_BATCH_SIZE, Call, Workload
from benchmarks.definitions import Clock, Data

_CUVEE_COMMAND = sys.executable, "-m", "cuvee"
_MODEL_FILE = "model.cuvee"
_OUTPUT_FILES = {"update": "updated.cuvee", "vectors": "vectors.parquet"}
_FIRST_PARAMETERS = {
    "predict": "queries",
    "explain": "queries",
    "recommend": "users",
    "recommend_users": "items",
    "similar": "ids",
}
"""The methods that are timed on the server, and the request field for each one's positional argument."""


def _fit_model(call: Call) -> Any:
    return getattr(cuvee, call.method)(*call.arguments, **call.options)


def run_in_python(data: Data, clock: Clock, workload: Workload) -> None:
    fit, *calls = workload(data)
    with cuvee.quietly(), tempfile.TemporaryDirectory() as directory, chdir(directory):
        model = clock.measure_median("fit", partial(_fit_model, fit))
        for call in calls:
            method = partial(cuvee.report, model) if call.method == "report" else getattr(model, call.method)
            try:
                clock.measure_median(call.label, partial(method, *call.arguments, **call.options))
            except cuvee.CuveeError as error:  # some methods do not apply to the smallest shapes
                print(f"{call.label} raised {error!r}", file=sys.stderr)
        clock.measure_median("save", partial(model.save, _MODEL_FILE))
        clock.measure_median("load", partial(cuvee.load, _MODEL_FILE))


def run_on_command_line(data: Data, clock: Clock, workload: Workload) -> None:
    """Time whole processes. They read CSV, or Parquet for a table with list columns."""
    fit, *calls = workload(data)
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        _time_command(clock, fit._replace(label="fit"), [], _MODEL_FILE)
        for call in calls:
            if call.method != "with_combiner":
                _time_command(clock, call, [_MODEL_FILE], _OUTPUT_FILES.get(call.method))


def _time_command(clock: Clock, call: Call, model_arguments: list[str], output_file: str | None) -> None:
    command = [*_CUVEE_COMMAND, call.method.replace("_", "-"), "-q", *model_arguments]
    for index, value in enumerate(call.arguments):
        command += _convert_to_arguments(f"table{index}", value)
    for name, value in call.options.items():
        flag = [] if name == "test" else [f"--{name}"]
        command += flag + _convert_to_arguments(name, value)
    if output_file:
        command += ["-o", output_file]
    with clock(call.label):
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def _convert_to_arguments(name: str, value: Any) -> list[str]:
    """Return `value` as command-line arguments. A table is written to a file."""
    if not isinstance(value, pl.DataFrame):
        return list(map(str, value if isinstance(value, pl.Series) else [value]))
    if any(dtype.is_nested() for dtype in value.dtypes):
        value.write_parquet(path := f"{name}.parquet")
    else:
        value.write_csv(path := f"{name}.csv")
    return [path]


def run_on_server(data: Data, clock: Clock, workload: Workload) -> None:
    """Time one request at a time on loopback, with at most `LIST_BATCH_SIZE` rows in each."""
    fit, *calls = workload(data)
    with cuvee.quietly(), tempfile.TemporaryDirectory() as directory:
        _fit_model(fit).save(model_path := Path(directory, _MODEL_FILE))
        with _connect_to_server(model_path) as connection:
            for call in calls:
                if call.method not in _FIRST_PARAMETERS:
                    continue
                fields = dict(zip([_FIRST_PARAMETERS[call.method]], call.arguments, strict=False)) | call.options
                body = {name: _convert_to_json(value.head(LIST_BATCH_SIZE)) for name, value in fields.items()}
                send_request = partial(_post_json, connection, f"/{call.method}", json.dumps(body))
                send_request()
                clock.measure_median(call.label, send_request)


@contextmanager
def _connect_to_server(model_path: Path) -> Iterator[http.client.HTTPConnection]:
    command = [*_CUVEE_COMMAND, "serve", model_path, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(int(match[1]) for line in server.stderr if (match := re.search(r"http://\S+:(\d+)", line)))
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                yield connection
        finally:
            server.terminate()


def _convert_to_json(value: pl.DataFrame | pl.Series) -> list[Any]:
    return json.loads(value.write_json()) if isinstance(value, pl.DataFrame) else value.to_list()


def _post_json(connection: http.client.HTTPConnection, path: str, body: str) -> None:
    connection.request("POST", path, body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    content = response.read()
    if response.status != 200:
        raise RuntimeError(f"POST {path} returned status {response.status}: {content.decode()}")
