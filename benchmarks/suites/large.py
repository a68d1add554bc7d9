"""Time and memory of `cuvee fit` from Parquet files to a saved model, on tens of millions of generated rows."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.competitors.sgd import run_libmf
from benchmarks.definitions import Benchmark, Clock, Competitor, Data, GeneratedData

_COMMAND_WITH_PEAK_MEMORY = """
import atexit, cuvee.cli, benchmarks.worker
atexit.register(lambda: print(benchmarks.worker.get_peak_memory()))
cuvee.cli.main()
"""


def _run_fit_command(data: Data, clock: Clock) -> dict[str, int]:
    """Return the peak memory of the command, which excludes this process's copy of the tables."""
    with tempfile.TemporaryDirectory() as directory:
        data.write(Path(directory))
        train, users, items = (Path(directory, f"{name}.parquet") for name in ("train", "users", "items"))
        arguments = ["fit", train, "--users", users, "--items", items, "-o", Path(directory, "model.cuvee"), "-q"]
        with clock("fit"):
            peak_memory = int(subprocess.check_output([sys.executable, "-c", _COMMAND_WITH_PEAK_MEMORY, *arguments]))
    return {"command peak (MiB)": peak_memory >> 20}


def _get_command_memory(data: Data, output: Any) -> dict[str, int]:
    return output if isinstance(output, dict) else {}


_CUVEE = Competitor("cuvee", _run_fit_command, warm_up_rows=0)  # a warm-up would read the large feature tables again
_LIBMF = Competitor(
    "LIBMF",
    partial(run_libmf, rank=64, epochs=20, regularization=0.05),
    "libmf",
    note="20 epochs at rank 64; no features or times",
)
BENCHMARKS = [
    Benchmark(GeneratedData("clicks", 47_777_777, 3_000_000, 150_000), [_CUVEE], _get_command_memory),
    Benchmark(GeneratedData("ratings", 111_111_111, 480_000, 17_770), [_CUVEE, _LIBMF], _get_command_memory),
]
