"""Attribution of the variance of a factorization's scores to feature columns and contexts."""

from collections.abc import Callable, Iterator

import numpy as np

from cuvee.arrays import Codes, Floats, as_codes, as_floats
from cuvee.data.dataset import ITEM, Dataset, Mode
from cuvee.protocols import FeatureImportance

_SAMPLE_SIZE = 10_000


def sample_row_codes(data: Dataset, seed: int) -> list[Codes]:
    """Return each mode's codes for a weighted sample of the rows of `data`."""
    rng = np.random.default_rng(seed)
    rows = data.resample_by_weight(as_codes(rng.choice(len(data), min(len(data), _SAMPLE_SIZE), replace=False)))
    row_codes = [codes[rows] for codes in data.codes]
    if not data.feedback_type.has_target:
        # Implicit events are all positive, and the score must separate them from random pairs.
        row_codes[ITEM] = rng.permutation(row_codes[ITEM])
    return row_codes


def compute_variance_fractions(
    data: Dataset,
    row_codes: list[Codes],
    parameters: list[Floats],
    feature_matrices: list[Floats | None],
    score_rows: Callable[[list[Floats]], Floats],
) -> list[FeatureImportance]:
    """Return Var(score − score with a group's contribution fixed at its mean) / Var(score) for each group.

    `parameters` holds, for each mode, the bias (column 0) and the vector of each sampled row, and `score_rows` maps
    such a list to scores. `feature_matrices` holds each mode's `FeatureMap.matrix`.
    """
    scores = score_rows(parameters)
    importances = []
    for index, mode in enumerate(data.modes):
        if index > ITEM:
            owner, contributions = "context", iter([(mode.name, parameters[index])])
        else:
            owner, contributions = mode.name, _compute_contributions(mode, row_codes[index], feature_matrices[index])
        for name, contribution in contributions:
            ablated = list(parameters)
            ablated[index] = parameters[index] - as_floats(contribution - contribution.mean(axis=0))
            fraction = np.var(scores - score_rows(ablated)) / (np.var(scores) + 1e-12)
            importances.append(FeatureImportance(owner, name, float(fraction)))
    return importances


def _compute_contributions(mode: Mode, codes: Codes, matrix: Floats | None) -> Iterator[tuple[str, Floats]]:
    """Yield the name of each feature group and what it adds to the bias and the vector of each of `codes`."""
    if mode.features is None or matrix is None:
        return
    feature_rows = mode.features.matrix.scipy[codes].tocsc()
    for group, name in enumerate(mode.features.names):
        columns = np.flatnonzero(mode.features.groups == group)
        yield name, feature_rows[:, columns] @ matrix[columns]
