"""Tables of what a model of tasks has learned about its features and tasks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from cuvee.arrays import Doubles, Floats
from cuvee.data.dataset import Features
from cuvee.data.encoding.encoder import ColumnEncoder
from cuvee.data.encoding.numeric import Numeric
from cuvee.data.encoding.tokens import Tokens
from cuvee.data.encoding.vectors import SparseVectors
from cuvee.data.schema.entities import InputEncoder
from cuvee.errors import SettingError
from cuvee.options import format_option
from cuvee.predictors.multitask.regularizers import compute_group_fractions
from cuvee.protocols import FittedPredictor, SupportsKernel
from cuvee.utils.memory import check_available_memory


class KernelTables(NamedTuple):
    """The result of `TaskModel.kernel`."""

    features: Any
    """The kernel over features, as a square table."""
    tasks: Any
    """The correlation between each two tasks' predictions, as a square table."""
    weights: Any
    """Each given kernel's, or else each column's, fraction of the norm of the learned functions."""


def build_feature_tables(
    predictors: Sequence[FittedPredictor], inputs: InputEncoder, sample: Features, max_features: int
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the kernel over the `max_features` features with the largest variance, and the groups' weights."""
    axes, kernel, task_vectors = _find_kernel_factors(predictors)
    variances = np.vecdot(axes @ kernel, axes)
    selected = np.sort(np.argsort(-variances, kind="stable")[:max_features])
    check_available_memory(16 * len(selected) ** 2, "The kernel over features", f"Lower {format_option('most')}.")
    squared_norms = np.maximum(np.vecdot(axes @ (task_vectors.T @ task_vectors), axes), 0)
    weights = pl.DataFrame({"kernel": sample.names, "weight": compute_group_fractions(squared_norms, sample.groups)})
    names, matrix = _list_feature_names(inputs).gather(selected), axes[selected] @ kernel @ axes[selected].T
    return build_square_table("feature", names, matrix), weights


def build_square_table(title: str, names: pl.Series, matrix: Doubles | Floats) -> pl.DataFrame:
    """Return `matrix` with `names` as its column names, and as a first column that is named `title`."""
    column_names = [f"{name} " if name == title else name for name in names.cast(pl.String)]
    return pl.DataFrame(matrix.astype(np.float64), column_names, orient="row").insert_column(0, names.rename(title))


def _list_feature_names(inputs: InputEncoder) -> pl.Series:
    """Return a unique name for each column of the feature matrix."""
    names = [name for encoder in inputs.encoder.column_encoders for name in _list_column_features(encoder)]
    if inputs.maps:
        names = [
            f"{kernel.name} {names[column] if kernel.landmarks is None else column}"
            for kernel in inputs.maps
            for column in (kernel.columns if kernel.landmarks is None else range(len(kernel.landmarks.rows)))
        ]
    occurrence = pl.int_range(pl.len()).over("name")
    numbered = pl.when(occurrence > 0).then(pl.format("{} ({})", "name", occurrence + 1)).otherwise("name")
    return pl.DataFrame({"name": names}).select(numbered).to_series()


def _list_column_features(encoder: ColumnEncoder) -> list[str]:
    if isinstance(encoder, Numeric):
        return [encoder.column, *(f"{encoder.column} near {knot:g}" for knot in encoder.knots)]
    codes = np.arange(1, encoder.feature_count + 1, dtype=np.int32)
    if isinstance(encoder, Tokens):
        return [f"{encoder.column}={token}" for token in encoder.vocabulary.decode(codes)]
    indices = encoder.indices.decode(codes) if isinstance(encoder, SparseVectors) else codes - 1
    return [f"{encoder.column}[{index}]" for index in indices]


def _find_kernel_factors(predictors: Sequence[FittedPredictor]) -> tuple[Floats, Doubles, Floats]:
    for predictor in predictors:
        if isinstance(predictor, SupportsKernel) and (factors := predictor.get_kernel_factors()):
            return factors
    raise SettingError("None of this model's predictors learns a kernel. Add LearnedKernel or Factorization.")
