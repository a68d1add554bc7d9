"""The wall time of whole command-line processes."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.definitions import Benchmark, Clock, Competitor, Data
from benchmarks.metrics import omit_metrics

_COMMANDS = {
    "demo": "demo",
    "help": "--help",
    "fit": "fit train.parquet --users users.parquet --items items.parquet -o model.cuvee",
    "one pair": "predict model.cuvee pair.csv",
}


def _measure_commands(data: Data, clock: Clock) -> None:
    with tempfile.TemporaryDirectory() as directory:

        def run_command(arguments: str, **environment: str) -> None:
            command = [sys.executable, "-m", "cuvee", *arguments.split()]
            subprocess.run(command, cwd=directory, env=os.environ | environment, check=True, capture_output=True)

        data.write(Path(directory))
        data.test.select("user", "item").head(1).write_csv(Path(directory, "pair.csv"))
        for name, arguments in _COMMANDS.items():
            run_command(arguments)
            with clock(name):
                run_command(arguments)
        with clock("demo, empty kernel cache"):
            run_command("demo", NUMBA_CACHE_DIR=directory)


BENCHMARKS = [Benchmark("ml-100k", [Competitor("cuvee", _measure_commands, warm_up_rows=0)], omit_metrics)]
