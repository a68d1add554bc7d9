"""A generated impression log with 26 categorical and 13 numeric fields, and no user or item ID."""

import numpy as np
import polars as pl

from benchmarks.definitions import Data

CATEGORICAL_COLUMNS = [f"c{index}" for index in range(26)]
NUMERIC_COLUMNS = [f"n{index}" for index in range(13)]
_PAIR_COUNT, _STEP_COUNT, _LATENT_DIM = 16, 4, 3
_BATCH_SIZE = 500_000


def generate_impressions(row_count: int, test_row_count: int, max_cardinality: int) -> Data:
    """Return impressions whose categorical fields have from 4 to `max_cardinality` values, with Zipf frequencies.

    The log odds are a sum of an effect of each field, of inner products of latent vectors for 16 pairs of fields,
    which a factorization machine can represent, and of steps in triples of numeric fields, which favor trees.
    """
    rng = np.random.default_rng(0)
    cardinalities = np.geomspace(4, max_cardinality, len(CATEGORICAL_COLUMNS)).astype(int)
    effects = [rng.normal(0, 0.15, (size, 1 + _LATENT_DIM)).astype(np.float32) for size in cardinalities]
    phases = rng.uniform(0, 2 * np.pi, (len(NUMERIC_COLUMNS), 1 + _LATENT_DIM)).astype(np.float32)
    field_count = len(CATEGORICAL_COLUMNS) + len(NUMERIC_COLUMNS)
    pairs = [rng.choice(field_count, 2, replace=False) for _ in range(_PAIR_COUNT)]
    steps = [rng.choice(len(NUMERIC_COLUMNS), 3, replace=False) for _ in range(_STEP_COUNT)]

    def generate_batch(size: int) -> pl.DataFrame:
        codes = [((count + 1) ** rng.random(size)).astype(np.int32) - 1 for count in cardinalities]
        numbers = rng.standard_normal((len(NUMERIC_COLUMNS), size), np.float32)
        latents = [effect[column] for effect, column in zip(effects, codes, strict=True)]
        latents += [0.2 * np.sin(1.5 * column[:, None] + phase) for column, phase in zip(numbers, phases, strict=True)]
        log_odds = sum(latent[:, 0] for latent in latents) - 2
        log_odds += 6 * sum(np.vecdot(latents[left][:, 1:], latents[right][:, 1:]) for left, right in pairs)
        log_odds += 0.8 * sum((numbers[triple] > 0).all(axis=0) for triple in steps)
        categories = pl.DataFrame(codes, CATEGORICAL_COLUMNS).select(("v" + pl.all().cast(pl.String)).name.keep())
        clicks = (rng.random(size) * (1 + np.exp(-log_odds)) < 1).astype(np.int8)
        measurements = pl.DataFrame(np.exp(numbers), NUMERIC_COLUMNS, orient="col")
        return categories.cast(pl.Categorical).hstack(measurements).with_columns(label=clicks)

    def generate_table(size: int) -> pl.DataFrame:
        return pl.concat(generate_batch(min(_BATCH_SIZE, size - start)) for start in range(0, size, _BATCH_SIZE))

    return Data(generate_table(row_count), generate_table(test_row_count))


SETS = {"impressions": generate_impressions}
