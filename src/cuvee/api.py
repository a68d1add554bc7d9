"""Everything that `cuvee.NAME` offers."""

from pathlib import Path
from typing import Any

from cuvee import storage
from cuvee.blending.combiners import (
    Auto,
    ErrorWeights,
    FeatureWeighted,
    Global,
    PairClassifier,
    RandomClusters,
    RandomTrees,
    Spectrum,
)
from cuvee.blending.held_out import HeldOut
from cuvee.data.dataset import Dataset, Queries
from cuvee.data.encoding.kernels import LinearKernel, RBFKernel
from cuvee.data.generated import generate_clicks, generate_events, generate_ratings
from cuvee.data.splits import split
from cuvee.errors import CuveeError, DataError, ModelFileError, SettingError
from cuvee.estimates import Estimates
from cuvee.files import PathLike
from cuvee.model import Model
from cuvee.model.jobs.job import Job
from cuvee.predictors.associations.ease import EASE
from cuvee.predictors.associations.together import CloseTogether, UpNext
from cuvee.predictors.associations.walk import RandomWalk
from cuvee.predictors.baseline import Baseline
from cuvee.predictors.factorization.als import ALS
from cuvee.predictors.factorization.crossed import Crossed
from cuvee.predictors.factorization.gibbs import Gibbs
from cuvee.predictors.factorization.predictor import Factorization
from cuvee.predictors.factorization.sgd import SGD
from cuvee.predictors.multitask.boosting import Boosting
from cuvee.predictors.multitask.learned import LearnedKernel
from cuvee.predictors.multitask.tagging import LabelKernel
from cuvee.predictors.neighbours import Neighbours
from cuvee.predictors.popularity import Popularity
from cuvee.predictors.sittings import Sittings
from cuvee.progress import quietly
from cuvee.recipes.fitting import fit
from cuvee.recipes.labels import fit_labels
from cuvee.recipes.ranking import fit_ranking
from cuvee.recipes.series import fit_series
from cuvee.recipes.tasks import fit_tasks
from cuvee.reporting import report
from cuvee.server import serve
from cuvee.stored import stored as storable

__all__ = [
    "ALS",
    "EASE",
    "SGD",
    "Auto",
    "Baseline",
    "Boosting",
    "CloseTogether",
    "Crossed",
    "CuveeError",
    "DataError",
    "Dataset",
    "ErrorWeights",
    "Estimates",
    "Factorization",
    "FeatureWeighted",
    "Gibbs",
    "Global",
    "HeldOut",
    "LabelKernel",
    "LearnedKernel",
    "LinearKernel",
    "Model",
    "ModelFileError",
    "Neighbours",
    "PairClassifier",
    "Popularity",
    "Queries",
    "RBFKernel",
    "RandomClusters",
    "RandomTrees",
    "RandomWalk",
    "SettingError",
    "Sittings",
    "Spectrum",
    "UpNext",
    "fit",
    "fit_labels",
    "fit_ranking",
    "fit_series",
    "fit_tasks",
    "generate_clicks",
    "generate_events",
    "generate_ratings",
    "load",
    "quietly",
    "report",
    "serve",
    "split",
    "storable",
]


def load(path: PathLike, *, client: Any = None) -> Model | Any:
    """A saved model. The file is mapped, not read, so processes that load it share its memory.

    A folder of parts, or any model with a Dask `client`, comes as a `cuvee.cluster.PartitionedModel`.
    """
    if client is not None or Path(path).expanduser().is_dir():
        from cuvee.cluster import spread

        return spread(path, client)
    model = storage.load(path)
    if not isinstance(model, Model | Job):
        raise ModelFileError(f"Cannot load {path}: it holds no model.")
    return model
