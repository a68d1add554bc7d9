"""The loss that is quadratic for errors below `delta` and linear above it, which bounds the gradient of outliers."""

from typing import NamedTuple

from cuvee.kernels.losses import Task


class Huber(NamedTuple):
    delta: float = 1.0
    """In standard deviations of the target."""

    @property
    def task(self) -> Task:
        return "regression"

    def compute_value(self, score: float, target: float) -> float:
        error = abs(score - target)
        return 0.5 * error**2 if error < self.delta else self.delta * (error - 0.5 * self.delta)

    def compute_gradient(self, score: float, target: float) -> float:
        return min(max(score - target, -self.delta), self.delta)


LOSS = Huber()
