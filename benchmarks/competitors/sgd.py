"""cuvee's SGD solver, LIBMF as a Python and as an R package, and LightFM. Each returns its test predictions."""

import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from benchmarks.competitors import ratings
from benchmarks.competitors.features import encode_feature_blocks
from benchmarks.definitions import Clock, Data

THREAD_COUNT = os.process_cpu_count() or 1
_SHORT_EPOCH_COUNT, _LONG_EPOCH_COUNT = 2, 12
_RECOSYSTEM_SCRIPT = """
arguments <- as.numeric(commandArgs(TRUE))
read_column <- function(name, type) readBin(name, type, file.size(name) / 4, size = 4)
train <- recosystem::data_memory(read_column("user", "int"), read_column("item", "int"),
                                 read_column("rating", "double"))
options <- list(dim = arguments[1], niter = arguments[2], costp_l2 = arguments[3], costq_l2 = arguments[3],
                lrate = arguments[4], nthread = arguments[5], costp_l1 = 0, costq_l1 = 0, verbose = FALSE)
model <- recosystem::Reco()
cat(system.time(model$train(train, opts = options))[["elapsed"]])
test <- recosystem::data_memory(read_column("test_user", "int"), read_column("test_item", "int"))
writeBin(model$predict(test, recosystem::out_memory()), "predictions")
"""


def run_cuvee(data: Data, clock: Clock, rank: int | None = None, epochs: int | None = None) -> np.ndarray:
    from cuvee import SGD, Factorization

    return ratings.run_cuvee(data, clock, predictors=[Factorization(rank=rank, solver=SGD(epochs=epochs))])


def build_libmf(rank: int, epochs: int, regularization: float, learning_rate: float = 0.1) -> Any:
    from libmf.mf import MF

    penalties = {"lambda_p1": 0, "lambda_q1": 0, "lambda_p2": regularization, "lambda_q2": regularization}
    return MF(k=rank, nr_iters=epochs, eta=learning_rate, nr_threads=THREAD_COUNT, nr_bins=20, quiet=True, **penalties)


def run_libmf(data: Data, clock: Clock, **settings: Any) -> np.ndarray:
    users, items, model = data.encode_ids("user"), data.encode_ids("item"), build_libmf(**settings)
    rows = np.column_stack([users.train, items.train, data.train["rating"]]).astype(np.float32)
    with clock("fit"):
        model.fit(rows)
    with clock("predict"):  # the wrapper reads its argument in column-major order
        return model.predict(np.asfortranarray(np.column_stack([users.test, items.test])))


def run_recosystem(
    data: Data, clock: Clock, rank: int, epochs: int, regularization: float, learning_rate: float = 0.1
) -> np.ndarray:
    """R measures the training time, which therefore excludes starting R and transferring the rows."""
    with tempfile.TemporaryDirectory() as directory:
        for mode in ("user", "item"):
            codes = data.encode_ids(mode)
            codes.train.tofile(Path(directory, mode))
            codes.test.tofile(Path(directory, f"test_{mode}"))
        data.train["rating"].to_numpy().astype(np.float32).tofile(Path(directory, "rating"))
        Path(directory, "fit.R").write_text(_RECOSYSTEM_SCRIPT)
        command = ["Rscript", "fit.R", *map(str, (rank, epochs, regularization, learning_rate, THREAD_COUNT))]
        clock.seconds["fit"] = float(subprocess.check_output(command, cwd=directory))
        return np.fromfile(Path(directory, "predictions"))


def measure_epoch(data: Data, clock: Clock, run: Callable[..., Any], **settings: Any) -> None:
    """Record the time of an epoch from the difference between a long and a short fit, which cancels the setup."""
    short_clock = Clock()
    run(data, short_clock, epochs=_SHORT_EPOCH_COUNT, **settings)
    run(data, clock, epochs=_LONG_EPOCH_COUNT, **settings)
    extra_seconds = clock.seconds["fit"] - short_clock.seconds["fit"]
    clock.seconds["epoch"] = extra_seconds / (_LONG_EPOCH_COUNT - _SHORT_EPOCH_COUNT)


def run_lightfm(data: Data, clock: Clock, epochs: int, regularization: float, **settings: Any) -> np.ndarray:
    """Run LightFM with the logistic loss on binary ratings, with IDs and feature tables."""
    from lightfm import LightFM

    users, items = data.encode_ids("user"), data.encode_ids("item")
    signs = 2 * data.train["rating"].to_numpy().astype(np.float32) - 1
    interactions = sparse.coo_matrix((signs, (users.train, items.train)), (len(users.ids), len(items.ids)))
    options = {"num_threads": THREAD_COUNT}
    for name, ids, table in (("user_features", users.ids, data.users), ("item_features", items.ids, data.items)):
        blocks = [sparse.identity(len(ids)), *encode_feature_blocks(table, ids)]
        options[name] = sparse.hstack(blocks, format="csr", dtype=np.float32)
    model = LightFM(loss="logistic", user_alpha=regularization, item_alpha=regularization, random_state=0, **settings)
    with clock("fit"):
        model.fit(interactions, epochs=epochs, **options)
    with clock("predict"):
        return model.predict(users.test, items.test, **options)
