"""The SGD kernel's gradients against finite differences of an objective written in plain NumPy."""

import numpy as np
import pytest
from scipy.sparse import random_array

from cuvee.data.dataset import Dataset, Features, Mode
from cuvee.data.sparse import Sparse
from cuvee.kernels import losses
from cuvee.kernels.sgd import BIAS, MAX_SAMPLED_PAIRS, sum_losses
from cuvee.predictors.factorization.sgd.block_schedule import BlockGrid, GridShape
from cuvee.predictors.factorization.sgd.objective import LEARNING_RATE, BlockedRows, Objective
from cuvee.predictors.factorization.sgd.parameters import ModeParameters
from cuvee.predictors.factorization.sgd.regularization import Penalty
from cuvee.predictors.factorization.sgd.tucker_core import LearnedCore, initialize_core

PADDED_DIM, MEAN = 8, 0.2
PAIRS = [(0, 1), (0, 2), (1, 3)]
ZERO_PENALTY = Penalty(ids=np.zeros(2), groups=np.zeros((2, 2)))
REFERENCE_LOSSES = {
    "squared": lambda s, y: (s - y) ** 2 / 2,
    "absolute": lambda s, y: abs(s - y),
    "huber": lambda s, y: np.where(abs(s - y) < 1, (s - y) ** 2 / 2, abs(s - y) - 0.5),
    "logistic": lambda s, y: np.logaddexp(0, s) - y * s,
    "hinge": lambda s, y: np.maximum(0, 1 - (2 * y - 1) * s),
    "ranking": lambda s, y: np.logaddexp(0, s) - y * s,
}


@pytest.mark.parametrize("name", losses.LOSS_NAMES)
def test_each_gradient_is_the_derivative_of_its_loss(name):
    loss, rng = losses.get_loss(name), np.random.default_rng(0)
    for score, target in zip(rng.normal(0, 2, 50).tolist(), rng.integers(2, size=50).tolist(), strict=True):
        difference = loss.compute_value(score + 1e-6, target) - loss.compute_value(score - 1e-6, target)
        assert loss.compute_gradient(score, target) == pytest.approx(difference / 2e-6, abs=1e-6)
        if name in REFERENCE_LOSSES:
            assert loss.compute_value(score, target) == pytest.approx(REFERENCE_LOSSES[name](score, target))


def build_mode(name, size, rng, has_ids):
    matrix = Sparse.from_scipy(random_array((size, 3), density=0.7, rng=rng))
    features = Features(matrix=matrix, groups=np.zeros(3, np.int32), names=("x",))
    return Mode(name=name, size=size, features=features, has_ids=has_ids)


def compute_reference_loss(name, data, weight, tables, core):
    rows = [table[codes] for table, codes in zip(tables, data.codes, strict=True)]
    score, vectors = MEAN + sum(row[:, PADDED_DIM + BIAS] for row in rows), [row[:, :PADDED_DIM] for row in rows]
    if core is None:
        score += sum((vectors[a] * vectors[b]).sum(axis=1) for a, b in PAIRS if b < len(rows))
    else:
        score += np.einsum("ijkl,ri,rj,rk,rl->r", core, *(v[:, :n] for v, n in zip(vectors, core.shape, strict=True)))
    if name != "ranking":
        return weight @ REFERENCE_LOSSES[name](score, data.target)
    target_differences, is_same_user = data.target[:, None] - data.target, data.codes[0][:, None] == data.codes[0]
    terms = (
        is_same_user * abs(target_differences) * REFERENCE_LOSSES[name](score[:, None] - score, target_differences > 0)
    )
    return weight @ (terms @ weight / is_same_user.sum(axis=1)) / 2


def assert_derivative(gradient, values, compute_loss, rng):
    for _ in range(3):
        direction, before = rng.normal(size=values.shape), values.copy()
        values += 1e-6 * direction
        above = compute_loss()
        values -= 2e-6 * direction
        below = compute_loss()
        values[:] = before
        assert (gradient * direction).sum() == pytest.approx((above - below) / 2e-6, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "tucker"), [("squared", False), ("logistic", False), ("ranking", False), ("squared", True)]
)
def test_gradients_of_ids_maps_and_core(name, tucker):
    rng, rows = np.random.default_rng(0), 5 * MAX_SAMPLED_PAIRS
    modes = (
        build_mode("user", 5, rng, has_ids=True),
        build_mode("item", 6, rng, has_ids=False),
        build_mode("location", 3, rng, has_ids=True),
        Mode(name="company", size=2),
    )
    codes = [np.arange(rows) % 5, *(rng.integers(mode.size, size=rows) for mode in modes[1:])]
    target = rng.integers(2 if name == "logistic" else 5, size=rows).astype(np.float32)
    data = Dataset(modes=modes, codes=tuple(column.astype(np.int32) for column in codes), target=target)
    weight = rng.uniform(0.5, 2, rows).astype(np.float32)
    mode_parameters = [
        ModeParameters.create_zero(mode, data.counts[m], PADDED_DIM, m < 2, has_offset=True)
        for m, mode in enumerate(modes)
    ]
    for parameters in mode_parameters:
        parameters.unfreeze_feature_map(learns_offset=True)
        for array in (parameters.ids, parameters.matrix):
            if array is not None:
                array[:, : PADDED_DIM + 1] = rng.normal(0, 0.3, (len(array), PADDED_DIM + 1))
    core = rng.normal(size=initialize_core(data, 3, rng).shape).astype(np.float32) if tucker else None
    pairs = np.array([] if tucker else PAIRS, np.int32).reshape(-1, 2)
    objective = Objective(
        losses.get_loss(name),
        MEAN,
        mode_parameters,
        pairs,
        LearnedCore(core, True) if tucker else None,
        [ZERO_PENALTY] * 4,
    )
    blocked_rows = BlockedRows.from_dataset(data, weight, objective.loss, GridShape(1, 1, 1), rng, keeps_scores=True)
    objective.compute_gradients(blocked_rows)  # The pairwise loss reads the scores of this first pass.
    [block_gradient], [block] = objective.compute_gradients(blocked_rows), blocked_rows.grid.blocks

    ids = mode_parameters[0].ids.astype(float)
    matrices = [parameters.matrix.astype(float) for parameters in mode_parameters]
    exact_core = core.astype(float) if tucker else None

    def compute_loss():
        tables = [
            parameters.design.matrix.scipy @ A[:-1] + A[-1]
            for parameters, A in zip(mode_parameters, matrices, strict=True)
        ]
        return compute_reference_loss(name, data, weight, [tables[0] + ids, *tables[1:]], exact_core)

    assert sum_losses(objective.loss, blocked_rows.scores, target, weight, blocked_rows.user_groups)[
        0
    ] == pytest.approx(compute_loss(), rel=1e-4)
    assert_derivative(block_gradient.gradients[block.table_slices[0]], ids, compute_loss, rng)
    for mode, matrix in enumerate(matrices):
        assert_derivative(block_gradient.maps[mode], matrix, compute_loss, rng)
    if tucker:
        assert_derivative(np.moveaxis(block_gradient.core, 0, -1).reshape(core.shape), exact_core, compute_loss, rng)


@pytest.mark.parametrize("has_offset", [False, True])
def test_a_small_step_follows_the_penalized_gradient(has_offset):
    rng, step_scale, rows = np.random.default_rng(1), 1e-3, 12
    codes = tuple(rng.permutation(np.arange(rows, dtype=np.int32) % size) for size in (3, 5))
    modes = (Mode(name="user", size=3), Mode(name="item", size=5))
    data = Dataset(modes=modes, codes=codes, target=rng.normal(size=rows).astype(np.float32))
    mode_parameters = [
        ModeParameters.create_zero(mode, counts, PADDED_DIM, True, has_offset)
        for mode, counts in zip(modes, data.counts, strict=True)
    ]
    for parameters in mode_parameters:
        parameters.ids[:, : PADDED_DIM + 1] = rng.normal(0, 0.2, (len(parameters.ids), PADDED_DIM + 1))
    penalty, weight = Penalty(ids=np.array([0.7, 2.0]), groups=np.zeros((2, 2))), np.full(rows, 0.2, np.float32)
    objective = Objective(
        losses.get_loss("squared"), MEAN, mode_parameters, np.array([[0, 1]], np.int32), None, [penalty] * 2
    )
    before = [parameters.ids[:, : PADDED_DIM + 1].astype(float) for parameters in mode_parameters]
    objective.run_epoch(
        BlockedRows.from_dataset(data, weight, objective.loss, GridShape(2, 2, 2), rng, keeps_scores=False),
        step_scale,
        rng,
    )

    def compute_loss():
        vectors = sum(
            np.sqrt(n) @ (ids[:, :PADDED_DIM] ** 2).sum(axis=1) for n, ids in zip(data.counts, before, strict=True)
        )
        biases = sum((ids[:, PADDED_DIM] ** 2).sum() for ids in before)
        return compute_reference_loss("squared", data, weight, before, None) + (0.7 * vectors + 2.0 * biases) / 2

    assert objective.has_ids_only != has_offset
    for parameters, ids in zip(mode_parameters, before, strict=True):
        steps = (ids - parameters.ids[:, : PADDED_DIM + 1]) / (LEARNING_RATE * step_scale)
        expected_gradients = np.empty_like(ids)
        for index in np.ndindex(ids.shape):
            ids[index] += 1e-6
            above = compute_loss()
            ids[index] -= 1e-6
            expected_gradients[index] = (above - compute_loss()) / 1e-6
        np.testing.assert_allclose(steps, expected_gradients, rtol=0.02, atol=0.005)


def test_an_epoch_has_every_row_once_and_blocks_of_a_stratum_share_no_entity():
    rng, rows = np.random.default_rng(2), 3000
    codes = tuple(rng.integers(size, size=rows, dtype=np.int32) for size in (90, 40))
    modes = (Mode(name="user", size=90), Mode(name="item", size=40))
    data = Dataset(modes=modes, codes=codes, target=rng.random(rows, np.float32))
    strata = BlockGrid.from_dataset(data, data.target, GridShape(8, 4, 4), True, rng).draw_strata(rng)
    assert sorted(np.concatenate([block.rows.source_rows for stratum in strata for block in stratum])) == list(
        range(rows)
    )
    for stratum in strata:
        for mode in (0, 1):
            mode_codes = np.concatenate([block.entities[mode] for block in stratum])
            assert len(mode_codes) == len(set(mode_codes))
        for block in stratum:
            block_codes = np.concatenate(block.entities)[block.rows.codes]
            np.testing.assert_array_equal(block_codes, np.column_stack(codes)[block.rows.source_rows])
