"""The model of many related tasks."""

from typing import Any, ClassVar, Unpack

import numpy as np
import polars as pl

from cuvee.arrays import Codes
from cuvee.data.dataset import UNKNOWN, Features, Queries
from cuvee.data.io import Source, Table, open_table
from cuvee.data.io.conversion import TableLibrary
from cuvee.data.parsing.options import ParseOptions
from cuvee.data.schema.entities import EntityEncoder, InputEncoder, build_queries, build_row_queries
from cuvee.models.base import BaseModel, model_method
from cuvee.models.kernel_tables import KernelTables, build_feature_tables, build_square_table
from cuvee.models.tables import append_columns, open_test_table, read_targets
from cuvee.models.task_ensemble import TaskEnsemble
from cuvee.options import CommonOptions, RunOptions, format_option
from cuvee.predictors.multitask.features import TASK
from cuvee.storage.invariants import are_indices_in_range, are_parallel_vectors
from cuvee.stored import require, stored
from cuvee.utils.memory import check_available_memory
from cuvee.utils.progress import log_info

_BASIS_NAMES = ("new task", "task features", "task ID")


@stored("cuvee.task_model")
class TaskModel(BaseModel):
    """The result of `cuvee.fit_tasks`."""

    description: ClassVar[str] = "a model of tasks"

    tasks: EntityEncoder
    inputs: InputEncoder
    target: str
    parse_options: ParseOptions
    ensemble: TaskEnsemble
    sample: Features
    """Some training examples, on which tasks are compared."""
    library: TableLibrary
    """The library of the training table."""
    tasks_by_size: Codes
    """The task codes, by descending number of rows."""

    @model_method()
    def predict(
        self, table: Source, *, level: float = 0.8, tasks: Source = None, **options: Unpack[CommonOptions]
    ) -> Any:
        """Return the predictions for the examples in `table`.

        Parameters
        ----------
        table
            A row for each example, with the task column and the feature columns.
        level
            The coverage of the interval from `lower` to `upper`.
        tasks
            A feature table of tasks that are not in the model.

        Returns
        -------
        table
            The rows of `table` with the columns `prediction`, `std`, `lower`, `upper` and `basis`.

        Raises
        ------
        DataError
            If a column is missing or invalid.
        """
        rows = open_table(table)
        queries = self._encode_queries(rows, tasks)
        codes, has_features = queries.codes[TASK], queries.codes[TASK] != UNKNOWN
        if query_features := queries.query_features.get(TASK):
            has_features |= query_features.rows > 0
        basis = pl.Series(_BASIS_NAMES).gather(np.where(self.ensemble.has_rows[codes], 2, has_features))
        results = pl.DataFrame(self.ensemble.predict_intervals(queries, level)).with_columns(basis=basis)
        return append_columns(table, rows, results)

    @model_method()
    def evaluate(
        self, test: Source, *, level: float = 0.8, tasks: Source = None, **options: Unpack[CommonOptions]
    ) -> Any:
        """Return the metrics of each predictor, of the baselines and of the blend.

        Parameters
        ----------
        test
            Examples with their targets. Rows without a target are skipped.
        level
            The nominal coverage of the intervals that are evaluated.
        tasks
            A feature table of tasks that are not in the model.

        Returns
        -------
        table
            A row for each predictor, and last one for the blend.

        Raises
        ------
        DataError
            If a column is missing or invalid, or no row has a target.
        """
        rows = open_test_table(test)
        target = read_targets(rows, self.target, self.parse_options)
        has_target = ~np.isnan(target)
        return self.ensemble.evaluate(self._encode_queries(rows, tasks).take(has_target), target[has_target], level)

    @model_method()
    def kernel(self, most: int = 500, **options: Unpack[RunOptions]) -> KernelTables:
        """Return the learned kernel over features, the similarity of the tasks, and the weight of each column.

        Parameters
        ----------
        most
            The maximum number of features, by variance in the kernel, and of tasks, by number of rows.

        Returns
        -------
        KernelTables
            A named tuple of the tables `features`, `tasks` and `weights`.

        Raises
        ------
        SettingError
            If none of the model's predictors learns a kernel.
        """
        features, weights = build_feature_tables(self.ensemble.predictors, self.inputs, self.sample, most)
        codes = np.sort(self.tasks_by_size[:most])
        if len(codes) < len(self.tasks_by_size):
            log_info(f"Of {len(self.tasks_by_size):,} tasks, the {most:,} with the most rows are compared.")
        check_available_memory(40 * len(codes) ** 2, "The similarity of the tasks", f"Lower {format_option('most')}.")
        profiles = self.ensemble.compute_task_profiles(self.sample, codes)
        similarities = build_square_table("task", self.tasks.ids.decode(codes), profiles @ profiles.T)
        return KernelTables(features, similarities, weights)

    def _encode_queries(self, table: Table, task_features: Source) -> Queries:
        return build_queries(self.tasks.encode_queries(table, task_features), build_row_queries(self.inputs(table)))

    def _get_library(self) -> str:
        return self.library

    def __repr__(self) -> str:
        return f"<cuvee model of {self.tasks.ids.size - 1:,} tasks: {self.inputs.encoder}>"

    def check(self) -> None:
        code_count = self.tasks.ids.size
        require(code_count == len(self.ensemble.has_rows), "TaskModel.tasks must have an ID for each task")
        require(
            are_parallel_vectors(self.tasks_by_size) and are_indices_in_range(self.tasks_by_size, code_count),
            f"TaskModel.tasks_by_size must index {code_count} codes",
        )
