"""The interface of a fold strategy, and the simulation of cold-start entities."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from cuvee.arrays import Codes, Floats, Mask
from cuvee.blending.out_of_fold import HeldOut
from cuvee.blending.target_transform import TargetTransform
from cuvee.data.dataset import ITEM, USER, Dataset, Queries
from cuvee.protocols import FittedPredictor, Predictor


class ValidationRows(NamedTuple):
    """Queries with their targets. The other fields are those of `HeldOut`."""

    queries: Queries
    target: Floats
    segments: Codes
    rows: Codes
    groups: Codes


class Fold(Protocol):
    """One validation split. It is sent to workers, so it must be picklable."""

    def select_training_rows(self, data: Dataset) -> Dataset:
        """Return the rows that the fold's predictors are fitted on."""

    def build_validation_rows(
        self, data: Dataset, train: Dataset, predictors: Sequence[FittedPredictor]
    ) -> Sequence[ValidationRows]:
        """Return the queries to ask of `predictors`, which were fitted on `train`, in one batch or several."""


class FoldStrategy(ABC):
    """How one kind of job is validated."""

    @abstractmethod
    def split(self, data: Dataset, fold_count: int, seed: int) -> Sequence[Fold]:
        """Return up to `fold_count` folds, or none if `data` has too few rows."""

    def tune(self, predictors: tuple[Predictor, ...], data: Dataset, seed: int) -> tuple[Predictor, ...]:
        """Return `predictors` with any open hyperparameters chosen, once for all folds."""
        return predictors

    def fit_transform(self, data: Dataset, table: HeldOut | None) -> TargetTransform:
        """Return the transform of the estimates, whose feedback type determines the blend's loss and metric."""
        return TargetTransform.from_targets(data)


def assign_to_folds(count: int, fraction: float, fold_count: int, random: np.random.Generator) -> NDArray[np.int8]:
    """Return a fold index, or −1, for each of `count` things. Each fold gets a random `fraction` of them."""
    count_per_fold = count * min(fraction, 1 / fold_count)
    selected = random.choice(count, min(count, math.ceil(fold_count * count_per_fold)), replace=False)
    folds = np.full(count, -1, np.int8)
    folds[selected] = np.arange(len(selected)) / count_per_fold
    return folds


def simulate_cold_start(
    data: Dataset, user_fraction: float, item_fraction: float, fold_count: int, random: np.random.Generator
) -> list[Mask]:
    """Return, for each fold, all rows of a random fraction of the users and of the items that have IDs."""
    user_folds = assign_to_folds(data.sizes[USER], user_fraction * data.modes[USER].has_ids, fold_count, random)
    item_folds = assign_to_folds(data.sizes[ITEM], item_fraction * data.modes[ITEM].has_ids, fold_count, random)
    item_folds = data.communicator.broadcast("cold-start items", item_folds)
    return [
        (user_folds == fold)[data.codes[USER]] | (item_folds == fold)[data.codes[ITEM]] for fold in range(fold_count)
    ]
