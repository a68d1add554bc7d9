"""The default plan and the default normalization of `fit_labels`."""

import math
from typing import TYPE_CHECKING

import numpy as np

from cuvee.arrays import Doubles
from cuvee.blending.combiners.global_ridge import Global
from cuvee.blending.combiners.random_trees import RandomTrees
from cuvee.data.encoding.kernel_approximation import compute_squared_norms
from cuvee.data.sparse import Sparse
from cuvee.options import Effort
from cuvee.predictors.multilabel.candidates import MAX_EXHAUSTIVE_LABELS, list_pairs, rank_within_rows
from cuvee.predictors.multilabel.frequency import LabelFrequency
from cuvee.predictors.multilabel.label_kernel import LabelKernel
from cuvee.predictors.multilabel.label_matrix import LabelMatrix
from cuvee.predictors.multilabel.label_tree import LabelTree, LabelTrees
from cuvee.predictors.multilabel.neighbors import LabelNeighbors
from cuvee.predictors.multilabel.normalization import DocumentNormalizer
from cuvee.protocols import Predictor
from cuvee.training.folds.labels import MAX_VALIDATION_DOCUMENTS, VALIDATION_FRACTION
from cuvee.training.plan import Plan
from cuvee.utils.parallel import parallel_map

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MAX_KERNEL_LABELS, _MAX_KERNEL_PRODUCTS, _MAX_KERNEL_WEIGHTS = 512, 2e9, 2e7
"""`LabelKernel` costs non-zeros × labels in time and features × labels in memory, so it is used only up to these."""
_RBF_BUDGETS = {"quick": 0, "standard": 2e11, "best": 1e12}
"""In documents × landmarks²."""
_MIN_LANDMARKS, _MAX_LANDMARKS, _MAX_RBF_ENTRIES = 500, 10_000, 5e8
_TREE_COUNTS = {"quick": 1, "standard": 3, "best": 8}
_MAX_NONZEROS_FOR_ALL_TREES = 15_000_000
"""With more non-zeros the number of trees falls in proportion."""
_MAX_FOLDS, _MIN_DOCUMENTS_FOR_ONE_FOLD = 5, 1000
_MIN_TRIAL_DOCUMENTS, _MAX_TRIAL_DOCUMENTS = 200, 8000
_TRIAL_RANK_CUTOFF = 5


def build_label_plan(documents: csr_array, label_count: int, effort: Effort, is_structured: bool) -> Plan:
    """Return the plan for a matrix of documents by features. A structured loss needs more validation documents."""
    document_count, feature_count = documents.shape
    predictors: list[Predictor] = []
    if (
        label_count <= _MAX_KERNEL_LABELS
        and label_count * documents.nnz <= _MAX_KERNEL_PRODUCTS
        and label_count * feature_count <= _MAX_KERNEL_WEIGHTS
    ):
        limits = (_RBF_BUDGETS[effort] / document_count) ** 0.5, _MAX_RBF_ENTRIES / document_count, _MAX_LANDMARKS
        predictors.append(LabelKernel(landmarks=int(min(limits)) if min(limits) >= _MIN_LANDMARKS else 0))
    tree_count = round(_TREE_COUNTS[effort] * min(1, _MAX_NONZEROS_FOR_ALL_TREES / max(documents.nnz, 1)))
    predictors.append(LabelTrees(tree_count=max(1, tree_count)))
    if effort != "quick":
        predictors.append(LabelNeighbors())
    is_small = effort == "standard" and document_count < _MIN_DOCUMENTS_FOR_ONE_FOLD
    useful_folds = math.ceil(MAX_VALIDATION_DOCUMENTS / (VALIDATION_FRACTION * document_count))
    return Plan(
        predictors=(*predictors, LabelFrequency()),
        combiner=Global() if effort == "quick" else RandomTrees(),
        fold_count=min(_MAX_FOLDS, useful_folds) if is_structured or is_small or effort == "best" else 1,
    )


def select_normalizer(documents: csr_array, labels: LabelMatrix, seed: int) -> DocumentNormalizer | None:
    """Return the normalizer under which linear classifiers rank the labels of validation documents best.

    The trials use a sample of the documents and the most frequent labels of the largest set. The result is None, for
    the features as they are, unless a normalizer is better by more than one standard error.
    """
    selected, labels = max(map(labels.select_set, range(len(labels.set_slices))), key=lambda pair: len(pair[0]))
    if len(selected) < _MIN_TRIAL_DOCUMENTS:
        return None
    sample = np.random.default_rng([seed, 1]).permutation(len(selected))[:_MAX_TRIAL_DOCUMENTS]
    frequent = np.argsort(-labels.count_documents()[1], kind="stable")[:MAX_EXHAUSTIVE_LABELS]
    present, exceptions = (matrix[sample][:, frequent] for matrix in (labels.present, labels.exceptions))
    trial_labels = LabelMatrix(present, exceptions, labels.complete_sets[sample], np.array([0, len(frequent)]))
    trial_documents = documents[selected[sample]]

    def run_trial(normalizer: DocumentNormalizer | None) -> Doubles:
        rows = normalizer.normalize_matrix(trial_documents) if normalizer else trial_documents
        return _compute_validation_gains(rows, trial_labels, seed)

    normalizers = [DocumentNormalizer.fit(documents, exponent, idf) for idf in (False, True) for exponent in (1.0, 0.5)]
    plain_gains, *gains = parallel_map(run_trial, [None, *normalizers])
    best = int(np.argmax(np.sum(gains, axis=1)))
    differences = gains[best] - plain_gains
    return normalizers[best] if differences.sum() > np.linalg.norm(differences - differences.mean()) else None


def _compute_validation_gains(documents: csr_array, labels: LabelMatrix, seed: int) -> Doubles:
    """Fit on three quarters of the documents, and return the discounted cumulative gain of each other one."""
    documents = documents * np.float32(float(compute_squared_norms(documents).mean() or 1) ** -0.5)
    validation, training = slice(len(labels) // 4), slice(len(labels) // 4, None)
    tree = LabelTree.fit(documents[training], labels.take(training), np.random.default_rng(seed))
    scores = tree.search(Sparse.from_scipy(documents[validation]), _TRIAL_RANK_CUTOFF).sorted_indices()
    rows, columns = list_pairs(scores)
    is_present = labels.get_entries(rows, columns)[1]
    gains = is_present / np.log2(2 + rank_within_rows(rows, scores.data))
    return np.bincount(rows, gains, scores.shape[0]).astype(np.float64)
