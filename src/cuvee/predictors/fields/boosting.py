"""Boosted trees on the target and count encodings of fields and their crosses."""

from dataclasses import replace
from typing import ClassVar, Self

import numpy as np

from cuvee.arrays import as_floats, as_longs
from cuvee.data.dataset import Dataset, Mode, Queries
from cuvee.data.feedback import EXPLICIT_FEEDBACK, FeedbackName
from cuvee.predictors.fields.inputs import TargetScale, count_validation_rows, has_times, needs_retuning, order_rows
from cuvee.predictors.fields.target_encoding import Folds, select_crosses
from cuvee.predictors.fields.tree_features import TreeFeatureEncoder
from cuvee.protocols import Estimates, check_feedback
from cuvee.stored import require, stored
from cuvee.trees.boosting import Examples, GradientBoosting
from cuvee.trees.ensemble import TreeEnsemble
from cuvee.utils.parallel import parallel_map
from cuvee.utils.validation import check_integer

_RANDOM_FOLD_COUNT, _ORDERED_FOLD_COUNT = 5, 40
_SELECTION_ROWS = 100_000
_MAX_ROWS_FOR_SMALL_TREES = 50_000
_TREES_WITHOUT_VALIDATION = 30
_MAX_TREE_COLUMNS, _SPLIT_COLUMNS = 48, 8


@stored("cuvee.field_boosting")
class FieldBoosting:
    """Boosted trees on the mean target and the row count of each field's values and of crosses of fields.

    A training row is encoded without its own fold or, if the rows have times, from earlier rows only. The trees also
    split on numeric fields and on features.

    Parameters
    ----------
    max_crosses
        The number of pairs of fields, and of triples if all fit, that are encoded.
    max_rows
        The number of rows on which the trees are trained, which are the latest if there are times. The encodings use
        all rows.
    ensemble_count
        The number of tree ensembles that are averaged. Each has its own folds.

    Raises
    ------
    SettingError
        If a setting is not an integer or is too small.
    """

    supported_feedback: ClassVar[tuple[FeedbackName, ...]] = EXPLICIT_FEEDBACK

    max_crosses: int = 40
    max_rows: int = 500_000
    ensemble_count: int = 1

    def __post_init__(self) -> None:
        check_integer("max_crosses", self.max_crosses, 0)
        check_integer("max_rows", self.max_rows)
        check_integer("ensemble_count", self.ensemble_count)

    def fit(self, data: Dataset, seed: int) -> FieldTrees:
        """Select the crosses, tabulate them, and train the trees with early stopping."""
        check_feedback(self, data)
        rng = np.random.default_rng(seed)
        crosses = select_crosses(data.take(order_rows(data, rng, _SELECTION_ROWS)), self.max_crosses)
        encoder = TreeFeatureEncoder.fit(data, crosses, TargetScale.fit(data))
        ensembles = parallel_map(lambda rng: self._fit_trees(data, encoder, rng), rng.spawn(self.ensemble_count))
        return FieldTrees(settings=self, encoder=encoder, ensembles=tuple(ensembles), tuned_row_count=len(data))

    def _fit_trees(self, data: Dataset, encoder: TreeFeatureEncoder, rng: np.random.Generator) -> TreeEnsemble:
        rows, is_ordered = order_rows(data, rng, self.max_rows), has_times(data)
        validation_count = count_validation_rows(len(rows))
        fold_count = _ORDERED_FOLD_COUNT if is_ordered else _RANDOM_FOLD_COUNT
        indptr = as_longs(np.append(0, np.linspace(validation_count, len(rows), fold_count + 1)))
        features = encoder.encode_out_of_fold(data, Folds(rows, indptr, is_ordered))

        def select_examples(span: slice) -> Examples:
            return Examples(features[span], encoder.target_scale.create_objective(data.take(rows[span])))

        validation = select_examples(slice(validation_count)) if validation_count else None
        settings = choose_tree_settings(*features.shape, has_validation=validation is not None)
        return settings.fit(select_examples(slice(validation_count, None)), validation, int(rng.integers(2**32)))


def choose_tree_settings(row_count: int, column_count: int, *, has_validation: bool) -> GradientBoosting:
    """Return small trees and steps for few rows, and larger ones for many. Encodings are redundant, so sample them."""
    is_small = row_count <= _MAX_ROWS_FOR_SMALL_TREES
    return GradientBoosting(
        max_trees=(500 if is_small else 250) if has_validation else _TREES_WITHOUT_VALIDATION,
        learning_rate=0.06 if is_small else 0.15,
        max_leaves=10 if is_small else 40,
        regularization=10,
        max_tree_columns=_MAX_TREE_COLUMNS,
        column_fraction=min(1, _SPLIT_COLUMNS * (1 if is_small else 3) / min(column_count, _MAX_TREE_COLUMNS)),
        max_stalled_trees=30 if is_small else 15,
    )


@stored("cuvee.field_trees")
class FieldTrees:
    """A fitted `FieldBoosting`."""

    settings: FieldBoosting
    encoder: TreeFeatureEncoder
    ensembles: tuple[TreeEnsemble, ...]
    tuned_row_count: int
    """The number of rows that were tabulated when the trees were trained."""

    def estimate(self, queries: Queries) -> Estimates:
        features = as_floats(self.encoder.encode(queries))
        scores = np.mean([ensemble.predict(features) for ensemble in self.ensembles], axis=0)
        return Estimates({"field trees": self.encoder.target_scale.restore(scores)})

    def refit(self, data: Dataset, seed: int) -> FieldTrees:
        """Keep the trees and tabulate `data`, unless its size, and so the scale of the counts, has changed much."""
        if needs_retuning(self.tuned_row_count, data):
            return self.settings.fit(data, seed)
        return replace(self, encoder=self.encoder.refit(data))

    def fold_in_users(self, history: Dataset) -> Self:
        return replace(self, encoder=self.encoder.fold_in_users(history))

    def compact(self, modes: tuple[Mode, ...]) -> Self:
        return replace(self, encoder=self.encoder.compact(modes))

    def check(self) -> None:
        require(self.ensembles, "FieldTrees must have an ensemble")
