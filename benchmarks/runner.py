"""The execution of a benchmark: one subprocess for each competitor, one after another."""

import hashlib
import json
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks import worker
from benchmarks.definitions import Benchmark, Competitor, DataLoader
from benchmarks.tables import Row

_PROJECT_DIRECTORY = Path(__file__).parents[1]
_INSTALL_HINT = "pip install -r benchmarks/requirements.txt"
_MYFM_HINT = "set --myfm-python to a Python 3.11 that has benchmarks/requirements-myfm.txt"


class MissingModuleError(Exception):
    """A competitor's library is not installed. The message says how to install it."""


@dataclass
class Runner:
    search_directory: Path
    """Holds the result of each hyperparameter search, which later runs reuse."""
    myfm_python: str | None = None
    has_warm_up: bool = True
    is_search_only: bool = False
    compiled_names: set[str] = field(default_factory=set)

    def run_competitor(self, benchmark: Benchmark, competitor: Competitor, loader: DataLoader) -> Row:
        """Return the competitor's row of the result table. If it fails, the row has the key "failed"."""
        try:
            columns = self._measure(benchmark, competitor, loader)
        except MissingModuleError as error:
            columns = {"note": f"skipped: {error}"}
        except (subprocess.CalledProcessError, OSError) as error:
            columns = {"note": f"failed: {type(error).__name__}, see standard error", "failed": True}
            print(error, file=sys.stderr)
        return {"competitor": competitor.name, **columns}

    def _measure(self, benchmark: Benchmark, competitor: Competitor, loader: DataLoader) -> Row:
        settings, details = {}, {"note": competitor.note} if competitor.note else {}
        if competitor.search:
            search = self._load_or_run_search(competitor, loader)
            settings = search["settings"]
            details["settings"] = ", ".join(f"{name}={value}" for name, value in settings.items())
            details["search"] = f"{search['trials']} trials, {search['seconds']:.0f} s"
        if self.is_search_only:
            return details

        if competitor.required_module != "cuvee" or not self.has_warm_up:
            competitor = replace(competitor, warm_up_rows=0)
        if competitor.warm_up_rows and competitor.name not in self.compiled_names:
            self._call_worker(worker.warm_up, competitor, loader)  # keeps the compiler's memory out of the peak
            self.compiled_names.add(competitor.name)
        result = self._call_worker(worker.measure_run, competitor, loader, settings)
        if result is None:
            raise MissingModuleError(_INSTALL_HINT)
        times = {f"{stage} (s)": seconds for stage, seconds in result["seconds"].items()}
        metrics = benchmark.score(loader.load(), result["output"])
        return {**metrics, **times, "peak (MiB)": result["peak_memory"] >> 20, **details}

    def _load_or_run_search(self, competitor: Competitor, loader: DataLoader) -> dict[str, Any]:
        definition = (competitor.run, competitor.convert, competitor.search, loader.prepare)
        digest = hashlib.sha256(pickle.dumps(definition) + (loader.directory / "train.parquet").read_bytes())
        path = self.search_directory / f"{loader.directory.name}-{digest.hexdigest()[:12]}.json"
        if not path.exists():
            search = self._call_worker(worker.search_settings, competitor, loader)
            if search is None:
                raise MissingModuleError(_INSTALL_HINT)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(search))
        return json.loads(path.read_text())

    def _call_worker(self, function: Callable[..., Any], competitor: Competitor, *arguments: Any) -> Any:
        python = self.myfm_python if competitor.required_module == "myfm" else sys.executable
        if python is None:
            raise MissingModuleError(_MYFM_HINT)
        with tempfile.TemporaryDirectory() as directory:
            result_path, task = Path(directory, "result"), pickle.dumps((function, competitor, arguments))
            command = [python, "-m", "benchmarks.worker", result_path]
            subprocess.run(command, input=task, stdout=sys.__stderr__, cwd=_PROJECT_DIRECTORY, check=True)
            return pickle.loads(result_path.read_bytes())
