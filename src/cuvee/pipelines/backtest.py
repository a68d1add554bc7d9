"""Rolling-origin evaluation of lists."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl

from cuvee.data.dataset import Dataset
from cuvee.errors import DataError
from cuvee.models.evaluation.top_k import ListEvaluation
from cuvee.models.recommender.recommendation import ListOptions
from cuvee.models.recommender.state import ModelState
from cuvee.options import format_option
from cuvee.utils.formatting import format_date
from cuvee.utils.progress import log_info, quietly


@dataclass(frozen=True)
class Backtest:
    """The windows of a backtest, each of which holds the times in (start, end], and the lists to score in them."""

    window_seconds: float
    window_count: int
    options: ListOptions

    def run(self, data: Dataset, train_model: Callable[[Dataset], ModelState]) -> pl.DataFrame:
        """Return the metrics of each baseline and of the model in each window. On partitions this is collective."""
        communicator = data.communicator
        if data.time is None or communicator.broadcast("is time ordinal", data.is_time_ordinal):
            raise DataError(f"A backtest needs a column of timestamps. Name it with {format_option('time')}.")
        end_time = communicator.all_reduce_max("end time", data.time)
        edges = end_time - self.window_seconds * np.arange(self.window_count, -1, -1)
        if communicator.all_any("has no earlier rows", not (data.time <= edges[0]).any()):
            first_row = "the first row" if communicator.partition_count == 1 else "the first row of a partition"
            raise DataError(
                f"The first window starts on {format_date(edges[0])}, before {first_row}. "
                f"Give a shorter {format_option('window')} or a smaller {format_option('window_count')}."
            )
        tables = []
        for start, end in pairwise(edges):
            train = data.select_training_rows(~(data.time > start))
            test = data.take((data.time > start) & (data.time <= end))
            test_row_count = communicator.all_reduce_sum("test row count", len(test))
            log_info(
                f"Window from {format_date(start)}: fitting on {train.total_row_count:,} rows, "
                f"and testing on {test_row_count:,}."
            )
            if not test_row_count:
                continue
            try:
                with quietly():
                    table = self._evaluate_window(train_model(train), test)
            except DataError as error:
                log_info(f"The window is left out. {error}")
                continue
            bounds = (
                pl.from_epoch(pl.lit(int(1000 * edge)), "ms").alias(name)
                for name, edge in (("start", start), ("end", end))
            )
            tables.append(table.select(*bounds, pl.all()))
        if not tables:
            raise DataError(
                f"No window has a known user with a relevant item. Give a longer {format_option('window')}."
            )
        return pl.concat(tables, how="vertical_relaxed")

    def _evaluate_window(self, model: ModelState, test: Dataset) -> pl.DataFrame:
        evaluation = ListEvaluation.from_rows(model, model, test, self.options, communicator=model.data.communicator)
        baselines = {baseline.name: baseline for baseline in evaluation.baselines}
        rows = evaluation.score_methods(baselines, {"model": model.list_scorer.ensemble.blend})
        return evaluation.tabulate_rows("method", rows)
