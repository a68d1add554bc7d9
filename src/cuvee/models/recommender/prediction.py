"""Predictions with their intervals."""

from functools import reduce

import numpy as np
import polars as pl

from cuvee.arrays import Codes, Doubles, Floats, Longs
from cuvee.blending.rating_distribution import tilt_histograms
from cuvee.data.dataset import ITEM, MAX_LEVELS, UNKNOWN, USER, Dataset, Queries
from cuvee.data.id_columns import gather_rows
from cuvee.errors import SettingError
from cuvee.models.recommender.state import ModelState
from cuvee.options import format_option
from cuvee.utils.parallel import QUERY_BATCH_SIZE, parallel_map, split_range
from cuvee.utils.progress import track_progress

NOTHING_KNOWN, FEATURES_KNOWN, ID_KNOWN = range(3)
_BASES = (
    *("nothing", "features only", "item ID only"),
    *("features only", "features only", "item ID and user features"),
    *("user ID only", "user ID and item features", "both IDs"),
)
"""Indexed by 3 × what is known of the user + what is known of the item."""
_HISTOGRAM_PRIOR_COUNT = 10
_BATCHES_PER_PROGRESS_STEP = 64
_EVENT_BATCH_SIZE = 2048
"""The scores of events cost time for each distinct user, so their queries are sorted by user, in smaller batches."""


def predict_queries(model: ModelState, queries: Queries, level: float, probabilities: bool) -> pl.DataFrame:
    """Return the columns prediction, std, lower, upper and basis, and with `probabilities` one for each rating."""
    transform = model.blend.transform
    if probabilities and (transform.is_logistic or not transform.is_discrete):
        raise SettingError(f"{format_option('probabilities')} requires ratings with at most {MAX_LEVELS} levels.")
    histograms = _count_ratings_by_user(model.data, transform.levels) if probabilities else None
    order, batch_size = None, QUERY_BATCH_SIZE
    if not model.data.feedback_type.has_target:
        order, batch_size = np.argsort(queries.codes[USER], kind="stable"), _EVENT_BATCH_SIZE
        queries = queries.take(order)

    def predict_batch(rows: slice) -> pl.DataFrame:
        batch = queries.take(rows)
        values, segments, output = model.scorer.estimate(batch)
        row_counts = compute_min_row_counts(model.data, batch) if transform.is_logistic else 0
        lower, upper = model.blend.compute_interval(output, values, segments, row_counts, level)
        numbers = {"prediction": output.prediction, "std": output.std, "lower": lower, "upper": upper}
        columns = [pl.Series(name, column.astype(np.float64)) for name, column in numbers.items()]
        basis_indices = 3 * classify_entities(model.data, batch, USER) + classify_entities(model.data, batch, ITEM)
        columns.append(gather_rows(pl.Series("basis", _BASES), basis_indices))
        if histograms is not None:
            distribution = tilt_histograms(
                histograms[batch.codes[USER]], transform.levels, output.prediction, output.std
            )
            columns += [
                pl.Series(f"p({np.format_float_positional(rating, trim='-')})", column)
                for rating, column in zip(transform.levels, distribution.T, strict=True)
            ]
        return pl.DataFrame(columns)

    batches = split_range(len(queries), batch_size) or [slice(0)]
    steps = track_progress(split_range(len(batches), _BATCHES_PER_PROGRESS_STEP), "Predicting")
    # pl.concat would wait for the threads of Polars, which a forked child does not have.
    tables = [table for step in steps for table in parallel_map(predict_batch, batches[step])]
    predictions = reduce(pl.DataFrame.vstack, tables)
    if order is None:
        return predictions
    positions = np.empty_like(order)
    positions[order] = np.arange(len(order))
    return pl.DataFrame([gather_rows(column.rechunk(), positions) for column in predictions])


def compute_min_row_counts(data: Dataset, queries: Queries) -> Longs:
    """Return the number of training rows of each query's least observed entity."""
    counts = np.full(len(queries), data.total_row_count)
    for index, mode in enumerate(data.modes):
        codes = queries.codes[index]
        if mode.has_ids:
            is_missing_context = (codes == UNKNOWN) & (index > ITEM)
            np.minimum(counts, data.counts[index].take(codes), out=counts, where=~is_missing_context)
    return counts


def classify_entities(data: Dataset, queries: Queries, mode: int) -> Codes:
    """Return `ID_KNOWN`, `FEATURES_KNOWN` or `NOTHING_KNOWN` for each query's entity in `mode`."""
    codes, features = queries.codes[mode], data.modes[mode].features
    if not data.modes[mode].has_ids:
        return np.full_like(codes, FEATURES_KNOWN)
    has_features = np.zeros(len(codes), np.bool_)
    if features:
        has_features = (codes != UNKNOWN) & (features.matrix.indptr[codes + 1] > features.matrix.indptr[codes])
    if mode in queries.query_features:
        has_features |= queries.query_features[mode].rows > 0
    return np.where(data.counts[mode].take(codes) > 0, np.int32(ID_KNOWN), has_features)


def _count_ratings_by_user(data: Dataset, levels: Floats) -> Doubles:
    """Return each user's histogram of ratings, smoothed toward the histogram of all ratings."""
    level_indices = np.searchsorted((levels[1:] + levels[:-1]) / 2, data.target)
    entries = data.codes[USER].astype(np.int64) * len(levels) + level_indices
    counts = np.bincount(entries, minlength=data.sizes[USER] * len(levels)).reshape(-1, len(levels))
    return counts + _HISTOGRAM_PRIOR_COUNT * (counts.sum(axis=0) + 0.5) / max(1, len(data))
