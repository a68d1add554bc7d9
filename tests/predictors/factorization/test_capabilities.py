"""The optional capabilities of the factorization's settings and of its fitted forms."""

from dataclasses import fields, is_dataclass, replace

import numpy as np
import pytest
from scipy.sparse import csr_array

import cuvee
from cuvee import protocols
from cuvee.arrays import as_codes, as_floats
from cuvee.data.dataset import ITEM, USER, Dataset, Features, Mode, Queries, QueryFeatures
from cuvee.data.sparse import Sparse
from cuvee.errors import SettingError

USER_COUNT, ITEM_COUNT, ROW_COUNT = 53, 41, 1500
GIBBS = cuvee.Factorization(rank=15, solver=cuvee.Gibbs(sweeps=12))
PREDICTORS = {
    "gibbs": GIBBS,
    "ordinal": cuvee.Factorization(rank=15, solver=cuvee.Gibbs(sweeps=12, ordinal=True)),
    "sgd": cuvee.Factorization(rank=16, solver=cuvee.SGD(epochs=5)),
    "als": cuvee.Factorization(rank=6, solver=cuvee.ALS(confidence=1, penalty=2, feature_penalty=1)),
    "crossed": cuvee.Crossed(factorization=GIBBS),
}


def build_data(name="gibbs"):
    """Return ratings that depend on the first of two item features only, or implicit events for ALS."""
    rng = np.random.default_rng(0)
    users, items = (as_codes(rng.integers(1, count, ROW_COUNT)) for count in (USER_COUNT, ITEM_COUNT))
    values = rng.normal(size=(ITEM_COUNT, 2))
    features = Features(matrix=Sparse.from_scipy(csr_array(values)), groups=as_codes([0, 1]), names=("signal", "noise"))
    data = Dataset(
        modes=(Mode(name="user", size=USER_COUNT), Mode(name="item", size=ITEM_COUNT, features=features)),
        codes=(users, items),
        target=as_floats(np.clip(np.round(3 + values[items, 0] + rng.normal(0, 0.5, ROW_COUNT)), 1, 5)),
        time=rng.random(ROW_COUNT) * 1e6,
    )
    return replace(data, target=np.ones_like(data.target), feedback="implicit") if name == "als" else data


def collect_arrays(value):
    if isinstance(value, np.ndarray):
        return [value]
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    elif isinstance(value, dict):
        value = list(value.values())
    return [array for child in value for array in collect_arrays(child)] if isinstance(value, list | tuple) else []


def predict(fitted, queries):
    return fitted.estimate(queries).get_main()[1]


@pytest.mark.parametrize("name", PREDICTORS)
def test_unsupported_feedback_is_rejected(name):
    with pytest.raises(SettingError, match=r"supports .* feedback"):
        PREDICTORS[name].fit(build_data("gibbs" if name == "als" else "als"), 0)


def test_only_gibbs_and_als_are_fitted_on_partitions():
    data = build_data()
    assert PREDICTORS["sgd"].adapt_to_partitions(data)[0] is None
    assert PREDICTORS["als"].adapt_to_partitions(build_data("als")) == (PREDICTORS["als"], ())
    adapted, omissions = GIBBS.adapt_to_partitions(data)
    assert (adapted.solver.history, adapted.solver.sweeps, len(omissions)) == (False, 12, 1)
    assert not isinstance(PREDICTORS["crossed"], protocols.SupportsPartitions)


@pytest.mark.parametrize("name", PREDICTORS)
def test_selected_users_keep_their_estimates_and_the_others_leave_no_parameters(name):
    data = build_data(name)
    fitted = PREDICTORS[name].fit(data, 0)
    user_codes = as_codes([0, *np.random.default_rng(1).permutation(np.arange(1, USER_COUNT))[:30]])
    selected = fitted.select_users(user_codes)
    selected.check()

    old_rows = data.take(np.isin(data.codes[USER], user_codes))
    new_codes = np.zeros(USER_COUNT, np.int32)
    new_codes[user_codes] = np.arange(len(user_codes))
    new_rows = replace(
        old_rows,
        modes=(Mode(name="user", size=len(user_codes)), data.modes[ITEM]),
        codes=(new_codes[old_rows.codes[USER]], old_rows.codes[ITEM]),
    )
    expected = predict(fitted, old_rows.queries)
    assert np.array_equal(predict(selected, new_rows.queries), expected)
    # Offsets have one more entry than there are users, and the implicit-feedback map has two more for the features.
    assert not {len(array) for array in collect_arrays(selected)} & {USER_COUNT, USER_COUNT + 1, USER_COUNT + 2}
    assert np.corrcoef(predict(selected.refit(new_rows, 1), new_rows.queries), expected)[0, 1] > 0.7


@pytest.mark.parametrize("name", ["gibbs", "sgd", "crossed"])
def test_importance_finds_the_informative_column(name):
    data = build_data()
    signal, noise = PREDICTORS[name].fit(data, 0).compute_importance(data, 0)
    assert (signal.owner, signal.name, noise.name) == ("item", "signal", "noise")
    assert signal.fraction > 0.3 and noise.fraction < 0.05


def test_vectors_reproduce_the_scores_and_query_features_go_through_the_feature_map():
    data = build_data("als")
    fitted = PREDICTORS["als"].fit(data, 0)
    (users, _), (items, _) = fitted.get_vectors(USER), fitted.get_vectors(ITEM)
    assert users.shape == (USER_COUNT, 6)
    expected = np.vecdot(users[data.codes[USER]], items[data.codes[ITEM]])
    assert predict(fitted, data.queries) == pytest.approx(expected, abs=1e-5)
    assert np.linalg.norm(fitted.get_unit_vectors(ITEM)[1:], axis=1) == pytest.approx(1, abs=1e-5)

    features = data.modes[ITEM].features
    query_features = {ITEM: QueryFeatures(features, as_codes([0, 7]))}
    vectors = fitted.compute_vectors(
        Queries(codes=(as_codes([0, 0]), as_codes([3, 0])), query_features=query_features), ITEM
    )
    feature_map = fitted.embeddings[ITEM].feature_map
    mapped = features.matrix.scipy.toarray()[7] @ feature_map.matrix + feature_map.offset
    assert vectors[:, :6] == pytest.approx(np.array([items[3], mapped[1:7]]), abs=1e-5)


@pytest.mark.parametrize("name", ["gibbs", "sgd"])
def test_compaction_keeps_the_estimates_from_features(name):
    data = build_data()
    modes = data.modes[USER], replace(data.modes[ITEM], has_ids=False)
    fitted = PREDICTORS[name].fit(replace(data, modes=modes), 0)
    compacted = fitted.compact(modes)
    compacted.check()
    queries = Queries(
        codes=(data.codes[USER], np.zeros(ROW_COUNT, np.int32)),
        query_features={ITEM: QueryFeatures(modes[ITEM].features, data.codes[ITEM])},
    )
    assert compacted.sizes == (USER_COUNT, 1)
    assert np.array_equal(predict(compacted, queries), predict(fitted, queries))
    assert len(compacted.get_kernel_factors()[0]) == 2
