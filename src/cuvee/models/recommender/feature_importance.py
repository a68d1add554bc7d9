"""How much each feature column and each context contributes to a model's scores."""

import polars as pl

from cuvee.models.recommender.state import ModelState
from cuvee.protocols import SupportsImportance

_SCHEMA = pl.Schema({"of": pl.String, "feature": pl.String, "share": pl.Float64})


def compute_importance(model: ModelState) -> pl.DataFrame:
    """Return the importances of the first predictor that has any, largest first."""
    predictor = model.ensemble.find_predictor(SupportsImportance)  # type: ignore[type-abstract]
    rows = [tuple(row) for row in predictor.compute_importance(model.data, model.seed)] if predictor else []
    return pl.DataFrame(rows, _SCHEMA, orient="row").sort("share", descending=True, maintain_order=True)
