"""The losses of the SGD solver. Each module defines one as `LOSS`, and the module's name is the name of the loss.

A loss is a named tuple. Numba treats each such class as a distinct type, so the SGD loop is compiled for each loss with
its gradient inlined, and can still be cached.
"""

import pkgutil
from collections.abc import Callable
from importlib import import_module
from typing import Any, Literal, Protocol

from numba.extending import overload

from cuvee.kernels.jit import inline

LOSS_NAMES = tuple(module.name for module in pkgutil.iter_modules(__path__))

type Task = Literal["regression", "probability", "margin", "order"]
"""The meaning of a score: the standardized target, the log odds of a 1, a margin whose sign separates 1 from 0, or a
value that is compared with the scores of the same user's other rows.
"""


class Loss(Protocol):
    @property
    def task(self) -> Task: ...

    def compute_value(self, score: float, target: float) -> float: ...

    def compute_gradient(self, score: float, target: float) -> float:
        """Return the derivative of `compute_value` with respect to `score`."""


def get_loss(name: str) -> Loss:
    return import_module(f"{__name__}.{name}").LOSS


def _expose_method(method: str) -> Callable[[Loss, float, float], float]:
    """Return a function that calls `method` of a loss, from Python or from a kernel."""

    def call(loss: Loss, score: float, target: float) -> float:
        return getattr(loss, method)(score, target)

    def select_implementation(loss: Any, score: Any, target: Any) -> Any:
        compiled = inline(getattr(loss.instance_class, method))
        return lambda loss, score, target: compiled(loss, score, target)

    overload(call, strict=False, jit_options={"forceinline": True})(select_implementation)
    return call


compute_loss = _expose_method("compute_value")
compute_gradient = _expose_method("compute_gradient")
