"""log(1 + exp(score)) − target · score: the log loss of a 0/1 target, with the score as log-odds."""

import math
from typing import NamedTuple

from cuvee.kernels.losses import Task


class Logistic(NamedTuple):
    @property
    def task(self) -> Task:
        return "probability"

    def compute_value(self, score: float, target: float) -> float:
        return max(score, 0.0) + math.log1p(math.exp(-abs(score))) - target * score

    def compute_gradient(self, score: float, target: float) -> float:
        return 1 / (1 + math.exp(-score)) - target


LOSS = Logistic()
