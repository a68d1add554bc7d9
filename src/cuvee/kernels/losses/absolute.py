"""|score − target|, which estimates the median."""

from typing import NamedTuple

from cuvee.kernels.losses import Task


class Absolute(NamedTuple):
    @property
    def task(self) -> Task:
        return "regression"

    def compute_value(self, score: float, target: float) -> float:
        return abs(score - target)

    def compute_gradient(self, score: float, target: float) -> float:
        return (score > target) - (score < target)


LOSS = Absolute()
