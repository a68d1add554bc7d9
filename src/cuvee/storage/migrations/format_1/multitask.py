"""Upgrades from format 1: multitask."""

from cuvee.storage.migrations.format_1.trees import convert_boosted_trees
from cuvee.storage.migrations.upgrade import Upgrade

UPGRADES = {
    "boosting": Upgrade("cuvee.boosting"),
    "boosted trees": Upgrade("cuvee.fitted_boosting", convert=convert_boosted_trees),
    "learned kernel": Upgrade("cuvee.learned_kernel"),
    "task weights": Upgrade(
        "cuvee.task_weights",
        {"newcomers": "cold_start_map", "centre": "target_mean", "unit": "target_scale", "binary": "is_binary"},
    ),
    "means": Upgrade("cuvee.group_mean"),
    "fitted means": Upgrade("cuvee.fitted_group_mean"),
    "task model": Upgrade(
        "cuvee.task_model", {"spelling": "parse_options", "commonest": "tasks_by_size"}, {"library": "polars"}
    ),
}
