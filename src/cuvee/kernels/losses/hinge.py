"""max(0, 1 − y · score), with y = ±1 for a target of 1 or 0."""

from typing import NamedTuple

from cuvee.kernels.losses import Task


class Hinge(NamedTuple):
    @property
    def task(self) -> Task:
        return "margin"

    def compute_value(self, score: float, target: float) -> float:
        return max(0.0, 1 - (2 * target - 1) * score)

    def compute_gradient(self, score: float, target: float) -> float:
        sign = 2 * target - 1
        return -sign if sign * score < 1 else 0.0


LOSS = Hinge()
