"""The labels of the most similar training documents."""

from typing import TYPE_CHECKING, ClassVar

import numpy as np

from cuvee.arrays import Codes, Floats, Longs, as_codes, as_floats
from cuvee.data.dataset import Dataset, Queries
from cuvee.data.feedback import FeedbackName
from cuvee.data.sparse import Sparse, expand_indptr
from cuvee.predictors.multilabel.candidates import CANDIDATE_COUNT, keep_largest_entries
from cuvee.predictors.multilabel.label_matrix import get_labeled_documents
from cuvee.predictors.multilabel.normalization import normalize_rows
from cuvee.predictors.multitask.features import TASK, get_query_examples
from cuvee.protocols import Eligibility, Estimates, check_feedback
from cuvee.retrieval.top_k import find_top_products
from cuvee.stored import require, stored
from cuvee.utils.validation import check_integer

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MAX_POSTINGS = 1024
"""The inverted index keeps this many documents for each feature, which bounds the cost of a query."""
_SIMILARITY_EXPONENT = 5
_MIN_ESTIMATE = 0.005
"""The estimate of a label without votes. It limits how much the blend's log odds can penalize such a label."""


@stored("cuvee.label_neighbors")
class LabelNeighbors:
    """A vote of each document's nearest training documents by cosine similarity, found through an inverted index.

    Parameters
    ----------
    neighbor_count
        The number of documents that vote.
    """

    supported_feedback: ClassVar[tuple[FeedbackName, ...]] = ("clicks",)
    reads_label_matrix: ClassVar[bool] = True

    neighbor_count: int = 30

    def __post_init__(self) -> None:
        check_integer("neighbor_count", self.neighbor_count)

    def fit(self, data: Dataset, seed: int) -> FittedLabelNeighbors:
        """Return an index of the documents of each label set. An unknown label gets no vote."""
        check_feedback(self, data)
        features, labels = get_labeled_documents(data, "LabelNeighbors")
        postings, votes = [], []
        for set_index in range(len(labels.set_slices)):
            documents, set_labels = labels.select_set(set_index)
            postings.append(keep_largest_entries(normalize_rows(features[documents]).T.tocsr(), _MAX_POSTINGS))
            votes.append(Sparse.from_scipy(set_labels.present))
        return FittedLabelNeighbors(
            settings=self, postings=tuple(postings), labels=tuple(votes), set_indptr=labels.set_indptr
        )


@stored("cuvee.fitted_label_neighbors")
class FittedLabelNeighbors:
    """The inverted index and the labels of the training documents of each label set."""

    settings: LabelNeighbors
    postings: tuple[Sparse, ...]
    """Features by documents."""
    labels: tuple[Sparse, ...]
    """Documents by labels."""
    set_indptr: Longs

    def estimate(self, queries: Queries) -> Estimates:
        """Return each label's fraction of the vote, with the nearest document's similarity as a meta-feature."""
        documents, rows = get_query_examples(queries)
        labels = queries.codes[TASK]
        fractions, similarities = np.zeros((2, len(queries)), np.float32)
        for set_index, start in enumerate(self.set_indptr[:-1]):
            in_set = (labels >= start) & (labels < self.set_indptr[set_index + 1])
            if in_set.any():
                votes, nearest = self._count_votes(documents, set_index)
                fractions[in_set] = votes.sorted_indices()[rows[in_set], labels[in_set] - start]
                similarities[in_set] = nearest[rows[in_set]]
        estimates = _MIN_ESTIMATE + (1 - 2 * _MIN_ESTIMATE) * fractions
        return Estimates({"nearest documents": estimates}, {"nearest similarity": similarities})

    def find_top_labels(self, documents: csr_array, set_index: int, count: int) -> tuple[Codes, Codes]:
        """Return the rows and the codes of the labels with the most votes for each document."""
        best = keep_largest_entries(self._count_votes(documents, set_index)[0], max(count, CANDIDATE_COUNT))
        return expand_indptr(best.indptr), as_codes(best.indices + self.set_indptr[set_index])

    def _count_votes(self, documents: csr_array, set_index: int) -> tuple[csr_array, Floats]:
        """Return documents by labels: the fractions of the vote; and each document's highest similarity."""
        from scipy.sparse import csr_array

        postings, labels = self.postings[set_index], self.labels[set_index]
        require(len(postings) == documents.shape[1], "FittedLabelNeighbors.postings must have a row for each feature")
        shape, count = (documents.shape[0], len(labels)), min(self.settings.neighbor_count, len(labels))
        if not (count and shape[0]):
            return csr_array((shape[0], labels.column_count), dtype=np.float32), np.zeros(shape[0], np.float32)
        everything = Eligibility(np.ones(len(labels), np.bool_), Sparse.empty(*shape))
        queries, rows = Sparse.from_scipy(normalize_rows(documents)), np.arange(shape[0], dtype=np.int32)
        neighbors, scores = find_top_products(queries, rows, postings, count, everything)
        similarities = np.maximum(scores, 0)
        nearest = similarities.max(axis=1, keepdims=True)
        weights = (similarities / (nearest + 1e-12)) ** _SIMILARITY_EXPONENT
        weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1)
        indptr = np.arange(shape[0] + 1, dtype=np.int32) * count
        ballots = csr_array((as_floats(weights).ravel(), neighbors.ravel(), indptr), shape=shape)
        return ballots @ labels.scipy, nearest[:, 0]

    def check(self) -> None:
        require(
            self.set_indptr.ndim == 1
            and [postings.column_count for postings in self.postings] == [len(labels) for labels in self.labels]
            and [labels.column_count for labels in self.labels] == np.diff(self.set_indptr).tolist(),
            "FittedLabelNeighbors.labels must have the documents of postings and the labels of set_indptr",
        )
