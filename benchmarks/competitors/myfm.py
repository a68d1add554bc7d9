"""myFM's Gibbs sampler. This module runs on Python 3.11."""

import os

import numpy as np
import polars as pl
from scipy import sparse

from benchmarks.competitors.features import build_unit_rows, encode_feature_blocks
from benchmarks.definitions import Clock, Data

SWEEP_COUNT = int(os.getenv("MYFM_SWEEPS", "200"))


def run_myfm(
    data: Data, clock: Clock, rank: int, has_features: bool = False, has_times: bool = False, is_ordinal: bool = False
) -> np.ndarray:
    """Return myFM's predictions.

    `has_features` adds the feature tables, and the implicit-feedback features of SVD++ for both users and items.
    `has_times` adds each row's day, in the test rows too. `is_ordinal` selects the ordered probit model.
    """
    from myfm import MyFMOrderedProbit, MyFMRegressor, RelationBlock

    training_days, test_days, group_sizes = None, None, []
    if has_times:
        days = Data(*(rows.select(pl.col("time").dt.date()) for rows in (data.train, data.test))).encode_ids("time")
        identity = sparse.identity(len(days.ids), format="csr")
        training_days, test_days, group_sizes = identity[days.train], identity[days.test], [len(days.ids)]

    users, items = data.encode_ids("user"), data.encode_ids("item")
    training_relations, test_relations = [], []
    for mode, other_mode, table in ((users, items, data.users), (items, users, data.items)):
        blocks = [sparse.identity(len(mode.ids), format="csr")]
        if has_features:
            blocks.append(build_unit_rows(mode.train, other_mode.train, (len(mode.ids), len(other_mode.ids))))
            blocks += encode_feature_blocks(table, mode.ids)
        matrix = sparse.hstack(blocks, format="csr")
        training_relations.append(RelationBlock(mode.train, matrix))
        test_relations.append(RelationBlock(mode.test, matrix))
        group_sizes += [block.shape[1] for block in blocks]

    ratings = data.train["rating"].to_numpy().astype(float)
    levels, classes = np.unique(ratings, return_inverse=True)
    model, target = (MyFMOrderedProbit(rank=rank), classes) if is_ordinal else (MyFMRegressor(rank=rank), ratings)
    with clock("fit"):
        model.fit(training_days, target, training_relations, n_iter=SWEEP_COUNT, group_shapes=group_sizes)
    with clock("predict"):
        if is_ordinal:
            return model.predict_proba(test_days, test_relations) @ levels
        return model.predict(test_days, test_relations)
