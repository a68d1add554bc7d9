"""A fitted model does not lose to its own predictors or baselines on fresh rows."""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import cuvee


def generate_separable_clicks(random):
    """Clicks that are almost determined by the clusters of the user and the item."""
    users, items = random.integers(150, size=9000), random.integers(60, size=9000)
    log_odds = np.where(users % 3 == items % 3, 7, -7) + random.normal(size=60)[items]
    return {"user": users, "item": items, "click": (random.random(9000) < expit(log_odds)).astype(int)}


def generate_zipf_clicks(random):
    """Each user repeats 12 Zipf-distributed items, and each click has two uniformly random non-clicks."""
    user_count, item_count, click_count = 120, 1500, 6000
    popularity = 1 / np.arange(1, item_count + 1)
    favorites = random.choice(item_count, (user_count, 12), p=popularity / popularity.sum())
    users = random.integers(user_count, size=click_count)
    items = [favorites[users, random.integers(12, size=click_count)], random.integers(item_count, size=2 * click_count)]
    return {"user": np.tile(users, 3), "item": np.concatenate(items), "click": np.repeat([1, 0, 0], click_count)}


def generate_prices(random):
    """Log-normal prices that depend mostly on the item."""
    users, items = np.divmod(random.choice(300 * 100, 9000, replace=False), 100)
    log_prices = 1.5 * random.normal(size=100)[items] + 0.1 * random.normal(size=300)[users]
    return {"user": users, "item": items, "rating": np.exp(3 + log_prices + 0.4 * random.normal(size=9000))}


def generate_noise(random):
    users, items = np.divmod(random.choice(300 * 100, 5000, replace=False), 100)
    return {"user": users, "item": items, "rating": random.integers(1, 6, 5000)}


@pytest.mark.parametrize("seed", [0, 2, 3])
@pytest.mark.parametrize("generate", [generate_separable_clicks, generate_zipf_clicks, generate_prices, generate_noise])
def test_the_model_is_not_significantly_worse_than_any_estimate(generate, seed):
    train, test = cuvee.split(pl.DataFrame(generate(np.random.default_rng(seed))), share=0.3, seed=seed)
    model = cuvee.fit(train, effort="quick", combiner="auto" if seed == 0 else None, seed=seed, quiet=True)
    table = model.evaluate(test, quiet=True)
    losses = table["log_loss" if "click" in train else "rmse"]
    assert table["predictor"][-1] == "local blend"
    assert (table["difference_upper"] > -0.01 * losses[-1]).all(), table
    assert losses[-1] < 1.15 * losses.min(), table


@dataclass(frozen=True)
class Memorizer:
    """Returns the training target of a pair, and noise for any other pair. It is perfect on the training rows."""

    targets: np.ndarray | None = None

    def fit(self, data, seed):
        targets = np.random.default_rng(seed).uniform(1, 5, data.sizes)
        targets[data.codes] = data.target
        return Memorizer(targets)

    def estimate(self, queries):
        return cuvee.Estimates({"memorizer": self.targets[queries.codes]})


def test_a_predictor_that_memorizes_gets_no_weight_and_fit_prints_the_comparison(train, held_out_ratings, capsys):
    model = cuvee.fit(train, predictors=[Memorizer(), cuvee.Baseline()], combiner="weighted", chunks=2)
    table = model.evaluate(held_out_ratings)
    assert abs(table.filter(predictor="memorizer")["coefficient"][0]) < 0.06
    assert table["rmse"][-1] < 1.01 * table["rmse"].min()
    line = next(line for line in capsys.readouterr().err.splitlines() if line.strip().startswith("usual"))
    assert "local blend" in line and "global blend" in line and line.count("*") == 1


class Overfitter:
    """A combiner whose weights are random functions of the signals."""

    def fit(self, problem, seed):
        return self

    def weights(self, values, signals):
        return np.sin(1000 * signals[:, :1] + np.arange(values.shape[1], dtype=np.float32))


def test_a_combiner_that_loses_is_dropped(model, held_out_ratings):
    table = model.with_combiner(Overfitter(), quiet=True).evaluate(held_out_ratings)
    assert table["rmse"][-1] < 1.01 * table["rmse"].min()
