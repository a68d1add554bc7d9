"""Feature importance, on tables with planted effects."""

import numpy as np
import polars as pl
import pytest

import cuvee

USER_COUNT, ITEM_COUNT = 400, 300


def generate_tables(feedback):
    """Return rows and fit options. `quality` is a bias, `region` and `style` interact, and `shuffled` is noise."""
    random = np.random.default_rng(0)
    region, style, quality = (
        random.choice([-1, 1], USER_COUNT),
        random.choice([-1, 1], ITEM_COUNT),
        random.normal(size=ITEM_COUNT),
    )
    users = pl.DataFrame({"user": range(USER_COUNT), "region": np.where(region > 0, "north", "south")})
    items = pl.DataFrame({"item": range(ITEM_COUNT), "quality": quality, "style": np.where(style > 0, "dry", "sweet")})
    users = users.with_columns(shuffled=pl.col("region").shuffle(1))
    items = items.with_columns(shuffled=pl.col("quality").shuffle(2))
    user, item = np.divmod(random.choice(USER_COUNT * ITEM_COUNT, 20_000, replace=False), ITEM_COUNT)
    evening = random.random(len(user)) < 0.5
    score = region[user] * style[item] + 0.7 * quality[item] + evening + 0.3 * random.normal(size=len(user))
    rows = pl.DataFrame({"user": user, "item": item, "rating": score, "evening": np.where(evening, "yes", "no")})
    rows = rows.with_columns(day=pl.Series(random.choice(["odd", "even"], len(rows))))
    if feedback == "implicit":
        return rows.filter(pl.col("rating") > 1.5).select("user", "item"), {"users": users, "items": items}
    return rows, {"users": users, "items": items, "context": ["evening", "day"]}


def compute_variance_fractions(feedback, solver):
    rows, options = generate_tables(feedback)
    model = cuvee.fit(rows, **options, predictors=[cuvee.Factorization(rank=7, solver=solver)], quiet=True)
    return {(of, feature): share for of, feature, share in model.importance().iter_rows()}


@pytest.mark.parametrize("solver", [cuvee.Gibbs(sweeps=30), "sgd"], ids=["gibbs", "sgd"])
def test_fractions_are_the_planted_variances(solver):
    fractions, total_variance = compute_variance_fractions("ratings", solver), 1 + 0.7**2 + 0.25
    expected = {("user", "region"): 1, ("item", "style"): 1, ("item", "quality"): 0.7**2, ("context", "evening"): 0.25}
    for group, variance in expected.items():
        assert fractions.pop(group) == pytest.approx(variance / total_variance, rel=0.3)
    assert len(fractions) == 3 and max(fractions.values()) < 0.01


def test_implicit_importance_finds_the_planted_columns():
    fractions = compute_variance_fractions("implicit", "als")
    assert min(fractions["user", "region"], fractions["item", "style"]) > 0.1
    assert max(fractions["user", "shuffled"], fractions["item", "shuffled"]) < 0.02


def test_evaluation_shows_features_only_where_there_are_some(model, train, held_out_ratings):
    assert model.evaluate_all(held_out_ratings)["features"].equals(model.importance())
    plain = cuvee.fit(train, predictors=[cuvee.Baseline()], quiet=True)
    assert plain.importance().is_empty() and "features" not in plain.evaluate_all(held_out_ratings)
