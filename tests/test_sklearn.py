"""The scikit-learn estimators."""

import pkgutil

import numpy as np
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

import cuvee
from cuvee.sklearn import CuveeClassifier, CuveeRegressor

BASELINE = (cuvee.Baseline(),)
FACTORIZATION = (cuvee.Factorization(rank=7, solver=cuvee.Gibbs(sweeps=8)),)
FOLDS = KFold(2, shuffle=True, random_state=0)
INAPPLICABLE_CHECKS = {
    "check_sample_weight_equivalence_on_dense_data": "A weight scales a row's precision, and is not a count of rows.",
}


@pytest.fixture(scope="module")
def ratings():
    return cuvee.generate_ratings(3000, users=80, items=60)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("estimator_type", [CuveeRegressor, CuveeClassifier])
def test_estimator_checks(estimator_type):
    check_estimator(estimator_type(predictors=BASELINE), expected_failed_checks=INAPPLICABLE_CHECKS)


def test_column_names_are_checked():
    estimator = CuveeRegressor(user=False, item=False, predictors=BASELINE)
    check_dataframe_column_names_consistency("CuveeRegressor", estimator)


def test_regressor_predicts_what_cuvee_fit_predicts(ratings):
    rows, users, items = ratings
    options = {"users": users, "items": items, "predictors": FACTORIZATION}
    expected = cuvee.fit(rows, **options, seed=3, quiet=True).predict(rows)["prediction"].to_numpy()
    X = rows.drop("rating").to_pandas().set_axis(np.arange(len(rows))[::-1])
    assert clone(CuveeRegressor(**options, random_state=3)).fit(X, rows["rating"]).predict(X) == pytest.approx(expected)


def test_array_columns_have_roles_by_index(ratings):
    rows, options = ratings.rows, {"items": ratings.items, "predictors": FACTORIZATION}
    frame, swapped = rows.select("user", "item"), rows.select("item", "user").to_numpy()
    expected = CuveeRegressor(**options).fit(frame, rows["rating"]).predict(frame)
    for X, roles in [(frame.to_numpy(), {}), (swapped, {"user": 1, "item": 0})]:
        assert CuveeRegressor(**roles, **options).fit(X, rows["rating"]).predict(X) == pytest.approx(expected)
    with pytest.raises(cuvee.SettingError, match="time must be a column index from 0 to 1, got 2"):
        CuveeRegressor(time=2).fit(swapped, rows["rating"])


def test_sample_weight_shifts_the_prediction():
    X, y = [[f"user {index}", 1] for index in range(40)], np.tile([1.0, 5.0], 20)
    estimator = CuveeRegressor(predictors=BASELINE).fit(X, y, sample_weight=np.tile([1, 9], 20))
    assert estimator.predict([["unknown", 1]]) == pytest.approx([4.6], abs=0.1)


def test_pipeline_is_cross_validated(ratings):
    selector = ColumnTransformer([("ids", "passthrough", ["user", "item"])])
    pipeline = make_pipeline(selector, CuveeRegressor(effort="quick"))
    assert min(cross_val_score(pipeline, ratings.rows.to_pandas(), ratings.rows["rating"], cv=FOLDS)) > 0.15


def test_grid_search_finds_the_informative_context():
    generator = np.random.default_rng(0)
    X = pl.DataFrame(generator.integers(8, size=(600, 2)), ["user", "item"])
    X = X.with_columns(device=generator.choice(["phone", "laptop"], len(X)))
    y = np.where(generator.random(len(X)) < np.where(X["device"] == "phone", 0.9, 0.1), "yes", "no")
    estimator = CuveeClassifier(predictors=FACTORIZATION)
    search = GridSearchCV(estimator, {"context": [False, True]}, scoring="neg_log_loss", cv=FOLDS).fit(X, y)
    assert search.best_params_ == {"context": True} and list(search.classes_) == ["no", "yes"]
    assert roc_auc_score(y, search.predict_proba(X)[:, 1]) > 0.85 and np.mean(search.predict(X) == y) > 0.85


def test_module_is_an_attribute_of_the_package(monkeypatch):
    monkeypatch.delattr(cuvee, "sklearn")  # the import at the top of this file set the attribute
    assert cuvee.sklearn.CuveeRegressor is CuveeRegressor


def test_no_submodule_has_a_public_name():
    """Importing such a submodule would replace the public attribute."""
    assert {"fit", "report", "split"} <= set(dir(cuvee))
    assert not {module.name for module in pkgutil.iter_modules(cuvee.__path__)} & set(dir(cuvee))
