"""The same ALS objective in cuvee, implicit and irspack. Each `run_*` function returns the user and item factors."""

import os
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

from benchmarks.definitions import Clock, Data

CONFIDENCE, REGULARIZATION, ITERATION_COUNT = 4.0, 30.0, 6
"""An observed pair has the weight 1 + CONFIDENCE, and any other pair has the weight 1."""
_ITERATIONS_STAGE, _LISTS_STAGE = f"{ITERATION_COUNT} iterations", "top 10"
_BATCH_SIZE = 50_000


def build_binary_matrix(data: Data) -> csr_matrix:
    """Return the users-by-items matrix with a 1 for each training pair."""
    users, items = data.encode_ids("user"), data.encode_ids("item")
    entries = np.ones(len(data.train), np.float32), (users.train, items.train)
    return csr_matrix(entries, shape=(len(users.ids), len(items.ids))).sign()


def score_objective(data: Data, factors: Any) -> dict[str, float]:
    """Return the training objective per event, which shows whether the solvers made equal progress."""
    user_factors, item_factors = (np.asarray(matrix, np.float64) for matrix in factors)
    users, items = build_binary_matrix(data).nonzero()
    batches = np.array_split(np.arange(len(users)), 1 + len(users) // _BATCH_SIZE)
    scores = np.concatenate([np.vecdot(user_factors[users[rows]], item_factors[items[rows]]) for rows in batches])
    all_squared_scores = np.sum((user_factors.T @ user_factors) * (item_factors.T @ item_factors))
    loss = all_squared_scores + np.sum((1 + CONFIDENCE) * (1 - scores) ** 2 - scores**2)
    penalty = REGULARIZATION * (np.sum(user_factors**2) + np.sum(item_factors**2))
    return {"training objective": float((loss + penalty) / len(users))}


def run_cuvee(matrix: csr_matrix, clock: Clock, rank: int) -> list[np.ndarray]:
    from cuvee import ALS, Dataset, quietly
    from cuvee.data.dataset import Mode
    from cuvee.predictors.factorization.factors import Structure
    from cuvee.protocols import Eligibility
    from cuvee.retrieval.top_k import build_user_queries, find_top_items
    from cuvee.utils.parallel import limit_threads

    entries = matrix.tocoo()  # cuvee reserves code 0 for unknown IDs
    modes = tuple(Mode(name=name, size=size + 1) for name, size in zip(("user", "item"), matrix.shape, strict=True))
    events = Dataset(modes=modes, codes=(entries.row + 1, entries.col + 1), target=entries.data, feedback="implicit")
    _ = events.pairs.transposed  # built before the clock starts, like the matrix of the other libraries
    solver = ALS(confidence=CONFIDENCE, penalty=REGULARIZATION, iterations=ITERATION_COUNT)
    queries = build_user_queries(np.arange(1, modes[0].size, dtype=np.int32), len(modes))
    with quietly(), limit_threads():
        with clock(_ITERATIONS_STAGE):
            factors = solver.solve(events, Structure(rank=rank), seed=0)
        with clock(_LISTS_STAGE):
            find_top_items(factors, queries, 10, Eligibility.from_dataset(events))
    return [embedding.vectors[1:] for embedding in factors.embeddings]


def run_implicit(matrix: csr_matrix, clock: Clock, rank: int) -> list[np.ndarray]:
    from implicit.cpu.als import AlternatingLeastSquares

    durations = []
    with threadpool_limits(1, "blas"):  # implicit's documentation asks for one BLAS thread
        model = AlternatingLeastSquares(
            rank, REGULARIZATION, 1 + CONFIDENCE, iterations=ITERATION_COUNT, random_state=0
        )
        model.fit(matrix, show_progress=False, callback=lambda iteration, seconds, loss: durations.append(seconds))
    clock.seconds[_ITERATIONS_STAGE] = sum(durations)
    with clock(_LISTS_STAGE):
        model.recommend(np.arange(matrix.shape[0]), matrix, N=10)
    return [model.user_factors, model.item_factors]


def run_irspack(matrix: csr_matrix, clock: Clock, rank: int) -> list[np.ndarray]:
    from irspack import IALSRecommender

    settings = {"alpha0": 1.0, "reg": REGULARIZATION, "nu": 0.0, "loss_type": "ORIGINAL"}
    model = IALSRecommender(matrix * CONFIDENCE, n_components=rank, n_threads=os.process_cpu_count(), **settings)
    model.start_learning()
    with clock(_ITERATIONS_STAGE):
        for _ in range(ITERATION_COUNT):
            model.run_epoch()
    return [model.get_user_embedding(), model.get_item_embedding()]
