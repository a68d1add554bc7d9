"""The errors of a model's predictions: beside each of its predictors, and for each kind of user and item."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import polars as pl

from cuvee.arrays import Codes, Floats, Longs, Mask, as_codes
from cuvee.blending.blend import BlendOutput
from cuvee.blending.out_of_fold import HeldOut
from cuvee.blending.segments import COLD_ITEM, COLD_USER, SEGMENTS, WARM
from cuvee.data.dataset import ITEM, UNKNOWN, USER, Queries
from cuvee.data.io import Source
from cuvee.data.schema import find_training_rows
from cuvee.errors import DataError, NoTestRowsError
from cuvee.metrics.pointwise import compute_calibration, compute_coverage
from cuvee.metrics.significance import compute_paired_difference
from cuvee.metrics.summary import compute_metrics
from cuvee.models.recommender.state import ModelState
from cuvee.training.ensemble import apply_blend
from cuvee.training.folds.base import ValidationRows
from cuvee.training.model_selection import GLOBAL_BLEND, LOCAL_BLEND
from cuvee.training.out_of_fold import estimate_rows
from cuvee.utils.collectives import LOCAL_COMMUNICATOR, Communicator
from cuvee.utils.parallel import parallel_map
from cuvee.utils.progress import log_info

type Breakdown = Literal["user", "item", "situation", "prediction"]

ACTIVITY_LABELS = ("new", "least active", "less active", "middling", "more active", "most active")
_BREAKDOWN_TITLES: dict[str, Breakdown | None] = {
    "predictors": None,
    "by user activity": "user",
    "by item activity": "item",
    "by situation": "situation",
    "calibration": "prediction",
}


def assign_activity_quintiles(counts: Longs, codes: Codes) -> Codes:
    """Return 0 for an entity without training rows, and otherwise its quintile by row `counts`, from 1."""
    edges = np.quantile(counts[counts > 0], np.arange(1, 5) / 5, method="inverted_cdf")
    return np.where(counts[codes] == 0, 0, 1 + np.searchsorted(edges, counts[codes]))


@dataclass(frozen=True)
class PointwiseEvaluation:
    """A model's estimates for some rows with targets, from which several tables can be built."""

    model: ModelState
    table: HeldOut
    queries: Queries
    weight: Floats | None
    output: BlendOutput
    level: float
    user_counts: Longs
    """The number of training rows for each user code of `queries`."""

    @classmethod
    def from_test(
        cls,
        model: ModelState,
        test: Source,
        level: float = 0.8,
        users: Source = None,
        items: Source = None,
        communicator: Communicator = LOCAL_COMMUNICATOR,
    ) -> Self:
        """Evaluate on the rows of the table `test` that the model was not trained on."""
        observations = model.schema.encode_observations(
            test, users=users, items=items, allows_empty=communicator.partition_count > 1
        )
        is_new = ~find_training_rows(observations, model.data)
        check_new_rows(is_new, communicator)
        weight = None if observations.weight is None else observations.weight[is_new]
        queries, target = observations.queries.take(is_new), observations.target[is_new]
        return cls.from_queries(model, queries, target, weight, level).gather_rows(communicator)

    @classmethod
    def from_queries(
        cls, model: ModelState, queries: Queries, target: Floats, weight: Floats | None, level: float = 0.8
    ) -> Self:
        rows = np.arange(len(queries), dtype=np.int32)
        table = estimate_rows(
            model.predictors,
            ValidationRows(queries, target, model.scorer.assign_segments(queries), rows, rows),
            model.data.feedback,
        )
        return cls(model, table, queries, weight, apply_blend(model.blend, table), level, model.data.counts[USER])

    @classmethod
    def from_out_of_fold(cls, model: ModelState, level: float = 0.8) -> Self:
        """Evaluate on the warm out-of-fold rows. Cold-start rows are far more common there than in use."""
        table = model.ensemble.require_out_of_fold()
        is_warm = table.segments == WARM
        table = table.take(is_warm) if is_warm.any() else table
        queries = model.data.queries.take(table.rows)
        return cls(model, table, queries, None, apply_blend(model.blend, table), level, model.data.counts[USER])

    def gather_rows(self, communicator: Communicator) -> Self:
        """Return, on the first partition, the evaluation of all partitions' rows, with their users numbered in turn."""
        if communicator.partition_count == 1:
            return self
        offset = sum(communicator.all_gather("user code counts", len(self.user_counts))[: communicator.partition_index])
        users, items = self.queries.codes[:2]
        weight = np.ones(len(users), np.float32) if self.weight is None else self.weight
        arrays = as_codes(np.where(users == UNKNOWN, UNKNOWN, users + offset)), items, weight, self.user_counts
        gathered = communicator.gather("test rows", (*arrays, *self.output))
        users, items, weight, user_counts, *output = map(np.concatenate, zip(*gathered, strict=True))
        return replace(
            self,
            table=HeldOut.concatenate(communicator.gather("test estimates", self.table)),
            queries=Queries(codes=(users, items)),
            weight=weight if communicator.all_any("has test weights", self.weight is not None) else None,
            output=BlendOutput(*output),
            user_counts=user_counts,
        )

    @property
    def metric_names(self) -> list[str]:
        return list(self.compute_metrics(self.output.prediction))

    @property
    def clusters(self) -> Codes:
        """The rows whose errors are correlated: those of one user. Unknown users share a code, but not their errors."""
        users = self.queries.codes[USER] * self.model.data.modes[USER].has_ids
        return as_codes(np.where(users != UNKNOWN, users, -np.arange(len(users))))

    def build_tables(self) -> dict[str, pl.DataFrame]:
        """Return every breakdown that applies to the model, by title."""
        absent_modes = [mode.name for mode in self.model.data.modes[:2] if not mode.has_ids]
        return {title: self.build_table(by) for title, by in _BREAKDOWN_TITLES.items() if by not in absent_modes}

    def build_table(self, by: Breakdown | None = None) -> pl.DataFrame:
        """Return the metrics of each predictor or, with `by`, those of the model in each group of rows."""
        if by == "situation":
            return self._build_group_table(by, self.table.segments, SEGMENTS)
        if by in ("user", "item"):
            return self._build_group_table(
                f"{by}s", self.assign_quintiles(USER if by == "user" else ITEM), ACTIVITY_LABELS
            )
        if by == "prediction":
            return pl.DataFrame(
                compute_calibration(self.table.target, self.output.prediction, weight=self.weight)._asdict()
            )
        return self._build_predictor_table()

    def assign_quintiles(self, mode: int) -> Codes:
        is_cold = self.table.segments == (COLD_USER if mode == USER else COLD_ITEM)
        counts = self.user_counts if mode == USER else self.model.data.counts[mode]
        return np.where(is_cold, 0, assign_activity_quintiles(counts, self.queries.codes[mode]))

    def compute_metrics(self, prediction: Floats, rows: Mask | slice = slice(None)) -> dict[str, float]:
        weight = None if self.weight is None else self.weight[rows]
        return compute_metrics(self.model.data.feedback_type, self.table.target[rows], prediction[rows], weight)

    def compare_predictions(self, prediction: Floats, reference: Floats | None = None) -> dict[str, float]:
        """Return the metrics of `prediction`, and its difference from `reference`, by default the model's."""
        reference = self.output.prediction if reference is None else reference
        metric = self.model.data.feedback_type.metric
        difference = compute_paired_difference(
            self.table.target, prediction, reference, self.clusters, metric, self.weight
        )
        return self.compute_metrics(prediction) | difference._asdict()

    def _build_predictor_table(self) -> pl.DataFrame:
        """A coefficient is the estimate's global weight in the most common segment."""
        blend, table = self.model.blend, self.table
        coefficients = blend.segment_blends[np.bincount(table.segments).argmax()].coefficients
        # Each estimate is bounded as it would be if it were the model's prediction.
        estimates = blend.transform.restore_target(blend.transform.standardize_estimates(table.values)[:, :-1]).T
        rows: list[tuple[str, float | None, Floats]] = [
            *zip(blend.names, coefficients.tolist(), estimates, strict=False)
        ]
        model_index = int(coefficients.argmax())
        if self.model.ensemble.has_fitted_blend:
            rows.append((GLOBAL_BLEND, None, apply_blend(blend.with_global_weights(), table).prediction))
            rows.append((LOCAL_BLEND, None, self.output.prediction))
            model_index = len(rows) - 1
        else:  # the model clips a probability more than its estimate is clipped above
            rows[model_index] = (*rows[model_index][:2], self.output.prediction)

        def score_row(row: tuple[str, float | None, Floats]) -> dict[str, Any]:
            name, coefficient, prediction = row
            return {"predictor": name, "coefficient": coefficient, **self.compare_predictions(prediction)}

        scored = parallel_map(score_row, rows)
        scored[model_index] |= self._compute_coverage(slice(None))
        return pl.DataFrame(scored, infer_schema_length=None)

    def _build_group_table(self, column: str, groups: Codes, labels: tuple[str, ...]) -> pl.DataFrame:
        def score_group(group: int) -> dict[str, Any]:
            rows = groups == group
            metrics = self.compute_metrics(self.output.prediction, rows) | self._compute_coverage(rows)
            return {column: labels[group], "rows": np.count_nonzero(rows), **metrics}

        return pl.DataFrame([score_group(group) for group in np.unique(groups)])

    def _compute_coverage(self, rows: Mask | slice) -> dict[str, float]:
        if self.model.blend.transform.is_logistic:
            return {}
        output, table = BlendOutput(*(column[rows] for column in self.output)), self.table.take(rows)
        bounds = self.model.blend.compute_interval(output, table.values, table.segments, 0, self.level)
        return compute_coverage(table.target, *bounds, None if self.weight is None else self.weight[rows])


def check_new_rows(is_new: Mask, communicator: Communicator) -> None:
    """Raise NoTestRowsError if every test row was trained on, and report how many were."""
    row_count, new_count = communicator.all_reduce_sum("test row counts", np.array([len(is_new), is_new.sum()]))
    if not row_count:
        raise DataError("There are no rows with a target in the test table.")
    if not new_count:
        raise NoTestRowsError(
            f"All {row_count:,} test rows are training rows, so their metrics would be too good. "
            "Give other rows, or omit the test table to evaluate on held-out rows."
        )
    if new_count < row_count:
        log_info(f"Left out {row_count - new_count:,} of {row_count:,} test rows, which are training rows.")
