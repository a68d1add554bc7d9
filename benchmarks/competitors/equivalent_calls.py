"""Other libraries' equivalents of the single-predictor workloads. Like cuvee's, their times include encoding IDs."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from benchmarks.competitors.ratings import SURPRISE_KNN_SETTINGS, select_ratings
from benchmarks.competitors.sgd import THREAD_COUNT, build_libmf
from benchmarks.competitors.workloads import build_documents, sample_pairs, select_ids
from benchmarks.definitions import Clock, Data
from benchmarks.splits import MIN_LIKED_RATING

_MAX_SURPRISE_ITEMS = 12_000
"""Surprise allocates several dense item-item matrices."""


class _IdEncoder:
    def __init__(self, table: pd.DataFrame) -> None:
        self.user_codes, self.users = pd.factorize(table["user"])
        self.item_codes, self.items = pd.factorize(table["item"])

    def encode_pairs(self, pairs: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        return self.users.get_indexer(pairs["user"]), self.items.get_indexer(pairs["item"])

    def decode_lists(self, ids: Any, item_codes: np.ndarray, scores: np.ndarray) -> pd.DataFrame:
        items = self.items[item_codes.ravel()]
        return pd.DataFrame({"id": ids.repeat(item_codes.shape[1]), "item": items, "score": scores.ravel()})


def run_libmf(data: Data, clock: Clock) -> None:
    train, pairs = data.train.to_pandas(), sample_pairs(data).to_pandas()

    def fit_model() -> tuple[Any, _IdEncoder]:
        model, encoder = build_libmf(rank=32, epochs=20, regularization=0.1), _IdEncoder(train)
        model.fit(np.column_stack([encoder.user_codes, encoder.item_codes, train["rating"]]).astype(np.float32))
        return model, encoder

    def predict_pairs() -> pd.DataFrame:
        return pairs.assign(prediction=model.predict(np.array(encoder.encode_pairs(pairs)).T))

    model, encoder = clock.measure_median("fit", fit_model)
    clock.measure_median("predict", predict_pairs)


def run_lightfm(data: Data, clock: Clock) -> None:
    from lightfm import LightFM

    train, pairs = data.train.to_pandas(), sample_pairs(data).to_pandas()

    def fit_model() -> tuple[Any, _IdEncoder]:
        encoder, signs = _IdEncoder(train), np.where(train["rating"] >= MIN_LIKED_RATING, 1, -1)
        interactions = sparse.coo_matrix((signs, (encoder.user_codes, encoder.item_codes)))
        return LightFM(32, loss="logistic").fit(interactions, epochs=20, num_threads=THREAD_COUNT), encoder

    def predict_pairs() -> pd.DataFrame:
        return pairs.assign(prediction=model.predict(*encoder.encode_pairs(pairs), num_threads=THREAD_COUNT))

    model, encoder = clock.measure_median("fit", fit_model)
    clock.measure_median("predict", predict_pairs)


def run_surprise(data: Data, clock: Clock) -> None:
    from surprise import Dataset, KNNBaseline, Reader

    if data.train["item"].n_unique() > _MAX_SURPRISE_ITEMS:
        return
    train, pairs = select_ratings(data).train.to_pandas(), sample_pairs(data).rows()

    def fit_model() -> Any:
        return KNNBaseline(**SURPRISE_KNN_SETTINGS).fit(Dataset.load_from_df(train, Reader()).build_full_trainset())

    model = clock.measure_median("fit", fit_model)
    clock.measure_median("predict", lambda: [model.predict(*pair).est for pair in pairs])


def run_implicit(data: Data, clock: Clock) -> None:
    from implicit.cpu.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    train = data.train.to_pandas()
    users, items = (select_ids(data, column).to_pandas().array for column in ("user", "item"))

    def fit_model() -> tuple[Any, _IdEncoder, sparse.csr_matrix]:
        encoder = _IdEncoder(train)
        matrix = sparse.csr_matrix((np.ones(len(train), np.float32), (encoder.user_codes, encoder.item_codes)))
        with threadpool_limits(1, "blas"):
            model = AlternatingLeastSquares(64, 30, 5, iterations=10)
            model.fit(matrix, show_progress=False)
        return model, encoder, matrix

    def recommend_items() -> pd.DataFrame:
        user_codes = encoder.users.get_indexer(users)
        return encoder.decode_lists(users, *model.recommend(user_codes, matrix[user_codes]))

    def find_similar_items() -> pd.DataFrame:
        return encoder.decode_lists(items, *model.similar_items(encoder.items.get_indexer(items)))

    model, encoder, matrix = clock.measure_median("fit", fit_model)
    clock.measure_median("recommend", recommend_items)
    clock.measure_median("similar", find_similar_items)


def run_one_vs_rest(data: Data, clock: Clock) -> None:
    from sklearn.linear_model import LogisticRegression
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.preprocessing import MultiLabelBinarizer

    train, test = build_documents(data)
    word_encoder, label_encoder = MultiLabelBinarizer(sparse_output=True), MultiLabelBinarizer()

    def fit_model() -> Any:
        features = word_encoder.fit_transform(train["words"].to_list()).astype(float)
        targets = label_encoder.fit_transform(train["genres"].fill_null([]).to_list())
        return OneVsRestClassifier(LogisticRegression(solver="liblinear")).fit(features, targets)

    def predict_top_labels(model: Any) -> np.ndarray:
        probabilities = model.predict_proba(word_encoder.transform(test["words"].to_list()))
        return label_encoder.classes_[np.argsort(-probabilities)[:, :5]]

    clock.measure_median("top_labels", partial(predict_top_labels, clock.measure_median("fit", fit_model)))
