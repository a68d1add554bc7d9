"""Small models that together hold every stored type, and the calls whose results a release fixes.

Run this file with a release installed to write that release's model files and expected results:

    python tests/storage/released_models.py tests/storage/format_1

Never regenerate a directory with later code: its files are the evidence that stored models keep opening.
"""

import gzip
import json
import sys
from pathlib import Path

import numpy as np
import polars as pl
from scipy.sparse import csr_array

import cuvee

COMBINERS = {
    "auto": lambda: cuvee.Auto(candidates=(cuvee.FeatureWeighted(), cuvee.RandomTrees(trees=2))),
    "clusters": lambda: cuvee.RandomClusters(members=2),
    "error": lambda: cuvee.ErrorWeights(cross_terms=False),
    "spectrum": lambda: cuvee.Spectrum(cross_terms=False),
    "svm": lambda: cuvee.PairClassifier(members=1, subset=40),
    "decision_tree": lambda: cuvee.PairClassifier(classifier="tree", members=1),
    "trees": lambda: cuvee.RandomTrees(trees=2, depth=2),
    "weighted": cuvee.FeatureWeighted,
    "global": cuvee.Global,
}
RECOMMENDERS = ("ratings", "sgd", "clicks", "events", "partitioned")


def fit_recommenders():
    """Return the models of `cuvee.fit` by name."""
    rng = np.random.default_rng(0)
    ratings, users, items = cuvee.generate_ratings(700, users=40, items=30)
    items = items.with_columns(embedding=pl.Series(rng.normal(size=(30, 3))))
    short = cuvee.Factorization(rank=3, solver=cuvee.Gibbs(sweeps=6))
    ordinal = cuvee.Factorization(rank=3, solver=cuvee.Gibbs(sweeps=6, ordinal=True))
    predictors = [short, ordinal, cuvee.Neighbours(), cuvee.Baseline(), cuvee.Sittings()]
    predictors.append(cuvee.GaussianProcess(factorization=short))
    models = {"ratings": cuvee.fit(ratings, users=users, items=items, predictors=predictors, chunks=1)}

    in_context = ratings.with_columns(
        device=pl.Series(rng.choice(["phone", "tv"], 700)), hour=pl.Series(rng.uniform(0, 24, 700).round(0) + 0.5)
    )
    tucker = cuvee.Factorization(rank=3, tucker=True, solver=cuvee.SGD(epochs=4))
    sgd = cuvee.Factorization(rank=3, solver=cuvee.SGD(loss="huber"))
    models["sgd"] = cuvee.fit(in_context, context=["device", "hour"], items=items, predictors=[sgd, tucker], chunks=1)

    clicks = cuvee.generate_clicks(700, users=40, items=30).rows
    clicks = clicks.with_columns(device=pl.Series(rng.choice(["phone", "tv"], 700)), weight=rng.integers(1, 4, 700))
    predictors = [cuvee.Crossed(factorization=short), short, cuvee.Baseline()]
    models["clicks"] = cuvee.fit(clicks, context=["device"], predictors=predictors, chunks=1)

    events, _, items = cuvee.generate_events(400, users=40, items=30)
    events = pl.concat([events, events.head(50).with_columns(pl.col("time") + pl.duration(days=3))])
    predictors = [cuvee.Factorization(rank=4), cuvee.EASE(), cuvee.RandomWalk(), cuvee.Popularity()]
    predictors += [cuvee.CloseTogether(), cuvee.UpNext()]
    models["events"] = cuvee.fit(events, weight="plays", items=items, predictors=predictors, chunks=2)
    return models


def fit_combiners():
    """Return a model for each combiner. The error depends on the user's row count, so that local weights pay."""
    rng = np.random.default_rng(0)
    user, item = np.divmod(rng.permutation(80 * 50)[:3000], 50)
    rating = np.where(user % 2, 3 + 2 * np.sin(item), 3 + 0.1 * np.sin(user)) + 0.1 * rng.normal(size=3000)
    rows = {"user": user + 1, "item": item + 1, "rating": rating.round()}
    model = cuvee.fit(rows, predictors=[cuvee.Baseline()], combiner="global", chunks=3)
    return {f"combiner_{name}": model.with_combiner(create()) for name, create in COMBINERS.items()}


def build_job_tables():
    """Return the training table of each of the other jobs. The values follow from formulas, not from a generator."""
    index = np.arange(240)
    x, y = np.sin(1.7 * index), np.cos(0.9 * index)
    day, shop = np.divmod(index, 4)
    words = [[f"w{i % 3}", f"v{i % 5}"] for i in index]
    return {
        "tasks": pl.DataFrame({"task": index % 4, "x": x, "y": y, "target": x * (index % 2) - y + 0.2 * np.sin(index)}),
        "labels": pl.DataFrame({"words": words, "labels": [f"a{i % 3}|b{i % 5 // 3}" for i in index]}),
        "sparse_labels": {
            "features": csr_array(np.eye(6)[index % 6] * (2 + x[:, None])),
            "labels": [f"a{i % 3}" for i in index],
        },
        "ranking": pl.DataFrame(
            {"query": index // 8, "item": index % 11, "x": x, "relevance": (1.5 + 1.4 * x).round()}
        ),
        "series": pl.DataFrame({"series": shop, "time": day, "target": 10 + shop + 3 * (day % 7 == 5) + 0.5 * x}),
    }


def fit_jobs():
    tables = build_job_tables()
    kernels = ["linear", cuvee.RBFKernel(landmarks=8)]
    return {
        "tasks": cuvee.fit_tasks(tables["tasks"], kernels=kernels, effort="best", rank=3),
        "labels": cuvee.fit_labels(tables["labels"], predictors=[cuvee.LabelKernel(landmarks=20)], combiner="global"),
        "sparse_labels": cuvee.fit_labels(tables["sparse_labels"], effort="quick"),
        "ranking": cuvee.fit_ranking(tables["ranking"], item="item", rank=3),
        "series": cuvee.fit_series(tables["series"], effort="quick"),
    }


def build_history(name):
    """Return the rows of one user who is not in the model `name`."""
    values = {"clicks": {"click": [1, 0, 1]}, "events": {"plays": [1, 8, 2]}}.get(name, {"rating": [5, 1, 4]})
    return {"item": [3, 14, 15], **values, "time": [1_700_000_000, 1_700_000_050, 1_700_090_000]}


def collect_results(name, model):
    """Return the tables that the model `name` gives, by call."""
    if name in (tables := build_job_tables()):
        if name == "series":
            gaps = tables[name].with_columns(pl.when(pl.int_range(pl.len()) % 17 > 0).then("target"))
            return {"forecast": model.forecast(horizon=3), "fill": model.fill(gaps).gather_every(17)}
        return {"predict": model.predict(tables[name]).head(6)}
    queries = {"user": [1, 2, 3, 999, 4, 999], "item": [1, 5, 9, 2, 999, 999]}
    results = {"predict": model.predict(queries), "recommend": model.recommend([1, 2, 999], k=4)}
    if name in RECOMMENDERS:
        timed = queries | {"time": [1_700_000_000] * 6, "device": ["tv"] * 6, "hour": [7.5] * 6}
        results["predict with context"] = model.predict(timed)
        results["recommend with history"] = model.recommend(history=build_history(name), k=4)
    if name in RECOMMENDERS and name != "partitioned":
        results["predict with history"] = model.predict({"item": [1, 5, 9]}, history=build_history(name))
        results["similar"] = model.similar([3], k=3)
    return results


def build_settings():
    """Return the stored objects that no model holds, but that `cuvee.storage.save` accepts."""
    predictors = cuvee.LearnedKernel(regularizer="trace", penalty=5), cuvee.Boosting(), cuvee.LabelKernel(landmarks=20)
    kernels = cuvee.LinearKernel(columns=["x"]), cuvee.RBFKernel(width=2.0)
    queries = cuvee.Queries(codes=(np.int32([1, 2]), np.int32([3, 4])))
    return *(create() for create in COMBINERS.values()), *predictors, *kernels, queries


def compress_file(path):
    path.with_suffix(".cuvee.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
    path.unlink()


def write_release(output_directory):
    from distributed import Client

    cuvee.storage.save(build_settings(), output_directory / "settings.cuvee")
    compress_file(output_directory / "settings.cuvee")
    models = fit_recommenders() | fit_combiners() | fit_jobs()
    for name, model in models.items():
        path = output_directory / f"{name}.cuvee"
        model.save(path)
        models[name] = cuvee.load(path)
        compress_file(path)
    with Client(processes=False, n_workers=2, protocol="tcp", host="127.0.0.1", dashboard_address=None) as client:
        predictors = [cuvee.Factorization(rank=3, solver=cuvee.Gibbs(sweeps=6)), cuvee.Baseline()]
        rows = cuvee.generate_ratings(400, users=40, items=30).rows
        cuvee.fit(rows, client=client, partitions=2, predictors=predictors).save(output_directory / "partitioned")
    models["partitioned"] = cuvee.load(output_directory / "partitioned")
    for path in list((output_directory / "partitioned").iterdir()):
        compress_file(path)
    expected = {
        name: {
            call: table.select(pl.col(pl.Float32, pl.Float64, pl.Int64, pl.String)).to_dict(as_series=False)
            for call, table in collect_results(name, model).items()
        }
        for name, model in models.items()
    }
    (output_directory / "expected.json").write_text(json.dumps(expected) + "\n", "utf-8")


if __name__ == "__main__":
    with cuvee.quietly():
        write_release(Path(sys.argv[1]))
