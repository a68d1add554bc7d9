"""What crosses the network: the options of the current call, and values whose arrays must stay aligned."""

import pickle
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, Self

from cuvee.options import ReadOptions, format_option, get_read_options, use_flag_names, use_read_options
from cuvee.utils.parallel import limit_threads
from cuvee.utils.progress import quietly


class Payload:
    """A value that is pickled as one byte string.

    Dask would send its arrays as slices of a shared buffer at arbitrary offsets, and Polars rejects unaligned arrays.
    """

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        return _unpickle_payload, (cloudpickle.dumps(self.value, pickle.HIGHEST_PROTOCOL),)


def _unpickle_payload(contents: bytes) -> Payload:
    return Payload(pickle.loads(contents))


def copy_aligned[Value](value: Value) -> Value:
    """Return a copy of `value`, which Dask itself has transferred, with all its arrays aligned."""
    return pickle.loads(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))


class TaskContext(NamedTuple):
    """The context variables of the caller that a task on a worker needs."""

    thread_count: int
    read_options: ReadOptions
    uses_flag_names: bool

    @classmethod
    def capture(cls, thread_count: int) -> Self:
        """Return the context of the current call, with a worker's `thread_count`."""
        return cls(thread_count, get_read_options(), uses_flag_names=format_option("seed") != "seed")


def run_task(context: Payload, function: Payload, *arguments: Any) -> Payload:
    """Return the result of `function(*arguments)` in the caller's `TaskContext`. Payloads are unwrapped first."""
    thread_count, read_options, uses_flag_names = context.value
    call: Callable[..., Any] = function.value
    values = [argument.value if isinstance(argument, Payload) else argument for argument in arguments]
    with (
        quietly(),
        limit_threads(thread_count),
        use_read_options(read_options),
        use_flag_names() if uses_flag_names else nullcontext(),
    ):
        return Payload(call(*values))
