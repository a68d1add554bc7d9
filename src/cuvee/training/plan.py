"""What to train: the predictors, the combiner and the number of validation folds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from cuvee.blending.combiners import resolve_combiner
from cuvee.blending.combiners.base import Combiner
from cuvee.blending.combiners.global_ridge import Global
from cuvee.errors import SettingError
from cuvee.protocols import Predictor
from cuvee.utils.formatting import format_count


@dataclass(frozen=True, kw_only=True)
class Plan:
    predictors: tuple[Predictor, ...]
    """The first gives the prediction where there is nothing to fit a blend on."""
    combiner: Combiner | None
    """None uses the first predictor alone."""
    fold_count: int
    fold_predictors: tuple[Predictor, ...] | None = None
    """Cheaper settings of the same predictors, for the validation folds."""

    def __str__(self) -> str:
        names = ", ".join(map(describe_settings, self.predictors))
        if self.combiner is None:
            return f"{names} alone"
        return f"{names}, blended by {describe_settings(self.combiner)} on {format_count(self.fold_count, 'fold')}"

    def with_overrides(self, overrides: PlanOverrides) -> Self:
        """Return the plan with the user's choices in place of the defaults."""
        plan = self
        if overrides.predictors is not None:
            combiner = (self.combiner or Global()) if len(overrides.predictors) > 1 else None
            plan = replace(plan, predictors=overrides.predictors, fold_predictors=None, combiner=combiner)
        return replace(
            plan, combiner=overrides.combiner or plan.combiner, fold_count=overrides.fold_count or plan.fold_count
        )


@dataclass(frozen=True, kw_only=True)
class PlanOverrides:
    """The parts of a plan that the user chose. None keeps the default."""

    predictors: tuple[Predictor, ...] | None = None
    combiner: Combiner | None = None
    fold_count: int | None = None

    @classmethod
    def from_options(
        cls, predictors: Sequence[Predictor] | None, combiner: Combiner | str | None, fold_count: int | None = None
    ) -> Self:
        """Validate the options `predictors` and `combiner`, before any table is read."""
        if predictors is not None and not (
            isinstance(predictors, Sequence) and predictors and all(map(_can_fit, predictors))
        ):
            raise SettingError(
                f"predictors must be a list such as [cuvee.Factorization(), cuvee.Neighbours()], got {predictors!r}."
            )
        return cls(
            predictors=None if predictors is None else tuple(predictors),
            combiner=None if combiner is None else resolve_combiner(combiner),
            fold_count=fold_count,
        )


def _can_fit(predictor: object) -> bool:
    return hasattr(predictor, "fit") and not isinstance(predictor, type)


def describe_settings(settings: object) -> str:
    """Return the class name of a predictor or combiner, with that of its solver if it names one."""
    name, solver = type(settings).__name__, getattr(settings, "solver", None)
    return f"{name} ({solver if isinstance(solver, str) else describe_settings(solver)})" if solver else name
