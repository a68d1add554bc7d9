"""Upgrades from format 1: schema."""

import math

from cuvee.storage.migrations.upgrade import Fields, ObjectBuilder, Upgrade


def _add_context_encoders(values: Fields, _: ObjectBuilder) -> Fields:
    return values | {"context_encoders": (None,) * (len(values["modes"]) - 2)}


UPGRADES = {
    "roles": Upgrade("cuvee.roles", added={"clock": None, "event": None, "indicator": None, "ignored": ()}),
    "schema": Upgrade(
        "cuvee.schema",
        {"spelling": "parse_options", "added_up": "merged_event_hashes", "bounds": "rating_bounds"},
        {
            "negative_label": 0,
            "keeps_duplicates": False,
            "event_names": (),
            "is_target_event": None,
            "item_table": None,
            "library": "polars",
            "merged_until": -math.inf,
        },
        _add_context_encoders,
    ),
}
