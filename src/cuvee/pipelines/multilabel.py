"""`fit_labels`: each label is a task, and all tasks share the documents."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import polars as pl

from cuvee.arrays import Floats, as_codes, as_doubles, as_floats
from cuvee.blending.combiners.base import Combiner
from cuvee.blending.combiners.global_ridge import Global
from cuvee.data.column_names import find_column
from cuvee.data.dataset import Mode
from cuvee.data.io import Source, Table
from cuvee.data.io.conversion import get_table_library
from cuvee.data.io.table import translate_read_errors
from cuvee.data.schema.entities import InputEncoder, sample_features
from cuvee.errors import DataError, SettingError
from cuvee.models.label_set import LabelSet
from cuvee.models.multilabel import LabelModel
from cuvee.models.task_ensemble import TaskEnsemble
from cuvee.models.weighted_tokens import find_value_columns, merge_value_columns
from cuvee.options import CommonOptions, Effort, format_option
from cuvee.pipelines.defaults.labels import build_label_plan, select_normalizer
from cuvee.pipelines.options import FitOptions, Kernels
from cuvee.predictors.group_mean import shrink_means
from cuvee.predictors.multilabel.candidates import MAX_EXHAUSTIVE_LABELS
from cuvee.predictors.multilabel.decoders import LabelScores, StructuredDecoder, StructuredLoss, ThresholdDecoder
from cuvee.predictors.multilabel.dependency_tree import DependencyTree
from cuvee.predictors.multilabel.label_matrix import LabelDataset, LabelMatrix, SupportsLabelMatrix
from cuvee.protocols import Predictor
from cuvee.training.ensemble import Ensemble, apply_blend
from cuvee.training.folds.labels import DocumentFolds
from cuvee.training.model_selection import MIN_GROUP_COUNT
from cuvee.training.trainer import train
from cuvee.utils.entry_points import entry_point
from cuvee.utils.formatting import format_count, format_names
from cuvee.utils.progress import log_info

_SAMPLE_DOCUMENT_COUNT = 2000


@entry_point()
def fit_labels(
    table: Source | Sequence[Source] | Mapping[str, Source],
    *,
    labels: str | Sequence[str] = "labels",
    unknown: str | None = None,
    absent: str | None = None,
    structured_loss: StructuredLoss | None = None,
    effort: Effort = "standard",
    kernels: Kernels = (),
    predictors: Sequence[Predictor] | None = None,
    combiner: Combiner | str | None = None,
    types: Mapping[str, str] | None = None,
    seed: int = 0,
    **options: Unpack[CommonOptions],
) -> LabelModel:
    """Fit a model of the labels of documents. Every column that does not list labels is a feature.

    Parameters
    ----------
    table
        A table with a row for each document. A list or dict of tables is fitted jointly, each with its own label set.
    labels
        The column of labels: one name for all tables, or one for each.
    unknown
        The column that lists the labels that may or may not be present. Other unlisted labels are absent.
    absent
        The column that lists the labels that are absent. Other unlisted labels are then unknown.
    structured_loss
        "crf" or "max_margin": the loss of a model of label dependencies, which `predict_label_sets` then uses.
    effort
        "quick", "standard" or "best".
    kernels
        Kernels through which the features are mapped, such as "rbf:age,income".
    predictors
        Predictors to use instead of the defaults. The documents are then not normalized.
    combiner
        The combiner to use instead of the default.
    types
        The feature type of each column whose type should not be inferred.
    seed
        The seed of all random choices.

    Returns
    -------
    LabelModel

    Raises
    ------
    SettingError
        If an option is invalid.
    DataError
        If a column is missing, or a table has no labels or no usable feature.
    """
    fit_options, sources = FitOptions.from_keywords(kernels, predictors, combiner, types, seed), _name_sources(table)
    columns = [labels] if isinstance(labels, str) else list(labels)
    if len(columns) not in (1, len(sources)):
        raise SettingError(f"{format_option('labels')} must name one column, or one for each table, got {columns!r}.")
    tables = [fit_options.open_tables(source)[0] for source in sources.values()]
    sets = tuple(
        LabelSet.from_table(name, rows, column, unknown, absent)
        for name, rows, column in zip(sources, tables, columns * (len(sources) // len(columns)), strict=True)
    )
    for role, column in (("unknown", unknown), ("absent", absent)):
        if column and not any(find_column(rows.columns, column) for rows in tables):
            tables[0].require_column(column, f"the {role} labels")
    matrix = LabelMatrix.from_sets([_read_labels(*pair) for pair in zip(sets, tables, strict=True)])

    joined, label_columns = _join_tables(sets, tables), sets[0].columns if len(sets) == 1 else []
    typed_columns = [name for column in types or () if (name := find_column(joined.columns, column))]
    value_columns = find_value_columns(joined, [*label_columns, *typed_columns])
    for token_column, value_column in value_columns.items():
        log_info(f"Column {value_column!r} holds the values of the tokens in column {token_column!r}.")
    joined = merge_value_columns(joined, value_columns)
    inputs, document_mode = InputEncoder.fit_rows(joined, label_columns, fit_options.encoding, "document")
    features = document_mode.features
    assert features is not None

    label_mode, documents = Mode(name="label", size=matrix.present.shape[1]), features.matrix.scipy[1:]
    plan = build_label_plan(documents, label_mode.size - 1, effort, bool(structured_loss))
    plan = plan.with_overrides(fit_options.overrides)
    if structured_loss or label_mode.size - 1 > MAX_EXHAUSTIVE_LABELS:
        # The decoder and the fallback probabilities need out-of-fold predictions, which only a blend has.
        plan = replace(plan, combiner=plan.combiner or Global())
    if normalizer := None if predictors else select_normalizer(documents, matrix, seed):
        log_info(f"Normalization chosen on validation documents: {normalizer}.")
        features = normalizer.normalize_features(features)
    del documents, joined, tables  # free the unnormalized copies before training

    data = LabelDataset.from_matrix(
        modes=(label_mode, replace(document_mode, features=features)),
        documents=np.arange(1, document_mode.size, dtype=np.int32),
        labels=matrix,
        has_pair_rows=not all(isinstance(predictor, SupportsLabelMatrix) for predictor in plan.predictors),
    )
    ensemble, row_counts = (
        train(data, plan, DocumentFolds(), seed, compact=True),
        as_floats(matrix.count_documents()[0]),
    )
    return LabelModel(
        sets=sets,
        inputs=inputs,
        ensemble=TaskEnsemble(
            predictors=ensemble.predictors, blend=ensemble.blend, has_rows=row_counts > 0, row_counts=row_counts
        ),
        sample=sample_features(features, _SAMPLE_DOCUMENT_COUNT),
        decoders=_fit_decoders(ensemble, matrix, structured_loss),
        fallback_probabilities=_fit_fallback_probabilities(ensemble, matrix),
        library=get_table_library(*sources.values()),
        normalizer=normalizer,
        value_columns={name: values for name, values in value_columns.items() if name in inputs.encoder.columns},
    )


def _name_sources(source: Any) -> dict[str, Source]:
    """Return the tables by the names of their label sets: their keys, their file names, or their indices."""

    def is_table(value: object) -> bool:
        return isinstance(value, str | os.PathLike) or hasattr(value, "columns")

    if isinstance(source, Mapping) and source:  # noqa: SIM102
        if all(is_table(value) or isinstance(value, Mapping) for value in source.values()):
            return {str(name): value for name, value in source.items()}
    sources = source if isinstance(source, list | tuple) and source and all(map(is_table, source)) else [source]
    by_stem: dict[str, Source] = {Path(path).stem: path for path in sources if isinstance(path, str | os.PathLike)}
    return by_stem if len(by_stem) == len(sources) else {str(index): value for index, value in enumerate(sources)}


def _read_labels(label_set: LabelSet, table: Table) -> LabelMatrix:
    """Return the labels of `table`, and log a summary of them."""
    matrix = label_set.read_matrix(table)
    frequent = label_set.decode_labels(np.argsort(-matrix.count_documents()[1], kind="stable")[:5])
    unlabeled_count = np.count_nonzero(np.diff(matrix.present.indptr) == 0)
    log_info(
        f"Read {format_count(table.row_count, 'document')} from {table.name}, with "
        f"{format_count(label_set.label_count, 'label')} in {label_set.column}, such as "
        f"{format_names(frequent.cast(pl.String))}."
        + (f" Documents without labels: {unlabeled_count:,}." if unlabeled_count else "")
    )
    return matrix


def _join_tables(sets: Sequence[LabelSet], tables: Sequence[Table]) -> Table:
    """Return the only table, or the feature columns of all tables with their rows concatenated."""
    if len(tables) == 1:
        return tables[0]
    label_columns = {column for label_set in sets for column in label_set.columns}
    frames = [table.frame.drop(label_columns, strict=False) for table in tables]
    if not set.intersection(*(set(frame.columns) for frame in frames)):
        raise DataError("The tables have no feature column in common. Give equivalent columns the same name.")
    with translate_read_errors("the concatenated tables"):
        return Table(pl.concat(frames, how="diagonal_relaxed"), "the tables")


def _fit_fallback_probabilities(ensemble: Ensemble, matrix: LabelMatrix) -> tuple[Floats, ...]:
    """Return, for each set, the probability of each label where it is not a candidate.

    It is the label's frequency, scaled so that it accounts for the validation labels that retrieval missed.
    """
    known_counts, present_counts = matrix.count_documents()
    frequencies = shrink_means(present_counts, known_counts)
    missed_counts = expected_counts = np.zeros(len(frequencies))
    if table := ensemble.out_of_fold:
        known_counts, present_counts = matrix.take(np.unique(table.groups) - 1).count_documents()
        missed_counts = as_doubles(present_counts - np.bincount(table.rows, table.target, len(frequencies)))
        expected_counts = frequencies * (known_counts - np.bincount(table.rows, minlength=len(frequencies)))
    return tuple(
        as_floats(frequencies[codes] * min(1, (missed_counts[codes].sum() + 1) / (expected_counts[codes].sum() + 1)))
        for codes in matrix.set_slices
    )


def _fit_decoders(
    ensemble: Ensemble, matrix: LabelMatrix, structured_loss: StructuredLoss | None
) -> tuple[ThresholdDecoder | StructuredDecoder, ...]:
    """Return the decoder of each label set, fitted on the blend of the out-of-fold estimates."""
    scores, is_present = LabelScores(as_codes([]), as_codes([]), as_floats([])), np.zeros(0, np.bool_)
    if table := ensemble.out_of_fold:
        scores = LabelScores(table.groups, table.rows, apply_blend(ensemble.blend, table).prediction)
        is_present = table.target > 0
    decoders: list[ThresholdDecoder | StructuredDecoder] = []
    for set_index, codes in enumerate(matrix.set_slices):
        in_set = (scores.labels >= codes.start) & (scores.labels < codes.stop)
        present = matrix.select_set(set_index)[1].present
        set_scores = scores.take(in_set)._replace(labels=as_codes(scores.labels[in_set] - codes.start))
        if structured_loss is None:
            allows_empty = bool(np.any(np.diff(present.indptr) == 0))
            decoders.append(ThresholdDecoder.fit(set_scores, is_present[in_set], allows_empty))
        elif (validation_count := len(np.unique(set_scores.rows))) >= MIN_GROUP_COUNT:
            tree = DependencyTree.fit(present)
            decoders.append(StructuredDecoder.fit(tree, set_scores, is_present[in_set], structured_loss))
        else:
            raise DataError(
                f"{format_option('structured_loss', structured_loss)} needs at least {MIN_GROUP_COUNT} validation "
                f"documents in each label set, got {validation_count}."
            )
    return tuple(decoders)
