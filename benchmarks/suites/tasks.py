"""Related tasks: exam scores in 139 schools, and generated pages of the shape in Smola's talk."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.definitions import Benchmark, Clock, Competitor, Data, GeneratedData
from benchmarks.metrics import omit_metrics

_RANKS = (2, 8, 32)


def _run_cuvee(data: Data, clock: Clock, **options: Any) -> Any:
    from cuvee import fit_tasks

    with clock("fit"):
        model = fit_tasks(data.train, tasks=data.users, quiet=True, **options)
    with clock("predict"):
        return model.predict(data.test)["prediction"].to_numpy()


def _run_ridge_per_task(data: Data, clock: Clock) -> Any:
    from sklearn.linear_model import RidgeCV

    predictions = np.zeros(len(data.test))
    with clock("fit"):
        for (school,), rows in data.train.group_by("school"):
            is_task, (inputs, test_inputs) = (
                data.test["school"] == school,
                (table.drop("school", "score") for table in (rows, data.test)),
            )
            ridge = RidgeCV(np.logspace(-1, 3, 9)).fit(inputs.to_numpy(), rows["score"].to_numpy())
            predictions[is_task] = ridge.predict(test_inputs.filter(is_task).to_numpy())
    return predictions


def _score_school(data: Data, predictions: Any) -> dict[str, float]:
    return {"RMSE": float(np.sqrt(np.mean((predictions - data.test["score"].to_numpy()) ** 2)))}


_run_school = partial(_run_cuvee, task="school", target="score")
_run_pages = partial(_run_cuvee, target="label", types={"words": "list"})
_SCHOOL = [
    Competitor("cuvee", _run_school),
    *(
        Competitor(f"cuvee, quick, {name}", partial(_run_school, effort="quick", regularizer=name))
        for name in ("wishart", "trace", "inverse", "convex")
    ),
    Competitor("a ridge for each school", _run_ridge_per_task, "sklearn"),
]
_BY_RANK = [Competitor(f"cuvee, rank {rank}", partial(_run_pages, rank=rank, effort="quick")) for rank in _RANKS]
BENCHMARKS = [
    Benchmark("school", _SCHOOL, _score_school),
    Benchmark(GeneratedData("pages", 280_000, 82, 5000), _BY_RANK, omit_metrics),
    Benchmark(GeneratedData("pages", 2_800_000, 82, 5000), [Competitor("cuvee", _run_pages)], omit_metrics),
]
