"""Upgrades from format 1, with one module for each group of stored types."""

from cuvee.storage.migrations.format_1 import (
    blending,
    core,
    encoding,
    event_predictors,
    factorization,
    multilabel,
    multitask,
    parsing,
    ranking,
    rating_predictors,
    schema,
    time_series,
)

UPGRADES = {
    **blending.UPGRADES,
    **core.UPGRADES,
    **encoding.UPGRADES,
    **event_predictors.UPGRADES,
    **factorization.UPGRADES,
    **multilabel.UPGRADES,
    **multitask.UPGRADES,
    **parsing.UPGRADES,
    **ranking.UPGRADES,
    **rating_predictors.UPGRADES,
    **schema.UPGRADES,
    **time_series.UPGRADES,
}
