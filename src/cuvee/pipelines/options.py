"""The options that fit_tasks, fit_labels, fit_ranking and fit_series have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from cuvee.blending.combiners.base import Combiner
from cuvee.data.column_names import find_column
from cuvee.data.encoding.kernel_approximation import LinearKernel, parse_kernel
from cuvee.data.io import Source, Table, open_table
from cuvee.data.parsing.options import ParseOptions
from cuvee.data.schema.entities import EncodingOptions
from cuvee.errors import DataError
from cuvee.protocols import Predictor
from cuvee.training.plan import PlanOverrides

type Kernels = Sequence[LinearKernel | str] | LinearKernel | str


@dataclass(frozen=True)
class FitOptions:
    encoding: EncodingOptions
    overrides: PlanOverrides

    @classmethod
    def from_keywords(
        cls,
        kernels: Kernels,
        predictors: Sequence[Predictor] | None,
        combiner: Combiner | str | None,
        types: Mapping[str, str] | None,
        seed: int,
    ) -> Self:
        """Validate the keywords of an entry point, before any table is read."""
        kernels = [kernels] if isinstance(kernels, str | LinearKernel) else kernels
        encoding = EncodingOptions(
            types or {}, ParseOptions().with_read_options(), tuple(map(parse_kernel, kernels)), seed
        )
        return cls(encoding, PlanOverrides.from_options(predictors, combiner))

    def open_tables(self, source: Source, *feature_sources: Source) -> tuple[Table, list[Table | None]]:
        """Return the main table and the feature tables, which between them must have each column of `types`."""
        table = open_table(source)
        if not table.row_count:
            raise DataError(f"There are no rows in {table.name}.")
        feature_tables = [None if other is None else open_table(other, as_features=True) for other in feature_sources]
        for column in self.encoding.types:
            if not any(find_column(other.columns, column) for other in feature_tables if other):
                table.require_column(column, "named in types")
        return table, feature_tables
