"""Upgrades from format 1: blends and combiners."""

from cuvee.storage.migrations.upgrade import Fields, ObjectBuilder, Upgrade

_ADDED_SEGMENT_COUNT = 3


def _add_list_segments(values: Fields, build_object: ObjectBuilder) -> Fields:
    """A blend of format 1 is not listwise, so no query reaches the added segments."""
    segment_blends = values["segment_blends"]
    return values | {"segment_blends": segment_blends + segment_blends[:1] * _ADDED_SEGMENT_COUNT}


def _add_equal_factors(values: Fields, build_object: ObjectBuilder) -> Fields:
    return values | {"factors": tuple(1 / len(values["members"]) for _ in values["members"])}


UPGRADES = {
    **{
        f"{name} combiner": Upgrade(f"cuvee.{name}_combiner")
        for name in ("global", "trees", "weighted", "auto", "clusters", "error", "spectrum", "svm")
    },
    "fixed weights": Upgrade("cuvee.fixed_weights"),
    "plane tree": Upgrade("cuvee.plane_tree"),
    "forest": Upgrade("cuvee.forest"),
    "linear weights": Upgrade("cuvee.linear_weights"),
    "averaged weights": Upgrade("cuvee.weighted_sum", convert=_add_equal_factors),
    "cluster weights": Upgrade("cuvee.cluster_weights", {"seeds": "centers", "sharpness": "inverse_temperature"}),
    "stacked weights": Upgrade("cuvee.stacked_weights", {"share": "inner_weight"}),
    "error model": Upgrade("cuvee.error_model", {"slopes": "coefficients", "floors": "min_errors"}),
    "spectra": Upgrade("cuvee.spectrum_weights"),
    "support vectors": Upgrade("cuvee.support_vectors", {"strengths": "dual_coefficients"}),
    "decision tree": Upgrade("cuvee.decision_tree", {"signal": "signal_indices", "leanings": "margins"}),
    "pair weights": Upgrade("cuvee.pair_weights"),
    "held-out table": Upgrade("cuvee.out_of_fold", {"situations": "segments"}),
    "scale": Upgrade(
        "cuvee.target_transform", {"discrete": "is_discrete", "centre": "mean", "unit": "scale"}, {"offset": None}
    ),
    "spread": Upgrade("cuvee.residual_model", {"size": "base_std", "slopes": "coefficients"}),
    "signal ranges": Upgrade("cuvee.signal_scaler", {"deviation": "std"}),
    "blend part": Upgrade(
        "cuvee.segment_blend", {"ranges": "scaler", "weigher": "combiner", "spread": "residual_model"}
    ),
    "blend": Upgrade(
        "cuvee.blend",
        {"scale": "transform", "leading": "global_weights", "parts": "segment_blends"},
        {"is_listwise": False},
        _add_list_segments,
    ),
}
