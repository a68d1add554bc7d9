"""Upgrades from format 1: ranking."""

from cuvee.storage.migrations.upgrade import Upgrade

UPGRADES = {
    "ranking model": Upgrade(
        "cuvee.ranking_model", {"spelling": "parse_options"}, {"blend": None, "has_rows": None, "library": "polars"}
    ),
}
