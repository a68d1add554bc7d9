"""The time of every method of every kind of model, through each interface, in seven shapes and at three sizes.

The whole suite takes hours. Select a shape and size with `--sets sparse-100000-`, and workloads with `--only`.
"""

from functools import partial

from benchmarks.competitors import equivalent_calls, interfaces, workloads
from benchmarks.definitions import Benchmark, Competitor, GeneratedData
from benchmarks.metrics import omit_metrics

_SERVED_WORKLOADS = {
    "ratings": workloads.build_rating_calls,
    "clicks": workloads.build_click_calls,
    "events": workloads.build_event_calls,
}
_OTHER_WORKLOADS = {
    "combiners": workloads.build_combiner_calls,
    "tasks": workloads.build_task_calls,
    "labels": workloads.build_label_calls,
    "ranking": workloads.build_ranking_calls,
    "series": workloads.build_series_calls,
}
_COMPARISONS = [
    ("SGD", workloads.build_sgd_calls, "LIBMF", equivalent_calls.run_libmf, "libmf"),
    ("logistic SGD", workloads.build_logistic_calls, "LightFM", equivalent_calls.run_lightfm, "lightfm"),
    ("neighbors", workloads.build_neighbor_calls, "Surprise", equivalent_calls.run_surprise, "surprise"),
    ("ALS", workloads.build_als_calls, "implicit", equivalent_calls.run_implicit, "implicit"),
    ("quick labels", workloads.build_quick_label_calls, "scikit-learn", equivalent_calls.run_one_vs_rest, "sklearn"),
]


def _list_shapes(row_count: int) -> list[GeneratedData]:
    """Return each shape at `row_count` rows. The number of users grows with the rows wherever the shape allows."""
    user_count, item_count = max(20, row_count // 140), min(2500, row_count // 5)
    sizes = {
        **dict.fromkeys(("typical", "long-ids", "wide"), (user_count, item_count)),
        "sparse": (row_count // 2, row_count // 4),
        "dense": (row_count // 80, 100),
        "large-catalog": (max(10, row_count // 500), row_count // 4),
        "giant-user": (user_count // 2, item_count),
    }
    return [GeneratedData(kind, row_count, *size) for kind, size in sizes.items()]


def _define_python(name: str, workload: workloads.Workload) -> Competitor:
    return Competitor(f"{name}, Python", partial(interfaces.run_in_python, workload=workload), warm_up_rows=2000)


def _define_interfaces(name: str, workload: workloads.Workload) -> list[Competitor]:
    runs = {"command line": interfaces.run_on_command_line}
    if name in _SERVED_WORKLOADS:
        runs["server"] = interfaces.run_on_server
    return [
        _define_python(name, workload),
        *(
            Competitor(f"{name}, {label}", partial(run, workload=workload), warm_up_rows=0)
            for label, run in runs.items()
        ),
    ]


_COMPETITOR_GROUPS = [
    *(_define_interfaces(name, workload) for name, workload in (_SERVED_WORKLOADS | _OTHER_WORKLOADS).items()),
    *(
        [_define_python(name, workload), Competitor(f"{name}, {library}", run, module)]
        for name, workload, library, run, module in _COMPARISONS
    ),
]
BENCHMARKS = [
    Benchmark(shape, competitors, omit_metrics)
    for row_count in (1000, 100_000, 1_000_000)
    for shape in _list_shapes(row_count)
    for competitors in _COMPETITOR_GROUPS
]
