"""Functions that cut test rows from `data.train`, for hyperparameter searches and for derived benchmarks."""

import numpy as np
import polars as pl

from benchmarks.definitions import Data

MIN_LIKED_RATING = 4
_TEST_FRACTION = 0.1


def _split_rows(data: Data, is_test: pl.Expr | np.ndarray) -> Data:
    return data._replace(train=data.train.filter(~is_test), test=data.train.filter(is_test))


def merge_test_rows(data: Data) -> Data:
    """Return the data with all rows in `train`, so that they can be split differently."""
    return data._replace(train=pl.concat([data.train, data.test]), test=data.test.clear())


def split_randomly(data: Data) -> Data:
    return _split_rows(data, np.random.default_rng(0).random(len(data.train)) < _TEST_FRACTION)


def split_by_time(data: Data) -> Data:
    """Hold out the latest tenth of the rows."""
    time = pl.col("time").to_physical()
    return _split_rows(data, time > time.quantile(1 - _TEST_FRACTION))


def split_last_events(data: Data) -> Data:
    """Hold out the rows at each user's latest time, unless the user has no earlier row."""
    time = pl.col("time")
    return _split_rows(data, (time == time.max().over("user")) & (time > time.min().over("user")))


def split_sessions(data: Data) -> Data:
    """Hold out a tenth of the users. Their last events are the test rows, and their other events are the history."""
    users = data.train["user"].unique().sort()
    data = _split_rows(data, pl.col("user").is_in(users.sample(fraction=_TEST_FRACTION, seed=0).implode()))
    held_out = split_last_events(Data(data.test, data.test))
    return data._replace(test=held_out.test, history=held_out.train)


def split_latest_liked(data: Data) -> Data:
    """Hold out the latest fifth of each user's ratings, and keep only the liked ones as test rows."""
    position = pl.col("time").rank("ordinal").over("user")
    data = _split_rows(data, 5 * position > 4 * pl.len().over("user"))
    return data._replace(test=data.test.filter(pl.col("rating") >= MIN_LIKED_RATING))


def binarize_ratings(data: Data) -> Data:
    """Return the data with a rating of 1 for a liked item, and of 0 for any other."""
    is_liked = (pl.col("rating") >= MIN_LIKED_RATING).cast(pl.Int8)
    return data._replace(train=data.train.with_columns(is_liked), test=data.test.with_columns(is_liked))
