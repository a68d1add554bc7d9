"""Upgrades from format 1: multilabel."""

import numpy as np

from cuvee.storage.migrations.upgrade import Fields, ObjectBuilder, Upgrade


def _add_label_set_fields(fields: Fields, build_object: ObjectBuilder) -> Fields:
    """Return `fields` with the threshold 0.5. Every label is a candidate, so no fallback probability is used."""
    decoder = build_object("cuvee.threshold_decoder", {"threshold": 0.5, "allows_empty": True})
    fallback = tuple(np.zeros(label_set.label_count, np.float32) for label_set in fields["sets"])
    return fields | {"decoders": (decoder,) * len(fallback), "fallback_probabilities": fallback}


UPGRADES = {
    "label kernel": Upgrade("cuvee.label_kernel"),
    "label nearness": Upgrade("cuvee.rbf_label_model"),
    "label metric": Upgrade(
        "cuvee.label_metric",
        {"scales": "feature_scales", "topics": "projection", "centre": "projection_mean", "share": "projection_weight"},
    ),
    "label weights": Upgrade(
        "cuvee.label_weights", {"shares": "frequencies", "linear": "linear_weights", "parts": "rbf_models"}
    ),
    "label set": Upgrade("cuvee.label_set", {"unknown": "unknown_column", "absent": "absent_column"}),
    "label model": Upgrade(
        "cuvee.label_model",
        added={"library": "polars", "normalizer": None, "value_columns": {}},
        convert=_add_label_set_fields,
    ),
}
