"""Top-k lists for the future: the period after a cutoff, or each user's next event or basket."""

from dataclasses import replace

from benchmarks import splits
from benchmarks.definitions import Benchmark, Data
from benchmarks.list_protocol import ListProtocol

_PERIOD = ListProtocol(splits.split_by_time, "The test rows are the last period of the log.")
_PURCHASES = replace(_PERIOD, has_repeats=True)
_REPURCHASES = replace(_PURCHASES, include_seen=True)
_NEXT_EVENT = ListProtocol(
    splits.split_last_events,
    "The test row is each user's last event.",
    metric_names=("NDCG", "HR"),
    is_next_event=True,
    age_unit="events",
)
_NEXT_BASKET = replace(
    _NEXT_EVENT,
    description="The test rows are each user's last basket.",
    metric_names=("recall", "NDCG"),
    include_seen=True,
    has_repeats=True,
)
_NEXT_CLICK = replace(
    _NEXT_BASKET,
    split=splits.split_sessions,
    description="The test row is the click after a session's prefix, which is not fitted.",
    k=20,
    metric_names=("HR", "MRR"),
)
_LIKED_RATINGS = ListProtocol(
    splits.split_latest_liked,
    "The test rows are the ratings of 4 stars or more among each user's latest fifth.",
    columns=("user", "item", "rating", "time"),
    age_unit="events",
)


def _define_benchmark(
    name: str, protocol: ListProtocol, variant: str = "", is_catalog_large: bool = False
) -> Benchmark:
    competitors = [protocol.define_cuvee(), protocol.define_cuvee("cuvee, quick", effort="quick")]
    return protocol.define_benchmark(name, competitors + protocol.define_baselines(is_catalog_large), variant)


def _split_all_ratings(data: Data) -> Data:
    return _LIKED_RATINGS.split(splits.merge_test_rows(_LIKED_RATINGS.select_columns(data)))


BENCHMARKS = [
    _define_benchmark("movietweetings-events", _PERIOD),
    _define_benchmark("ml-1m-future", _PERIOD),
    _define_benchmark("ml-1m-next", _NEXT_EVENT),
    _define_benchmark("beauty", _NEXT_EVENT, is_catalog_large=True),
    _define_benchmark("online-retail", _PURCHASES),
    _define_benchmark("online-retail", _REPURCHASES, "repeats"),
    _define_benchmark("complete-journey", _REPURCHASES, is_catalog_large=True),
    _define_benchmark("tafeng-baskets", _NEXT_BASKET, is_catalog_large=True),
    _define_benchmark("diginetica", _NEXT_CLICK, is_catalog_large=True),
    replace(_define_benchmark("ml-small", _LIKED_RATINGS), prepare=_split_all_ratings),
    _define_benchmark("taobao-buys", _PURCHASES, is_catalog_large=True),
]
