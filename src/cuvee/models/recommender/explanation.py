"""The contributions to a prediction."""

import numpy as np
import polars as pl

from cuvee.arrays import Codes, Floats, as_doubles
from cuvee.data.dataset import ITEM, UNKNOWN, USER, Queries
from cuvee.data.event_values import name_event_types
from cuvee.data.io import open_table
from cuvee.models.recommender.state import ModelState
from cuvee.protocols import SupportsExplanation
from cuvee.training.ensemble import Ensemble
from cuvee.utils.parallel import QUERY_BATCH_SIZE, parallel_map, split_range


def explain_queries(
    model: ModelState, table: pl.DataFrame, queries: Queries, item_count: int, short: bool
) -> pl.DataFrame:
    """Return rows whose `part` names an estimate (if `short`, a predictor), the constant or an "own rating"."""

    def explain_batch(rows: slice) -> pl.DataFrame:
        batch = queries.take(rows)
        result = _list_contributions(model, batch)
        if short:
            result = _sum_by_predictor(result, model.ensemble.map_estimates_to_predictors(queries))
        else:
            labels = {name: name_event_types(model.schema.event_names, name) for name in model.blend.names}
            result = result.with_columns(pl.col("part").replace(labels))
            predictions = result.select("row", "prediction").unique("row")
            ratings = _list_influential_ratings(model, batch, item_count).join(
                predictions, on="row", maintain_order="left"
            )
            result = pl.concat([result, ratings], how="diagonal").sort("row", maintain_order=True)
        return result.with_columns(pl.col("row") + rows.start)

    result = pl.concat(parallel_map(explain_batch, split_range(len(queries), QUERY_BATCH_SIZE) or [slice(0, 0)]))
    roles = model.schema.roles.match_table(open_table(table))
    ids = table.select(filter(None, (roles.user, roles.item)))
    ids = ids.rename(lambda name: f"{name} ID" if name in result.columns else name)
    return result.select("row", *(ids[result["row"]] if ids.width else ()), pl.exclude("row"))


def _list_contributions(model: ModelState, queries: Queries) -> pl.DataFrame:
    """Return contributions that sum to the prediction or, under a logistic link, to its log odds."""
    values, _, output = model.scorer.estimate(queries)
    transform, names = model.blend.transform, (*model.blend.names, "constant")
    weights, predictions = output.weights.astype(np.float64), output.prediction.astype(np.float64)
    if transform.is_logistic:
        estimates = transform.standardize_estimates(values).astype(np.float64)
    else:  # the constant absorbs the centering, and any clipping to the scale
        estimates = np.column_stack([values, np.ones(len(values))])
        weights[:, -1] = predictions - (weights * estimates)[:, :-1].sum(axis=1)
    return pl.DataFrame(
        {
            "row": np.arange(len(values)).repeat(len(names)),
            "prediction": predictions.repeat(len(names)),
            "part": pl.Series(names).gather(np.tile(np.arange(len(names)), len(values))),
            "estimate": estimates.ravel(),
            "weight": weights.ravel(),
            "contribution": (weights * estimates).ravel(),
        }
    )


def _sum_by_predictor(contributions: pl.DataFrame, predictor_names: dict[str, str]) -> pl.DataFrame:
    by_predictor = contributions.group_by(
        "row", "prediction", pl.col("part").replace(predictor_names), maintain_order=True
    )
    return by_predictor.agg(pl.col("weight", "contribution").sum())


def find_contributing_items(ensemble: Ensemble, queries: Queries, count: int) -> tuple[Codes, Floats]:
    """Return the user's items that raise each estimate most, by the first predictor that can name them."""
    explainer = ensemble.find_predictor(SupportsExplanation)  # type: ignore[type-abstract]
    if explainer and count:
        return explainer.find_contributing_items(queries, count)
    return np.zeros((len(queries), count), np.int32), np.zeros((len(queries), count), np.float32)


def _list_influential_ratings(model: ModelState, queries: Queries, count: int) -> pl.DataFrame:
    """Return the user's ratings with `influence`: what each added to the estimate of the predictor that names it."""
    items, influences = find_contributing_items(model.ensemble, queries, count)
    rows, positions = np.nonzero(items != UNKNOWN)
    rated_items = items[rows, positions]
    ratings = pl.repeat(None, len(rows), dtype=pl.Float64, eager=True)  # an event has no rating
    if model.data.feedback_type.has_target:
        ratings = pl.Series(as_doubles(model.data.get_mean_targets(queries.codes[USER][rows], rated_items)))
    return pl.DataFrame(
        {
            "row": rows,
            "part": pl.repeat("own rating", len(rows), eager=True),
            "rated_item": model.schema.get_vocabulary(ITEM).decode(rated_items),
            "rating": ratings,
            "influence": influences[rows, positions].astype(np.float64),
        }
    )
