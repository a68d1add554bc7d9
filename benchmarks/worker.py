"""The subprocess that runs one competitor. This module must also run on Python 3.11, which myFM requires."""

import importlib.util
import itertools
import pickle
import re
import resource
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.definitions import Clock, Competitor, Data, DataLoader


def get_peak_memory() -> int:
    """Return this process's peak resident memory in bytes."""
    if sys.platform == "linux":  # on Linux, getrusage includes the parent's peak
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def convert_data(competitor: Competitor, data: Data) -> Any:
    return competitor.convert(data) if competitor.convert else data


def warm_up(competitor: Competitor, loader: DataLoader) -> None:
    """Run `competitor` on the first rows of the data, so that its kernels are compiled and loaded."""
    data, row_count = loader.load(), competitor.warm_up_rows
    sample = data._replace(train=data.train.head(row_count), test=data.test.head(row_count // 10))
    competitor.run(convert_data(competitor, sample), Clock())


def search_settings(competitor: Competitor, loader: DataLoader) -> dict[str, Any]:
    """Return the hyperparameters that score best on validation rows, with the number and total time of the trials."""
    from cuvee.utils.coordinate_search import run_coordinate_search

    data, search, start_time = loader.load(), competitor.search, time.perf_counter()
    validation = search.split(Data(data.train, data.test.clear(), data.users, data.items))
    inputs, trials = convert_data(competitor, validation), []

    def run_trial(*values: Any) -> float:
        settings = dict(zip(search.grids, values, strict=True))
        trials.append(search.objective(validation, competitor.run(inputs, Clock(), **settings)))
        print(f"  {settings}: {trials[-1]:.4f}", file=sys.stderr)
        return trials[-1]

    if search.is_exhaustive:
        best_values = max(itertools.product(*search.grids.values()), key=lambda values: run_trial(*values))
    else:
        best_values = run_coordinate_search(run_trial, *search.grids.values())
    settings = dict(zip(search.grids, best_values, strict=True))
    return {"settings": settings, "trials": len(trials), "seconds": time.perf_counter() - start_time}


def measure_run(competitor: Competitor, loader: DataLoader, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the output of `competitor`, the time of each stage, and the peak memory."""
    if competitor.warm_up_rows:
        warm_up(competitor, loader)
    clock = Clock()
    output = competitor.run(convert_data(competitor, loader.load()), clock, **settings)
    return {"output": output, "seconds": clock.seconds, "peak_memory": get_peak_memory()}


def main() -> None:
    """Call the function that is pickled on standard input, and pickle its result, or None if a module is missing."""
    function, competitor, arguments = pickle.load(sys.stdin.buffer)
    is_installed = importlib.util.find_spec(competitor.required_module) is not None
    Path(sys.argv[1]).write_bytes(pickle.dumps(function(competitor, *arguments) if is_installed else None))


if __name__ == "__main__":
    main()
