"""Run cuvee and competing libraries one after another, and print their accuracy, time and peak memory."""

import argparse
import importlib
import json
import os
import pkgutil
import platform
import re
import sys
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from benchmarks import suites
from benchmarks.datasets import locate_data
from benchmarks.definitions import Benchmark, DataLoader
from benchmarks.runner import Runner
from benchmarks.tables import Row, format_markdown

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]
_DIRECTORY = Path(__file__).parent


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", choices=SUITES, metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)")
    add("--sets", nargs="+", default=[""], metavar="NAME", help="data sets, by name or regular expression")
    add("--only", nargs="+", default=[""], metavar="NAME", help="competitors, by name or regular expression")
    add("--list", action="store_true", help="print the selected data sets and competitors, and run nothing")
    add("--search-only", action="store_true", help="run and save the hyperparameter searches, and measure nothing")
    add("--no-warm-up", action="store_true", help="skip cuvee's warm-up, so that its times include loading kernels")
    add("--max-test-users", type=int, metavar="COUNT", help="query and score a fixed random sample of the test users")
    data_directory = os.getenv("CUVEE_DATA", _DIRECTORY / "data")
    add("--data", type=Path, default=data_directory, metavar="DIRECTORY", help="default: $CUVEE_DATA")
    add("--results", type=Path, default=_DIRECTORY / "results", metavar="DIRECTORY", help="receives the JSON results")
    add("--myfm-python", default=os.getenv("MYFM_PYTHON"), metavar="PATH", help="default: $MYFM_PYTHON")
    return parser.parse_args(arguments)


def select_names(names: Iterable[str], patterns: list[str]) -> set[str]:
    """Return the selected `names`. A pattern that equals a name selects only it; any other is a regular expression."""
    available, selected = set(names), set()
    for pattern in patterns:
        if pattern in available:
            selected.add(pattern)
        else:
            selected.update(name for name in available if re.search(pattern, name, re.IGNORECASE))
    return selected


def select_benchmarks(suite: str, options: argparse.Namespace) -> list[Benchmark]:
    benchmarks = importlib.import_module(f"benchmarks.suites.{suite}").BENCHMARKS
    data_names = select_names((benchmark.name for benchmark in benchmarks), options.sets)
    all_competitors = (competitor for benchmark in benchmarks for competitor in benchmark.competitors)
    competitor_names = select_names((competitor.name for competitor in all_competitors), options.only)
    selected = []
    for benchmark in benchmarks:
        competitors = [competitor for competitor in benchmark.competitors if competitor.name in competitor_names]
        if options.search_only:
            competitors = [competitor for competitor in competitors if competitor.search]
        if competitors and benchmark.name in data_names:
            selected.append(replace(benchmark, competitors=competitors))
    return selected


def save_results(path: Path, suite: str, options: argparse.Namespace, results: list[Row]) -> None:
    machine = {"platform": platform.platform(), "cores": os.process_cpu_count(), "python": platform.python_version()}
    method = {"warm_up": not options.no_warm_up, "max_test_users": options.max_test_users}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"suite": suite, **machine, **method, "results": results}, indent=1))


def print_heading(suite: str, benchmark: Benchmark, options: argparse.Namespace) -> None:
    sentences = [benchmark.description]
    if options.max_test_users:
        sentences.append(f"At most {options.max_test_users:,} test users are queried.")
    if options.no_warm_up:
        sentences.append("cuvee's times include loading its kernels.")
    paragraph = " ".join(filter(None, sentences))
    print(f"\n## {suite}: {benchmark.name}\n", *([paragraph + "\n"] if paragraph else []), sep="\n", flush=True)


def run_suite(suite: str, options: argparse.Namespace, runner: Runner) -> list[Row]:
    """Run the selected benchmarks of `suite`, and print each table as soon as it is complete."""
    results, output_path = [], options.results / f"{suite}-{datetime.now():%Y%m%d-%H%M%S}.json"
    for benchmark in select_benchmarks(suite, options):
        print_heading(suite, benchmark, options)
        directory = locate_data(benchmark.data, options.data.absolute())
        if directory is None:
            print(f"Skipped: put train.parquet and test.parquet in {options.data / str(benchmark.data)},")
            print("or set --data. benchmarks/README.md gives the source of each data set.")
            continue
        loader, rows = DataLoader(directory, benchmark.prepare, options.max_test_users), []
        for competitor in benchmark.competitors:
            print(f"Running {competitor.name}", file=sys.stderr)
            rows.append(runner.run_competitor(benchmark, competitor, loader))
            results.append({"set": benchmark.name, **rows[-1]})
            save_results(output_path, suite, options, results)  # after every row, since a suite may be interrupted
        print(format_markdown(rows), flush=True)
    return results


def main(arguments: list[str] | None = None) -> int:
    options = parse_arguments(arguments)
    selected_suites = options.suites or SUITES
    if options.list:
        for suite in selected_suites:
            for benchmark in select_benchmarks(suite, options):
                print(suite, benchmark.name, [competitor.name for competitor in benchmark.competitors])
        return 0
    runner = Runner(options.results / "searches", options.myfm_python, not options.no_warm_up, options.search_only)
    results = [row for suite in selected_suites for row in run_suite(suite, options, runner)]
    if not results:
        print("No benchmark ran. Check --data, --sets and --only; --list prints the names.", file=sys.stderr)
    return int(not results or any("failed" in row for row in results))


if __name__ == "__main__":
    sys.exit(main())
