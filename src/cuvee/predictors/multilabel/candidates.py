"""The candidate labels of each document, which are the only ones that the blend scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, Self, runtime_checkable

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, Longs, as_codes
from cuvee.data.dataset import Features, Queries, QueryFeatures
from cuvee.data.sparse import Sparse
from cuvee.predictors.multilabel.label_matrix import build_indicator
from cuvee.predictors.multitask.features import EXAMPLE
from cuvee.protocols import FittedPredictor
from cuvee.utils.parallel import split_range

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_EXHAUSTIVE_LABELS = 256
"""In a set with up to this many labels, every label is a candidate."""
CANDIDATE_COUNT = 48
"""The minimum number of labels that a learned predictor retrieves for a document from a larger set."""
DEFAULT_TOP_COUNT = 5
_MAX_PAIRS_PER_BATCH = 2**17


@runtime_checkable
class SupportsTopLabels(Protocol):
    """A fitted predictor that finds a document's best labels without scoring every label."""

    def find_top_labels(self, documents: csr_array, set_index: int, count: int) -> tuple[Codes, Codes]:
        """Return the rows and the label codes of each document's best `count` labels of one set, or of more."""


@dataclass(frozen=True)
class CandidateSource:
    """The candidates of one label set. Its matrices have a column for each label of that set, and are 0 or 1."""

    retrievers: Sequence[SupportsTopLabels]
    """Without any, every label is a candidate."""
    set_index: int
    codes: slice
    """The codes of the set's labels."""
    count: int
    """The number of best labels that are needed for each document."""

    @classmethod
    def from_predictors(cls, predictors: Sequence[FittedPredictor], set_index: int, codes: slice, count: int) -> Self:
        is_large = codes.stop - codes.start > max(MAX_EXHAUSTIVE_LABELS, 2 * count)
        retrievers = [predictor for predictor in predictors if is_large and isinstance(predictor, SupportsTopLabels)]
        return cls(retrievers, set_index, codes, count)

    @property
    def label_count(self) -> int:
        return int(self.codes.stop - self.codes.start)

    def split_documents(self, document_count: int) -> list[slice]:
        """Return one or more batches of documents, each with a bounded number of candidates."""
        pair_count = 2 * max(self.count, CANDIDATE_COUNT) if self.retrievers else self.label_count
        return split_range(document_count, max(1, _MAX_PAIRS_PER_BATCH // pair_count)) or [slice(0, 0)]

    def find_candidates(self, documents: csr_array) -> csr_array:
        """Return the union of the retrievers' best labels for each document."""
        shape = documents.shape[0], self.label_count
        if not (self.retrievers and shape[0]):
            rows, labels = np.indices(shape).reshape(2, -1)
            return build_indicator(rows, labels, shape)
        pairs = [retriever.find_top_labels(documents, self.set_index, self.count) for retriever in self.retrievers]
        rows, labels = map(np.concatenate, zip(*pairs, strict=True))
        return build_indicator(rows, labels - self.codes.start, shape)


def list_pairs(matrix: csr_array) -> tuple[Codes, Codes]:
    """Return the rows and the columns of the non-zero entries, sorted by row and then by column."""
    rows, columns = matrix.sorted_indices().nonzero()
    return as_codes(rows), as_codes(columns)


def rank_within_rows(rows: Codes, scores: Floats | Doubles) -> Longs:
    """Return each entry's rank, from 0, by descending score among the entries of its row. Earlier entries win ties."""
    order = np.lexsort((-scores, rows))
    sorted_rows, ranks = rows[order], np.empty(len(rows), np.int64)
    ranks[order] = np.arange(len(rows)) - np.searchsorted(sorted_rows, sorted_rows)
    return ranks


def keep_largest_entries(matrix: csr_array, count: int) -> Sparse:
    """Return `matrix` with only the `count` entries of each row that are largest in magnitude."""
    keep_mask, magnitudes = np.ones(matrix.nnz, np.bool_), np.abs(matrix.data)
    for row in np.flatnonzero(np.diff(matrix.indptr) > count):
        entries = slice(matrix.indptr[row], matrix.indptr[row + 1])
        keep_mask[entries][np.argpartition(magnitudes[entries], -count)[:-count]] = False
    return Sparse.from_scipy(matrix).filter_entries(keep_mask)


def build_pair_queries(features: Features, document_codes: Codes, labels: Codes) -> Queries:
    """Return a query for each (document, label) pair, where `document_codes` are rows of `features`."""
    query_features = {EXAMPLE: QueryFeatures(features, document_codes)}
    return Queries(codes=(labels, np.zeros_like(labels)), query_features=query_features)
