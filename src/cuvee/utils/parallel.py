"""The thread pool, and the `threads` option that limits it.

Work is split into tasks by the data and never by the thread count, and BLAS runs on one thread inside a task. Results
are therefore the same at any thread count.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from importlib import import_module
from itertools import pairwise
from typing import Any

import numpy as np
from threadpoolctl import LibController, ThreadpoolController

from cuvee.arrays import Longs
from cuvee.options import MAX_THREADS
from cuvee.utils.cgroups import read_cpu_limits
from cuvee.utils.validation import check_integer

QUERY_BATCH_SIZE = 16_384
"""The number of queries that are estimated and blended at a time."""


class _ThreadBudget:
    """Counts the idle threads of a call and its nested calls, so that a worker starts only if a core is free."""

    def __init__(self, thread_count: int, cancellation: threading.Event) -> None:
        self.thread_count, self.cancellation = thread_count, cancellation
        self._idle_count, self._lock = thread_count - 1, threading.Lock()

    def try_acquire(self) -> bool:
        with self._lock:
            is_acquired = self._idle_count > 0
            self._idle_count -= is_acquired
        return is_acquired

    def release(self, count: int = 1) -> None:
        with self._lock:
            self._idle_count += count


class _BlasLimit:
    """Limits BLAS to one thread while any call runs. The limit is process-wide, so concurrent calls share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._call_count = 0
        self._limits: list[tuple[LibController, int]] = []
        self._controller: ThreadpoolController | None = None

    def __enter__(self) -> None:
        with self._lock:
            controller = _get_blas_controller("scipy.linalg" in sys.modules)
            if self._call_count == 0 or controller is not self._controller:
                # `controller.limit` takes longer than a tenth of a single-user query.
                for library in controller.lib_controllers:
                    if (thread_count := library.get_num_threads()) != 1:
                        self._limits.append((library, thread_count))
                        library.set_num_threads(1)
            self._controller = controller
            self._call_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._call_count -= 1
            while self._call_count == 0 and self._limits:
                library, thread_count = self._limits.pop()
                library.set_num_threads(thread_count)


@cache
def _get_blas_controller(is_scipy_loaded: bool) -> ThreadpoolController:
    """Return a controller of the loaded libraries. SciPy has its own BLAS, so its import invalidates the cache."""
    return ThreadpoolController()


@cache
def _get_pool() -> ThreadPoolExecutor:
    """Return the thread pool, which starts threads on demand."""
    return ThreadPoolExecutor(4 * MAX_THREADS, "cuvee")


@cache
def _get_blas_limit() -> _BlasLimit:
    return _BlasLimit()


@cache
def _get_max_default_thread_count() -> int:
    return min([MAX_THREADS, *read_cpu_limits()])


if hasattr(os, "register_at_fork"):
    # A forked child has none of its parent's threads, and may have inherited an acquired lock.
    os.register_at_fork(after_in_child=_get_pool.cache_clear)
    os.register_at_fork(after_in_child=_get_blas_limit.cache_clear)

_budget: ContextVar[_ThreadBudget | None] = ContextVar("thread_budget", default=None)
_requested_thread_count: ContextVar[int | None] = ContextVar("requested_thread_count", default=None)


def get_requested_thread_count() -> int | None:
    """Return the `threads` option of the current call, or None if it uses the default."""
    return _requested_thread_count.get()


def get_thread_count() -> int:
    """Return the current call's thread count, or else the number of cores within the CPU affinity and quota."""
    budget = _budget.get()
    return budget.thread_count if budget else min(os.process_cpu_count() or 1, _get_max_default_thread_count())


@contextmanager
def limit_threads(threads: int | None = None, *, solving: bool = True) -> Iterator[None]:
    """Run the block on at most `threads` threads. The default is `get_thread_count()`.

    `solving=False` declares that the block does not use SciPy's linear algebra, which saves the time of its import.
    """
    if solving:
        import_module("scipy.linalg")
    thread_count = get_thread_count() if threads is None else check_integer("threads", threads, 1, MAX_THREADS)
    budget = _budget.get()
    if budget is None or budget.thread_count != thread_count:
        budget = _ThreadBudget(thread_count, budget.cancellation if budget else threading.Event())
    requested_count = _requested_thread_count.get() if threads is None else thread_count
    with _budget.set(budget), _requested_thread_count.set(requested_count), _get_blas_limit():
        yield


def parallel_map[Task, Result](function: Callable[[Task], Result], tasks: Iterable[Task]) -> list[Result]:
    """Return `function(task)` for each of `tasks` in order, computed on the thread pool. Calls may be nested."""
    budget = _budget.get()
    if budget is None:
        with limit_threads():
            return parallel_map(function, tasks)
    indexed_tasks = list(enumerate(tasks))
    if len(indexed_tasks) == 1 and not budget.cancellation.is_set():
        return [function(indexed_tasks[0][1])]
    results: list[Any] = [None] * len(indexed_tasks)
    queue = iter(indexed_tasks)
    workers: list[Future[None]] = []

    def run_tasks(source: Iterator[tuple[int, Task]]) -> None:
        for index, task in source:
            if budget.cancellation.is_set():
                raise CancelledError
            try:
                results[index] = function(task)
            except BaseException:
                indexed_tasks.clear()  # This empties the queue for the other threads.
                raise

    def run_worker() -> None:
        try:
            run_tasks(queue)
        finally:
            budget.release()

    def dequeue_and_start_workers() -> Iterator[tuple[int, Task]]:
        for index, task in queue:
            while len(workers) < len(indexed_tasks) - index - 1 and budget.try_acquire():
                workers.append(_get_pool().submit(copy_context().run, run_worker))
            yield index, task

    def join_workers() -> None:
        # While this thread waits, the workers' nested calls may use its core.
        budget.release()
        try:
            for worker in workers:
                if worker.cancel():  # It had not started.
                    budget.release()
                else:
                    worker.exception()
        finally:
            budget.release(-1)

    try:
        run_tasks(dequeue_and_start_workers())
        join_workers()
    except BaseException as error:
        if not isinstance(error, Exception):  # Ctrl-C also cancels nested calls on other threads.
            budget.cancellation.set()
        indexed_tasks.clear()
        join_workers()
        if isinstance(error, CancelledError):
            _raise_worker_error(workers)
        raise
    _raise_worker_error(workers)
    return results


def _raise_worker_error(workers: list[Future[None]]) -> None:
    """Raise the first exception of the finished `workers`. The cause of a cancellation precedes a CancelledError."""
    if errors := [error for worker in workers if not worker.cancelled() and (error := worker.exception())]:
        raise min(errors, key=lambda error: isinstance(error, CancelledError))


def map_batches[Result](function: Callable[[slice], Result], count: int, size: int) -> list[Result]:
    """Return `function(batch)` for each slice of `split_range(count, size)`, or for one empty slice."""
    if count <= size and _budget.get():
        return [function(slice(0, count))]
    return parallel_map(function, split_range(count, size) or [slice(0, 0)])


def split_range(count: int, size: int) -> list[slice]:
    """Return consecutive slices of at most `size` elements that cover `range(count)`."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def split_by_work(indptr: Longs, size: int, overhead: int = 0) -> list[slice]:
    """Return consecutive slices of CSR rows with about `size` entries each. A row costs `overhead` further entries."""
    slice_count = round((int(indptr[-1]) + overhead * (len(indptr) - 1)) / size)
    if slice_count <= 1:
        return split_range(len(indptr) - 1, len(indptr))
    cumulative_work = indptr + overhead * np.arange(len(indptr))
    boundaries = np.searchsorted(cumulative_work, np.arange(1, slice_count) * (cumulative_work[-1] / slice_count))
    return [slice(start, stop) for start, stop in pairwise(sorted({0, *boundaries.tolist(), len(indptr) - 1}))]
