"""The baseline that gives every document the same labels."""

from typing import TYPE_CHECKING, ClassVar

import numpy as np

from cuvee.arrays import Codes, Floats, Longs, as_codes, as_floats
from cuvee.data.dataset import Dataset, Queries
from cuvee.data.feedback import FeedbackName
from cuvee.predictors.group_mean import shrink_means
from cuvee.predictors.multilabel.label_matrix import get_labeled_documents
from cuvee.predictors.multitask.features import TASK
from cuvee.protocols import Estimates, check_feedback
from cuvee.storage.invariants import are_parallel_vectors
from cuvee.stored import require, stored

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_ESTIMATE_NAME = "label frequency"


@stored("cuvee.label_frequency")
class LabelFrequency:
    """The fraction of documents that have each label, among those in which it is known."""

    supported_feedback: ClassVar[tuple[FeedbackName, ...]] = ("clicks",)
    reads_label_matrix: ClassVar[bool] = True

    def fit(self, data: Dataset, seed: int) -> FittedLabelFrequency:
        """Return each label's frequency, shrunk toward that of all labels."""
        check_feedback(self, data)
        labels = get_labeled_documents(data, "LabelFrequency")[1]
        known_counts, present_counts = labels.count_documents()
        return FittedLabelFrequency(
            frequencies=shrink_means(present_counts, known_counts),
            present_counts=as_floats(present_counts),
            set_indptr=labels.set_indptr,
        )


@stored("cuvee.fitted_label_frequency")
class FittedLabelFrequency:
    """The frequency and the number of documents of each label."""

    baseline_names: ClassVar[tuple[str, ...]] = (_ESTIMATE_NAME,)

    frequencies: Floats
    present_counts: Floats
    set_indptr: Longs

    def estimate(self, queries: Queries) -> Estimates:
        """Return each label's frequency, with the logarithm of its document count as a meta-feature."""
        labels = queries.codes[TASK]
        return Estimates(
            {_ESTIMATE_NAME: self.frequencies[labels]}, {"log count": np.log1p(self.present_counts[labels])}
        )

    def find_top_labels(self, documents: csr_array, set_index: int, count: int) -> tuple[Codes, Codes]:
        """Return the rows and the codes of the set's `count` most frequent labels, for each document."""
        start, stop = self.set_indptr[set_index : set_index + 2]
        labels = as_codes(start + np.argsort(-self.frequencies[start:stop], kind="stable")[:count])
        return np.arange(documents.shape[0], dtype=np.int32).repeat(len(labels)), np.tile(labels, documents.shape[0])

    def check(self) -> None:
        is_valid = are_parallel_vectors(self.frequencies, self.present_counts) and self.set_indptr.ndim == 1
        require(is_valid, "FittedLabelFrequency must have a count for each frequency")
