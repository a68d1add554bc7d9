"""Collective operations on Dask.

Each partition is one long-running task with an actor as its inbox, so messages go directly from worker to worker.
"""

import pickle
import threading
from collections import deque
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from cuvee.errors import CuveeError
from cuvee.utils.collectives import Communicator, pickle_messages

POLL_INTERVAL = 0.5
_local_inboxes: WeakValueDictionary[tuple[str, int], Inbox] = WeakValueDictionary()
"""The inboxes in this process, by job and partition. Dask frees one if its job is cancelled or its client exits."""


class WorkerLostError(CuveeError):
    """A worker failed, and its results are lost."""


class Inbox:
    """The actor that holds a partition's incoming messages."""

    def __init__(self, job_id: str, partition_index: int) -> None:
        self._messages: dict[tuple[int, int], bytes] = {}
        self._condition = threading.Condition()
        _local_inboxes[job_id, partition_index] = self

    async def put_message(self, sequence_number: int, sender_index: int, message: bytes) -> None:
        """Store `message`. As a coroutine, this needs none of the worker's threads."""
        with self._condition:
            self._messages[sequence_number, sender_index] = message
            self._condition.notify()

    def pop_message(self, sequence_number: int, sender_index: int) -> bytes | None:
        """Remove and return a message, or return None if it does not arrive within `POLL_INTERVAL`."""
        with self._condition:
            self._condition.wait_for(lambda: (sequence_number, sender_index) in self._messages, POLL_INTERVAL)
            return self._messages.pop((sequence_number, sender_index), None)


class DaskCommunicator(Communicator):
    """The communicator of one partition. `inboxes` holds the actor handles of all partitions."""

    def __init__(self, job_id: str, partition_index: int, inboxes: tuple[Any, ...]) -> None:
        self.partition_index, self.partition_count = partition_index, len(inboxes)
        self._job_id, self._inboxes = job_id, inboxes
        self._sequence_number = 0
        # A partition that has sent the messages of one call has received those of the previous call.
        self._deliveries: deque[Any] = deque(maxlen=2 * self.partition_count)

    def exchange_messages[Payload](self, name: str, payloads: list[Payload]) -> list[tuple[str, Payload]]:
        self._sequence_number += 1
        for index, message in enumerate(pickle_messages(name, payloads, self.partition_index)):
            if index != self.partition_index:
                self._send_message(index, message)
        return [
            (name, payload) if index == self.partition_index else self._receive_message(index)
            for index, payload in enumerate(payloads)
        ]

    def check_deliveries(self, *, wait: bool) -> None:
        """Raise WorkerLostError if the delivery of a recent message has failed."""
        try:
            for delivery in self._deliveries:
                if wait or delivery.done():
                    delivery.result()
        except (OSError, KeyError) as error:
            raise WorkerLostError(
                f"Partition {self.partition_index + 1} cannot reach another worker: {error!r}."
            ) from error

    def _send_message(self, receiver_index: int, message: bytes) -> None:
        try:
            delivery = self._inboxes[receiver_index].put_message(self._sequence_number, self.partition_index, message)
        except RuntimeError as error:
            raise WorkerLostError("A worker was lost.") from error
        self._deliveries.append(delivery)

    def _receive_message(self, sender_index: int) -> Any:
        while inbox := _local_inboxes.get((self._job_id, self.partition_index)):
            message = inbox.pop_message(self._sequence_number, sender_index)
            del inbox  # This reference must not keep a cancelled job's inbox alive.
            if message is not None:
                return pickle.loads(message)
            self.check_deliveries(wait=False)
        raise WorkerLostError("The job was cancelled.")


def run_partition(
    function: Callable[..., Any], job_id: str, partition_index: int, partition_count: int, *inboxes_and_arguments: Any
) -> Any:
    """Return `function(communicator, *arguments)`. The arguments follow the inbox of each partition."""
    from distributed import secede

    secede()  # Otherwise a worker with more partitions than threads would never start them all.
    communicator = DaskCommunicator(job_id, partition_index, inboxes_and_arguments[:partition_count])
    result = function(communicator, *inboxes_and_arguments[partition_count:])
    communicator.finish_task()
    communicator.check_deliveries(wait=True)
    return result
