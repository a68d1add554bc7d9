"""The Gaussian process against a NumPy implementation."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cuvee
from cuvee.arrays import as_floats
from cuvee.data.dataset import ITEM, USER
from cuvee.predictors import gaussian_process


def compute_covariances(item_vectors, left, right):
    item_kernel = ((1 + item_vectors[left.codes[ITEM]] @ item_vectors[right.codes[ITEM]].T) / 2) ** 4
    distances = np.nan_to_num(np.abs(left.time[:, None] - right.time), nan=np.inf)
    short_term, long_term = 1 / (1 + distances / 200), 1 / (1 + distances / 200_000)
    return 0.05 + 0.04 * (short_term + long_term) + item_kernel * (0.45 + 0.14 * short_term + 0.06 * long_term)


@pytest.mark.parametrize("max_rows", [1500, 6])
def test_estimates_are_posterior_means(model, monkeypatch, max_rows):
    monkeypatch.setattr(gaussian_process, "_MAX_ROWS_PER_USER", max_rows)
    random, data = np.random.default_rng(0), model.data
    time = np.where(random.random(len(data)) < 0.1, np.nan, data.time)
    data = replace(data, time=time, weight=as_floats(random.uniform(0.5, 2, len(data))))
    fitted = cuvee.GaussianProcess(factorization=cuvee.Factorization(rank=7, solver=cuvee.Gibbs(sweeps=4))).fit(data, 0)
    for user in np.argsort(data.counts[USER])[[len(data.counts[USER]) // 2, -1]]:
        rows = np.flatnonzero(data.codes[USER] == user)
        queries, rows = data.queries.take(rows), rows[np.argsort(time[rows], kind="stable")][-max_rows:]
        training, noise = data.queries.take(rows), np.diag(0.55 * data.weight.mean() / data.weight[rows])
        residuals = data.target[rows] - fitted.biases.predict(training)
        coefficients = np.linalg.inv(compute_covariances(fitted.item_vectors, training, training) + noise) @ residuals
        expected = (
            fitted.biases.predict(queries) + compute_covariances(fitted.item_vectors, queries, training) @ coefficients
        )
        assert_allclose(fitted.estimate(queries).values["gaussian process"], expected, atol=1e-4)
