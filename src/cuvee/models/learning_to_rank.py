"""The model that orders the items of a query."""

from typing import Any, Unpack

import numpy as np
import polars as pl

from cuvee.arrays import Codes, Floats, Mask, as_doubles
from cuvee.blending.blend import Blend
from cuvee.data.io import Source, Table, open_table
from cuvee.data.io.conversion import TableLibrary
from cuvee.data.parsing.options import ParseOptions
from cuvee.data.schema.entities import EntityEncoder, InputEncoder, build_queries, build_row_queries
from cuvee.data.vocabulary import Vocabulary
from cuvee.errors import DataError
from cuvee.metrics.ranking import compute_graded_ndcg
from cuvee.models.base import BaseModel, model_method
from cuvee.models.tables import append_columns, open_test_table, read_targets
from cuvee.options import CommonOptions
from cuvee.protocols import FittedPredictor
from cuvee.stored import require, stored
from cuvee.training.ensemble import apply_blend
from cuvee.training.folds.base import ValidationRows
from cuvee.training.folds.examples import assign_task_segments
from cuvee.training.out_of_fold import estimate_rows


@stored("cuvee.ranking_model")
class RankingModel(BaseModel):
    """The result of `cuvee.fit_ranking`."""

    description = "a model of rankings"

    queries: EntityEncoder
    items: EntityEncoder | None
    pairs: InputEncoder | None
    """The encoder of the features that belong to neither the query nor an item with an ID."""
    target: str
    parse_options: ParseOptions
    predictors: tuple[FittedPredictor, ...]
    blend: Blend | None
    """None if the first estimate is the prediction."""
    has_rows: Mask | None
    """For each query code, whether it has training rows. It selects the segment of `blend`."""
    library: TableLibrary
    """The library of the training table."""

    @model_method()
    def predict(
        self, table: Source, *, queries: Source = None, items: Source = None, **options: Unpack[CommonOptions]
    ) -> Any:
        """Score and rank the items of each query.

        Parameters
        ----------
        table
            A row for each pair of a query and an item, with the feature columns of the training table.
        queries, items
            Tables of features for IDs that the model does not know.

        Returns
        -------
        table
            The rows of `table` with `prediction`, which is higher for a better item, and `rank` within the query,
            from 1.

        Raises
        ------
        DataError
            If a column is missing or cannot be read.
        """
        rows = open_table(table)
        predictions = next(iter(self._compute_scores(rows, queries, items).values()))
        scored = pl.DataFrame({"prediction": as_doubles(predictions), "query": self._encode_query_ids(rows)[1]})
        ranks = pl.col("prediction").rank("ordinal", descending=True).over("query").cast(pl.Int64)
        return append_columns(table, rows, scored.select("prediction", rank=ranks))

    @model_method()
    def evaluate(
        self,
        test: Source,
        *,
        k: int = 10,
        queries: Source = None,
        items: Source = None,
        **options: Unpack[CommonOptions],
    ) -> pl.DataFrame:
        """Return the mean NDCG at `k` of the model, then of its predictors and the baselines.

        The parameters and errors are those of `ndcg`.
        """
        ndcg = self._compute_ndcg(test, k, queries, items).drop("query")
        return pl.DataFrame({"predictor": ndcg.columns, f"ndcg@{k}": ndcg.mean().row(0), "queries": len(ndcg)})

    @model_method()
    def ndcg(
        self,
        test: Source,
        *,
        k: int = 10,
        queries: Source = None,
        items: Source = None,
        **options: Unpack[CommonOptions],
    ) -> pl.DataFrame:
        """Measure the order of each query's items.

        Parameters
        ----------
        test
            A table like the training table.
        k
            The number of ranks that count.
        queries, items
            Tables of features for IDs that the model does not know.

        Returns
        -------
        DataFrame
            A row for each query that has a relevant item, with the NDCG of the model, its predictors and the baselines.

        Raises
        ------
        DataError
            If a relevance is negative, or none is positive.
        """
        return self._compute_ndcg(test, k, queries, items)

    def _get_library(self) -> str:
        return self.library

    def _compute_ndcg(self, test: Source, k: int, queries: Source, items: Source) -> pl.DataFrame:
        rows = open_test_table(test)
        relevance = read_targets(rows, self.target, self.parse_options)
        if (relevance < 0).any() or not (relevance > 0).any():
            raise DataError(
                f"Column {self.target!r} of {rows.name} must be at least 0 in each row and positive in some, "
                f"got values from {np.nanmin(relevance):g} to {np.nanmax(relevance):g}."
            )
        scores = self._compute_scores(rows, queries, items) | {"random order": np.zeros(len(relevance), np.float32)}
        (vocabulary, query_codes), is_judged = self._encode_query_ids(rows), ~np.isnan(relevance)
        ndcg = {
            name: compute_graded_ndcg(query_codes[is_judged], values[is_judged], relevance[is_judged], k)
            for name, values in scores.items()
        }
        table = pl.DataFrame(ndcg, nan_to_null=True)
        query_ids = vocabulary.decode(np.arange(len(table), dtype=np.int32)).rename("query")
        return table.insert_column(0, query_ids).drop_nulls()

    def _encode_query_ids(self, table: Table) -> tuple[Vocabulary, Codes]:
        """Number the queries of `table`, including those that the model does not know."""
        return Vocabulary().extend_and_encode(table[table.require_column(self.queries.column, "the query")])

    def _compute_scores(self, table: Table, query_table: Source, item_table: Source) -> dict[str, Floats]:
        """Return each estimate by name. The first is the model's prediction."""
        modes = [self.queries.encode_queries(table, query_table)]
        modes += [self.items.encode_queries(table, item_table)] if self.items else []
        modes += [build_row_queries(self.pairs(table))] if self.pairs else []
        queries, zeros = build_queries(*modes), np.zeros(table.row_count, np.int32)
        segments = zeros if self.has_rows is None else assign_task_segments(self.has_rows, queries)
        rows = ValidationRows(queries, zeros.astype(np.float32), segments, zeros, zeros)
        estimates = estimate_rows(self.predictors, rows, "ratings")
        scores = dict(zip(estimates.names, estimates.values.T, strict=True))
        if self.blend is None:
            return scores
        output = apply_blend(self.blend, estimates)
        return {"blend": output.scores if self.blend.is_listwise else output.prediction} | scores

    def check(self) -> None:
        is_valid = self.has_rows is None or self.has_rows.shape == (self.queries.ids.size,)
        require(is_valid, "RankingModel.has_rows must have an entry for each query code")

    def __repr__(self) -> str:
        return f"<cuvee model of rankings for {self.queries.ids.size - 1:,} queries>"
