"""Partitions on threads, compared with one machine on the same rows, to verify the sums that they exchange."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import compute_rmse

import cuvee
from cuvee.arrays import allocate_aligned, as_codes
from cuvee.data.dataset import ITEM, USER
from cuvee.data.schema import load
from cuvee.data.shard import detach_shard, synchronize_shard
from cuvee.kernels.gibbs import CONDITIONAL_MEAN, RESIDUAL, WEIGHT
from cuvee.predictors.factorization.gibbs.distributed import DistributedFieldSampler
from cuvee.predictors.factorization.gibbs.field_sampler import FieldSampler
from cuvee.utils.collectives import run_on_threads

PARTITION_COUNT = 3


def run_on_shards(data, function):
    """Return `function(shard)` for each partition. Users keep their codes, so a shard has users without rows."""

    def run_on_shard(communicator):
        rows = data.take(data.codes[USER] % PARTITION_COUNT == communicator.partition_index)
        return function(synchronize_shard(rows, communicator))

    return run_on_threads(run_on_shard, PARTITION_COUNT)


def estimate_by_partition(predictors, queries):
    """Return estimates by queries, where each query is estimated by the predictor of its user's partition."""
    estimates = np.array([list(predictor.estimate(queries).values.values()) for predictor in predictors])
    return estimates[queries.codes[USER] % PARTITION_COUNT, :, np.arange(len(queries))].T


@pytest.fixture(scope="module")
def ratings(generated_ratings, train):
    data = load(train, users=generated_ratings.users, items=generated_ratings.items, quiet=True)[1]
    return replace(data, weight=np.random.default_rng(0).uniform(0.5, 2, len(data)).astype(np.float32))


@pytest.mark.parametrize("row_count", [5, 10_001])
def test_all_reduce_sum_equals_the_sequential_sum(row_count):
    arrays = np.random.default_rng(0).random((PARTITION_COUNT, row_count, 3))
    sums = run_on_threads(
        lambda communicator: communicator.all_reduce_sum("sum", arrays[communicator.partition_index]), PARTITION_COUNT
    )
    assert np.array_equal(sums, [arrays[0] + arrays[1] + arrays[2]] * PARTITION_COUNT)


def test_collective_calls_with_different_names_raise_an_error():
    with pytest.raises(cuvee.CuveeError, match=r"same collective calls.*'(loss|gradient)' while .*'(loss|gradient)'"):
        run_on_threads(
            lambda communicator: communicator.all_gather("loss" if communicator.partition_index else "gradient", 1),
            PARTITION_COUNT,
        )


def test_shard_has_the_statistics_of_all_partitions(ratings):
    shard = run_on_shards(ratings, lambda shard: shard)[1]
    assert len(shard) < shard.total_row_count == len(ratings)
    assert np.array_equal(detach_shard(shard).counts[ITEM], ratings.counts[ITEM])
    assert shard.mean_weight == pytest.approx(ratings.mean_weight)


@pytest.mark.parametrize("predictor", [cuvee.Baseline(), cuvee.Sittings()], ids=repr)
def test_deterministic_predictors_equal_those_of_one_machine(ratings, predictor):
    fitted = run_on_shards(ratings, lambda shard: predictor.fit(shard, 0))
    expected = list(predictor.fit(ratings, 0).estimate(ratings.queries).values.values())
    assert estimate_by_partition(fitted, ratings.queries) == pytest.approx(np.array(expected), abs=1e-4)


def test_conditional_means_of_items_equal_those_of_one_machine(ratings):
    def compute_conditional_means(data, sampler_class):
        user_vectors, item_vectors = allocate_aligned(data.sizes[USER], 16), allocate_aligned(data.sizes[ITEM], 16)
        user_vectors[:, 1:12] = np.random.default_rng(0).normal(0, 0.3, (len(user_vectors), 11))
        sampler = sampler_class(data, ITEM, [as_codes(data.codes[USER])], user_vectors, item_vectors)
        sampler.observations[:, RESIDUAL] = data.target[sampler.rows]
        sampler.observations[:, WEIGHT] = data.weight[sampler.rows]
        prior_means = np.full((len(sampler.active_codes), 12), 0.1, np.float32)
        sampler.set_prior(prior_means, np.eye(12) / 4, np.ones(12, np.float32))
        for _ in range(2):
            chunk_results = [sampler.draw_chunk(chunk, 0, CONDITIONAL_MEAN) for chunk in sampler.chunks]
            statistics = sampler.finish_draw(chunk_results, CONDITIONAL_MEAN, np.random.default_rng(0))
        return item_vectors, sampler.score_variances, sampler.squared_residuals, sampler.effects[0].values, statistics

    expected_arrays = compute_conditional_means(ratings, FieldSampler)
    assert all(np.abs(array).max() > 0.01 for array in expected_arrays)
    for arrays in run_on_shards(ratings, lambda shard: compute_conditional_means(shard, DistributedFieldSampler)):
        for actual, expected in zip(arrays, expected_arrays, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("ordinal", [False, True])
def test_partitioned_chain_differs_from_one_machine_no_more_than_another_seed(ratings, ordinal):
    predictor = cuvee.Factorization(rank=15, solver=cuvee.Gibbs(sweeps=30, history=False, ordinal=ordinal))
    first, second = (predictor.fit(ratings, seed).estimate(ratings.queries).get_main()[1] for seed in (0, 1))
    fitted = run_on_shards(ratings, lambda shard: predictor.fit(shard, 2))
    assert compute_rmse(estimate_by_partition(fitted, ratings.queries)[0], first) < 1.25 * compute_rmse(second, first)
    assert np.array_equal(fitted[0].get_vectors(ITEM)[0], fitted[2].get_vectors(ITEM)[0])


@pytest.mark.parametrize("has_features", [False, True])
def test_als_iteration_equals_that_of_one_machine(has_features):
    events = cuvee.generate_events(30_000, users=1200, items=100)
    data = load(events.rows, weight="plays", items=events.items if has_features else None, quiet=True)[1]
    assert data.counts[ITEM].max() > 512 > data.counts[ITEM][1:].min()
    solver = cuvee.ALS(confidence=2, penalty=8, feature_penalty=4, iterations=1)
    initial = cuvee.Factorization(rank=16, solver=solver).fit(data, 0)
    expected = initial.refit(data, 0).compute_scores(data.queries)
    assert compute_rmse(expected, initial.compute_scores(data.queries)) > 0.02
    fitted = run_on_shards(data, lambda shard: initial.refit(shard, 0))
    np.testing.assert_allclose(estimate_by_partition(fitted, data.queries)[0], expected, atol=1e-3)
