"""Multilabel classification: BibTeX entries, EU legal texts, and generated documents with 30,000 labels."""

from functools import partial
from typing import Any

import numpy as np
import polars as pl

from benchmarks.definitions import Benchmark, Clock, Competitor, Data, GeneratedData
from benchmarks.metrics import omit_metrics

_WARM_UP_ROW_COUNT = 1000


def _run_cuvee(data: Data, clock: Clock, **options: Any) -> pl.DataFrame:
    from cuvee import fit_labels

    with clock("fit"):
        model = fit_labels(data.train, labels="tags", quiet=True, **options)
    with clock("predict"):
        return model.top_labels(data.test)


def _run_halves(data: Data, clock: Clock, is_joint: bool) -> pl.DataFrame:
    """Fit two tables, each of which has every second document and every second tag in name order."""
    from cuvee import fit_labels

    tags = data.train["tags"].explode(empty_as_null=False).unique().sort()
    halves = [
        data.train.gather_every(2, half).with_columns(
            pl.col("tags").list.filter(pl.element().is_in(tags.gather_every(2, half).to_list()))
        )
        for half in (0, 1)
    ]
    with clock("fit"):
        models = [fit_labels(tables, labels="tags", quiet=True) for tables in ([halves] if is_joint else halves)]
    return pl.concat([model.top_labels(data.test) for model in models])


def _run_one_vs_rest(data: Data, clock: Clock, solver: str) -> pl.DataFrame:
    from sklearn.linear_model import LogisticRegression
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.preprocessing import MultiLabelBinarizer

    words, tags = MultiLabelBinarizer(sparse_output=True), MultiLabelBinarizer()
    features = words.fit_transform(data.train["words"].to_list()).astype(float)
    targets = tags.fit_transform(data.train["tags"].to_list())
    test_features = words.transform(data.test["words"].to_list())
    with clock("fit"):
        model = OneVsRestClassifier(LogisticRegression(solver=solver), n_jobs=-1).fit(features, targets)
    with clock("predict"):
        scores = model.decision_function(test_features)
    rows, labels = np.indices(scores.shape).reshape(2, -1)
    return pl.DataFrame({"row": rows, "label": tags.classes_[labels].tolist(), "score": scores.ravel()})


def _run_label_sets(data: Data, clock: Clock, **options: Any) -> tuple[pl.Series, pl.DataFrame]:
    """Return the predicted label sets, and the same model's independent probabilities."""
    from cuvee import fit_labels

    with clock("fit"):
        model = fit_labels(data.train, labels="tags", quiet=True, **options)
    with clock("predict"):
        label_sets = model.predict_label_sets(data.test)["labels"]
    return label_sets, model.predict(data.test).drop(data.test.columns)


def _score_precision(data: Data, scores: pl.DataFrame) -> dict[str, float]:
    top = scores.sort("score", descending=True).group_by("row").agg(pl.col("label").head(5)).sort("row")["label"]
    pairs = zip(top.to_list(), data.test["tags"].to_list(), strict=True)
    hits = np.array([[label in tags for label in labels] for labels, tags in pairs])
    return {"P@1": float(hits[:, 0].mean()), "P@5": float(hits.mean())}


def _score_label_sets(data: Data, result: tuple[pl.Series, pl.DataFrame]) -> dict[str, float]:
    """Return fractions of exactly right sets. The thresholds are chosen on the test rows, which favors them."""
    label_sets, table = result
    is_present = np.column_stack([data.test["tags"].list.contains(name[2:-1]) for name in table.columns])
    probabilities = table.to_numpy()
    is_best = probabilities == probabilities.max(axis=1, keepdims=True)

    def find_best_accuracy(is_forced: Any) -> float:
        selections = ((probabilities >= step / 100) | is_forced for step in range(1, 100))
        return max(float((selected == is_present).all(axis=1).mean()) for selected in selections)

    return {
        "exact sets": float((label_sets.list.sort() == data.test["tags"].list.sort()).to_numpy().mean()),
        "best threshold": find_best_accuracy(False),
        "best threshold or top label": find_best_accuracy(is_best),
    }


def _define_cuvee(name: str, run: Any, **options: Any) -> Competitor:
    return Competitor(name, partial(run, **options), "cuvee", _WARM_UP_ROW_COUNT)


_CUVEE = [_define_cuvee("cuvee", _run_cuvee), _define_cuvee("cuvee, quick", _run_cuvee, effort="quick")]
_BIBTEX = [
    *_CUVEE,
    Competitor("logistic, liblinear", partial(_run_one_vs_rest, solver="liblinear"), "sklearn"),
    Competitor("logistic, L-BFGS", partial(_run_one_vs_rest, solver="lbfgs"), "sklearn"),
    _define_cuvee("halves, jointly", _run_halves, is_joint=True),
    _define_cuvee("halves, apart", _run_halves, is_joint=False),
]
_LABEL_SETS = [
    _define_cuvee(f"label sets, {loss or 'threshold'}", _run_label_sets, structured_loss=loss)
    for loss in (None, "crf", "max_margin")
]
BENCHMARKS = [
    Benchmark("bibtex", _BIBTEX, _score_precision),
    Benchmark("bibtex", _LABEL_SETS, _score_label_sets),
    Benchmark("eurlex-4k", _CUVEE, _score_precision),
    Benchmark(GeneratedData("documents", 20_000, 3000, 100_000), _CUVEE, omit_metrics),
    Benchmark(GeneratedData("documents", 200_000, 30_000, 100_000), _CUVEE, omit_metrics),
]
