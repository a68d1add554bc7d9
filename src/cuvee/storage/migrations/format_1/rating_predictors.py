"""Upgrades from format 1: rating predictors."""

from cuvee.storage.migrations.upgrade import Upgrade

UPGRADES = {
    "biases": Upgrade(
        "cuvee.biases", {"of_users": "user_biases", "of_items": "item_biases"}, {"prior_counts": (5.0, 5.0)}
    ),
    "baseline": Upgrade("cuvee.baseline"),
    "fitted baseline": Upgrade("cuvee.fitted_baseline", {"usual_count": "mean_user_count"}),
    "gaussian process": Upgrade("cuvee.gaussian_process"),
    "fitted process": Upgrade(
        "cuvee.fitted_gaussian_process", {"directions": "item_vectors", "pulls": "dual_coefficients"}
    ),
    "residuals": Upgrade("cuvee.residual_matrix"),
    "neighbour pool": Upgrade("cuvee.neighbor_pool", {"members": "codes"}),
    "neighbour lists": Upgrade("cuvee.similarity_index"),
    "neighbours": Upgrade("cuvee.neighbors"),
    "neighbour axis": Upgrade("cuvee.mode_neighbors", {"lists": "index", "rated": "residuals"}),
    "fitted neighbours": Upgrade("cuvee.fitted_neighbors", {"axes": "modes"}),
    "sittings": Upgrade("cuvee.session_bias"),
    "fitted sittings": Upgrade("cuvee.fitted_session_bias", {"starts": "indptr"}),
}
