"""The ensemble of a model whose examples have features and no IDs: tasks, labels and series."""

from collections.abc import Iterator
from typing import Self

import numpy as np
import polars as pl

from cuvee.arrays import Codes, Doubles, Floats, Mask, as_floats
from cuvee.blending.out_of_fold import HeldOut
from cuvee.data.dataset import Dataset, Features, Queries, QueryFeatures
from cuvee.metrics.pointwise import compute_coverage
from cuvee.metrics.summary import compute_metrics
from cuvee.predictors.multitask.features import EXAMPLE, TASK
from cuvee.protocols import DeclaresSizes
from cuvee.stored import require, stored
from cuvee.training.ensemble import Ensemble, apply_blend
from cuvee.training.folds.base import FoldStrategy, ValidationRows
from cuvee.training.folds.examples import assign_task_segments
from cuvee.training.out_of_fold import estimate_rows
from cuvee.training.plan import Plan
from cuvee.training.trainer import train
from cuvee.utils.parallel import split_range

_MAX_PAIRS_PER_BATCH = 2**19


@stored("cuvee.task_ensemble")
class TaskEnsemble(Ensemble):
    has_rows: Mask
    """Whether each task has training rows."""
    row_counts: Floats | None = None
    """The number of training rows of each task, which sizes the interval of a probability."""

    @classmethod
    def fit(cls, data: Dataset, plan: Plan, fold_strategy: FoldStrategy, seed: int) -> Self:
        return cls.from_ensemble(train(data, plan, fold_strategy, seed, compact=True), data)

    @classmethod
    def from_ensemble(cls, ensemble: Ensemble, data: Dataset) -> Self:
        """Return `ensemble`, which was trained on `data`, without its out-of-fold table."""
        row_counts = as_floats(data.counts[TASK])
        return cls(predictors=ensemble.predictors, blend=ensemble.blend, has_rows=row_counts > 0, row_counts=row_counts)

    def estimate_queries(self, queries: Queries, target: Doubles | Floats | None = None) -> HeldOut:
        """Return every predictor's estimates and signals."""
        rows = np.arange(len(queries), dtype=np.int32)
        target = as_floats(np.zeros(len(queries)) if target is None else target)
        validation_rows = ValidationRows(queries, target, assign_task_segments(self.has_rows, queries), rows, rows)
        return estimate_rows(self.predictors, validation_rows, self.blend.transform.feedback)

    def predict_values(self, queries: Queries) -> Floats:
        """Return the blend's predictions."""
        return apply_blend(self.blend, self.estimate_queries(queries)).prediction if len(queries) else as_floats([])

    def predict_intervals(self, queries: Queries, level: float) -> dict[str, Doubles]:
        """Return the columns prediction, std, lower and upper."""
        table = self.estimate_queries(queries)
        output = apply_blend(self.blend, table)
        row_counts = (self.has_rows if self.row_counts is None else self.row_counts)[queries.codes[TASK]]
        lower, upper = self.blend.compute_interval(output, table.values, table.segments, row_counts, level)
        columns = {"prediction": output.prediction, "std": output.std, "lower": lower, "upper": upper}
        return {name: column.astype(np.float64) for name, column in columns.items()}

    def list_predictions(self, table: HeldOut) -> dict[str, Floats]:
        """Return each predictor's estimates by name, and last the blend's."""
        return dict(zip(table.names, table.values.T, strict=True)) | {
            "blend": apply_blend(self.blend, table).prediction
        }

    def evaluate(self, queries: Queries, target: Doubles, level: float) -> pl.DataFrame:
        """Return a row of metrics for each predictor and for the blend."""
        table, feedback_type = self.estimate_queries(queries, target), self.blend.transform.feedback_type
        rows = {
            name: {"predictor": name, **compute_metrics(feedback_type, table.target, prediction)}
            for name, prediction in self.list_predictions(table).items()
        }
        if not feedback_type.has_logistic_link:
            output = apply_blend(self.blend, table)
            bounds = self.blend.compute_interval(output, table.values, table.segments, 0, level)
            rows["blend"] |= compute_coverage(table.target, *bounds)
        return pl.DataFrame(list(rows.values()))

    def pair_with_tasks(self, examples: Features, tasks: Codes | None = None) -> Iterator[Queries]:
        """Yield, in batches of examples, a query for each example and each of `tasks` (by default, all)."""
        tasks = np.arange(1, len(self.has_rows), dtype=np.int32) if tasks is None else tasks
        for batch in split_range(len(examples.matrix) - 1, max(1, _MAX_PAIRS_PER_BATCH // len(tasks))):
            rows = np.arange(batch.start + 1, batch.stop + 1, dtype=np.int32).repeat(len(tasks))
            codes = np.tile(tasks, batch.stop - batch.start), np.zeros_like(rows)
            yield Queries(codes=codes, query_features={EXAMPLE: QueryFeatures(examples, rows)})

    def compute_task_profiles(self, examples: Features, tasks: Codes | None = None) -> Floats:
        """Return a row for each task, whose dot product with another is the correlation of their predictions."""
        predictions = np.concatenate([self.predict_values(batch) for batch in self.pair_with_tasks(examples, tasks)])
        predictions = predictions.reshape(len(examples.matrix) - 1, -1)
        predictions -= predictions.mean(axis=0)
        return as_floats((predictions / (np.linalg.norm(predictions, axis=0) + 1e-12)).T)

    def check(self) -> None:
        task_counts = {predictor.sizes[TASK] for predictor in self.predictors if isinstance(predictor, DeclaresSizes)}
        require(self.has_rows.ndim == 1 and task_counts <= {len(self.has_rows)}, "the predictors' sizes and the tasks")
        require(self.row_counts is None or self.row_counts.shape == self.has_rows.shape, "TaskEnsemble.row_counts")
