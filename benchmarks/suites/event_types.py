"""The value of views and carts for predicting purchases, over rolling windows of a shop's log."""

from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial

import numpy as np
import polars as pl

from benchmarks.competitors.event_log import EventLog
from benchmarks.competitors.lists import run_cuvee
from benchmarks.definitions import Benchmark, Clock, Competitor, Data
from benchmarks.metrics import score_users, summarize_users
from benchmarks.splits import merge_test_rows

_K, _WINDOW = 10, timedelta(days=14)
_IS_PURCHASE = pl.col("event") == "purchase"

type Recommender = Callable[[Data, Clock], pl.DataFrame]


def iterate_windows(data: Data, window_count: int) -> Iterator[Data]:
    """Yield, for each of the last windows, all earlier events and the purchases of the users who have any of those."""
    events = merge_test_rows(data).train
    last_time = events["time"].max()
    for index in range(window_count, 0, -1):
        start = last_time - index * _WINDOW
        train = events.filter(pl.col("time") <= start)
        purchases = events.filter(_IS_PURCHASE, pl.col("time").is_between(start, start + _WINDOW, closed="right"))
        yield Data(train, purchases.join(train, on="user", how="semi"))


def _run_windows(data: Data, clock: Clock, recommend: Recommender, window_count: int) -> list[pl.DataFrame]:
    return [recommend(window, clock) for window in iterate_windows(data, window_count)]


def _score_windows(data: Data, recommendations: list[pl.DataFrame]) -> dict[str, float]:
    """Return the mean over all pairs of a window and a user, and the mean in each window."""
    windows = iterate_windows(data, len(recommendations))
    scores = [score_users(window.test, lists, _K) for window, lists in zip(windows, recommendations, strict=True)]
    window_means = {f"window {index}": table["NDCG"].mean() for index, table in enumerate(scores, 1)}
    return summarize_users(pl.concat(scores), _K, ("NDCG",)) | window_means


def _run_without_event_types(data: Data, clock: Clock, is_purchases_only: bool) -> pl.DataFrame:
    train = data.train.filter(_IS_PURCHASE) if is_purchases_only else data.train
    return run_cuvee(data._replace(train=train.drop("event")), clock, _K, include_seen=True)


def run_last_viewed(data: Data, clock: Clock, item_count: int) -> pl.DataFrame:
    """List each user's last `item_count` viewed items, and then the best sellers of the last training window."""
    log = EventLog.from_data(data, _K, include_seen=True)
    with clock("lists"):
        events = log.rows.with_columns(data.train["event"])
        purchases = events.filter(_IS_PURCHASE, pl.col("age") < _WINDOW.days)
        views = events.filter(pl.col("event") == "view").group_by("user", "item").agg(score=-pl.min("age"))
        candidates = views.sort("score", "item", descending=True).group_by("user").head(item_count)
        return log.build_lists(candidates, np.bincount(purchases["item"], minlength=len(log.item_ids)))


def _define_benchmark(window_count: int, variant: str = "") -> Benchmark:
    def define_competitor(name: str, recommend: Recommender, note: str = "") -> Competitor:
        # The windows depend on the whole log, so there is no warm-up on its first rows.
        run = partial(_run_windows, recommend=recommend, window_count=window_count)
        return Competitor(name, run, warm_up_rows=0, note=note)

    run_learned = partial(run_cuvee, k=_K, include_seen=True, event="event", target_event="purchase")
    competitors = [
        define_competitor("learned event values", run_learned),
        define_competitor(
            "purchases alone", partial(_run_without_event_types, is_purchases_only=True), "no views or carts"
        ),
        define_competitor(
            "all events alike", partial(_run_without_event_types, is_purchases_only=False), "no event types"
        ),
        define_competitor("last item viewed", partial(run_last_viewed, item_count=1), "then best sellers"),
        define_competitor("last 10 items viewed", partial(run_last_viewed, item_count=_K), "then best sellers"),
    ]
    description = (
        f"Each of the last {window_count} windows of {_WINDOW.days} days is predicted from all earlier events. "
        "The test rows are the purchases of known users. Lists may repeat a user's items. Times are totals."
    )
    return Benchmark("rees46-electronics", competitors, _score_windows, variant=variant, description=description)


BENCHMARKS = [_define_benchmark(4), _define_benchmark(2, "short")]
