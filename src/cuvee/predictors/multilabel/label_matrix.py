"""What is known about documents and labels, in memory proportional to the labels that the documents list."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Protocol, Self, runtime_checkable

import numpy as np

from cuvee.arrays import Codes, Floats, Longs, Mask, as_codes, as_floats
from cuvee.data.dataset import Dataset, Mode, Selection
from cuvee.data.limits import MAX_ROWS
from cuvee.data.sparse import Sparse
from cuvee.errors import DataError
from cuvee.predictors.multitask.features import EXAMPLE, TASK, get_example_features
from cuvee.utils.memory import check_available_memory

if TYPE_CHECKING:
    from scipy.sparse import csr_array

NO_SET = -1


def build_indicator(rows: Any, columns: Any, shape: tuple[int, int]) -> csr_array:
    """Return a matrix with sorted indices that is 1 at each (row, column) pair, however often the pair occurs."""
    from scipy.sparse import csr_array

    matrix = csr_array((np.ones(len(rows), np.float32), (as_codes(rows), as_codes(columns))), shape=shape)
    matrix.data[:] = 1
    return matrix


@dataclass(frozen=True)
class LabelMatrix:
    """The state of each label in each document: present, absent or unknown. Column j is the label with code j.

    A label that is not present is absent if it belongs to the document's complete set, and otherwise unknown.
    An entry of `exceptions` reverses that.
    """

    present: csr_array
    exceptions: csr_array
    """Disjoint from `present`."""
    complete_sets: Codes
    """For each document, the index of the label set whose unlisted labels are absent, or `NO_SET`."""
    set_indptr: Longs
    """The first column of each label set, and then the number of columns."""

    @classmethod
    def from_sets(cls, matrices: Sequence[LabelMatrix]) -> Self:
        """Return the documents of all `matrices`, each of which has one set. Column 0 is empty, for `UNKNOWN`."""
        from scipy.sparse import block_diag

        unknown_column = build_indicator([], [], (0, 1))
        complete_sets = [
            np.where(matrix.complete_sets == NO_SET, NO_SET, index) for index, matrix in enumerate(matrices)
        ]
        return cls(
            present=block_diag([unknown_column, *(matrix.present for matrix in matrices)], "csr"),
            exceptions=block_diag([unknown_column, *(matrix.exceptions for matrix in matrices)], "csr"),
            complete_sets=as_codes(np.concatenate(complete_sets)),
            set_indptr=np.cumsum([1, *(matrix.present.shape[1] for matrix in matrices)]),
        )

    def __len__(self) -> int:
        return len(self.complete_sets)

    @property
    def set_slices(self) -> list[slice]:
        return [slice(start, stop) for start, stop in pairwise(self.set_indptr.tolist())]

    def take(self, documents: Selection) -> Self:
        """Return the rows that `documents` selects."""
        return replace(
            self,
            present=self.present[documents],
            exceptions=self.exceptions[documents],
            complete_sets=self.complete_sets[documents],
        )

    def select_columns(self, columns: slice) -> tuple[Longs, LabelMatrix]:
        """Return the documents that have a known label in `columns`, and their matrix over those columns alone."""
        set_indptr = np.clip(self.set_indptr, columns.start, columns.stop) - columns.start
        selected = LabelMatrix(self.present[:, columns], self.exceptions[:, columns], self.complete_sets, set_indptr)
        has_complete_set = np.isin(self.complete_sets, np.flatnonzero(np.diff(set_indptr)))
        has_entries = np.diff(selected.present.indptr) + np.diff(selected.exceptions.indptr) > 0
        documents = np.flatnonzero(has_complete_set | has_entries)
        return documents, selected.take(documents)

    def select_set(self, set_index: int) -> tuple[Longs, LabelMatrix]:
        """Return `select_columns` of one label set, as a matrix that has only that set."""
        documents, selected = self.select_columns(self.set_slices[set_index])
        complete_sets = as_codes(np.where(selected.complete_sets == set_index, 0, NO_SET))
        return documents, replace(selected, complete_sets=complete_sets, set_indptr=selected.set_indptr[[0, -1]])

    def get_entries(self, documents: Codes, labels: Codes) -> tuple[Mask, Mask]:
        """Return whether each (document, label) pair is known, and whether it is present."""
        is_present, is_exception = (
            Sparse.from_scipy(matrix.sorted_indices()).contains(documents, labels)
            for matrix in (self.present, self.exceptions)
        )
        is_complete = self.complete_sets[documents] == self._get_set_indices(labels)
        return (is_complete ^ is_exception) | is_present, is_present

    def get_dense_block(self, labels: slice) -> tuple[Mask, Mask]:
        """Return two arrays of documents by `labels`: whether the entry is known, and whether it is present."""
        is_present, is_exception = (matrix[:, labels].toarray() > 0 for matrix in (self.present, self.exceptions))
        set_indices = self._get_set_indices(np.arange(self.present.shape[1])[labels])
        return ((self.complete_sets[:, None] == set_indices) ^ is_exception) | is_present, is_present

    def count_documents(self) -> tuple[Longs, Longs]:
        """Return for each label the number of documents in which it is known, and in which it is present."""
        label_count = self.present.shape[1]
        known_counts = np.zeros(label_count, np.int64)
        for set_index, columns in enumerate(self.set_slices):
            is_complete = self.complete_sets == set_index
            unknown, absent, present = (
                np.bincount(matrix.indices, minlength=label_count)[columns]
                for matrix in (self.exceptions[is_complete], self.exceptions[~is_complete], self.present[~is_complete])
            )
            known_counts[columns] = np.count_nonzero(is_complete) - unknown + absent + present
        return known_counts, np.bincount(self.present.indices, minlength=label_count)

    def _get_set_indices(self, labels: Codes | Longs) -> Longs:
        """Return the set index of each of `labels`, or an out-of-range index for a column before the first set."""
        indices = np.searchsorted(self.set_indptr, labels, side="right") - 1
        return np.where(indices < 0, len(self.set_indptr), indices)


@dataclass(frozen=True, kw_only=True, eq=False)
class LabelDataset(Dataset):
    """The documents with the codes `documents`, whose targets are the rows of `labels`."""

    documents: Codes
    labels: LabelMatrix
    has_pair_rows: bool
    """Whether there is a row for each known (label, document) pair. If not, each document has one placeholder row."""

    @classmethod
    def from_matrix(cls, modes: tuple[Mode, ...], documents: Codes, labels: LabelMatrix, has_pair_rows: bool) -> Self:
        """Return the data set. Pair rows take memory proportional to documents × labels."""
        codes, target = (np.zeros_like(documents), documents), np.zeros(len(documents), np.float32)
        if has_pair_rows:
            pair_count = len(documents) * modes[TASK].size
            advice = "Use the default predictors, or fewer documents or labels."
            if pair_count > MAX_ROWS:
                raise DataError(f"Documents × labels must be at most {MAX_ROWS:,}, got {pair_count:,}. {advice}")
            check_available_memory(36 * pair_count, f"A row for each of {pair_count:,} document-label pairs", advice)
            is_known, is_present = labels.get_dense_block(slice(None))
            rows, columns = np.nonzero(is_known)
            codes, target = (as_codes(columns), documents[rows]), as_floats(is_present[is_known])
        return cls(
            modes=modes,
            codes=codes,
            target=target,
            feedback="clicks",
            documents=documents,
            labels=labels,
            has_pair_rows=has_pair_rows,
        )

    @property
    def target_sample(self) -> Floats:
        return as_floats([0, 1])

    def select_documents(self, rows: Selection) -> Self:
        """Return the data set of the rows of `labels` that `rows` selects."""
        return self.from_matrix(self.modes, self.documents[rows], self.labels.take(rows), self.has_pair_rows)


@runtime_checkable
class SupportsLabelMatrix(Protocol):
    """A predictor that reads `LabelDataset.labels`. Any other one needs pair rows."""

    @property
    def reads_label_matrix(self) -> bool: ...


def get_labeled_documents(data: Dataset, predictor_name: str) -> tuple[csr_array, LabelMatrix]:
    """Return the features and the labels of the training documents.

    In a plain `Dataset` each row is a known entry, and every other entry is unknown.
    """
    features = get_example_features(data, predictor_name).matrix.scipy
    if isinstance(data, LabelDataset):
        return features[data.documents], data.labels
    codes, documents = np.unique(data.codes[EXAMPLE], return_inverse=True)
    shape, is_present = (len(codes), data.sizes[TASK]), data.target > 0
    present = build_indicator(documents[is_present], data.codes[TASK][is_present], shape)
    absent = build_indicator(documents, data.codes[TASK], shape) - present
    complete_sets = np.full(len(codes), NO_SET, np.int32)
    return features[codes], LabelMatrix(present, absent, complete_sets, np.array([1, data.sizes[TASK]]))
