"""(score − target)² / 2, which estimates the mean."""

from typing import NamedTuple

from cuvee.kernels.losses import Task


class Squared(NamedTuple):
    @property
    def task(self) -> Task:
        return "regression"

    def compute_value(self, score: float, target: float) -> float:
        return 0.5 * (score - target) ** 2

    def compute_gradient(self, score: float, target: float) -> float:
        return score - target


LOSS = Squared()
