"""Executors run the trainer's independent tasks on one data set: here, or on a cluster."""

from collections.abc import Callable, Sequence
from typing import Any

from cuvee.data.dataset import Dataset
from cuvee.utils.progress import track_progress

type Task = Callable[[Dataset], Any]
type Executor = Callable[[Dataset, Sequence[Task]], list[Any]]
"""Returns each task's result, in order."""

_MAX_PARALLEL_ROWS = 2_000_000


def run_locally(data: Dataset, tasks: Sequence[Task]) -> list[Any]:
    """Return the result of each of `tasks` on `data`, computed in this process."""
    # The folds come last in `tasks`. They run first, since they are the longest tasks and their fits are discarded.
    return map_fits(lambda task: task(data), tasks[::-1], data, "Fitting")[::-1]


def map_fits[Item, Result](
    fit: Callable[[Item], Result], items: Sequence[Item], data: Dataset, description: str
) -> list[Result]:
    """Return `fit(item)` for each of `items`: concurrently, which takes more memory, if `data` is small."""
    if data.total_row_count <= _MAX_PARALLEL_ROWS:
        return data.communicator.map_in_order(fit, items)
    return [fit(item) for item in track_progress(items, description)]
