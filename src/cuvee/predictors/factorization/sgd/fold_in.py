"""SGD on the parameters of new users, with all others frozen. No user's result depends on another user's rows."""

import numpy as np

from cuvee.arrays import Floats, as_codes
from cuvee.data.dataset import ITEM, USER, Dataset
from cuvee.data.sparse import group_rows
from cuvee.kernels.sgd import UserGroups
from cuvee.predictors.factorization.sgd.block_schedule import BlockGrid, GridShape, build_block
from cuvee.predictors.factorization.sgd.objective import LEARNING_RATE, BlockedRows, Objective
from cuvee.utils.parallel import split_by_work

_EPOCHS = 30
_ROWS_PER_BLOCK = 50_000
_HASH_MULTIPLIER = np.uint32(0x9E3779B1)


def fit_user_parameters(objective: Objective, history: Dataset, score_gradients: Floats, step_scale: float) -> None:
    """Minimize `objective` over the users' ID parameters, in place.

    `history` has standardized targets. `score_gradients` holds the gradient of each row's score with respect to its
    user's vector.
    """
    weight = np.ones(len(history), np.float32) if history.relative_weight is None else history.relative_weight
    is_pairwise = objective.loss.task == "order"
    # A pair's weight is the product of those of its rows.
    curvatures = weight ** (2 if is_pairwise else 1) * (1 + np.square(score_gradients).sum(axis=1))
    _bound_step_sizes(objective, history, curvatures, step_scale)
    rows = _build_rows(history, weight, is_pairwise)
    objective.compute_gradients(rows)  # A pairwise loss needs every row's initial score.
    for remaining in range(_EPOCHS, 0, -1):
        objective.process_blocks(rows, rows.grid.blocks, step_scale * remaining / _EPOCHS, seed=remaining)


def _bound_step_sizes(objective: Objective, history: Dataset, curvatures: Floats, step_scale: float) -> None:
    """Reduce each user's step size until step size × curvature is at most 1 in all rows, which is stable."""
    max_curvatures = np.ones(history.sizes[USER], np.float32)
    np.maximum.at(max_curvatures, history.codes[USER], curvatures)
    multipliers = np.minimum(1 / (step_scale * LEARNING_RATE * max_curvatures), 1)
    objective.mode_parameters[USER].scale_id_steps(multipliers)


def _build_rows(history: Dataset, weight: Floats, is_pairwise: bool) -> BlockedRows:
    """Return blocks of whole users, in which each user's rows are in an order that depends on their items only."""
    users, item_hashes = history.codes[USER], history.codes[ITEM].view(np.uint32) * _HASH_MULTIPLIER
    indptr, rows = group_rows(users, history.sizes[USER], as_codes(np.argsort(item_hashes, kind="stable")))
    blocks = [
        build_block(history, weight, rows[indptr[chunk.start] : indptr[chunk.stop]], keeps_scores=is_pairwise)
        for chunk in split_by_work(indptr, _ROWS_PER_BLOCK)
    ]
    user_groups = UserGroups(users, indptr, rows, history.target, weight, history.codes[ITEM]) if is_pairwise else None
    grid = BlockGrid(GridShape(len(blocks), 1, 1), blocks)
    return BlockedRows(grid, history.target, weight, np.zeros(len(history) * is_pairwise, np.float32), user_groups)
