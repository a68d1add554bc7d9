"""Folds of documents, which are validated on their candidate labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from cuvee.arrays import Mask, as_codes, as_floats
from cuvee.blending.segments import WARM
from cuvee.data.dataset import Dataset
from cuvee.predictors.multilabel.candidates import DEFAULT_TOP_COUNT, CandidateSource, build_pair_queries, list_pairs
from cuvee.predictors.multilabel.label_matrix import LabelDataset
from cuvee.predictors.multitask.features import get_example_features
from cuvee.protocols import FittedPredictor
from cuvee.training.folds.base import FoldStrategy, ValidationRows
from cuvee.training.folds.examples import draw_random_masks
from cuvee.utils.parallel import parallel_map

VALIDATION_FRACTION = 0.2
MAX_VALIDATION_DOCUMENTS = 5000
"""In all folds together."""


@dataclass(frozen=True)
class DocumentFold:
    """In its validation rows, `groups` holds the document codes and `rows` the label codes."""

    is_held_out: Mask

    def select_training_rows(self, data: Dataset) -> Dataset:
        assert isinstance(data, LabelDataset)
        return data.select_documents(~self.is_held_out)

    def build_validation_rows(
        self, data: Dataset, train: Dataset, predictors: Sequence[FittedPredictor]
    ) -> list[ValidationRows]:
        """Return the known entries among the candidates of the held-out documents."""
        assert isinstance(data, LabelDataset)
        held_out, batches = data.select_documents(self.is_held_out), []
        for set_index, codes in enumerate(data.labels.set_slices):
            source = CandidateSource.from_predictors(predictors, set_index, codes, DEFAULT_TOP_COUNT)
            build_batch = partial(self._build_batch, held_out, source)
            batches += parallel_map(build_batch, source.split_documents(len(held_out.documents)))
        return batches

    def _build_batch(self, held_out: LabelDataset, source: CandidateSource, batch: slice) -> ValidationRows:
        selected, labels = held_out.labels.take(batch).select_set(source.set_index)
        features, documents = get_example_features(held_out, "fit_labels"), held_out.documents[batch][selected]
        rows, columns = list_pairs(source.find_candidates(features.matrix.scipy[documents]))
        is_known, is_present = labels.get_entries(rows, columns)
        document_codes, label_codes = documents[rows[is_known]], as_codes(columns[is_known] + source.codes.start)
        return ValidationRows(
            queries=build_pair_queries(features, document_codes, label_codes),
            target=as_floats(is_present[is_known]),
            segments=np.full(len(label_codes), WARM, np.int32),
            rows=label_codes,
            groups=document_codes,
        )


class DocumentFolds(FoldStrategy):
    """Holds out random documents of a `LabelDataset`, each with all its labels."""

    def split(self, data: Dataset, fold_count: int, seed: int) -> list[DocumentFold]:
        assert isinstance(data, LabelDataset)
        document_count = len(data.documents)
        fraction = min(VALIDATION_FRACTION, MAX_VALIDATION_DOCUMENTS / fold_count / document_count)
        masks = draw_random_masks(document_count, fold_count, fraction, seed)
        return [DocumentFold(mask) for mask in masks if mask.any() and not mask.all()]
