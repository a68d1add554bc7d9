"""The assignment of partitions to workers, and the retry of a job after a worker failure."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from itertools import chain, zip_longest
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Self

from cuvee.cluster.collectives import POLL_INTERVAL, Inbox, WorkerLostError, run_partition
from cuvee.cluster.connection import get_worker_thread_counts
from cuvee.cluster.tasks import Payload, TaskContext, run_task
from cuvee.errors import CuveeError
from cuvee.options import MAX_THREADS
from cuvee.utils.collectives import Communicator, run_on_threads
from cuvee.utils.parallel import get_requested_thread_count
from cuvee.utils.progress import log_info, quietly, record_messages

if TYPE_CHECKING:
    from distributed import Client

MAX_ATTEMPTS = 4


class WorkerPool:
    """Runs the tasks of every partition in the calling process. A handle is the value itself."""

    client: Client | None = None

    def __init__(self, partition_count: int) -> None:
        self.partition_count = partition_count

    def submit(self, partition_index: int, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return a handle of `function(*arguments)`. An argument may itself be a handle."""
        with quietly():  # Each partition would repeat the same messages.
            return function(*arguments)

    def scatter(self, value: Any, partition_index: int | None = None) -> Any:
        """Return a handle of a large argument, for the tasks of one partition or of all."""
        return value

    def gather(self, handles: list[Any]) -> list[Any]:
        """Return the values of `handles`."""
        return handles

    def wait_for_futures(self, futures: Sequence[Any]) -> None:
        """Wait until the values of the handles `futures` are computed."""

    def compute(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return the value of `function(*arguments)`, computed by the worker of the first partition."""
        return self.gather([self.submit(0, function, *arguments)])[0]

    def run_collectively(self, function: Callable[..., Any], shards: list[Any], *arguments: Any) -> list[Any]:
        """Run `function(communicator, shard, *arguments)` on every partition at once, and return handles of results."""
        with quietly():
            return run_on_threads(
                lambda communicator: function(communicator, shards[communicator.partition_index], *arguments),
                self.partition_count,
            )

    def run_and_relay_messages(self, function: Callable[..., Any], shards: list[Any], *arguments: Any) -> list[Any]:
        """Return `run_collectively`, and log each distinct message of the partitions in this process."""
        pairs = self.run_collectively(_call_and_record_messages, shards, function, *arguments)
        results, logs = (
            [self.submit(index, itemgetter(position), pair) for index, pair in enumerate(pairs)] for position in (0, 1)
        )
        # The partitions' first messages come first, then their second ones, and so on.
        for message in dict.fromkeys(filter(None, chain.from_iterable(zip_longest(*self.gather(logs))))):
            log_info(message)
        return results

    def run_job[Result](self, job: Callable[[Self], Result]) -> Result:
        """Return `job(self)`, or raise WorkerLostError if a worker fails."""
        return job(self)


class DaskWorkerPool(WorkerPool):
    """Assigns partitions to Dask workers round-robin, by default one to each. A handle is a future of a Payload."""

    client: Client

    def __init__(self, client: Client, partition_count: int | None) -> None:
        core_counts = get_worker_thread_counts(client)
        super().__init__(partition_count or len(core_counts))
        self.client = client
        self.addresses = [list(core_counts)[index % len(core_counts)] for index in range(self.partition_count)]
        partitions_per_worker = Counter(self.addresses)
        self.thread_counts = [
            min(max(core_counts[address] // partitions_per_worker[address], 1), MAX_THREADS)
            for address in self.addresses
        ]

    def submit(self, partition_index: int | None, function: Callable[..., Any], *arguments: Any) -> Any:
        """With `partition_index` None, any worker may run the task."""
        from distributed import Future

        if partition_index is None:
            thread_count, addresses = min(self.thread_counts), None
        else:
            index = partition_index % self.partition_count
            thread_count, addresses = self.thread_counts[index], [self.addresses[index]]
        # Wrapping also stops Dask from searching lists and tuples for futures, and from rebuilding them.
        values = (TaskContext.capture(get_requested_thread_count() or thread_count), function, *arguments)
        wrapped = [value if isinstance(value, Future) else Payload(value) for value in values]
        return self.client.submit(run_task, *wrapped, workers=addresses, pure=False)

    def scatter(self, value: Any, partition_index: int | None = None) -> Any:
        if partition_index is None:
            addresses = sorted(set(self.addresses))
        else:
            addresses = [self.addresses[partition_index % self.partition_count]]
        return self.client.scatter([Payload(value)], workers=addresses, broadcast=len(addresses) > 1, hash=False)[0]

    def gather(self, handles: list[Any]) -> list[Any]:
        self.wait_for_futures(handles)
        return [payload.value for payload in self.client.gather(handles)]

    def run_collectively(self, function: Callable[..., Any], shards: list[Any], *arguments: Any) -> list[Any]:
        job_id = secrets.token_hex(8)
        self.wait_for_futures(shards)
        inboxes = [
            self.client.submit(Inbox, job_id, index, actor=True, workers=[address], pure=False)
            for index, address in enumerate(self.addresses)
        ]
        self.wait_for_futures(inboxes)
        futures = [
            self.submit(index, run_partition, function, job_id, index, len(inboxes), *inboxes, shard, *arguments)
            for index, shard in enumerate(shards)
        ]
        try:
            self.wait_for_futures(futures)
        except BaseException:
            self.client.cancel(futures + inboxes, force=True)  # A blocked task ends once its inbox is freed.
            raise
        return futures

    def run_job[Result](self, job: Callable[[Self], Result]) -> Result:
        try:
            return job(self)
        except Exception as error:
            # Dask reports a dead worker through many exception types.
            if isinstance(error, WorkerLostError) or not isinstance(error, CuveeError):
                time.sleep(POLL_INTERVAL)  # The scheduler may not have noticed yet.
                self._check_workers()
            if isinstance(error, CancelledError):
                raise WorkerLostError("A worker was lost.") from error
            raise

    def wait_for_futures(self, futures: Sequence[Any]) -> None:
        """Wait for all `futures`, but raise as soon as one fails or a worker is lost: the others may be blocked."""
        from distributed import KilledWorker

        while True:
            self._check_workers()
            for future in futures:
                error = future.exception() if future.status == "error" else None
                if future.status in ("cancelled", "lost") or isinstance(error, KilledWorker):
                    raise WorkerLostError("A worker was lost, together with its results.")
                if error is not None:
                    future.result()  # This raises the error with its remote traceback.
            if not (pending := [future for future in futures if future.status != "finished"]):
                return
            with suppress(TimeoutError, CancelledError):
                pending[0].exception(timeout=POLL_INTERVAL)  # This waits without fetching the result.

    def _check_workers(self) -> None:
        if lost_addresses := set(self.addresses) - set(self.client.nthreads()):
            raise WorkerLostError(f"The worker at {min(lost_addresses)} was lost.")


def _call_and_record_messages(
    communicator: Communicator, shard: Any, function: Callable[..., Any], *arguments: Any
) -> tuple[Any, list[str]]:
    with record_messages() as messages:
        return function(communicator, shard, *arguments), messages


def retry_on_worker_failure[Result](
    job: Callable[[DaskWorkerPool], Result], client: Client, partition_count: int | None
) -> Result:
    """Run `job`, restarting it on the remaining workers after a worker failure. The partition count does not change."""
    for attempt in range(1, MAX_ATTEMPTS + 1):
        pool = DaskWorkerPool(client, partition_count)
        partition_count = pool.partition_count
        try:
            return pool.run_job(job)
        except WorkerLostError as error:
            if attempt < MAX_ATTEMPTS:
                log_info(f"{error} Restarting the job without it.")
    raise CuveeError(f"A worker failed in all {MAX_ATTEMPTS} attempts. If workers ran out of memory, add workers.")
