"""Least squares on all labels, under a kernel over the features that is learned from the labels."""

from itertools import pairwise
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from cuvee.arrays import Floats, as_floats
from cuvee.data.dataset import Dataset, Queries
from cuvee.data.encoding.kernel_approximation import Landmarks, RBFKernel, compute_squared_norms
from cuvee.data.feedback import FeedbackName
from cuvee.data.sparse import Sparse
from cuvee.errors import SettingError
from cuvee.predictors.multilabel.label_matrix import LabelMatrix, get_labeled_documents
from cuvee.predictors.multilabel.normalization import normalize_rows
from cuvee.predictors.multilabel.ridge import RidgeTargets, solve_dense_ridge, solve_sparse_ridge
from cuvee.predictors.multitask.features import TASK, compute_principal_axes, get_query_examples
from cuvee.protocols import Estimates, check_feedback
from cuvee.stored import require, stored
from cuvee.utils.memory import check_available_memory
from cuvee.utils.parallel import parallel_map, split_range
from cuvee.utils.validation import check_integer

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_SHARED_PENALTY, _PER_LABEL_PENALTY, _RBF_PENALTY = 2.0, 4.0, 0.4
"""For rows of unit length."""
_RBF_WIDTH, _MAX_PROJECTION_DIM = 0.85, 160
_SAME_SET_WEIGHT, _OTHER_SET_WEIGHT = 0.1, 0.2
"""The weight of linear scores in the metric. Another set's scores are not fitted to this set's labels."""
_MIN_FEATURES_FOR_COSINE = 101
_ROWS_PER_BATCH = 1024
_CLIP_SMOOTHING = 0.04


@stored("cuvee.label_kernel")
class LabelKernel:
    """Least squares on the known entries, under a convex combination of one kernel for each feature.

    A feature's weight in the combination is proportional to the norm of its coefficients over all labels, and for
    the linear estimate also to its coefficient for that label. The RBF estimate compares documents by the weighted
    features and by their linear scores. Fitting takes time proportional to non-zeros × labels.

    Parameters
    ----------
    landmarks
        The number of Nyström landmarks of the RBF estimate. With 0 there is only the linear estimate.
    cuts
        The label codes at which a new RBF model starts. Default: the first code of each further label set.
    """

    supported_feedback: ClassVar[tuple[FeedbackName, ...]] = ("clicks",)
    reads_label_matrix: ClassVar[bool] = True

    landmarks: int = 0
    cuts: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        check_integer("landmarks", self.landmarks, 0)

    def fit(self, data: Dataset, seed: int) -> LabelWeights:
        """Return the linear weights of every label and, with landmarks, an RBF model of each label set."""
        check_feedback(self, data)
        documents, labels = get_labeled_documents(data, "LabelKernel")
        boundaries = [0, *(self.cuts or labels.set_indptr[1:-1].tolist()), data.sizes[TASK]]
        if any(start >= stop for start, stop in pairwise(boundaries)):
            raise SettingError(f"cuts must be ascending label codes below {data.sizes[TASK]}, got {self.cuts!r}.")
        (document_count, feature_count), landmark_count = documents.shape, min(self.landmarks, len(labels))
        byte_count = 20 * feature_count * data.sizes[TASK] + 4 * landmark_count * (document_count + 4 * landmark_count)
        check_available_memory(byte_count, "LabelKernel", "Use fewer landmarks, or the default predictors.")

        rows, targets = Sparse.from_scipy(documents), RidgeTargets.from_matrix(labels)
        squared_norm = float(compute_squared_norms(documents).mean()) or 1.0
        initial_weights = solve_sparse_ridge(rows, targets, as_floats(squared_norm * _SHARED_PENALTY))
        shared_relevance = _compute_relevance(np.linalg.norm(initial_weights, axis=1, keepdims=True))
        label_relevance = _compute_relevance(np.abs(initial_weights) * np.sqrt(shared_relevance))
        linear_weights = solve_sparse_ridge(rows, targets, squared_norm * _PER_LABEL_PENALTY / label_relevance)
        if not landmark_count:
            return LabelWeights(frequencies=targets.frequencies, linear_weights=linear_weights)

        shared_weights = solve_sparse_ridge(rows, targets, squared_norm * _SHARED_PENALTY / shared_relevance)[:-1]
        rbf_models = []
        for start, stop in pairwise(boundaries):
            metric = LabelMetric.fit(documents, shared_weights, slice(start, stop))
            selected, set_labels = labels.select_columns(slice(start, stop))
            rbf_models.append(RBFLabelModel.fit(metric, documents[selected], set_labels, landmark_count, seed))
        return LabelWeights(
            frequencies=targets.frequencies, linear_weights=linear_weights, rbf_models=tuple(rbf_models)
        )


@stored("cuvee.label_weights")
class LabelWeights:
    """The fitted `LabelKernel`. Both estimates are of a label's difference from its frequency."""

    frequencies: Floats
    linear_weights: Floats
    """Features by labels, with the intercepts in the last row."""
    rbf_models: tuple[RBFLabelModel, ...] = ()

    def estimate(self, queries: Queries) -> Estimates:
        """Return the estimates, with each document's highest and total score as meta-features."""
        documents, rows = get_query_examples(queries)
        scores = {}
        if self.rbf_models:
            scores["rbf"] = np.hstack([model.compute_scores(documents) for model in self.rbf_models]) + self.frequencies
        scores["linear"] = documents @ self.linear_weights[:-1] + self.linear_weights[-1] + self.frequencies
        main_scores = scores.get("rbf", scores["linear"])
        return Estimates(
            {name: _clip_smoothly(matrix[rows, queries.codes[TASK]]) for name, matrix in scores.items()},
            {"top score": main_scores.max(axis=1)[rows], "total score": np.maximum(main_scores, 0).sum(axis=1)[rows]},
        )

    def check(self) -> None:
        is_valid = self.linear_weights.shape[1:] == self.frequencies.shape
        require(is_valid, "LabelWeights.linear_weights must have a column for each frequency")


@stored("cuvee.rbf_label_model")
class RBFLabelModel:
    """Kernel ridge regression for one set of labels, with the Nyström approximation."""

    metric: LabelMetric
    landmarks: Landmarks
    weights: Floats
    """Landmarks by labels."""

    @classmethod
    def fit(
        cls, metric: LabelMetric, documents: csr_array, labels: LabelMatrix, landmark_count: int, seed: int
    ) -> Self:
        embedded = metric.embed_documents(documents)
        if not len(labels):  # a fold may hold out all the documents of a small set
            landmarks = Landmarks(rows=Sparse.from_scipy(embedded), gamma=1.0)
            return cls(metric=metric, landmarks=landmarks, weights=np.zeros(labels.present.shape, np.float32))
        landmarks = Landmarks.fit(embedded, RBFKernel(width=_RBF_WIDTH, landmarks=landmark_count), seed)
        design = landmarks(embedded)
        root = landmarks.compute_inverse_gram_root(design if landmark_count >= len(design) else None)
        batches = split_range(len(design), _ROWS_PER_BATCH)
        parallel_map(lambda batch: np.matmul(design[batch], root, out=design[batch]), batches)
        weights = root @ solve_dense_ridge(design, RidgeTargets.from_matrix(labels), _RBF_PENALTY)
        return cls(metric=metric, landmarks=landmarks, weights=weights)

    def compute_scores(self, documents: csr_array) -> Floats:
        """Return documents by labels: the scores."""
        return self.landmarks(self.metric.embed_documents(documents)) @ self.weights


@stored("cuvee.label_metric")
class LabelMetric:
    """An embedding of a document: its scaled features, and then the direction of its centered linear scores."""

    feature_scales: Floats
    projection: Floats
    projection_mean: Floats
    projection_weight: float

    @classmethod
    def fit(cls, documents: csr_array, weights: Floats, set_labels: slice) -> Self:
        """Return the metric of one label set, from the linear `weights` of all labels."""
        sample = documents[:: documents.shape[0] // 10_000 + 1]
        other_weights = np.delete(weights, set_labels, axis=1)
        projection = other_weights if other_weights.size else weights
        if projection.shape[1] > _MAX_PROJECTION_DIM:
            scores = Sparse.from_dense(sample @ projection).scipy
            projection = projection @ compute_principal_axes(scores, _MAX_PROJECTION_DIM)
        scales = as_floats(np.sqrt(_compute_relevance(np.linalg.norm(weights[:, set_labels], axis=1))))
        scales /= np.sqrt(compute_squared_norms(sample * scales).mean()) or 1
        return cls(
            feature_scales=scales,
            projection=as_floats(projection),
            projection_mean=(sample @ projection).mean(axis=0),
            projection_weight=_OTHER_SET_WEIGHT if other_weights.size else _SAME_SET_WEIGHT,
        )

    def embed_documents(self, documents: csr_array) -> csr_array:
        """Return the embedding of each row."""
        from scipy.sparse import csr_array, hstack

        scaled = csr_array(documents * self.feature_scales)
        if len(self.feature_scales) >= _MIN_FEATURES_FOR_COSINE:
            scaled = normalize_rows(scaled)
        scores = documents @ self.projection - self.projection_mean
        scores *= self.projection_weight**0.5 / (np.linalg.norm(scores, axis=1, keepdims=True) + 1e-12)
        return hstack([scaled, Sparse.from_dense(scores).scipy], "csr")


def _compute_relevance(norms: Floats) -> Floats:
    """Return `norms` scaled to a mean of 1 in each column, plus a small positive constant."""
    return as_floats(norms / (norms.mean(axis=0) + 1e-12) + 1e-3)


def _clip_smoothly(scores: Floats) -> Floats:
    """Return `scores` mapped into (0, 1) by a strictly increasing function that is nearly the identity there."""
    lower, upper = (np.logaddexp(0, (scores - bound) / _CLIP_SMOOTHING) for bound in (0, 1))
    return _CLIP_SMOOTHING * (lower - upper)
