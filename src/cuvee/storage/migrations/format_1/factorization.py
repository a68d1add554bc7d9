"""Upgrades from format 1: factorization."""

from cuvee.storage.migrations.upgrade import Fields, ObjectBuilder, Upgrade

_SIGNAL_NAMES = {"doubt": "posterior_variance", "habit": "mean_time_effect"}


def _rename_signals(values: Fields, build_object: ObjectBuilder) -> Fields:
    return values | {"signals": {_SIGNAL_NAMES.get(name, name): signal for name, signal in values["signals"].items()}}


def _flatten_gibbs_settings(values: Fields, build_object: ObjectBuilder) -> Fields:
    solver = values.pop("solver")
    return values | {"sweep_count": solver.sweeps, "uses_history": solver.history, "prefers_ordinal": solver.ordinal}


UPGRADES = {
    "structure": Upgrade("cuvee.structure"),
    "feature map": Upgrade("cuvee.feature_map"),
    "embedding": Upgrade("cuvee.embedding", convert=_rename_signals),
    "factors": Upgrade("cuvee.factors"),
    "als": Upgrade("cuvee.als"),
    "als state": Upgrade(
        "cuvee.als_state",
        renamed={"usual_weight": "median_weight", "spectrum": "eigenvalues", "newcomer": "cold_start_vector"},
        added={"eigenvectors": None},
    ),
    "time effect": Upgrade("cuvee.time_effect", renamed={"starts": "indptr", "stretches": "buckets"}),
    "noise prior": Upgrade("cuvee.noise_prior", renamed={"level": "mean"}),
    "linear likelihood": Upgrade("cuvee.linear_likelihood"),
    "ordinal likelihood": Upgrade("cuvee.ordinal_likelihood", renamed={"cuts": "thresholds"}),
    "gibbs prior": Upgrade("cuvee.gibbs_prior"),
    "gibbs position": Upgrade("cuvee.gibbs_mode_state", renamed={"noise": "noise_prior"}),
    "gibbs posterior": Upgrade(
        "cuvee.gibbs_posterior",
        renamed={"positions": "mode_states", "user_reach": "user_second_moments", "usual_signals": "signal_moments"},
        added={"sketches": None, "update_count": 0},
        convert=_flatten_gibbs_settings,
    ),
    "gibbs": Upgrade("cuvee.gibbs"),
    "sgd link": Upgrade("cuvee.sgd_link", renamed={"centre": "center"}),
    "sgd penalty": Upgrade("cuvee.sgd_penalty"),
    "sgd": Upgrade("cuvee.sgd"),
    "sgd state": Upgrade(
        "cuvee.sgd_state", renamed={"noise": "gradient_scale", "pace": "step_scale"}, added={"sketches": None}
    ),
    "factorization": Upgrade("cuvee.factorization"),
    "crossed": Upgrade("cuvee.crossed"),
    "crossed factors": Upgrade("cuvee.crossed_factors", renamed={"known": "keys"}),
}
