"""Generated tables and fitted models that many test files share."""

import numpy as np
import pytest
from shop_log import generate_items, generate_log

import cuvee
from cuvee.arrays import as_codes, as_floats
from cuvee.data.dataset import Dataset, Mode


def compute_rmse(left, right):
    return float(np.sqrt(np.mean(np.square(np.asarray(left, float) - np.asarray(right, float)))))


def create_dataset(*codes, target, features=(), sizes=None, **dataset_fields):
    """Return the dataset of `codes`, which count from 1. `features` maps a mode's index to its features."""
    sizes = sizes or [max(column) + 1 for column in codes]
    features_by_mode = dict(features)
    modes = tuple(
        Mode(name=name, size=int(size), features=features_by_mode.get(mode))
        for mode, (name, size) in enumerate(zip(("user", "item", "context"), sizes, strict=False))
    )
    return Dataset(modes=modes, codes=tuple(map(as_codes, codes)), target=as_floats(target), **dataset_fields)


def create_fast_predictors(sweeps=12, **gibbs):
    """Return the default kinds of rating predictor, with few sweeps."""
    factorization = cuvee.Factorization(rank=15, solver=cuvee.Gibbs(sweeps=sweeps, **gibbs))
    return [factorization, cuvee.Neighbours(), cuvee.Baseline(), cuvee.Sittings()]


@pytest.fixture(scope="session")
def generated_ratings():
    return cuvee.generate_ratings(16_000, users=300, items=200, seed=1)


@pytest.fixture(scope="session")
def train(generated_ratings):
    return cuvee.split(generated_ratings.rows, share=0.2)[0]


@pytest.fixture(scope="session")
def held_out_ratings(generated_ratings):
    return cuvee.split(generated_ratings.rows, share=0.2)[1]


@pytest.fixture(scope="session")
def model(generated_ratings, train):
    return cuvee.fit(
        train,
        users=generated_ratings.users,
        items=generated_ratings.items,
        predictors=create_fast_predictors(30),
        chunks=4,
        quiet=True,
    )


@pytest.fixture(scope="session")
def model_file(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("shared") / "model.cuvee"
    model.save(path)
    return path


@pytest.fixture(scope="session")
def shop_log():
    return generate_log()


@pytest.fixture(scope="session")
def shop_items():
    return generate_items()


@pytest.fixture(scope="session")
def shop_split(shop_log):
    """The training rows, and the latest 4% of the rows."""
    return cuvee.split(shop_log, "time", share=0.04)


@pytest.fixture(scope="session")
def shop_model(shop_split, shop_items):
    return cuvee.fit(shop_split[0], items=shop_items, effort="quick", quiet=True)


@pytest.fixture(scope="session")
def ratings_list_model(train):
    """A ratings model with the default plan, which also learns which items users choose."""
    return cuvee.fit(train, effort="quick", quiet=True)
