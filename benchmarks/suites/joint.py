"""The log loss of a factorization on IDs, on features and on both, against its rank.

`python -m benchmarks.suites.joint` plots the latest results.
"""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.definitions import Benchmark, Clock, Competitor, Data, GeneratedData
from benchmarks.metrics import omit_metrics
from benchmarks.splits import binarize_ratings

RANKS = (2, 4, 8, 16, 32)
_PLOTTED_DATA = "ml-1m"
_MODE_OVERRIDES = {"IDs only": {"features": None}, "features only": {"has_ids": False}, "joint": {}}


def _predict_by_rank(data: Data, clock: Clock, mode_overrides: dict[str, Any]) -> dict[int, np.ndarray]:
    from cuvee import SGD, Factorization, quietly
    from cuvee.data.schema import load
    from cuvee.utils.parallel import limit_threads

    predictions = {}
    with quietly(), limit_threads():
        # The test rows are loaded with the training rows only to get codes.
        _, dataset = load(data.train.vstack(data.test).drop("time"), users=data.users, items=data.items)
        dataset = replace(dataset, modes=tuple(replace(mode, **mode_overrides) for mode in dataset.modes))
        train, queries = dataset.take(slice(len(data.train))), dataset.queries.take(slice(len(data.train), None))
        for rank in RANKS:
            with clock(f"rank {rank}"):
                factors = Factorization(rank=rank, solver=SGD()).fit(train, seed=0)
            predictions[rank] = factors.estimate(queries).values["factorization"]
    return predictions


def _score_by_rank(data: Data, predictions: dict[int, np.ndarray]) -> dict[str, float]:
    from sklearn.metrics import log_loss

    labels = data.test["rating"].to_numpy()
    return {f"rank {rank}": float(log_loss(labels, values.astype(float))) for rank, values in predictions.items()}


_COMPETITORS = [
    Competitor(name, partial(_predict_by_rank, mode_overrides=overrides)) for name, overrides in _MODE_OVERRIDES.items()
]
BENCHMARKS = [
    Benchmark(_PLOTTED_DATA, _COMPETITORS, _score_by_rank, binarize_ratings, description="Log loss for rating >= 4."),
    Benchmark(GeneratedData("clicks", 4_300_000, 300_000, 15_000), _COMPETITORS, omit_metrics),
]


def plot_log_loss_by_rank(results_directory: Path, output_path: Path) -> None:
    from matplotlib.figure import Figure

    paths = sorted(results_directory.glob("joint-*.json"))
    rows = [row for path in paths for row in json.loads(path.read_text())["results"]]
    latest_rows = {row["competitor"]: row for row in rows if row["set"] == _PLOTTED_DATA and "note" not in row}
    if not latest_rows:
        raise SystemExit(f"{results_directory} has no results to plot. Run `python -m benchmarks joint` first.")
    figure = Figure((6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, row in latest_rows.items():
        axes.plot(RANKS, [row[f"rank {rank}"] for rank in RANKS], "o-", label=name)
    axes.set(xscale="log", xlabel="rank", ylabel="log loss on test rows")
    axes.set_xticks(RANKS, map(str, RANKS))
    axes.minorticks_off()
    axes.legend()
    figure.savefig(output_path, dpi=120)


if __name__ == "__main__":
    plot_log_loss_by_rank(Path(__file__).parents[1] / "results", Path(__file__).parents[1] / "results" / "joint.png")
