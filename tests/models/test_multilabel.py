"""`fit_labels` and its model, on planted labels."""

import numpy as np
import polars as pl
import pytest
from scipy import sparse

import cuvee
from cuvee.predictors.multilabel.label_matrix import LabelMatrix

QUICK = {"effort": "quick", "quiet": True}


def build_documents(row_count, seed, topic_count=4):
    """Return documents whose topic t gives them four words from 10 t to 10 t + 9. A fifth word is random."""
    random = np.random.default_rng(seed)
    topics = random.integers(topic_count, size=row_count)
    topic_words = 10 * topics[:, None] + random.integers(10, size=(row_count, 4))
    words = np.column_stack([topic_words, random.integers(10 * topic_count, size=row_count)])
    return pl.DataFrame(
        {"words": [[f"w{word}" for word in row] for row in words], "labels": [[f"t{topic}"] for topic in topics]}
    )


def get_probabilities(model, table):
    return model.predict(table).select(pl.col(r"^p\(.*$"))


@pytest.fixture(scope="module")
def many_label_model():
    """A model with too many labels to score them all, which must be fitted without any dense array over them."""
    get_dense_block = LabelMatrix.get_dense_block

    def get_narrow_block(matrix, labels):
        blocks = get_dense_block(matrix, labels)
        assert blocks[0].shape[1] <= 32
        return blocks

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LabelMatrix, "get_dense_block", get_narrow_block)
        return cuvee.fit_labels(build_documents(4000, 0, topic_count=600), combiner="global", quiet=True)


@pytest.mark.parametrize(
    "options",
    [{"effort": "quick"}, {}, {"predictors": [cuvee.LearnedKernel(rounds=3), cuvee.LabelKernel()]}],
)
def test_all_methods_agree_on_the_labels_of_new_documents(options):
    model, test = cuvee.fit_labels(build_documents(300, 0), quiet=True, **options), build_documents(100, 1)
    top = model.top_labels(test, k=2)
    assert top.columns == ["row", "label", "rank", "score"] and top["row"].to_list()[:3] == [0, 0, 1]
    precision = (top.filter(rank=1)["label"] == test["labels"].list.first()).mean()
    assert precision > 0.95 and model.evaluate(test)["precision@1"][-1] == pytest.approx(precision)
    assert model.predict(test)[f"p({top['label'][0]})"][0] == pytest.approx(top["score"][0])
    assert (model.predict_label_sets(test)["labels"] == test["labels"]).mean() > 0.9
    for method in (model.top_labels, model.predict_label_sets, model.predict):
        assert method(test.clear()).is_empty()


def test_results_on_candidates_agree_with_the_probabilities_of_all_labels(many_label_model):
    test = build_documents(200, 1, topic_count=600)
    probabilities = get_probabilities(many_label_model, test)
    names, values = np.array([name[2:-1] for name in probabilities.columns]), probabilities.to_numpy()
    is_present = names == test["labels"].list.first().to_numpy()[:, None]
    top = many_label_model.top_labels(test, k=1)
    assert np.mean(top["label"].to_numpy() == names[values.argmax(axis=1)]) > 0.98
    blend = many_label_model.evaluate(test).row(-1, named=True)
    assert blend["precision@1"] == pytest.approx((top["label"] == test["labels"].list.first()).mean())
    assert blend["precision@1"] > 0.9
    assert blend["log_loss"] == pytest.approx(-np.log(np.where(is_present, values, 1 - values)).mean(), rel=0.1)
    assert values.sum(axis=1).mean() == pytest.approx(1, abs=0.15)  # each document has one label


@pytest.mark.parametrize("k", [100, 10_000])
def test_top_labels_returns_more_than_the_default_candidates(many_label_model, k):
    top = many_label_model.top_labels(build_documents(2, 1), k=k)
    assert top["rank"].to_list() == list(range(1, 1 + min(k, many_label_model.sets[0].label_count))) * 2


def test_saved_model_gives_the_same_results_at_any_thread_count(many_label_model, tmp_path):
    many_label_model.save(tmp_path / "model")
    test, loaded = build_documents(50, 1, topic_count=600), cuvee.load(tmp_path / "model")
    assert loaded.top_labels(test, threads=1).equals(many_label_model.top_labels(test, threads=3))
    assert loaded.predict_label_sets(test).equals(many_label_model.predict_label_sets(test))


@pytest.mark.parametrize("loss", ["crf", "max_margin"])
def test_structured_loss_gives_more_exact_sets_than_any_threshold(loss, tmp_path):
    """A document has one of three pairs of labels, and its noisy words often leave the pair in doubt."""
    random = np.random.default_rng(0)
    pairs = random.integers(3, size=1600)
    vectors = np.eye(3)[pairs] + random.normal(size=(1600, 3))
    table = pl.DataFrame({"vector": vectors, "labels": [[f"a{pair}", f"b{pair}"] for pair in pairs]})
    cuvee.fit_labels(table[:800], structured_loss=loss, **QUICK).save(tmp_path / "model")
    model, test = cuvee.load(tmp_path / "model"), table[800:]
    accuracy = (model.predict_label_sets(test)["labels"].list.sort() == test["labels"]).mean()
    probabilities = get_probabilities(model, test)
    is_present = np.array([int(name[3]) for name in probabilities.columns]) == pairs[800:, None]
    by_threshold = [((probabilities.to_numpy() > step / 50) == is_present).all(axis=1).mean() for step in range(50)]
    assert accuracy > max(by_threshold) + 0.03


def test_label_set_can_be_empty_if_training_documents_have_no_labels():
    table = build_documents(300, 0).with_columns(pl.col("labels").list.set_difference(["t0"]))
    queries = {"words": [["w1", "w2", "w3", "w4"], ["w11", "w12", "w13", "w14"]], "doc_id": [7, 8]}
    assert cuvee.fit_labels(table, **QUICK).predict_label_sets(queries).rows() == [(0, 7, []), (1, 8, ["t1"])]


@pytest.mark.parametrize("option", ["unknown", "absent"])
@pytest.mark.parametrize("predictor", [cuvee.LabelKernel(), cuvee.LabelTrees()])
def test_unknown_label_is_not_absent(option, predictor):
    is_hidden = pl.int_range(pl.len()) % 4 > 0
    table = build_documents(600, 0).with_columns(
        labels=pl.when(is_hidden).then(pl.col("labels").list.set_difference(["t0"])).otherwise("labels"),
        unknown=pl.when(is_hidden).then(pl.lit("t0")),
        absent=pl.when(is_hidden).then(pl.lit("t1|t2|t3")).otherwise(pl.lit("t0|t1|t2|t3")),
    )
    query, options = build_documents(50, 1, topic_count=1), {"predictors": [predictor], "quiet": True}
    model = cuvee.fit_labels(table.select("words", "labels", option), **{option: option}, **options)
    assert model.predict(query)["p(t0)"].mean() > 0.8
    assert model.evaluate(table)["log_loss"][-1] < 0.15
    assert cuvee.fit_labels(table.select("words", "labels"), **options).predict(query)["p(t0)"].mean() < 0.5


@pytest.mark.parametrize("options", [{}, {"effort": "quick", "structured_loss": "crf"}])
def test_two_label_sets_are_fitted_jointly_and_matched(options):
    other = build_documents(300, 1).with_columns(pl.col("labels").list.first().str.replace("t", "topic "))
    model = cuvee.fit_labels({"ours": build_documents(300, 0), "theirs": other}, quiet=True, **options)
    query = {"words": [["w21", "w22", "w23"]]}
    assert model.top_labels(query, k=1)["label"].to_list() == ["t2", "topic 2"]
    assert model.predict_label_sets(query).rows() == [(0, "ours", ["t2"]), (0, "theirs", ["topic 2"])]
    matches = model.correspondences(1).filter(set="ours")
    assert matches["other_label"].to_list() == [f"topic {topic}" for topic in range(4)]
    assert model.evaluate(other, set="theirs")["precision@1"][-1] > 0.95
    with pytest.raises(cuvee.CuveeError, match="set must name the label set"):
        model.evaluate(other)


def test_correspondences_are_the_correlations_of_the_probabilities():
    table = build_documents(200, 0)
    model = cuvee.fit_labels(table, **QUICK)
    expected = np.corrcoef(get_probabilities(model, table).to_numpy().T)
    pairs = model.correspondences(5)
    assert len(pairs) == 12
    for label, other_label, _, score in pairs.iter_rows():
        assert score == pytest.approx(expected[int(label[1]), int(other_label[1])], abs=1e-4)


def test_sparse_matrices_as_documents_and_labels():
    matrix = sparse.csr_array(np.eye(5)[np.arange(200) % 5])
    model = cuvee.fit_labels({"x": matrix, "labels": matrix}, **QUICK)
    assert model.top_labels(matrix[:5], k=1)["label"].to_list() == list(range(5))


@pytest.mark.parametrize("dtype", [pl.Float32, pl.Int64])
def test_parallel_column_gives_the_values_of_tokens(dtype):
    """Only the values say which of the two words is the label."""
    rows = [
        (["a", "b", "c"], [9, 1, 1], "a"),
        (["b", "a", "c", "d"], [9, 1, 1, 1], "b"),
        (["a", "b", "c"], [1, 9, 1], "b"),
    ]
    table = pl.DataFrame(rows * 30, ["words", "values", "labels"], orient="row").cast({"values": pl.List(dtype)})
    model = cuvee.fit_labels(table, **QUICK)
    queries = {"words": [["B", "a"], ["b", "a"], []], "values": [[9, 1], [1, 9], []]}
    assert model.top_labels(queries, k=1)["label"].to_list()[:2] == ["b", "a"]
    with pytest.raises(cuvee.CuveeError, match="one value for each token"):
        model.top_labels({"words": [["a", "b"]], "values": [[1]]})
    with pytest.raises(cuvee.CuveeError, match="Both 'values' and 'copy'"):
        cuvee.fit_labels(table.with_columns(copy="values"), **QUICK)


def test_normalization_is_chosen_only_where_it_helps():
    random = np.random.default_rng(0)
    topics = random.integers(10, size=600)
    counts = random.poisson(0.1 + np.eye(10)[topics].repeat(5, axis=1))
    scaled = sparse.csr_array(counts * np.exp(3 * random.normal(size=(600, 1))))
    model = cuvee.fit_labels({"x": scaled[:400], "labels": topics[:400]}, **QUICK)
    assert model.normalizer and model.evaluate({"x": scaled[400:], "labels": topics[400:]})["precision@1"][-1] > 0.85
    # Here the label depends on the length of the vector alone.
    by_length = sparse.csr_array(np.ones((600, 3)) * (1 + topics[:, None] % 2))
    assert cuvee.fit_labels({"x": by_length, "labels": topics % 2}, **QUICK).normalizer is None


def test_letter_case_and_separators_of_labels_do_not_change_the_model(capsys):
    texts = ["goal vote", "goal match", "vote law", "law piano", "piano match", "goal piano"] * 20
    clean = ["Sport,Politics", "Sport", "Politics", "Politics,Music", "Music,Sport", "Music"] * 20
    inconsistent = ["sport; POLITICS", " sport", "Politics", "Politics; music ,", *clean[4:]]
    tables = [
        pl.DataFrame({"article_id": range(500, 620), "text": texts, "tags": tags}) for tags in (clean, inconsistent)
    ]
    models = [cuvee.fit_labels(table, labels="tags", effort="quick") for table in tables]
    expected, actual = (model.top_labels(tables[0][3:5], k=3) for model in models)
    assert actual.equals(expected) and set(actual["label"]) == {"Sport", "Politics", "Music"}
    assert actual["article_id"].to_list() == [503] * 3 + [504] * 3
    assert "120 documents" in capsys.readouterr().err
    models[1].evaluate(tables[0].with_columns(tags=pl.col("tags").replace("Music", "Jazz")))
    assert "20 of 180, such as 'Jazz'" in capsys.readouterr().err


@pytest.mark.parametrize("row_count", [2, 4, 12])
def test_tiny_table_gives_finite_results(row_count):
    table = pl.DataFrame({"x": np.arange(row_count), "labels": ["a", "b"] * (row_count // 2)})
    model = cuvee.fit_labels(table, quiet=True)
    assert model.predict(table)["p(a)"].is_finite().all()
    assert model.predict_label_sets(table)["labels"].list.len().min() >= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unknown": "maybe"}, "No column 'maybe'"),
        ({"structured_loss": "hinge"}, "structured_loss must be one of 'crf', 'max_margin'"),
        ({"structured_loss": "crf"}, "at least 20 validation documents"),
        ({"labels": ["a", "b"]}, "labels must name one column"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(cuvee.CuveeError, match=message):
        cuvee.fit_labels(build_documents(15, 0), quiet=True, **options)


def test_model_of_a_pandas_table_returns_pandas_tables():
    table = build_documents(50, 0).to_pandas()
    model = cuvee.fit_labels(table, **QUICK)
    for result in (model.predict_label_sets({"words": [["w1"]]}), model.evaluate(table), model.correspondences()):
        assert type(result) is type(table)
