"""Generated ratings, events and clicks, in common and in extreme shapes."""

import numpy as np
import polars as pl

import cuvee
from benchmarks.definitions import Data

_MIN_TEST_ROWS = 20
_NOISE_COLUMN_COUNT = 200


def _split_randomly(rows: pl.DataFrame, users: pl.DataFrame, items: pl.DataFrame, test_fraction: float) -> Data:
    threshold = max(test_fraction, _MIN_TEST_ROWS / len(rows))
    is_test = np.random.default_rng(0).random(len(rows), np.float32) < threshold
    return Data(rows.filter(~is_test), rows.filter(is_test), users, items)


def generate_ratings(row_count: int, user_count: int, item_count: int) -> Data:
    return _split_randomly(*cuvee.generate_ratings(row_count, users=user_count, items=item_count), 0.1)


def generate_events(row_count: int, user_count: int, item_count: int) -> Data:
    return _split_randomly(*cuvee.generate_events(row_count, users=user_count, items=item_count), 0.1)


def generate_clicks(row_count: int, user_count: int, item_count: int) -> Data:
    return _split_randomly(*cuvee.generate_clicks(row_count, users=user_count, items=item_count), 0.1)


def generate_shape(row_count: int, user_count: int, item_count: int) -> Data:
    """Return ratings of which 1% are test rows, as in all the shapes below."""
    return _split_randomly(*cuvee.generate_ratings(row_count, users=user_count, items=item_count), 0.01)


def generate_giant_user(row_count: int, user_count: int, item_count: int) -> Data:
    """Return ratings in which one user rates `row_count` items, and the other users have a tenth as many rows."""
    rows, users, items = cuvee.generate_ratings(row_count // 10, users=user_count, items=item_count)
    giant_rows = rows.sample(row_count, with_replacement=True, seed=0)
    giant_rows = giant_rows.with_columns(user=0, item=np.arange(1, row_count + 1)).cast(rows.schema)
    return _split_randomly(pl.concat([rows, giant_rows]), users, items, 0.01)


def generate_long_ids(row_count: int, user_count: int, item_count: int) -> Data:
    """Return ratings whose IDs are URLs with a common prefix of about 100 characters."""
    urls = "https://shop.example/" + "catalog/" * 10 + pl.col("^(user|item)$").cast(pl.String)
    data = generate_shape(row_count, user_count, item_count)
    return Data(*(table.with_columns(urls.name.keep()) for table in data if table is not None))


def generate_wide_items(row_count: int, user_count: int, item_count: int) -> Data:
    """Return ratings whose item table has 200 more columns of noise."""
    data = generate_shape(row_count, user_count, item_count)
    noise = np.random.default_rng(0).normal(size=(item_count, _NOISE_COLUMN_COUNT))
    return data._replace(items=data.items.hstack(pl.DataFrame(noise)))


SETS = {
    "ratings": generate_ratings,
    "events": generate_events,
    "clicks": generate_clicks,
    **dict.fromkeys(("typical", "sparse", "dense", "large-catalog"), generate_shape),
    "giant-user": generate_giant_user,
    "long-ids": generate_long_ids,
    "wide": generate_wide_items,
}
