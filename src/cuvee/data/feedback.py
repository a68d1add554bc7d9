"""What differs between ratings, clicks and implicit feedback."""

from dataclasses import dataclass
from typing import Literal

type FeedbackName = Literal["ratings", "clicks", "implicit"]

ALL_FEEDBACK: tuple[FeedbackName, ...] = ("ratings", "clicks", "implicit")
EXPLICIT_FEEDBACK: tuple[FeedbackName, ...] = ("ratings", "clicks")
IMPLICIT_FEEDBACK: tuple[FeedbackName, ...] = ("implicit",)


@dataclass(frozen=True, kw_only=True)
class FeedbackType:
    """The properties of one kind of observation. Code tests these properties, never the name."""

    name: FeedbackName
    row_noun: str
    has_target: bool
    """Whether each row has a value to predict. If not, the rows are events, and folds and metrics are over lists."""
    has_binary_target: bool
    """Whether the target is 0 or 1, so that predictors estimate probabilities."""
    has_logistic_link: bool
    """Whether the blend's output is log odds. If not, it is the standardized target."""
    keeps_latest_duplicate: bool
    """Whether a later row replaces an earlier one of the same IDs. If not, every row is kept."""
    metric: Literal["rmse", "log_loss", "ndcg"]


RATINGS = FeedbackType(
    name="ratings",
    row_noun="rating",
    has_target=True,
    has_binary_target=False,
    has_logistic_link=False,
    keeps_latest_duplicate=True,
    metric="rmse",
)
CLICKS = FeedbackType(
    name="clicks",
    row_noun="impression",
    has_target=True,
    has_binary_target=True,
    has_logistic_link=True,
    keeps_latest_duplicate=False,
    metric="log_loss",
)
IMPLICIT = FeedbackType(
    name="implicit",
    row_noun="event",
    has_target=False,
    has_binary_target=False,
    has_logistic_link=True,
    keeps_latest_duplicate=False,
    metric="ndcg",
)
FEEDBACK_TYPES: dict[str, FeedbackType] = {feedback.name: feedback for feedback in (RATINGS, CLICKS, IMPLICIT)}
