"""Time and peak memory on generated data: ten times the rows, and shapes with few rows for each user."""

from functools import partial

from benchmarks.competitors import lists, ratings
from benchmarks.definitions import Benchmark, Competitor, GeneratedData
from benchmarks.metrics import omit_metrics

_ROWS_PER_USER, _ITEM_COUNT = 140, 10_000
_RATINGS = [
    Competitor("cuvee", ratings.run_cuvee),
    Competitor("cuvee, quick", partial(ratings.run_cuvee, effort="quick")),
]
_EVENTS = [Competitor("cuvee", lists.run_cuvee), Competitor("cuvee, quick", partial(lists.run_cuvee, effort="quick"))]

BENCHMARKS = [
    *(
        Benchmark(GeneratedData(kind, count, count // _ROWS_PER_USER, _ITEM_COUNT), competitors, omit_metrics)
        for kind, competitors in (("ratings", _RATINGS), ("events", _EVENTS))
        for count in (10**5, 10**6, 10**7)
    ),
    Benchmark(GeneratedData("ratings", 10**6, 500_000, 250_000), _RATINGS, omit_metrics, variant="sparse"),
]
