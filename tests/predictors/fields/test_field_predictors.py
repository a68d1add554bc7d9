"""The field predictors against NumPy twins and planted effects."""

import io
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from scipy.sparse import csr_array

from cuvee import storage
from cuvee.data.dataset import Dataset, Features, Mode, Queries, QueryFeatures
from cuvee.data.sparse import Sparse
from cuvee.errors import ModelFileError, SettingError
from cuvee.kernels.factorization_machine import Parameters, StepSettings, train_rows
from cuvee.predictors.fields.boosting import FieldBoosting
from cuvee.predictors.fields.factorization_machine import FieldFactorization
from cuvee.predictors.fields.inputs import TargetScale, order_rows
from cuvee.predictors.fields.slots import SlotLayout
from cuvee.predictors.fields.target_encoding import CrossTable, Folds, compute_row_statistics, select_crosses
from cuvee.predictors.fields.trainer import create_workspace
from cuvee.utils.parallel import limit_threads

SIZE, TOKEN_COUNT = 13, 5
SIGNS = np.random.default_rng(0).permuted(np.tile(np.resize([1.0, -1.0], SIZE), (4, 1)), axis=1)
TOKENS = np.vstack([np.zeros(TOKEN_COUNT), np.random.default_rng(1).random((SIZE - 1, TOKEN_COUNT)) < 0.4])
FEATURES = Features(
    matrix=Sparse.from_scipy(csr_array(TOKENS)), groups=np.zeros(TOKEN_COUNT, np.int32), names=("tags",)
)
MODES = (
    *(Mode(name=name, size=SIZE) for name in ("user", "item", "site", "noise")),
    Mode(name="tags", size=SIZE, features=FEATURES, has_ids=False),
)
SETTINGS = {"machine": FieldFactorization(), "trees": FieldBoosting()}


def compute_planted_scores(codes):
    """Return an effect of the user, one of the first token, and an interaction of the item with the site."""
    return SIGNS[0][codes[0]] + 1.5 * SIGNS[1][codes[1]] * SIGNS[2][codes[2]] + TOKENS[codes[4], 0]


def generate_data(row_count, seed=0, feedback="ratings"):
    rng = np.random.default_rng(seed)
    codes = tuple(rng.integers(1, SIZE, (len(MODES), row_count), np.int32))
    scores = compute_planted_scores(codes)
    target = (
        scores + rng.logistic(size=row_count) > 0 if feedback == "clicks" else scores + rng.normal(0, 0.3, row_count)
    )
    return Dataset(modes=MODES, codes=codes, target=target.astype(np.float32), feedback=feedback)


def predict(fitted, queries):
    return fitted.estimate(queries).get_main()[1]


def compute_planted_error(fitted):
    test = generate_data(500, seed=9)
    return np.sqrt(np.mean((predict(fitted, test.queries) - compute_planted_scores(test.codes)) ** 2))


@pytest.fixture(scope="module", params=SETTINGS)
def fitted(request):
    return SETTINGS[request.param].fit(generate_data(3000), 0)


@pytest.fixture(scope="module")
def factorization_machine():
    return FieldFactorization().fit(generate_data(3000), 0)


def compute_twin_scores(layout, vectors, biases, pair_factors, queries):
    """Return the machine's scores as an explicit sum over all pairs of fields."""
    table, embeddings = np.column_stack([biases, vectors]).astype(np.float64), []
    for field in layout.fields:
        codes = queries.codes[field.mode]
        if field.features:
            embeddings.append(
                table[field.code_slots[0]] + TOKENS[codes] @ table[field.first_feature_slot :][:TOKEN_COUNT]
            )
        else:
            embeddings.append(table[field.code_slots[codes]])
    scores = table[0, 0] + sum(embedding[:, 0] for embedding in embeddings)
    for left, right in combinations(range(len(embeddings)), 2):
        weights = (pair_factors[left].astype(np.float64) * pair_factors[right]).sum(axis=0)
        scores += (embeddings[left][:, 1:] * embeddings[right][:, 1:]) @ weights
    return scores


def test_machine_scores_equal_the_sum_over_pairs(factorization_machine):
    queries = generate_data(50, seed=1).queries
    scores = compute_twin_scores(
        factorization_machine.layout,
        factorization_machine.vectors,
        factorization_machine.biases,
        factorization_machine.pair_factors,
        queries,
    )
    expected = factorization_machine.target_scale.mean + factorization_machine.target_scale.scale * scores
    np.testing.assert_allclose(predict(factorization_machine, queries), expected, atol=1e-4)


def test_machine_gradients_match_finite_differences(factorization_machine):
    rng, queries = np.random.default_rng(0), generate_data(1, seed=2).queries
    arrays = [
        rng.normal(0, 0.3, array.shape).astype(np.float32)
        for array in (factorization_machine.vectors, factorization_machine.biases, factorization_machine.pair_factors)
    ]
    scalars = np.ones((len(factorization_machine.biases), 4), np.float32)
    scalars[:, 0] = arrays[1]
    parameters, workspace = Parameters(arrays[0].copy(), scalars, arrays[2].copy()), create_workspace(arrays[2])
    one = np.ones(1, np.float32)
    train_rows(
        factorization_machine.layout.build_design(queries),
        one,
        one,
        parameters,
        workspace,
        StepSettings(True, 1.0, 1.0, 0.0, 0.0, 0),
    )

    for index, gradient in ((0, arrays[0] - parameters.vectors), (2, workspace.pair_gradients)):
        direction = rng.normal(size=gradient.shape)
        losses = []
        for step in (1e-4, -1e-4):
            moved = [*arrays[:index], arrays[index] + step * direction, *arrays[index + 1 :]]
            losses.append(np.logaddexp(0, -compute_twin_scores(factorization_machine.layout, *moved, queries)[0]))
        assert (gradient * direction).sum() == pytest.approx((losses[0] - losses[1]) / 2e-4, rel=1e-3)


def test_planted_ratings_are_recovered(fitted):
    assert compute_planted_error(fitted) < 0.3


@pytest.mark.parametrize("name", SETTINGS)
def test_click_probabilities_are_recovered_at_any_thread_count(name):
    data, test, predictions = generate_data(6000, feedback="clicks"), generate_data(500, seed=9), []
    for thread_count in (1, 3):
        with limit_threads(thread_count):
            predictions.append(predict(SETTINGS[name].fit(data, 0), test.queries))
    np.testing.assert_array_equal(*predictions)
    assert np.abs(predictions[0] - 1 / (1 + np.exp(-compute_planted_scores(test.codes)))).mean() < 0.07


@pytest.mark.parametrize("name", SETTINGS)
def test_weights_undo_negative_sampling(name):
    data = generate_data(6000, feedback="clicks")
    sample = data.take((data.target > 0) | (np.arange(len(data)) % 4 == 0))
    sample = replace(sample, weight=np.where(sample.target > 0, 1, 4).astype(np.float32))
    assert predict(SETTINGS[name].fit(sample, 0), data.queries).mean() == pytest.approx(data.target.mean(), abs=0.07)


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("row_count", [1, 30])
def test_tiny_tables_give_finite_estimates(name, row_count):
    fitted = SETTINGS[name].fit(generate_data(row_count), 0)
    assert np.isfinite(predict(fitted, generate_data(20, seed=1).queries)).all()
    assert predict(fitted, generate_data(0).queries).shape == (0,)


def test_query_features_equal_stored_features(fitted):
    queries = generate_data(50, seed=1).queries
    codes = *queries.codes[:4], np.zeros(50, np.int32)
    by_features = Queries(codes=codes, query_features={4: QueryFeatures(FEATURES, queries.codes[4])})
    np.testing.assert_allclose(predict(fitted, by_features), predict(fitted, queries), atol=1e-6)


def test_fold_in_learns_the_users_of_a_history(fitted):
    rows = generate_data(2000, seed=3)
    history = replace(rows, codes=(SIZE - rows.codes[0], *rows.codes[1:]))
    folded = fitted.fold_in_users(history)
    errors = predict(folded, history.queries) - compute_planted_scores(rows.codes)
    assert np.sqrt(np.mean(errors**2)) < 0.4
    one_user = history.take(history.codes[0] == 1)
    np.testing.assert_allclose(
        predict(fitted.fold_in_users(one_user), one_user.queries), predict(folded, one_user.queries), atol=1e-5
    )


@pytest.mark.parametrize(("row_count", "tuned_row_count"), [(3200, 3000), (4000, 4000)])
def test_refit_learns_a_new_user(fitted, row_count, tuned_row_count):
    data = generate_data(row_count)
    users = np.where(data.codes[0] == 1, SIZE, data.codes[0]).astype(np.int32)
    grown = replace(data, modes=(replace(MODES[0], size=SIZE + 1), *MODES[1:]), codes=(users, *data.codes[1:]))
    refitted = fitted.refit(grown, 0)
    errors = predict(refitted, grown.queries) - compute_planted_scores(data.codes)
    assert np.sqrt(np.mean(errors[users == SIZE] ** 2)) < 0.35
    assert refitted.tuned_row_count == tuned_row_count


def test_saved_predictor_gives_the_same_estimates(fitted):
    file, queries = io.BytesIO(), generate_data(50, seed=1).queries
    storage.save(fitted, file)
    file.seek(0)
    np.testing.assert_array_equal(predict(storage.load(file), queries), predict(fitted, queries))


def test_importance_ranks_the_planted_pair_and_fields(factorization_machine):
    fractions = {
        (entry.owner, entry.name): entry.fraction
        for entry in factorization_machine.compute_importance(generate_data(3000), 0)
    }
    variance = compute_planted_scores(generate_data(3000).codes).var()
    assert fractions["pair", "item × site"] == pytest.approx(1.5**2 / variance, abs=0.1)
    assert fractions["user", "user"] == pytest.approx(1 / variance, abs=0.05)
    assert max(fractions["context", "noise"], fractions["pair", "user × noise"]) < 0.01


def test_rare_values_share_a_slot():
    codes = np.repeat([1, 2, 3, 4], [5, 1, 4, 2]).astype(np.int32)
    modes = Mode(name="user", size=5), Mode(name="item", size=2, has_ids=False)
    data = Dataset(modes=modes, codes=(codes, np.ones_like(codes)), target=np.ones(12, np.float32))
    layout = SlotLayout.fit(data, max_values=2)
    assert [field.code_slots.tolist() for field in layout.fields] == [[1, 2, 1, 3, 1]]
    assert layout.count_rows(data).tolist() == [0, 3, 5, 4]


@pytest.mark.parametrize("is_ordered", [False, True])
def test_out_of_fold_encodings_match_direct_sums(is_ordered):
    data = generate_data(400)
    folds = Folds(np.arange(300, dtype=np.int32), np.array([0, 50, 150, 220, 300]), is_ordered)
    values = compute_row_statistics(data, TargetScale.fit(data))
    table, encodings = CrossTable.fit(data.codes, (0, 2), values, 1000), np.empty((2, 300), np.float32)
    table.encode_out_of_fold(data.take(folds.rows).codes, values[:300], folds, encodings)

    fold_indices = np.searchsorted(folds.indptr, np.arange(400), "right")
    is_visible = (np.less if is_ordered else np.not_equal)(fold_indices[:300, None], fold_indices) & (fold_indices > 1)
    keys = data.codes[0] * SIZE + data.codes[2]
    sums, counts = ((is_visible & (keys[:300, None] == keys)) @ values).T
    np.testing.assert_array_equal(encodings, [sums / (counts + 2), counts])


def test_full_table_keeps_exact_counts_of_its_keys():
    data = generate_data(2000)
    table = CrossTable.fit(data.codes, (0, 1), np.ones((2000, 2), np.float32), max_key_count=50)
    encodings, keys = np.empty((2, 2000), np.float32), data.codes[0] * SIZE + data.codes[1]
    table.encode(data.codes, encodings)
    is_known = encodings[1] > 0
    assert len(np.unique(keys[is_known])) == 50
    np.testing.assert_array_equal(encodings[1, is_known], np.bincount(keys)[keys[is_known]])


def test_trees_find_nothing_in_random_targets():
    rng = np.random.default_rng(0)
    data = replace(generate_data(3000), target=rng.normal(size=3000).astype(np.float32))
    assert predict(FieldBoosting().fit(data, 0), generate_data(500, seed=1).queries).std() < 0.12


def test_selection_finds_the_planted_cross():
    assert select_crosses(generate_data(2000), 1) == [(0,), (1,), (2,), (3,), (1, 2)]


def test_latest_rows_are_held_out_first():
    data = replace(generate_data(5), time=np.array([3, np.nan, 9, 1, 5]))
    assert order_rows(data, np.random.default_rng(0), 3).tolist() == [2, 4, 0]
    assert order_rows(data, np.random.default_rng(0), 9).tolist() == [2, 4, 0, 3, 1]


@pytest.mark.parametrize("name", ["vectors", "biases", "pair_factors"])
def test_check_rejects_truncated_parameters(factorization_machine, name):
    with pytest.raises(ModelFileError, match="FieldFactors must have"):
        replace(factorization_machine, **{name: getattr(factorization_machine, name)[:-1]}).check()


def test_invalid_settings_and_feedback_are_rejected():
    with pytest.raises(SettingError, match="rank must be an integer"):
        FieldFactorization(rank=0)
    with pytest.raises(SettingError, match="supports ratings and clicks"):
        FieldBoosting().fit(replace(generate_data(10), feedback="implicit"), 0)
