"""Collective operations among the partitions that fit one model together.

Every partition must make the same calls in the same order, whatever its rows are. Each call has a name, and raises an
error if the partitions' names differ. With one partition each call returns immediately.
"""

import pickle
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

import numpy as np

from cuvee.errors import CuveeError
from cuvee.utils.parallel import parallel_map

_MAX_GATHERED_SIZE = 2**14
"""Up to this many elements, one all-gather costs less than a reduce-scatter followed by an all-gather."""


class Communicator:
    """The communicator of a single partition. A subclass overrides `exchange_messages`, on which the rest is built."""

    partition_index, partition_count = 0, 1

    def exchange_messages[Payload](self, name: str, payloads: list[Payload]) -> list[tuple[str, Payload]]:
        """Send `name` and `payloads[i]` to partition i, and return the name and the payload from each partition."""
        return [(name, payload) for payload in payloads]

    def all_to_all[Payload](self, name: str, payloads: list[Payload]) -> list[Payload]:
        """Send `payloads[i]` to partition i, and return the payload that each partition sent to this one."""
        messages = self.exchange_messages(name, payloads)
        for sender_index, (sender_name, _) in enumerate(messages):
            if sender_name != name:
                raise CuveeError(
                    f"Every partition must make the same collective calls, but partition {self.partition_index + 1} "
                    f"called {name!r} while partition {sender_index + 1} called {sender_name!r}."
                )
        return [payload for _, payload in messages]

    def all_gather[Value](self, name: str, value: Value) -> list[Value]:
        """Return every partition's `value`."""
        return self.all_to_all(name, [value] * self.partition_count)

    def gather[Value](self, name: str, value: Value) -> list[Value]:
        """Return every partition's `value` on the first partition, and only its own on each of the others."""
        payloads: list[Any] = [None] * self.partition_count
        payloads[0] = value
        values = self.all_to_all(name, payloads)
        return [value] if self.partition_index else values

    def all_any(self, name: str, condition: object) -> bool:
        """Return whether `condition` is true on any partition."""
        return any(self.all_gather(name, bool(condition)))

    def broadcast[Value](self, name: str, value: Value) -> Value:
        """Return the first partition's `value`."""
        return self.all_gather(name, None if self.partition_index else value)[0]  # type: ignore[return-value]

    def all_concatenate(self, name: str, rows: Any) -> Any:
        """Return every partition's `rows` as one array."""
        return rows if self.partition_count == 1 else np.concatenate(self.all_gather(name, rows))

    def all_sample(self, name: str, rows: Any, max_count: int) -> Any:
        """Return about `max_count` evenly spaced rows of all partitions. A single partition's are all returned."""
        if self.partition_count == 1:
            return rows
        stride = 1 + self.all_reduce_sum(name, len(rows)) // max_count
        return self.all_concatenate(name, rows[::stride])

    def all_reduce_max(self, name: str, values: Any) -> float:
        """Return the largest of every partition's `values`, ignoring NaN."""
        return float(np.fmax.reduce(self.all_gather(name, np.fmax.reduce(values))))

    def all_gather_sum(self, name: str, value: Any) -> Any:
        """Return the sum of every partition's `value`, which is sent whole and may be a SciPy sparse array."""
        return _sum_in_order(self.all_gather(name, value))

    def all_reduce_sum(self, name: str, values: Any) -> Any:
        """Return the sum of every partition's `values`, added in partition order so that all get the same bits."""
        if self.partition_count == 1 or np.size(values) <= _MAX_GATHERED_SIZE:
            return self.all_gather_sum(name, values)
        return self.all_concatenate(name, self.reduce_scatter_sum(name, values))

    def reduce_scatter_sum(self, name: str, rows: Any) -> Any:
        """Return this partition's slice (see `get_shard_slice`) of the sum of every partition's `rows`."""
        shards = [rows[self.get_shard_slice(len(rows), index)] for index in range(self.partition_count)]
        return _sum_in_order(self.all_to_all(name, shards))

    def all_reduce_mean(self, name: str, mean: Any, weight: float) -> float:
        """Return the mean of every partition's `mean`, weighted by its `weight`."""
        if self.partition_count == 1:
            return float(mean)
        weighted_sum, total_weight = self.all_reduce_sum(name, np.array([mean, 1], np.float64) * weight)
        return float(np.divide(weighted_sum, total_weight))

    def get_shard_slice(self, row_count: int, partition_index: int | None = None) -> slice:
        """Return the rows that a partition (by default, this one) is responsible for."""
        index = self.partition_index if partition_index is None else partition_index
        return slice(row_count * index // self.partition_count, row_count * (index + 1) // self.partition_count)

    def create_generators(self, random: np.random.Generator) -> tuple[np.random.Generator, np.random.Generator]:
        """Return a generator that is the same on every partition, and one that is particular to this partition."""
        if self.partition_count == 1:
            return random, random
        seed = self.broadcast("seed", int(random.integers(2**62)))
        return np.random.default_rng(seed), np.random.default_rng([seed, self.partition_index + 1])

    def finish_task(self) -> None:
        """Make the last call of a task. A partition that makes an extra call gets an error instead of blocking."""
        self.all_gather("end of the task", None)

    def map_in_order[Task, Result](self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> list[Result]:
        """Apply a `function` that makes collective calls. Threads would reorder them, so a cluster runs it serially."""
        return parallel_map(function, tasks) if self.partition_count == 1 else list(map(function, tasks))


def _sum_in_order(terms: list[Any]) -> Any:
    return sum(terms[1:], terms[0])


LOCAL_COMMUNICATOR = Communicator()


class _ThreadCommunicator(Communicator):
    """The communicator of one of several partitions in this process. They share `outboxes` and `barrier`."""

    def __init__(self, partition_index: int, outboxes: list[list[bytes]], barrier: threading.Barrier) -> None:
        self.partition_index, self.partition_count = partition_index, len(outboxes)
        self._outboxes, self._barrier = outboxes, barrier

    def exchange_messages[Payload](self, name: str, payloads: list[Payload]) -> list[tuple[str, Payload]]:
        self._outboxes[self.partition_index] = pickle_messages(name, payloads, self.partition_index)
        self._barrier.wait()
        messages = [outbox[self.partition_index] for outbox in self._outboxes]
        self._barrier.wait()
        return [pickle.loads(message) if message else (name, payloads[self.partition_index]) for message in messages]


def pickle_messages(name: str, payloads: list[Any], sender_index: int) -> list[bytes]:
    """Return the message for each partition, which is empty for the sender. The caller may then change `payloads`."""
    # An all-gather sends one object to every partition.
    distinct = {id(payload): payload for index, payload in enumerate(payloads) if index != sender_index}
    pickles = {key: pickle.dumps((name, payload), pickle.HIGHEST_PROTOCOL) for key, payload in distinct.items()}
    return [b"" if index == sender_index else pickles[id(payload)] for index, payload in enumerate(payloads)]


def run_on_threads[Result](function: Callable[[Communicator], Result], partition_count: int) -> list[Result]:
    """Return `function(communicator)` for each partition, each computed on a thread of its own."""
    outboxes, barrier = [list[bytes]()] * partition_count, threading.Barrier(partition_count)

    def run_partition(index: int) -> Result:
        communicator = _ThreadCommunicator(index, outboxes, barrier)
        try:
            result = function(communicator)
            communicator.finish_task()
        except BaseException:
            barrier.abort()
            raise
        return result

    with ThreadPoolExecutor(partition_count, "cuvee-partition") as pool:
        try:
            futures = [pool.submit(copy_context().run, run_partition, index) for index in range(partition_count)]
            errors = [error for future in futures if (error := future.exception())]
        finally:
            barrier.abort()  # After Ctrl-C, each thread stops at its next collective call.
    if errors:  # The partitions that were waiting for a failed one have only a broken barrier to report.
        raise min(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError))
    return [future.result() for future in futures]
