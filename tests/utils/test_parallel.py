import multiprocessing
import os
import signal
import threading
import time
import weakref
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

from cuvee.errors import SettingError
from cuvee.utils import cgroups, parallel
from cuvee.utils.parallel import get_thread_count, limit_threads, parallel_map, split_by_work, split_range

TIMEOUT = 20


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_nested_results_keep_their_order(threads):
    with limit_threads(threads):
        table = parallel_map(
            lambda row: parallel_map(lambda column: (row, column, get_thread_count()), range(7)), range(9)
        )
    assert table == [[(row, column, threads) for column in range(7)] for row in range(9)]


def test_nested_results_are_freed_while_all_threads_are_busy():
    barrier = threading.Barrier(2, timeout=TIMEOUT)

    def run_task(_):
        barrier.wait()
        references = [weakref.ref(result) for result in parallel_map(np.zeros, [1, 2, 3])]
        live_count = sum(reference() is not None for reference in references)
        barrier.wait()
        return live_count

    with limit_threads(2):
        assert parallel_map(run_task, range(2)) == [0, 0]


def test_nested_calls_use_the_core_of_a_blocked_caller():
    barrier, max_concurrency, running = threading.Barrier(2, timeout=TIMEOUT), [0], []

    def record_concurrency(_):
        running.append(1)
        max_concurrency[0] = max(max_concurrency[0], len(running))
        time.sleep(0.005)
        running.pop()

    def run_task(_):
        barrier.wait()
        if threading.current_thread() is not threading.main_thread():
            parallel_map(record_concurrency, range(60))

    with limit_threads(2):
        parallel_map(run_task, range(2))
    assert max_concurrency == [2]


def assert_concurrency(threads):
    """Fail unless `threads` tasks run index the same time."""
    barrier = threading.Barrier(threads, timeout=TIMEOUT)
    with limit_threads(threads):
        assert sorted(parallel_map(lambda _: barrier.wait(), range(threads))) == list(range(threads))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_tasks_run_concurrently_in_a_forked_child():
    assert_concurrency(3)
    child = multiprocessing.get_context("fork").Process(target=assert_concurrency, args=(3,), daemon=True)
    child.start()
    child.join(2 * TIMEOUT)
    assert child.exitcode == 0


@pytest.mark.parametrize("on_caller", [True, False])
def test_error_on_any_thread_cancels_the_remaining_tasks(on_caller):
    completed = []

    def run_task(task):
        if (threading.current_thread() is threading.main_thread()) == on_caller:
            raise KeyError("task failed")
        time.sleep(0.005)
        completed.append(task)

    with limit_threads(2):
        with pytest.raises(KeyError, match="task failed"):
            parallel_map(run_task, range(500))
        assert parallel_map(abs, [-1, -2]) == [1, 2]
    assert len(completed) < 250


@pytest.mark.parametrize("inner_threads", [None, 1])
def test_ctrl_c_stops_nested_work_on_other_threads(inner_threads):
    completed, barrier = [], threading.Barrier(2, timeout=TIMEOUT)

    def run_task(_):
        barrier.wait()
        if threading.current_thread() is threading.main_thread():
            os.kill(os.getpid(), signal.SIGINT)
        with limit_threads(inner_threads):
            parallel_map(lambda task: (time.sleep(0.005), completed.append(task)), range(500))

    # A process that a shell starts in the background ignores SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), limit_threads(2):
        parallel_map(run_task, range(2))
    signal.signal(signal.SIGINT, previous_handler)
    assert len(completed) < 250
    assert_concurrency(2)


def test_blas_is_serial_only_inside_a_call():
    def get_blas_thread_counts(_=None):
        return {library["num_threads"] for library in threadpool_info() if library["internal_api"] == "openblas"}

    if not parallel_map(get_blas_thread_counts, [0])[0]:
        pytest.skip("NumPy was built with another BLAS")
    with threadpool_limits(2):
        assert parallel_map(get_blas_thread_counts, range(2)) == [{1}, {1}]
        assert get_blas_thread_counts() == {2}


@pytest.mark.parametrize("threads", [0, -1, 10**6, 1.5, "2"])
def test_invalid_thread_count_is_rejected(threads):
    with pytest.raises(SettingError, match="threads must be an integer from 1 to 256"), limit_threads(threads):
        pass


@given(st.lists(st.integers(0, 50)), st.integers(1, 60), st.integers(0, 3))
@settings(deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow])
def test_slices_cover_every_index_once(counts, size, overhead):
    for tasks in (split_range(len(counts), size), split_by_work(np.cumsum([0, *counts]), size, overhead)):
        assert [index for task in tasks for index in range(task.start, task.stop)] == list(range(len(counts)))
        assert all(left.stop == right.start > left.start for left, right in pairwise(tasks))


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/pod/app", {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("2:cpu,cpuacct:/hidden", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_default_thread_count_respects_the_cpu_quota(tmp_path, monkeypatch, membership, files, expected):
    for name, contents in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{contents}\n")
    monkeypatch.setattr(cgroups, "_MEMBERSHIP_PATH", tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "_ROOT_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(parallel, "_get_max_default_thread_count", parallel._get_max_default_thread_count.__wrapped__)
    assert get_thread_count() == expected


def test_interrupt_in_a_worker_is_raised_instead_of_the_cancellation():
    has_started, caller = threading.Event(), threading.current_thread()

    def interrupt(_):
        has_started.set()
        raise KeyboardInterrupt

    def run_task(_):
        if threading.current_thread() is not caller:
            parallel.parallel_map(interrupt, range(2))
        assert has_started.wait(60)
        while True:  # until the cancellation arrives
            parallel.parallel_map(str, range(1))

    with parallel.limit_threads(2), pytest.raises(KeyboardInterrupt):
        parallel.parallel_map(run_task, range(2))
