"""Upgrades from format 1: the predictors of implicit feedback."""

import numpy as np

from cuvee.storage.migrations.upgrade import Fields, ObjectBuilder, Upgrade


def _convert_profiles(values: Fields, build_object: ObjectBuilder) -> Fields:
    """Format 1 stored each user's weighted items. They become a sequence, and the weighting becomes a profile."""
    matrix, event_count = values["profiles"], len(values["profiles"].indices)
    sequences = {
        "indptr": matrix.indptr,
        "items": matrix.indices,
        "item_count": matrix.column_count,
        "weights": np.ones(event_count, np.float32),
        "pair_weights": matrix.values,
        "starts_step": np.ones(event_count, np.bool_),
        "clock": np.ones(event_count, np.float32),
        "event_types": None,
        "is_target_event": None,
        "median_weight": values.pop("usual_weight"),
        "time_quantiles": np.zeros(0),
    }
    decay, max_length = (0.7, 10) if values["method"].name == "up next" else (1.0, 2**20)
    profile = {"suffix": "", "decay": decay, "max_length": max_length, "event_type": None, "averages_ties": decay == 1}
    return values | {
        "sequences": build_object("cuvee.sequences", sequences),
        "profiles": (build_object("cuvee.profile", profile),),
    }


UPGRADES = {
    "popularity": Upgrade("cuvee.popularity"),
    "popular items": Upgrade("cuvee.popular_items", {"marks": "time_quantiles"}),
    "associations": Upgrade("cuvee.item_item_model", added={"normalizes_scores": False}, convert=_convert_profiles),
    "ease": Upgrade("cuvee.ease", added={"item_power": 0.0, "neighbor_count": 64}),
    "close together": Upgrade("cuvee.close_together"),
    "up next": Upgrade("cuvee.up_next"),
    "random walk": Upgrade("cuvee.random_walk"),
}
