"""The speedup of each solver from a second thread. Reading the table is not timed."""

from functools import partial

from benchmarks.definitions import Benchmark, Clock, Competitor, Data, GeneratedData
from benchmarks.metrics import get_reported_metrics


def _measure_speedup(data: Data, clock: Clock, solver: str) -> dict[str, float]:
    import cuvee
    from cuvee.data.schema import load
    from cuvee.utils.parallel import limit_threads

    predictors = {
        "Gibbs": cuvee.Factorization(rank=31, solver=cuvee.Gibbs(sweeps=20)),
        "SGD": cuvee.Factorization(rank=64, solver=cuvee.SGD(epochs=20)),
        "ALS": cuvee.Factorization(rank=64, solver=cuvee.ALS(confidence=4, penalty=30)),
    }
    for thread_count in (1, 2):
        with cuvee.quietly(), limit_threads(thread_count):
            _, dataset = load(data.train.select("user", "item") if solver == "ALS" else data.train)
            with clock(f"threads={thread_count}"):
                predictors[solver].fit(dataset, 0)
    return {"speedup (x)": clock.seconds["threads=1"] / clock.seconds["threads=2"]}


_COMPETITORS = [Competitor(solver, partial(_measure_speedup, solver=solver)) for solver in ("Gibbs", "SGD", "ALS")]
BENCHMARKS = [
    Benchmark(GeneratedData("ratings", row_count, row_count // 140, 10_000), _COMPETITORS, get_reported_metrics)
    for row_count in (10**6, 10**7)
]
