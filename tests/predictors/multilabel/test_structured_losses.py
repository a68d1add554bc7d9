"""Inference and gradients over label trees against enumeration, and the decoders on planted dependencies."""

from itertools import pairwise, product

import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import approx_fprime
from scipy.special import expit, logsumexp, softmax

from cuvee.arrays import as_codes, as_floats
from cuvee.predictors.multilabel.decoders import LabelScores, StructuredDecoder, StructuredDesign, ThresholdDecoder
from cuvee.predictors.multilabel.dependency_tree import DependencyTree
from cuvee.predictors.multilabel.forest import (
    MAX_HINGE_LOSS,
    LabelForest,
    Potentials,
    compute_crf_loss,
    compute_margin_loss,
)


def build_scores(probabilities):
    rows, labels = np.indices(probabilities.shape).reshape(2, -1)
    return LabelScores(as_codes(rows), as_codes(labels), as_floats(probabilities.ravel()))


@pytest.mark.parametrize("seed", range(30))
def test_inference_and_gradients_match_enumeration(seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, 7, size=3)
    starts, rows = np.cumsum(sizes) - sizes, as_codes(np.arange(3).repeat(sizes))
    local_parents = np.array([random.integers(-1, index) for size in sizes for index in range(size)])
    forest = LabelForest(rows, np.where(local_parents < 0, -1, local_parents + starts[rows]), 3)
    unary = random.normal(-2 * (seed % 3), 2, len(rows))
    potentials = Potentials(unary, random.normal(0, 3, len(rows)), random.normal(-2, 3, 3))
    # Sets near the best ones have hinge losses on both sides of the truncation.
    truth = forest.find_best_sets(potentials)[1] ^ (random.random(len(rows)) < 0.15)

    log_partition, _ = forest.compute_expectations(potentials)
    best_scores, best_states = forest.find_best_sets(potentials)
    crf_loss, crf_gradient = compute_crf_loss(forest, potentials, truth)
    margin_loss, margin_gradient = compute_margin_loss(forest, potentials, truth)

    for document, size in enumerate(sizes):
        entries = rows == document

        def select_terms(terms, entries=entries, document=document):
            return np.concatenate([terms.unary[entries], terms.pairwise[entries], terms.empty[[document]]])

        states, parents = np.array(list(product([0, 1], repeat=size))), local_parents[entries]
        statistics = np.column_stack([states, states * states[:, parents] * (parents >= 0), ~states.any(axis=1)])
        scores, distances = statistics @ select_terms(potentials), (states != truth[entries]).sum(axis=1)
        true_index, violating_index = distances.argmin(), (scores + distances).argmax()
        assert log_partition[document] == pytest.approx(logsumexp(scores))
        assert best_scores[document] == pytest.approx(scores.max())
        assert best_states[entries].tolist() == states[scores.argmax()].tolist()
        expected = softmax(scores) @ statistics - statistics[true_index]
        np.testing.assert_allclose(select_terms(crf_gradient), expected, atol=1e-9)
        hinge_loss = (scores + distances).max() - scores[true_index]
        expected = (statistics[violating_index] - statistics[true_index]) * (hinge_loss < MAX_HINGE_LOSS)
        np.testing.assert_allclose(select_terms(margin_gradient), expected)
        crf_loss -= logsumexp(scores) - scores[true_index]
        margin_loss -= min(hinge_loss, MAX_HINGE_LOSS)
    assert (crf_loss, margin_loss) == pytest.approx((0, 0), abs=1e-9)


@pytest.mark.parametrize("loss", ["crf", "max_margin"])
def test_weight_gradient_matches_finite_differences(loss):
    random = np.random.default_rng(0)
    present = random.random((30, 5)) < 0.4
    tree = DependencyTree.fit(sparse.csr_array(as_floats(present)))
    design = StructuredDesign.from_scores(tree, build_scores(random.random((30, 5)) ** 6))
    weights = random.normal(size=design.matrices[0].shape[1])
    states = design.forest.find_best_sets(design.compute_potentials(weights))[1]
    assert len(design.entries) < present.size and (design.forest.parents >= 0).any()
    expected = approx_fprime(weights, lambda point: design.compute_loss(point, states, loss)[0], 1e-6)
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(design.compute_loss(weights, states, loss)[1], expected, atol=1e-3)


def test_dependency_tree_recovers_a_planted_chain_with_its_signs():
    random = np.random.default_rng(1)
    chain, columns = [3, 0, 4, 1, 2], np.zeros((5, 3000), bool)
    columns[3] = random.random(3000) < 0.5
    for parent, child in pairwise(chain):
        columns[child] = columns[parent] ^ (random.random(3000) < (0.9 if child == 4 else 0.1))
    tree = DependencyTree.fit(sparse.csr_array(as_floats(columns.T)))
    tree.check()
    signs = {
        frozenset((child, int(parent))): np.sign(tree.log_odds_ratios[child])
        for child, parent in enumerate(tree.parents)
        if parent >= 0
    }
    assert signs == {frozenset((3, 0)): 1, frozenset((0, 4)): -1, frozenset((4, 1)): 1, frozenset((1, 2)): 1}


@pytest.mark.parametrize("loss", ["crf", "max_margin"])
def test_structured_decoder_beats_every_threshold_on_dependent_labels(loss):
    """Labels 1 and 3 copy labels 0 and 2, and each label's probability has independent noise."""
    random = np.random.default_rng(2)
    present = (random.random((2000, 2)) < 0.4).repeat(2, axis=1)
    probabilities = expit(2 * random.normal(2 * present - 1) + np.log(0.4 / 0.6))
    tree = DependencyTree.fit(sparse.csr_array(as_floats(present[:1000])))
    decoder = StructuredDecoder.fit(tree, build_scores(probabilities[:1000]), present[:1000].ravel(), loss)

    def compute_accuracy(selected):
        return (selected == present[1000:]).all(axis=1).mean()

    best_independent = max(compute_accuracy(probabilities[1000:] > step / 20) for step in range(20))
    assert compute_accuracy(decoder.select_labels(build_scores(probabilities[1000:])).reshape(-1, 4)) > (
        best_independent + 0.2
    )


def test_threshold_decoder_maximizes_f1_and_can_require_a_label():
    scores = build_scores(np.array([[0.9, 0.31], [0.2, 0.1]]))
    decoder = ThresholdDecoder.fit(scores, np.array([True, True, False, False]), allows_empty=True)
    assert decoder.select_labels(scores).tolist() == [True, True, False, False]
    assert ThresholdDecoder(allows_empty=False).select_labels(scores).tolist() == [True, False, True, False]
