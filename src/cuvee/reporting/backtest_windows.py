"""The result of a backtest, arranged for plotting."""

from dataclasses import dataclass

import polars as pl

from cuvee.data.io import Source, open_table
from cuvee.errors import DataError
from cuvee.options import format_option

_MODEL = "model"
_DATE_LENGTH, _MINUTE_LENGTH = len("2025-01-31"), len("2025-01-31 23:59")


@dataclass(frozen=True)
class BacktestWindows:
    """The start of each window, and each method's NDCG in each window, with the best method first."""

    starts: list[str]
    scores: dict[str, list[float]]

    @property
    def win_count(self) -> int:
        """The number of windows in which the model is ahead of every baseline."""
        baselines = [scores for name, scores in self.scores.items() if name != _MODEL]
        return sum(score > max(others) for score, *others in zip(self.scores[_MODEL], *baselines, strict=True))


def read_windows(source: Source) -> BacktestWindows:
    """Return the windows of a table from `cuvee.backtest`, or raise DataError if `source` is another table."""
    table = open_table(source)
    requirement = f"{format_option('windows')} must be a result of backtest"
    if not {"start", "method", "ndcg"} <= set(table.columns):
        raise DataError(f"{requirement}, with the columns start, method and ndcg, got {', '.join(table.columns)}.")
    frame = table.frame.select(
        pl.col("start", "method").cast(pl.String), pl.col("ndcg").cast(pl.Float64, strict=False).fill_nan(None)
    )
    starts, methods = frame["start"].unique().sort(), frame["method"].unique()
    is_complete = len(frame.drop_nulls()) == frame.n_unique(["start", "method"]) == len(starts) * len(methods)
    if not is_complete or _MODEL not in methods or len(methods) < 2:
        raise DataError(f"{requirement}, with one ndcg in each window for the model and for each baseline.")
    by_method = frame.sort("start").group_by("method").agg("ndcg")
    scores = dict(by_method.sort(-pl.col("ndcg").list.mean(), "method").iter_rows())
    has_distinct_dates = starts.str.head(_DATE_LENGTH).is_unique().all()
    labels = starts.str.head(_DATE_LENGTH if has_distinct_dates else _MINUTE_LENGTH).str.replace("T", " ")
    return BacktestWindows(labels.to_list(), scores)
