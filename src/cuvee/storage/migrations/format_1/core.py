"""Upgrades from format 1: data sets, ensembles and the recommender."""

from cuvee.storage.migrations.upgrade import Fields, ObjectBuilder, Upgrade

_DATASET_FIELDS = {
    "event_values": None,
    "event": None,
    "is_target_event": None,
    "is_every_event_seen": False,
    "global_mean_weight": None,
}


def _nest_ensemble(values: Fields, build_object: ObjectBuilder) -> Fields:
    ensemble = {name: values.pop(name) for name in ("predictors", "blend", "settings", "out_of_fold")}
    return values | {"ensemble": build_object("cuvee.ensemble", ensemble)}


UPGRADES = {
    "sparse": Upgrade("cuvee.sparse", {"starts": "indptr", "columns": "indices", "width": "column_count"}),
    "features": Upgrade("cuvee.features"),
    "mode": Upgrade("cuvee.mode", added={"is_binned": False}),
    "queries": Upgrade(
        "cuvee.queries", {"described": "query_features"}, {"is_next_event": False, "include_seen": False}
    ),
    "dataset": Upgrade("cuvee.dataset", added=_DATASET_FIELDS | {"global_counts": None}),
    "fitted partition": Upgrade("cuvee.dataset", {"all_counts": "global_counts"}, _DATASET_FIELDS),
    "model": Upgrade("cuvee.model", {"held_out": "out_of_fold"}, {"choice_ensemble": None}, _nest_ensemble),
    "ensemble": Upgrade(
        "cuvee.task_ensemble", {"seen": "has_rows"}, {"settings": (), "out_of_fold": None, "row_counts": None}
    ),
}
