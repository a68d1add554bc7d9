"""Estimators for scikit-learn's pipelines, cross-validation and parameter searches."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from cuvee.blending.combiners.base import Combiner
from cuvee.data.feedback import FeedbackName
from cuvee.data.io import Source, open_table
from cuvee.errors import DataError, SettingError
from cuvee.fitting import fit
from cuvee.options import Effort
from cuvee.protocols import Predictor

__all__ = ["CuveeClassifier", "CuveeRegressor"]

type Column = str | int | bool | None

_TARGET, _WEIGHT = "cuvee y", "cuvee sample_weight"


class _CuveeEstimator(BaseEstimator):  # type: ignore[misc]
    """The parameters of both estimators, and the conversion of `X` to a table."""

    def __init__(
        self,
        *,
        user: Column = None,
        item: Column = None,
        time: Column = None,
        context: Sequence[str | int] | bool = True,
        users: Source = None,
        items: Source = None,
        types: Mapping[str | int, str] | None = None,
        effort: Effort = "standard",
        predictors: Sequence[Predictor] | None = None,
        combiner: Combiner | str | None = None,
        chunks: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
        threads: int | None = None,
        quiet: bool = True,
    ) -> None:
        self.user = user
        self.item = item
        self.time = time
        self.context = context
        self.users = users
        self.items = items
        self.types = types
        self.effort = effort
        self.predictors = predictors
        self.combiner = combiner
        self.chunks = chunks
        self.random_state = random_state
        self.threads = threads
        self.quiet = quiet

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = tags.input_tags.string = tags.input_tags.allow_nan = True
        return tags

    def _fit_model(self, X: Any, target: NDArray[Any], sample_weight: Any, feedback: FeedbackName) -> None:
        table = self._convert_features(X, reset=True)
        check_consistent_length(table, target)
        table = table.with_columns(pl.Series(_TARGET, target))
        if sample_weight is not None:
            weights = column_or_1d(check_array(sample_weight, ensure_2d=False, input_name="sample_weight"), dtype=float)
            check_consistent_length(table, weights)
            if not weights.any():
                raise DataError("sample_weight must have a positive entry, got only zeros.")
            table = table.with_columns(pl.Series(_WEIGHT, weights))
        context = [self.context] if isinstance(self.context, str) else self.context
        self.model_ = fit(
            table,
            **{role: self._resolve_column(role, column) for role, column in self._get_roles().items()},
            target=_TARGET,
            weight=False if sample_weight is None else _WEIGHT,
            event=False,
            context=context if isinstance(context, bool) else [self._resolve_column("context", c) for c in context],
            users=self.users,
            items=self.items,
            feedback=feedback,
            types={self._resolve_column("types", column): kind for column, kind in (self.types or {}).items()},
            effort=self.effort,
            predictors=self.predictors,
            combiner=self.combiner,
            chunks=self.chunks,
            seed=self._choose_seed(),
            threads=self.threads,
            quiet=self.quiet,
        )

    def _predict_values(self, X: Any) -> NDArray[np.float64]:
        check_is_fitted(self, "model_")
        table = self._convert_features(X, reset=False)
        result = self.model_.predict(table, threads=self.threads, quiet=self.quiet)
        return np.array(result["prediction"], np.float64)

    def _convert_features(self, X: Any, reset: bool) -> pl.DataFrame:
        """Return `X` with the column names of `fit`. A data frame keeps the type of each column."""
        names = list(getattr(X, "columns", ()))
        if names and all(isinstance(name, str) for name in names):
            validate_data(self, X, reset=reset, skip_check_array=True)
            columns = open_table(X).frame.select(map(pl.selectors.by_name, names)).get_columns()
        else:
            # NumPy would turn a list that mixes strings and numbers into strings.
            rows = np.array(X, object) if isinstance(X, list) and np.asarray(X).dtype.kind == "U" else X
            array = validate_data(self, rows, reset=reset, dtype=None, ensure_all_finite="allow-nan")
            columns = [_convert_column(column) for column in array.T]
        return pl.DataFrame(dict(zip(self._get_column_names(), columns, strict=True)))

    def _get_roles(self) -> dict[str, Any]:
        """Return the user, item and time columns. Without column names, the first two are the default IDs."""
        roles = {"user": self.user, "item": self.item, "time": self.time}
        if hasattr(self, "feature_names_in_"):
            return roles
        defaults = {"user": 0, "item": 1 if self.n_features_in_ > 1 else False, "time": False}
        return {role: defaults[role] if column is None else column for role, column in roles.items()}

    def _get_column_names(self) -> list[str]:
        """Return the names in `fit`. An array's columns are named by role, so that feature tables can match them."""
        if hasattr(self, "feature_names_in_"):
            return list(self.feature_names_in_)
        roles = {column: role for role, column in self._get_roles().items() if _is_index(column)}
        return [roles.get(index, f"x{index}") for index in range(self.n_features_in_)]

    def _resolve_column(self, parameter: str, column: Any) -> Any:
        if not _is_index(column):
            return column
        if not 0 <= column < self.n_features_in_:
            raise SettingError(f"{parameter} must be a column index from 0 to {self.n_features_in_ - 1}, got {column}.")
        return self._get_column_names()[column]

    def _choose_seed(self) -> int:
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31 - 1))


class CuveeRegressor(RegressorMixin, _CuveeEstimator):  # type: ignore[misc]
    """Predicts ratings from a table of user IDs, item IDs and contexts, with `cuvee.fit`.

    As in `cuvee.fit`, a later rating replaces an earlier one with the same user, item and contexts.

    Parameters
    ----------
    user, item, time
        The name or index of the column of `X` in each role, or False for none. By default, a data frame's columns are
        found by name, and an array has the user in column 0, the item in column 1 and no time.
    context
        The names or indices of the further columns that the target depends on. Default: every other column.
    users, items, types, effort, predictors, combiner, chunks, threads, quiet
        As in `cuvee.fit`.
    random_state
        The `seed` of `cuvee.fit`, or a `RandomState` or None to draw one from.

    Attributes
    ----------
    model_
        The fitted `cuvee.Model`, for intervals, lists and saving.
    n_features_in_, feature_names_in_
        The number of columns of `X`, and their names if it has any.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True  # The score in question is for a linear function of continuous features.
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit a new model to the rows `X` and their ratings `y`, and return the estimator."""
        self._fit_model(X, _check_target(y, np.float64), sample_weight, "ratings")
        return self

    def predict(self, X: Any) -> NDArray[np.float64]:
        """Return the expected rating of each row of `X`. Its IDs may be unknown."""
        return self._predict_values(X)


class CuveeClassifier(ClassifierMixin, _CuveeEstimator):  # type: ignore[misc]
    """Predicts one of two classes, such as a click, from a table of IDs and contexts, with `cuvee.fit`.

    The parameters are those of `CuveeRegressor`.

    Attributes
    ----------
    classes_
        The two labels in sorted order. `model_` predicts the probability of the second.
    model_, n_features_in_, feature_names_in_
        As in `CuveeRegressor`.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit a new model to the rows `X` and their labels `y`, and return the estimator."""
        labels = _check_target(y, None)
        check_classification_targets(labels)
        classes, target = np.unique(labels, return_inverse=True)
        if len(classes) != 2:
            raise DataError(
                f"Only binary classification is supported. y must have 2 classes, got {len(classes)} class(es)."
            )
        self._fit_model(X, target, sample_weight, "clicks")
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Return the probability of each of `classes_` for each row of `X`."""
        probabilities = self._predict_values(X)
        return np.column_stack([1 - probabilities, probabilities])

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the more probable class of each row of `X`."""
        indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[indices]


def _is_index(column: Any) -> bool:
    return isinstance(column, Integral) and not isinstance(column, bool)


def _convert_column(values: NDArray[Any]) -> pl.Series:
    if values.dtype != object:
        return pl.Series(values)
    # pandas marks a missing value in an object array with NaN, which must not become the string "NaN".
    return pl.Series(
        [None if isinstance(value, float) and np.isnan(value) else value for value in values], strict=False
    )


def _check_target(y: Any, dtype: type | None) -> NDArray[Any]:
    if y is None:
        raise DataError("This estimator requires y to be passed, but the target y is None.")
    return column_or_1d(check_array(y, ensure_2d=False, dtype=dtype, input_name="y"), warn=True)
