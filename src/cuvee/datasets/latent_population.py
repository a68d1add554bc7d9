"""The generative model of synthetic data.

Users and items have latent vectors, which determine the pairs that occur and their targets. Feature tables are noisy
functions of these vectors. Row counts are long-tailed, and a user's rows come in sessions that each have a bias.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.random import Generator
from numpy.typing import NDArray

from cuvee.arrays import Codes, Doubles, Floats, Longs, as_codes, as_floats, as_longs
from cuvee.data.sparse import build_indptr, expand_indptr
from cuvee.kernels.indexing import add_pair_dots
from cuvee.kernels.synthetic_sampling import sample_items
from cuvee.utils.parallel import parallel_map, split_by_work

_RANK = 16
_FACTOR_SCALES = as_floats(np.arange(1, _RANK + 1) ** -0.5 / math.sqrt(sum(1 / k for k in range(1, _RANK + 1))))
"""The scale of each latent factor. Their squares sum to 1, which is then the variance of the affinity."""
_BATCH_SIZE = 2**18
_START_TIME, _PERIOD = 1_577_836_800, 5 * 365 * 86_400
"""Five years from the start of 2020, in seconds."""
_ROWS_PER_SESSION, _SECONDS_PER_ROW = 12, 25
_INTERESTS_PER_USER = 30
_GENRES = "action animation comedy crime documentary drama fantasy horror musical romance thriller western"
_OCCUPATIONS = "artist clerk doctor engineer farmer lawyer retired student teacher writer"


class RowEffects(NamedTuple):
    """The terms of each row's target. `noise_scale` is near 1, and the others are about standard normal."""

    user_bias: Floats
    item_bias: Floats
    affinity: Floats
    session_bias: Floats
    drift: Floats
    noise_scale: Floats


class LatentPopulation:
    """Users and items with random latent parameters. Every method advances one random generator."""

    def __init__(self, row_count: int, user_count: int, item_count: int, seed: int) -> None:
        self.row_count, self.generator = row_count, np.random.default_rng(seed)
        self.user_vectors = sample_normal(self.generator, user_count, _RANK)
        self.item_vectors = sample_normal(self.generator, item_count, _RANK)
        self.user_bias, self.log_noise = sample_normal(self.generator, 2, user_count)
        self.log_popularity, quality, self.item_trend = sample_normal(self.generator, 3, item_count)
        self.item_bias = 0.4 * self.log_popularity + 0.9 * quality - 0.1
        self.join_times = self.generator.uniform(0, 0.9 * _PERIOD, user_count)

    def sample_rows(
        self,
        target_name: str,
        target_type: type[np.integer],
        sample_targets: Callable[[RowEffects, Generator], NDArray[Any]],
        selection_strength: float,
        is_distinct: bool,
    ) -> pl.DataFrame:
        """Return the observations. `selection_strength` scales the effect of affinity on which pairs occur."""
        user_count, item_count, row_count = len(self.user_vectors), len(self.item_vectors), self.row_count
        max_count = max(-(-row_count // user_count), item_count * 3 // 5) if is_distinct else row_count
        indptr = build_indptr(_sample_row_counts(self.generator, row_count, user_count, max_count))
        popularity = np.exp(1.6 * np.minimum(self.log_popularity, 0.5 + 0.75 * self.log_popularity))
        scaled_vectors = self.item_vectors * _FACTOR_SCALES
        items = self._sample_items(indptr, scaled_vectors * selection_strength, popularity, is_distinct)
        user_ids, targets = np.empty(row_count, np.int32), np.empty(row_count, target_type)
        milliseconds = np.empty(row_count, np.int64)

        def fill_batch(batch: tuple[slice, Generator]) -> None:
            user_range, generator = batch
            rows = slice(indptr[user_range.start], indptr[user_range.stop])
            users = expand_indptr(indptr[user_range.start : user_range.stop + 1]) + user_range.start
            seconds, session_bias = _sample_sessions(generator, users, self.join_times)
            affinity = np.zeros(len(users), np.float32)
            add_pair_dots(self.user_vectors, users, scaled_vectors, items[rows], affinity)
            effects = RowEffects(
                user_bias=self.user_bias[users],
                item_bias=self.item_bias[items[rows]],
                affinity=affinity,
                session_bias=session_bias,
                drift=self.item_trend[items[rows]] * as_floats(seconds * (3.5 / _PERIOD) - 2),
                noise_scale=np.exp(0.2 * self.log_noise[users]),
            )
            user_ids[rows] = users + 1
            targets[rows] = sample_targets(effects, generator)
            milliseconds[rows] = as_longs(seconds + _START_TIME) * 1000

        parallel_map(fill_batch, self._split_users(indptr))
        items += 1
        times = pl.Series(milliseconds).cast(pl.Datetime("ms"))
        return pl.DataFrame({"user": user_ids, "item": items, target_name: targets, "time": times})

    def sample_demographics(self) -> pl.DataFrame:
        """Return a user table with an age, a gender, an occupation and a join date."""
        ages = np.rint(36 * np.exp(0.3 * self._add_noise(self.user_vectors[:, 0]))).clip(12, 95)
        genders = as_codes(self._add_noise(self.user_vectors[:, 1]) > 0)
        occupations = _OCCUPATIONS.split()
        occupation_indices = self._score_categories(self.user_vectors, len(occupations)).argmax(axis=1)
        return _build_feature_table(
            "user",
            age=self._insert_nulls(pl.Series(ages).cast(pl.Int32)),
            gender=pl.Series(["F", "M"]).gather(genders),
            occupation=pl.Series(occupations).gather(occupation_indices),
            joined=pl.Series(as_codes((_START_TIME + self.join_times) // 86_400)).cast(pl.Date),
        )

    def sample_movie_features(self) -> pl.DataFrame:
        """Return an item table with a year, one to three genres and a critics' score."""
        years = 2020 - np.rint(15 * np.exp(0.6 * self._add_noise(self.item_vectors[:, 0]))).clip(0, 100)
        genres = _GENRES.split()
        top_genres = np.argsort(-self._score_categories(self.item_vectors, len(genres)), axis=1)[:, :3]
        genre_counts = pl.lit(pl.Series(self.generator.integers(1, 4, len(top_genres))))
        critics = pl.Series(6 + 1.2 * self._add_noise(self.item_bias), dtype=pl.Float64).round(1)
        return _build_feature_table(
            "item",
            year=pl.Series(years).cast(pl.Int32),
            genres=_gather_lists(pl.Series(genres), top_genres).list.head(genre_counts),
            critics=self._insert_nulls(critics),
        )

    def sample_interests(self) -> pl.DataFrame:
        """Return a user table with a list of topics."""
        user_count = len(self.user_vectors)
        names = [f"topic {index}" for index in range(min(max(user_count // 30, 100), 1000))]
        topic_vectors = sample_normal(self.generator, len(names), _RANK) * _FACTOR_SCALES * 1.5
        indptr = _INTERESTS_PER_USER * np.arange(user_count + 1, dtype=np.int64)
        popularity = self.generator.lognormal(0, 0.7, len(names))
        topics = self._sample_items(indptr, topic_vectors, popularity, is_distinct=True)
        interests = _gather_lists(pl.Series(names, dtype=pl.Enum(names)), topics.reshape(user_count, -1))
        return _build_feature_table("user", interests=interests)

    def sample_content_vectors(self) -> pl.DataFrame:
        """Return an item table with a dense vector."""
        parameters = self._add_noise(np.column_stack([self.item_vectors, self.item_bias]))
        content = self._add_noise(parameters @ sample_normal(self.generator, _RANK + 1, 100) / math.sqrt(_RANK + 1))
        return _build_feature_table("item", content=pl.Series(content))

    def _sample_items(self, indptr: Longs, vectors: Floats, popularity: NDArray[Any], is_distinct: bool) -> Codes:
        """Return, for the rows of each user in `indptr`, indices into `vectors`, by popularity and affinity."""
        proposal_counts = as_longs(np.ceil(popularity * (32 / popularity.mean())))
        proposals = np.repeat(as_codes(np.arange(len(vectors))), proposal_counts)
        items = np.empty(indptr[-1], np.int32)

        def fill_batch(batch: tuple[slice, Generator]) -> None:
            users, generator = batch
            seed, last_user = int(generator.integers(2**63)), np.zeros(len(vectors), np.int32)
            batch_indptr = indptr[users.start : users.stop + 1]
            sample_items(
                seed, batch_indptr, self.user_vectors[users], vectors, proposals, is_distinct, last_user, items
            )

        parallel_map(fill_batch, self._split_users(indptr))
        return items

    def _split_users(self, indptr: Longs) -> list[tuple[slice, Generator]]:
        """Return batches of users, each with its own generator, so that the thread count does not matter."""
        batches = split_by_work(indptr, _BATCH_SIZE)
        return list(zip(batches, self.generator.spawn(len(batches)), strict=True))

    def _add_noise(self, values: Floats) -> Floats:
        """Return standard normal values whose correlation with the standard normal `values` is 0.8."""
        return 0.8 * values + 0.6 * sample_normal(self.generator, *values.shape)

    def _score_categories(self, vectors: Floats, category_count: int) -> Floats:
        return self._add_noise(vectors @ (sample_normal(self.generator, category_count, _RANK) * _FACTOR_SCALES).T)

    def _insert_nulls(self, column: pl.Series) -> pl.Series:
        return column.set(pl.Series(self.generator.random(len(column)) < 0.05), None)


def sample_normal(generator: Generator, *shape: int) -> Floats:
    """Return standard normal float32 values."""
    return generator.standard_normal(shape, np.float32)


def _sample_row_counts(generator: Generator, row_count: int, user_count: int, max_count: int) -> Longs:
    """Return long-tailed counts of at most `max_count` that sum to `row_count`. None is 0 if there are enough rows."""
    activity = generator.lognormal(0, 1.1, user_count)
    counts = np.full(user_count, int(row_count >= user_count), np.int64)
    while remaining_count := row_count - counts.sum():
        users = np.flatnonzero(counts < max_count)
        increments = generator.multinomial(remaining_count, activity[users] / activity[users].sum())
        counts[users] = np.minimum(counts[users] + increments, max_count)
    return counts


def _sample_sessions(generator: Generator, users: Codes, join_times: Doubles) -> tuple[Doubles, Floats]:
    """Return, for rows that are grouped by user, the seconds since `_START_TIME` and the bias of the row's session."""
    starts_user = np.diff(users, prepend=-1) > 0
    starts_session = starts_user | (generator.random(len(users), np.float32) < 1 / _ROWS_PER_SESSION)
    first_rows = np.flatnonzero(starts_user)
    row_counts = np.diff(first_rows, append=len(users))
    sessions = np.cumsum(starts_session) - 1

    def repeat_by_user(values: Doubles) -> Doubles:
        return np.repeat(values, row_counts)

    # A user's sessions are a Poisson process, rescaled to run from the join time to the end of the period.
    arrivals = np.cumsum(generator.standard_exponential(starts_session.sum() + 1))
    first_arrivals = arrivals[sessions[first_rows]]
    end_arrivals = arrivals[sessions[first_rows + row_counts - 1] + 1]
    start_times = join_times[users[first_rows]]
    time_scales = (_PERIOD - start_times) / (end_arrivals - first_arrivals)
    session_offsets = (arrivals[sessions] - repeat_by_user(first_arrivals)) * repeat_by_user(time_scales)
    elapsed = np.cumsum(generator.standard_exponential(len(users)) * _SECONDS_PER_ROW)
    seconds = repeat_by_user(start_times) + session_offsets + (elapsed - repeat_by_user(elapsed[first_rows]))
    return seconds, sample_normal(generator, len(arrivals))[sessions]


def _gather_lists(names: pl.Series, indices: NDArray[np.integer]) -> pl.Series:
    return names.gather(as_codes(indices).ravel().view(np.uint32)).reshape(indices.shape).arr.to_list()


def _build_feature_table(id_name: str, **columns: pl.Series) -> pl.DataFrame:
    return pl.DataFrame(columns).select(pl.int_range(1, pl.len() + 1, dtype=pl.Int32).alias(id_name), pl.all())
