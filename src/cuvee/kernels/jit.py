"""The decorators that compile kernels."""

from collections.abc import Callable
from typing import Any

import numba

from cuvee.kernels.cache import enable_cache
from cuvee.kernels.compile_events import defer_interrupts

_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract", "reassoc", "nsz"},  # Kernels handle NaN and infinity, so "nnan" and "ninf" are omitted.
    "no_cfunc_wrapper": True,
    # Without Numba's runtime a kernel cannot allocate, and threads do not contend for reference counts.
    "_nrt": False,
}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` on first use and cache it on disk. It must be serial and allocate nothing."""
    dispatcher = numba.njit(**_OPTIONS)(function)
    if not numba.config.DISABLE_JIT:
        dispatcher.compile = defer_interrupts()(dispatcher.compile)
        enable_cache(dispatcher, function)
    return dispatcher


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` into the kernels that call it. Python code cannot call it."""
    return numba.njit(**_OPTIONS, forceinline=True, no_cpython_wrapper=True)(function)
