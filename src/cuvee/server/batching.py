"""The scheduling of calls: long ones on threads, and short ones in batches on the event loop."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import polars as pl
from anyio import CapacityLimiter, to_thread

from cuvee.data.dataset import UNKNOWN, USER
from cuvee.errors import CuveeError
from cuvee.server.calls import MethodCall, RequestError

_MAX_CONCURRENT_CALLS = 4
"""The number of long calls that a worker runs at once, which bounds its memory."""
_MAX_BATCHED_K = 50
_MAX_BATCHED_BODY_SIZE = 2048


class _PendingCall(NamedTuple):
    call: MethodCall
    user_id: str
    result: asyncio.Future[pl.DataFrame | None]
    """The caller's rows, or None if the call must run by itself."""


class RequestBatcher:
    """Merges single-user `recommend` calls that arrive together, since most of a call's cost is fixed."""

    def __init__(self) -> None:
        self._thread_limiter = CapacityLimiter(_MAX_CONCURRENT_CALLS)
        self._batches: dict[object, list[_PendingCall]] = defaultdict(list)

    async def execute(self, call: MethodCall) -> pl.DataFrame:
        """Return the result of `call`, or raise RequestError."""
        if not _is_batchable(call):
            return await to_thread.run_sync(call.execute, limiter=self._thread_limiter)
        loop = asyncio.get_running_loop()
        if not self._batches:
            loop.call_soon(self._flush_batches)  # This waits only for the requests that have already arrived.
        options = dict(call.arguments)
        (user_id,) = options.pop("users")
        pending = _PendingCall(call, str(user_id), loop.create_future())
        self._batches[call.served, repr(options)].append(pending)
        table = await pending.result
        return call.execute() if table is None else table

    def _flush_batches(self) -> None:
        batches, self._batches = self._batches, defaultdict(list)
        try:
            for batch in batches.values():
                if len(batch) > 1:
                    with suppress(CuveeError, RequestError):  # Each call then raises its own error.
                        _execute_batch(batch)
        finally:
            for batch in batches.values():
                for pending in batch:
                    _set_result(pending, None)


def _is_batchable(call: MethodCall) -> bool:
    """Return whether `call` requests one short list by ID, which takes little longer than a thread switch."""
    if call.method_name != "recommend" or call.body_size > _MAX_BATCHED_BODY_SIZE:
        return False
    arguments = call.arguments
    users = arguments.get("users")
    has_rows = any(isinstance(value, list) and value and isinstance(value[0], dict) for value in arguments.values())
    is_single_user = isinstance(users, list) and len(users) == 1
    return is_single_user and not has_rows and "history" not in arguments and vars(call.body)["k"] <= _MAX_BATCHED_K


def _execute_batch(batch: list[_PendingCall]) -> None:
    """Set the results of the calls of known users, unless a list is short, which would shift the others' rows."""
    call = batch[0].call
    k, user_ids = vars(call.body)["k"], pl.Series([pending.user_id for pending in batch])
    # An unknown ID could change the type of the user column for the whole batch.
    user_codes = [model.schema.get_vocabulary(USER).encode(user_ids) for model in call.served.recommenders]
    known = [pending for pending, code in zip(batch, np.max(user_codes, axis=0), strict=True) if code != UNKNOWN]
    if len(known) > 1:
        table = call.invoke_method(call.arguments | {"users": [pending.user_id for pending in known]})
        if table.height == k * len(known):
            for index, pending in enumerate(known):
                _set_result(pending, table.slice(k * index, k))


def _set_result(pending: _PendingCall, table: pl.DataFrame | None) -> None:
    if not pending.result.done():  # It is also done if its request was cancelled.
        pending.result.set_result(table)
