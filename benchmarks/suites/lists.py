"""Top-k lists that fill gaps: the test rows are a random sample of the pairs, and no competitor gets times."""

from dataclasses import replace

from benchmarks.definitions import Benchmark
from benchmarks.list_protocol import ListProtocol
from benchmarks.splits import split_randomly

_TOP_10 = ListProtocol(split_randomly, "The test rows are a random sample of the pairs.", columns=("user", "item"))
TOP_20 = replace(_TOP_10, k=20, metric_names=("NDCG", "recall"))


def _define_benchmark(name: str, protocol: ListProtocol, is_catalog_large: bool) -> Benchmark:
    efforts = [protocol.define_cuvee(f"cuvee, {effort}", effort=effort) for effort in ("quick", "best")]
    baselines = protocol.define_baselines(is_catalog_large)
    return protocol.define_benchmark(name, [protocol.define_cuvee(), *efforts, *baselines])


BENCHMARKS = [
    _define_benchmark("ml-1m", _TOP_10, is_catalog_large=False),
    _define_benchmark("lastfm", replace(_TOP_10, columns=("user", "item", "plays"), has_repeats=True), True),
    _define_benchmark("gowalla", TOP_20, is_catalog_large=True),
    _define_benchmark("amazon-book", TOP_20, is_catalog_large=True),
]
