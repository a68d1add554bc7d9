"""Generated ratings, events and clicks of any size, for demonstrations, tests and benchmarks."""

import math
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.random import Generator
from numpy.typing import NDArray

from cuvee.arrays import Floats
from cuvee.datasets.latent_population import LatentPopulation, RowEffects, sample_normal
from cuvee.errors import SettingError
from cuvee.utils.memory import check_available_memory
from cuvee.utils.validation import check_integer

MAX_COUNT = 2**31 - 2
"""The maximum number of rows, of users and of items."""


class Generated(NamedTuple):
    """A table of observations and the feature tables of its users and items."""

    rows: pl.DataFrame
    """Sorted by user and then by time. IDs count from 1."""
    users: pl.DataFrame
    items: pl.DataFrame


def generate_ratings(rows: int, *, users: int | None = None, items: int | None = None, seed: int = 0) -> Generated:
    """Generate ratings of 1 to 5 stars, at most one for each pair, that are about as predictable as MovieLens.

    `rating = round(3.3 + 0.5 user_bias + 0.55 item_bias + 0.5 affinity + 0.25 session_bias + 0.15 drift + noise)`

    Parameters
    ----------
    rows
        The number of rows.
    users, items
        The number of users and of items. By default they follow from `rows`.
    seed
        The random seed.

    Returns
    -------
    Generated
        The tables `rows`, `users` and `items`.

    Raises
    ------
    SettingError
        If a count is out of range.
    """

    def sample_ratings(effects: RowEffects, generator: Generator) -> Floats:
        static_mean = 3.3 + 0.5 * effects.user_bias + 0.55 * effects.item_bias + 0.5 * effects.affinity
        noise = 0.8 * effects.noise_scale * sample_normal(generator, len(static_mean))
        return np.rint(static_mean + 0.25 * effects.session_bias + 0.15 * effects.drift + noise).clip(1, 5)

    population = _build_population(rows, users, items, seed, has_distinct_pairs=True)
    table = population.sample_rows("rating", np.int8, sample_ratings, selection_strength=0.6, is_distinct=True)
    return Generated(table, population.sample_demographics(), population.sample_movie_features())


def generate_events(rows: int, *, users: int | None = None, items: int | None = None, seed: int = 0) -> Generated:
    """Generate implicit feedback, with one row for each pair and its number of `plays`.

    Users choose items mostly by their affinity, the inner product of their latent vectors.

    Parameters
    ----------
    rows
        The number of rows.
    users, items
        The number of users and of items. By default they follow from `rows`.
    seed
        The random seed.

    Returns
    -------
    Generated
        The tables `rows`, `users` and `items`.

    Raises
    ------
    SettingError
        If a count is out of range.
    """

    def sample_play_counts(effects: RowEffects, generator: Generator) -> Floats:
        log_mean = (
            0.5 * effects.user_bias + 0.3 * effects.item_bias + 0.5 * effects.affinity + 0.2 * effects.session_bias
        )
        return np.ceil(np.exp(log_mean + 0.8 * sample_normal(generator, len(log_mean))))

    population = _build_population(rows, users, items, seed, has_distinct_pairs=True)
    table = population.sample_rows("plays", np.int32, sample_play_counts, selection_strength=2.0, is_distinct=True)
    return Generated(table, population.sample_demographics(), population.sample_movie_features())


def generate_clicks(rows: int, *, users: int | None = None, items: int | None = None, seed: int = 0) -> Generated:
    """Generate impressions with a `click` of 0 or 1. Pairs can repeat.

    Each user has 30 `interests` out of up to 1,000, and each item has a `content` vector of 100 numbers.
    `logit P(click) = -2 + 0.6 user_bias + 0.6 item_bias + 1.2 affinity + 0.3 session_bias + 0.2 drift`

    Parameters
    ----------
    rows
        The number of rows.
    users, items
        The number of users and of items. By default they follow from `rows`.
    seed
        The random seed.

    Returns
    -------
    Generated
        The tables `rows`, `users` and `items`.

    Raises
    ------
    SettingError
        If a count is out of range.
    """

    def sample_clicks(effects: RowEffects, generator: Generator) -> NDArray[Any]:
        static_logit = -2 + 0.6 * effects.user_bias + 0.6 * effects.item_bias + 1.2 * effects.affinity
        logit = static_logit + 0.3 * effects.session_bias + 0.2 * effects.drift
        return generator.random(len(logit), np.float32) * (1 + np.exp(-logit)) < 1

    population = _build_population(rows, users, items, seed, has_distinct_pairs=False)
    table = population.sample_rows("click", np.int8, sample_clicks, selection_strength=0.3, is_distinct=False)
    return Generated(table, population.sample_interests(), population.sample_content_vectors())


def _build_population(
    rows: int, users: int | None, items: int | None, seed: int, has_distinct_pairs: bool
) -> LatentPopulation:
    """Return a population whose default proportions are those of MovieLens or, if pairs repeat, of a news site."""
    rows, seed = check_integer("rows", rows, 1, MAX_COUNT), check_integer("seed", seed, 0)
    users = None if users is None else check_integer("users", users, 1, MAX_COUNT)
    items = None if items is None else check_integer("items", items, 1, MAX_COUNT)
    base_count = math.isqrt(10 * rows)
    if has_distinct_pairs:
        users = users or max(rows // 143, min(base_count, rows), 2 * rows // items if items else 1)
        items = items or max(base_count, 2 * rows // users)
        if rows > users * items:
            raise SettingError(f"rows must be at most users * items, which is {users * items:,}, got {rows:,}.")
    else:
        users, items = users or rows // 14 + 1, items or max(rows // 287, base_count // 3)
    byte_count = 20.0 * rows + 400.0 * users + (400.0 if has_distinct_pairs else 1200.0) * items
    task = f"Generating {rows:,} rows of {users:,} users and {items:,} items"
    check_available_memory(byte_count, task, "Reduce rows, users or items.")
    return LatentPopulation(rows, users, items, seed)
