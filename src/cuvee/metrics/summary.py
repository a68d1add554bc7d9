"""The pointwise metrics that are reported for each feedback type."""

from collections.abc import Callable

from numpy.typing import ArrayLike

from cuvee.data.feedback import FeedbackType
from cuvee.metrics.pointwise import compute_auc, compute_log_loss, compute_mae, compute_rmse

_METRICS: dict[str, dict[str, Callable[[ArrayLike, ArrayLike, ArrayLike | None], float]]] = {
    "rmse": {"rmse": compute_rmse, "mae": compute_mae},
    "log_loss": {"log_loss": compute_log_loss, "auc": compute_auc},
}


def compute_metrics(
    feedback_type: FeedbackType, target: ArrayLike, prediction: ArrayLike, weight: ArrayLike | None = None
) -> dict[str, float]:
    """Return RMSE and MAE for ratings, or log loss and AUC for clicks."""
    return {name: compute(target, prediction, weight) for name, compute in _METRICS[feedback_type.metric].items()}
