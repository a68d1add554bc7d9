"""The contract that every built-in predictor of users and items meets, for each feedback type that it declares."""

import inspect
import io
from dataclasses import replace
from functools import cache

import numpy as np
import polars as pl
import pytest

import cuvee
from cuvee import protocols, storage
from cuvee.arrays import as_codes
from cuvee.data.dataset import ITEM, USER
from cuvee.data.feedback import ALL_FEEDBACK
from cuvee.data.schema import load
from cuvee.protocols import Eligibility, estimate_all, get_supported_feedback
from cuvee.retrieval.top_k import find_top_items

GIBBS = cuvee.Factorization(rank=3, solver=cuvee.Gibbs(sweeps=12))
PREDICTORS = {
    "Gibbs": GIBBS,
    "ordinal Gibbs": cuvee.Factorization(rank=3, solver=cuvee.Gibbs(sweeps=12, ordinal=True)),
    "SGD": cuvee.Factorization(rank=4, solver="sgd"),
    "ALS": cuvee.Factorization(rank=4, solver=cuvee.ALS(confidence=5.0, penalty=10.0, feature_penalty=32.0)),
    "Crossed": cuvee.Crossed(factorization=GIBBS),
    "GaussianProcess": cuvee.GaussianProcess(factorization=GIBBS),
    "GraphFilter": cuvee.GraphFilter(rank=8),
    "SequenceFactorization": cuvee.SequenceFactorization(rank=8),
} | {
    name: getattr(cuvee, name)()
    for name in (
        *("Baseline", "Neighbours", "Sittings", "FieldBoosting", "FieldFactorization", "Popularity", "Trending"),
        *("EASE", "RandomWalk", "CloseTogether", "UpNext", "NearbyItems", "SamePeriod", "NextItemRidge"),
        *("Repeats", "ContextPopularity"),
    )
}
CASES = [(name, feedback) for name in PREDICTORS for feedback in get_supported_feedback(PREDICTORS[name])]
UNSUPPORTED_CASES = [
    (name, feedback) for name in PREDICTORS for feedback in ALL_FEEDBACK if (name, feedback) not in CASES
]
USER_COUNT, ITEM_COUNT = 80, 40


@cache
def build_dataset(feedback):
    """Return rows in which users prefer low item IDs and their cluster. One user and one item have no rows."""
    random = np.random.default_rng(0)
    users, items = np.divmod(random.permutation(USER_COUNT * ITEM_COUNT), ITEM_COUNT)
    utility = 2 * (users % 2 == items % 2) + 0.5 - items / 12 + np.sin(users) / 2 + 0.3 * random.normal(size=len(users))
    rows = pl.DataFrame({"user": users, "item": items, "time": 1.7e9 + 601 * np.arange(len(users))})
    rows = rows.with_columns(device=pl.Series(np.where((users + (random.random(len(users)) < 0.1)) % 2, "phone", "tv")))
    rows = {
        "ratings": rows.with_columns(rating=np.rint(3 + utility).clip(1, 5)).head(1600),
        "clicks": rows.with_columns(click=(utility > 0).astype(int)).head(1600),
        "implicit": rows.filter(utility > 0.3),
    }[feedback]
    tables = {
        f"{name}s": {name: np.arange(count + 1), "noise": random.normal(size=count + 1)}
        for name, count in (("user", USER_COUNT), ("item", ITEM_COUNT))
    }
    with cuvee.quietly():
        return load(rows, context=["device"], feedback=feedback, **tables)[1]


@cache
def fit_case(name, feedback):
    """Return the predictor fitted on four fifths of the rows, those rows, and the others."""
    data = build_dataset(feedback)
    is_test = np.arange(len(data)) % 5 == 0
    train = data.take(~is_test)
    with cuvee.quietly():
        return PREDICTORS[name].fit(train, 0), train, data.take(is_test)


def build_grid(data):
    """Return a query for every pair of codes, the unknown ones included."""
    users, items = map(as_codes, np.indices(data.sizes[:2]).reshape(2, -1))
    return cuvee.Queries(codes=(users, items, users % data.sizes[2]))


def compute_columns(fitted, queries):
    estimates = estimate_all([fitted], queries)  # raises unless each column is finite and has a value for each query
    return np.hstack([estimates.values, estimates.signals]).T


def test_every_exported_predictor_is_covered():
    exported = {
        name for name, cls in vars(cuvee.api).items() if inspect.isclass(cls) and ".predictors." in cls.__module__
    }
    solvers = {"ALS", "Gibbs", "SGD"}
    other_task_types = {"LabelKernel", "LabelTrees", "LabelNeighbors", "Boosting", "LearnedKernel"}
    assert exported - solvers - other_task_types == {type(predictor).__name__ for predictor in PREDICTORS.values()}


@pytest.mark.parametrize(("name", "feedback"), UNSUPPORTED_CASES)
def test_an_undeclared_feedback_type_raises(name, feedback):
    with pytest.raises(cuvee.SettingError, match=f"supports .* but the table has {feedback} feedback"):
        PREDICTORS[name].fit(build_dataset(feedback), 0)


@pytest.mark.parametrize(("name", "feedback"), CASES)
class TestContract:
    def test_an_estimate_depends_only_on_its_query(self, name, feedback):
        fitted, train, test = fit_case(name, feedback)
        for queries in (build_grid(train), test.queries):
            columns = compute_columns(fitted, queries)
            for rows in (np.random.default_rng(0).permutation(len(queries))[:50], np.array([77]), np.array([], int)):
                actual = compute_columns(fitted, queries.take(rows))
                np.testing.assert_allclose(actual, columns[:, rows], atol=2e-3, rtol=1e-3)

    def test_the_main_estimate_is_informative_and_on_the_scale_of_the_target(self, name, feedback):
        fitted, train, test = fit_case(name, feedback)
        if name == "Repeats":  # it scores only the items that a user already has
            test = train
        estimates = fitted.estimate(test.queries).get_main()[1]
        if feedback == "implicit":
            other_items = np.random.default_rng(0).integers(1, ITEM_COUNT + 1, len(test), dtype=np.int32)
            others = replace(test.queries, codes=(test.codes[USER], other_items, test.codes[2]))
            is_compared = ~train.seen_pairs.contains(test.codes[USER], other_items)
            assert (estimates > fitted.estimate(others).get_main()[1])[is_compared].mean() > 0.6
        else:
            assert estimates.mean() == pytest.approx(test.target.mean(), abs=0.15)
            assert name == "Sittings" or np.corrcoef(estimates, test.target)[0, 1] > 0.35

    def test_saving_and_fitting_again_reproduce_the_estimates(self, name, feedback):
        fitted, train, _ = fit_case(name, feedback)
        storage.save((PREDICTORS[name], fitted), file := io.BytesIO())
        settings, loaded = storage.load(io.BytesIO(file.getvalue()))
        with cuvee.quietly():
            refitted = settings.fit(train.take(slice(None)), 0)
        for other in (loaded, refitted):
            np.testing.assert_array_equal(*(compute_columns(one, build_grid(train)) for one in (fitted, other)))

    def test_folded_in_training_rows_give_similar_estimates(self, name, feedback):
        fitted, train, test = fit_case(name, feedback)
        folded = fitted.fold_in_users(train.take(slice(None)))
        assert compute_columns(folded, build_grid(train)).shape == compute_columns(fitted, build_grid(train)).shape
        before, after = (one.estimate(test.queries).get_main()[1] for one in (fitted, folded))
        assert np.std(after - before) <= 0.5 * np.std(before) + 1e-6
        compute_columns(fitted.fold_in_users(train.take(slice(0))), test.queries)

    def test_top_items_are_eligible_and_distinct(self, name, feedback):
        fitted, train, _ = fit_case(name, feedback)
        queries = build_grid(train).take(slice(None, None, train.sizes[ITEM]))
        eligible = Eligibility(np.arange(train.sizes[ITEM]) % 4 > 0, train.get_excluded_pairs(name == "Repeats"))
        items = find_top_items(fitted, queries, 5, eligible)
        users, listed = queries.codes[USER][np.nonzero(items)[0]], items[items > 0]
        assert items.shape == (len(queries), 5) and len(listed) > 0.5 * items.size
        assert eligible.allowed[listed].all() and not eligible.seen.contains(users, listed).any()
        assert len(set(zip(users, listed, strict=True))) == len(listed)
        if isinstance(fitted, protocols.DeclaresSizes):
            assert tuple(fitted.sizes) == train.sizes[: len(fitted.sizes)]
