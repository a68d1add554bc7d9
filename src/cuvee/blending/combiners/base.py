"""The interface of a combiner, and the registry of their names."""

from collections.abc import Callable, Sequence
from typing import Protocol, Self, cast, dataclass_transform, runtime_checkable

from cuvee.arrays import Floats
from cuvee.blending.least_squares import BlendProblem, apply_weights
from cuvee.protocols import implements
from cuvee.stored import BUILT_IN_PREFIX, stored


class FittedCombiner(Protocol):
    """A function from signals to weights. To be saved it must be `@stored`."""

    def weights(self, values: Floats, signals: Floats) -> Floats:
        """Return, for each query, a weight for each column of `values`."""


@runtime_checkable
class SupportsDirectScores(Protocol):
    """A fitted combiner that can compute its scores faster than its weights."""

    def compute_scores(self, values: Floats, signals: Floats) -> Floats: ...


@runtime_checkable
class SupportsMerging(Protocol):
    """A fitted combiner whose class can represent a linear combination of its instances as one."""

    @classmethod
    def merge(cls, members: Sequence[Self], factors: Sequence[float]) -> FittedCombiner: ...


def compute_scores(fitted: FittedCombiner, values: Floats, signals: Floats) -> Floats:
    """Return, for each query, the sum of `values` under the weights of `fitted`."""
    if implements(fitted, SupportsDirectScores):
        return fitted.compute_scores(values, signals)
    return apply_weights(fitted.weights(values, signals), values)


@runtime_checkable
class Combiner(Protocol):
    """Settings of one way to weight the predictors."""

    def fit(self, problem: BlendProblem, seed: int) -> FittedCombiner: ...


@runtime_checkable
class OffersCandidates(Protocol):
    """A combiner that lets validation choose among `candidates` and their average."""

    @property
    def candidates(self) -> tuple[Combiner, ...]: ...


COMBINERS: dict[str, Callable[[], Combiner]] = {}


@dataclass_transform(frozen_default=True, kw_only_default=True)
def register_combiner[T](name: str) -> Callable[[type[T]], type[T]]:
    """Make a class the stored settings of a combiner, which `combiner=name` selects with its defaults."""

    def register(cls: type[T]) -> type[T]:
        prefix = BUILT_IN_PREFIX if cls.__module__.startswith(BUILT_IN_PREFIX) else ""
        COMBINERS[name] = cast(Callable[[], Combiner], stored(f"{prefix}{name}_combiner")(cls))
        return cls

    return register


def keep_best_members[Member](members: list[tuple[float, Member]], fraction: float) -> list[Member]:
    """Return the `fraction` of an ensemble's members that have the lowest errors, from (error, member) pairs."""
    ranked = sorted(members, key=lambda scored: scored[0])
    return [member for _, member in ranked[: max(1, round(fraction * len(members)))]]
