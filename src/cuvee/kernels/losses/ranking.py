"""The logistic loss on the difference between two scores of one user. The target is 1 if the first ranks higher."""

from cuvee.kernels.losses import Task
from cuvee.kernels.losses.logistic import Logistic


class Ranking(Logistic):
    @property
    def task(self) -> Task:
        return "order"


LOSS = Ranking()
