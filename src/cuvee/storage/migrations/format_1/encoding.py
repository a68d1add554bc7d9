"""Upgrades from format 1: encoding."""

from cuvee.storage.migrations.upgrade import Upgrade

UPGRADES = {
    "vocabulary": Upgrade("cuvee.vocabulary", {"starts": "offsets"}),
    "token encoder": Upgrade("cuvee.token_encoder"),
    "dense vector encoder": Upgrade("cuvee.dense_vector_encoder", {"centre": "mean", "spread": "scale"}),
    "sparse vector encoder": Upgrade("cuvee.sparse_vector_encoder"),
    "numeric encoder": Upgrade(
        "cuvee.numeric_encoder", {"spelling": "parse_options", "centre": "mean", "spread": "scale"}
    ),
    "encoder": Upgrade("cuvee.encoder", {"parts": "column_encoders"}),
    "bins": Upgrade("cuvee.bins", {"spelling": "parse_options", "centres": "centers"}),
    "linear kernel": Upgrade("cuvee.linear_kernel"),
    "rbf kernel": Upgrade("cuvee.rbf_kernel"),
    "landmarks": Upgrade("cuvee.landmarks", {"sharpness": "gamma"}),
    "kernel map": Upgrade("cuvee.kernel_map"),
    "inputs": Upgrade("cuvee.inputs"),
    "entities": Upgrade("cuvee.entities"),
}
