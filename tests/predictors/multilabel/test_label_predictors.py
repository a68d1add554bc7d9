"""The label matrix and the label predictors, against dense NumPy versions and planted labels."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import minimize

from cuvee.arrays import as_codes, as_floats
from cuvee.data.dataset import Features, Mode
from cuvee.data.sparse import Sparse
from cuvee.errors import ModelFileError
from cuvee.kernels.label_blocks import run_dual_epoch
from cuvee.predictors.group_mean import GroupMean
from cuvee.predictors.multilabel.candidates import CandidateSource, build_pair_queries, list_pairs
from cuvee.predictors.multilabel.clustering import order_labels
from cuvee.predictors.multilabel.frequency import LabelFrequency
from cuvee.predictors.multilabel.label_kernel import LabelKernel
from cuvee.predictors.multilabel.label_matrix import NO_SET, LabelDataset, LabelMatrix
from cuvee.predictors.multilabel.label_tree import LabelTrees, fit_hinge_weights
from cuvee.predictors.multilabel.neighbors import LabelNeighbors
from cuvee.predictors.multilabel.normalization import DocumentNormalizer
from cuvee.predictors.multilabel.ridge import RidgeTargets, solve_dense_ridge, solve_sparse_ridge
from cuvee.utils.parallel import limit_threads


def to_csr(matrix):
    return sparse.csr_array(matrix, dtype=np.float32)


def build_dataset(documents, labels, has_pair_rows=False):
    """Return the data set in which row i of `documents` has the code i + 1."""
    matrix = Sparse.from_scipy(sparse.vstack([to_csr((1, documents.shape[1])), to_csr(documents)]))
    features = Features(matrix=matrix, groups=np.zeros(documents.shape[1], np.int32), names=("x",))
    modes = (
        Mode(name="label", size=labels.present.shape[1]),
        Mode(name="document", size=len(matrix), features=features, has_ids=False),
    )
    return LabelDataset.from_matrix(modes, np.arange(1, len(matrix), dtype=np.int32), labels, has_pair_rows)


def build_complete_labels(present):
    padded = sparse.hstack([to_csr((present.shape[0], 1)), to_csr(present)], "csr")
    complete_sets = np.zeros(present.shape[0], np.int32)
    return LabelMatrix(padded, to_csr(padded.shape), complete_sets, np.array([1, padded.shape[1]]))


@pytest.fixture(scope="module")
def partial_labels():
    """Return documents, their matrix of two label sets with unknown entries, and its dense known and present masks."""
    random = np.random.default_rng(3)
    documents = as_floats(random.normal(size=(120, 6)) * (random.random((120, 6)) < 0.5))
    complete_sets, label_sets = as_codes(random.choice([0, 1, NO_SET], 120)), np.repeat([9, 0, 1], [1, 25, 15])
    present = (random.random((120, 41)) < 0.3) & (label_sets < 9)
    exceptions = (random.random((120, 41)) < 0.3) & ~present & (label_sets < 9)
    is_complete = complete_sets[:, None] == label_sets
    known = present | np.where(is_complete, ~exceptions, exceptions)
    labels = LabelMatrix(to_csr(present), to_csr(exceptions), complete_sets, np.array([1, 26, 41]))
    return documents, labels, known, present


def test_label_matrix_matches_its_dense_form(partial_labels):
    _, labels, known, present = partial_labels
    np.testing.assert_array_equal(labels.get_dense_block(slice(None)), (known, present))
    np.testing.assert_array_equal(labels.count_documents(), (known.sum(axis=0), present.sum(axis=0)))
    rows, columns = map(as_codes, np.indices(known.shape).reshape(2, -1))
    np.testing.assert_array_equal(labels.get_entries(rows, columns), (known.ravel(), present.ravel()))
    documents, second_set = labels.select_set(1)
    np.testing.assert_array_equal(second_set.get_dense_block(slice(None))[0], known[documents, 26:])


def test_sparse_labels_and_expanded_pairs_give_the_same_estimates(partial_labels):
    data = build_dataset(*partial_labels[:2])
    pairs, kernel = (
        build_dataset(*partial_labels[:2], has_pair_rows=True).take(slice(None)),
        LabelKernel(landmarks=20, cuts=(26,)),
    )
    queries = build_pair_queries(data.modes[1].features, pairs.codes[1], pairs.codes[0])
    for predictor, reference in [(LabelFrequency(), GroupMean(name="mean", mode=0)), (kernel, kernel)]:
        actual, expected = predictor.fit(data, 0).estimate(queries), reference.fit(pairs, 0).estimate(queries)
        np.testing.assert_allclose(list(actual.values.values()), list(expected.values.values()), atol=1e-5)


def test_ridge_solvers_match_a_ridge_on_each_labels_known_documents(partial_labels):
    documents, labels, known, present = partial_labels
    design, targets = as_floats(np.column_stack([documents, np.ones(120)])), RidgeTargets.from_matrix(labels)
    sparse_weights = solve_sparse_ridge(Sparse.from_scipy(to_csr(documents)), targets, as_floats(2))
    dense_weights = solve_dense_ridge(design, targets, 2)
    for label in range(1, 41):
        inputs, target = design[known[:, label]], present[known[:, label], label]
        expected = np.linalg.solve(inputs.T @ inputs + 2 * np.eye(7), inputs.T @ (target - target.mean()))
        np.testing.assert_allclose([sparse_weights[:, label], dense_weights[:, label]], [expected] * 2, atol=0.01)


def test_dual_coordinate_descent_minimizes_the_squared_hinge_loss_of_the_known_entries(partial_labels):
    documents, _, known, present = partial_labels
    signs, design = as_floats(np.where(present, 1, -1) * known)[:, :32].copy(), np.c_[documents, np.ones(120)]
    weights = fit_hinge_weights(Sparse.from_scipy(to_csr(documents)), signs, 300, np.random.default_rng(0))

    def compute_loss(point, label):
        hinges = np.maximum(0, 1 - signs[:, label] * (design @ point))
        return np.sum(hinges[known[:, label]] ** 2) + 0.5 * point @ point

    for label in (1, 12, 31):
        np.testing.assert_allclose(weights[:, label], minimize(compute_loss, np.zeros(7), label).x, atol=1e-3)


def test_label_order_puts_each_planted_cluster_in_one_block():
    clusters = np.random.default_rng(0).permutation(64) // 32
    documents = np.eye(2)[clusters] @ np.kron(np.eye(2), np.ones(5)) + np.random.default_rng(1).random((64, 10)) / 4
    order = order_labels(to_csr(documents), to_csr(np.eye(64)), np.random.default_rng(0))
    assert sorted(order) == list(range(64)) and sorted(clusters[order].reshape(2, 32).sum(axis=1)) == [0, 32]


@pytest.mark.parametrize(
    ("predictor", "label_count"), [(LabelTrees(), 700), (LabelTrees(tree_count=1), 8300), (LabelNeighbors(), 700)]
)
def test_retrieval_finds_planted_labels_among_few_candidates(predictor, label_count):
    """Each label has one document, with a feature of its own and one that it shares with 15 other labels."""
    indices = np.arange(label_count)
    groups = to_csr((np.ones(label_count), (indices, indices // 16)))
    documents = to_csr(sparse.hstack([sparse.eye_array(label_count), groups]))
    data = build_dataset(documents, build_complete_labels(sparse.eye_array(label_count)))
    fitted = predictor.fit(data, 0)
    fitted.check()
    source = CandidateSource.from_predictors([fitted], 0, slice(1, label_count + 1), 5)
    rows, labels = list_pairs(source.find_candidates(documents[-200:]))
    assert np.bincount(rows).max() <= 48
    codes = as_codes(rows + label_count - 199)
    scores = fitted.estimate(build_pair_queries(data.modes[1].features, codes, labels + 1)).get_main()[1]
    best = sparse.csr_array((scores, (rows, labels))).argmax(axis=1)
    assert np.mean(best == indices[-200:]) > 0.9


def test_beam_search_and_pair_scores_agree_at_any_thread_count():
    random = np.random.default_rng(4)
    documents = random.random((300, 40)) * (random.random((300, 40)) < 0.2)
    data = build_dataset(documents, build_complete_labels(random.random((300, 400)) < 0.01))
    trees = []
    for thread_count in (1, 3):
        with limit_threads(thread_count):
            trees += LabelTrees(tree_count=1).fit(data, 0).forests[0]
    queries = Sparse.from_scipy(to_csr(documents))
    result = trees[0].search(queries, 10).tocoo()
    log_odds = trees[1].compute_log_odds(queries, *map(as_codes, result.coords))
    np.testing.assert_allclose(result.data, np.prod(1 / (1 + np.exp(-log_odds)), axis=0), rtol=1e-4, atol=1e-6)


def test_neighbor_votes_match_a_dense_search():
    random = np.random.default_rng(5)
    documents, present = random.random((50, 8)), random.random((50, 4)) < 0.4
    data = build_dataset(documents, build_complete_labels(present))
    unit_rows = documents / np.linalg.norm(documents, axis=1, keepdims=True)
    similarities = unit_rows @ unit_rows[7]
    nearest = np.argsort(-similarities)[:5]
    expected = np.average(present[nearest], axis=0, weights=similarities[nearest] ** 5)
    queries = build_pair_queries(data.modes[1].features, as_codes([8] * 4), as_codes([1, 2, 3, 4]))
    actual = LabelNeighbors(neighbor_count=5).fit(data, 0).estimate(queries).get_main()[1]
    np.testing.assert_allclose(actual, expected, atol=0.006)


def test_normalizer_applies_square_root_idf_and_unit_length():
    documents = to_csr([[4, -9, 0], [16, 0, 0], [0, 0, 0]])
    first_row = np.array([2 / 3 * np.log(1 + 3 / 2), -np.log(1 + 3), 0])
    actual = DocumentNormalizer.fit(documents, 0.5, uses_idf=True).normalize_matrix(documents).toarray()
    np.testing.assert_allclose(actual, [first_row / np.linalg.norm(first_row), [1, 0, 0], [0, 0, 0]], atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_each_epoch_lowers_the_dual_objective(seed):
    random = np.random.default_rng(seed)
    rows, signs = (
        Sparse.from_dense(as_floats(random.standard_t(2, (60, 5)))),
        as_floats(random.integers(-1, 2, (60, 32))),
    )
    curvatures = as_floats(rows.scipy.power(2).sum(axis=1) + 1.5)
    duals, weights, steps = (np.zeros((count, 32), np.float32) for count in (60, 6, 1))
    objectives = [np.zeros(32)]
    for _ in range(6):
        run_dual_epoch(rows.arrays, as_codes(random.permutation(60)), signs, curvatures, 0.5, duals, weights, steps)
        objectives.append(np.square(weights).sum(axis=0) / 2 + np.sum(0.5 * duals**2 / 2 - duals, axis=0))
    assert np.diff(objectives, axis=0).max() < 0


def test_tree_that_does_not_match_its_labels_or_the_features_is_rejected():
    fitted = LabelTrees().fit(build_dataset(np.eye(40), build_complete_labels(np.eye(40))), 0)
    tree = fitted.forests[0][0]
    with pytest.raises(ModelFileError, match="label_order must be a permutation"):
        replace(tree, label_order=tree.label_order[:20]).check()
    with pytest.raises(ModelFileError, match="a weight for each feature"):
        fitted.find_top_labels(to_csr(np.eye(50)), 0, 1)
