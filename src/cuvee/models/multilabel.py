"""The model of documents and their labels."""

from collections.abc import Callable, Sequence
from dataclasses import field, replace
from typing import Any, ClassVar, Unpack

import numpy as np
import polars as pl

from cuvee.arrays import Floats, Mask, as_codes
from cuvee.data.column_names import ID_COLUMN_PATTERN, find_column
from cuvee.data.dataset import Features
from cuvee.data.io import Source, Table, open_table
from cuvee.data.io.conversion import TableLibrary, convert_to_input_type
from cuvee.data.io.list_columns import split_into_lists
from cuvee.data.schema.entities import InputEncoder
from cuvee.data.sparse import build_indptr
from cuvee.errors import DataError, SettingError
from cuvee.models.base import BaseModel, model_method
from cuvee.models.evaluation.labels import evaluate_labels
from cuvee.models.label_set import LabelSet
from cuvee.models.tables import append_columns, open_test_table
from cuvee.models.task_ensemble import TaskEnsemble
from cuvee.models.weighted_tokens import merge_value_columns
from cuvee.options import CommonOptions, RunOptions, format_option
from cuvee.predictors.multilabel.candidates import (
    DEFAULT_TOP_COUNT,
    CandidateSource,
    build_pair_queries,
    list_pairs,
    rank_within_rows,
)
from cuvee.predictors.multilabel.correlations import find_correlated_labels
from cuvee.predictors.multilabel.decoders import LabelScores, StructuredDecoder, ThresholdDecoder
from cuvee.predictors.multilabel.normalization import DocumentNormalizer
from cuvee.stored import require, stored
from cuvee.utils.formatting import format_names
from cuvee.utils.memory import check_available_memory
from cuvee.utils.parallel import parallel_map


@stored("cuvee.label_model")
class LabelModel(BaseModel):
    """The result of `cuvee.fit_labels`. With several label sets, each result table has a column `set`."""

    description: ClassVar[str] = "a model of labels"

    sets: tuple[LabelSet, ...]
    inputs: InputEncoder
    ensemble: TaskEnsemble
    sample: Features
    """Some training documents, on which labels are compared."""
    decoders: tuple[ThresholdDecoder | StructuredDecoder, ...]
    """One for each label set."""
    fallback_probabilities: tuple[Floats, ...]
    """For each set: the probability of each label in a document for which it is not a candidate."""
    library: TableLibrary
    """The library of the training table."""
    normalizer: DocumentNormalizer | None = None
    value_columns: dict[str, str] = field(default_factory=dict)
    """For each column of weighted tokens, the column of their values."""

    @model_method()
    def top_labels(self, table: Source, k: int = DEFAULT_TOP_COUNT, **options: Unpack[CommonOptions]) -> Any:
        """Return each document's most probable labels in each label set.

        Parameters
        ----------
        table
            Documents, with the feature columns of the training table.
        k
            The number of labels for each document and set.

        Returns
        -------
        table
            The columns `row` (from 0), any ID columns of `table`, `label`, `rank` and `score` (the probability).

        Raises
        ------
        DataError
            If a feature column is missing or invalid.
        """
        documents = self._open_documents(table)
        features = self._encode_documents(documents)

        def select_top(scores: LabelScores) -> Mask:
            return rank_within_rows(scores.rows, scores.probabilities) < k

        scores = [self._score_candidates(features, index, k, select_top) for index in range(len(self.sets))]
        return convert_to_input_type(_insert_id_columns(self._build_ranking(scores), documents), table)

    @model_method()
    def predict_label_sets(self, table: Source, **options: Unpack[CommonOptions]) -> Any:
        """Return each document's predicted set of labels.

        With `structured_loss` it is the set with the highest score under the label dependencies. Otherwise it has
        the labels whose probability reaches a threshold that was chosen on validation documents.

        Parameters
        ----------
        table
            Documents, with the feature columns of the training table.

        Returns
        -------
        table
            The columns `row` (from 0), any ID columns of `table`, and `labels`: a list, most probable first.

        Raises
        ------
        DataError
            If a feature column is missing or invalid.
        """
        documents = self._open_documents(table)
        features, frames = self._encode_documents(documents), []
        for index, (label_set, decoder) in enumerate(zip(self.sets, self.decoders, strict=True)):
            rows, labels, probabilities = self._score_candidates(
                features, index, DEFAULT_TOP_COUNT, decoder.select_labels
            )
            names = label_set.decode_labels(labels[np.lexsort((-probabilities, rows))])
            lists = split_into_lists(names, np.bincount(rows, minlength=documents.row_count)).fill_null([])
            frames.append(pl.DataFrame({"row": np.arange(documents.row_count), "labels": lists}))
        return convert_to_input_type(_insert_id_columns(self._concatenate_sets(frames), documents), table)

    @model_method()
    def predict(self, table: Source, **options: Unpack[CommonOptions]) -> Any:
        """Return the documents with the probability of every label.

        Parameters
        ----------
        table
            Documents, with the feature columns of the training table.

        Returns
        -------
        table
            The rows of `table` with a column for each label, such as `p(jazz)`, or `p(set: jazz)` with several sets.

        Raises
        ------
        CuveeError
            If a feature column is missing or invalid, or if the result would not fit in memory.
        """
        documents, labels = self._open_documents(table), self._list_labels()
        byte_count = 24 * documents.row_count * len(labels)
        check_available_memory(byte_count, "A probability for every label", "Use top_labels or predict_label_sets.")
        features, blocks = self._encode_documents(documents), []
        for index, fallback in enumerate(self.fallback_probabilities):
            scores = self._score_candidates(features, index, DEFAULT_TOP_COUNT)
            blocks.append(np.tile(fallback, (documents.row_count, 1)))
            blocks[-1][scores.rows, scores.labels] = scores.probabilities
        names = [f"p({': '.join(map(str, row))})" for row in labels.iter_rows()]
        return append_columns(table, documents, pl.DataFrame(np.hstack(blocks), names, orient="row"))

    @model_method()
    def evaluate(
        self, test: Source, *, k: int = DEFAULT_TOP_COUNT, set: str | None = None, **options: Unpack[CommonOptions]
    ) -> Any:
        """Return the metrics of each predictor, of the baseline and of the blend, over the known labels.

        Parameters
        ----------
        test
            Documents with their labels.
        k
            The cutoff of the second precision.
        set
            The label set that `test` holds. Default: each set whose column it has.

        Returns
        -------
        table
            The columns `predictor`, `precision@1`, `precision@k` and `log_loss`.

        Raises
        ------
        SettingError
            If `set` is unknown, or is needed because several sets have the same column.
        DataError
            If no test row has any of the model's labels.
        """
        table = open_test_table(test)
        named = [index for index, label_set in enumerate(self.sets) if set in (None, label_set.name)]
        indices = [index for index in named if find_column(table.columns, self.sets[index].column)] or named[:1]
        if not indices or len({self.sets[index].column for index in indices}) < len(indices):
            names = format_names(label_set.name for label_set in self.sets)
            raise SettingError(
                f"{format_option('set')} must name the label set of the test rows ({names}), got {set!r}."
            )
        features, results = self._encode_documents(table), []
        for index in indices:
            label_set = self.sets[index]
            if not (labels := label_set.read_matrix(table)).present.nnz:
                raise DataError(f"No test row has any of the model's labels in column {label_set.column!r}.")
            source, fallback = self._get_candidate_source(index, k), self.fallback_probabilities[index]
            rows = evaluate_labels(self.ensemble, source, features, labels, fallback)
            results += [{"set": label_set.name, **row} for row in rows] if len(self.sets) > 1 else rows
        return pl.DataFrame(results)

    @model_method()
    def correspondences(self, k: int = 3, **options: Unpack[RunOptions]) -> Any:
        """Return for each label the labels whose probabilities are most correlated with its own.

        Parameters
        ----------
        k
            The number of labels from each other set or, with one set, from that set.

        Returns
        -------
        table
            The columns `label`, `other_label`, `rank` and `score` (the correlation).
        """
        scores = [self._score_candidates(self.sample, index, DEFAULT_TOP_COUNT) for index in range(len(self.sets))]
        label_counts = [label_set.label_count for label_set in self.sets]
        ranking = self._build_ranking(find_correlated_labels(scores, label_counts, len(self.sample.matrix) - 1, k))
        others = ranking.drop("row").rename({"set": "other_set", "label": "other_label"}, strict=False)
        pairs = self._list_labels()[ranking["row"]].hstack(others)
        return pairs.filter(pl.col("set") != pl.col("other_set")) if len(self.sets) > 1 else pairs

    def _open_documents(self, source: Source) -> Table:
        """Return the table. An unnamed matrix or column stands for the model's only feature column."""
        if hasattr(source, "tocoo") or isinstance(source, np.ndarray):
            source = {"features": source}
        table, expected = open_table(source, as_features=True), self.inputs.encoder.columns
        is_missing = len(expected) == 1 and not find_column(table.columns, *expected)
        if is_missing and (unnamed := find_column(table.columns, "features", "column_1")):
            return replace(table, rows=table.frame.rename({unnamed: expected[0]}))
        return table

    def _encode_documents(self, table: Table) -> Features:
        features = self.inputs(merge_value_columns(table, self.value_columns))
        return self.normalizer.normalize_features(features) if self.normalizer else features

    def _get_candidate_source(self, set_index: int, count: int) -> CandidateSource:
        set_indptr = (1 + build_indptr(np.array([label_set.label_count for label_set in self.sets]))).tolist()
        codes = slice(set_indptr[set_index], set_indptr[set_index + 1])
        return CandidateSource.from_predictors(self.ensemble.predictors, set_index, codes, count)

    def _score_candidates(
        self, features: Features, set_index: int, count: int, select: Callable[[LabelScores], Mask] | None = None
    ) -> LabelScores:
        """Return the blend's probabilities of the candidates. Each batch keeps only those that `select` chooses."""
        source = self._get_candidate_source(set_index, count)

        def score_batch(batch: slice) -> LabelScores:
            rows, labels = list_pairs(source.find_candidates(features.matrix.scipy[batch.start + 1 : batch.stop + 1]))
            rows = as_codes(rows + batch.start)
            queries = build_pair_queries(features, as_codes(rows + 1), as_codes(labels + source.codes.start))
            scores = LabelScores(rows, labels, self.ensemble.predict_values(queries))
            return scores.take(select(scores)) if select and len(rows) else scores

        return LabelScores.concatenate(parallel_map(score_batch, source.split_documents(len(features.matrix) - 1)))

    def _build_ranking(self, scores_by_set: Sequence[LabelScores]) -> pl.DataFrame:
        """Return the columns row, set, label, rank and score, sorted by row, set and rank."""
        frames = []
        for label_set, (rows, labels, scores) in zip(self.sets, scores_by_set, strict=True):
            columns = {"row": rows.astype(np.int64), "label": label_set.decode_labels(labels)}
            ranks = 1 + rank_within_rows(rows, scores)
            frames.append(pl.DataFrame(columns | {"rank": ranks, "score": scores.astype(np.float64)}).sort("rank"))
        return self._concatenate_sets(frames)

    def _concatenate_sets(self, frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
        """Return one table of each set's rows, stably sorted by `row`, with a column `set` if there are several."""
        if len(frames) > 1:
            frames = [
                frame.select("row", pl.lit(label_set.name).alias("set"), pl.exclude("row"))
                for label_set, frame in zip(self.sets, frames, strict=True)
            ]
        return pl.concat(frames, how="vertical_relaxed").sort("row", maintain_order=True)

    def _list_labels(self) -> pl.DataFrame:
        """Return the set and the name of every label, in the order of their codes."""
        names = [label_set.decode_labels(np.arange(label_set.label_count)) for label_set in self.sets]
        return self._concatenate_sets([labels.to_frame().with_columns(row=0) for labels in names]).drop("row")

    def _get_library(self) -> str:
        return self.library

    def __repr__(self) -> str:
        return f"<cuvee model of {len(self.ensemble.has_rows) - 1:,} labels: {self.inputs.encoder}>"

    def check(self) -> None:
        label_count = sum(label_set.label_count for label_set in self.sets)
        require(label_count + 1 == len(self.ensemble.has_rows), "LabelModel.sets must name each label of the ensemble")
        require(
            [array.shape for array in self.fallback_probabilities] == [(one.label_count,) for one in self.sets],
            "LabelModel.fallback_probabilities must have a value for each label",
        )
        require(len(self.decoders) == len(self.sets), "LabelModel.decoders must have one decoder for each set")


def _insert_id_columns(results: pl.DataFrame, documents: Table) -> pl.DataFrame:
    """Return `results` with the documents' ID columns after its column `row`."""
    names = [name for name in documents.columns if ID_COLUMN_PATTERN.search(name) and name not in results.columns]
    for index, name in enumerate(names, 1):
        results.insert_column(index, documents[name].gather(results["row"]))
    return results
