"""The settings of the factorization."""

from dataclasses import replace
from itertools import combinations
from typing import Protocol, Self, runtime_checkable

from cuvee.data.dataset import ITEM, Dataset
from cuvee.data.feedback import ALL_FEEDBACK, EXPLICIT_FEEDBACK, FeedbackName
from cuvee.errors import SettingError
from cuvee.predictors.factorization.als import ALS
from cuvee.predictors.factorization.factors import Factors, Solver, Structure
from cuvee.predictors.factorization.gibbs import Gibbs
from cuvee.predictors.factorization.sgd import SGD
from cuvee.protocols import check_feedback, get_supported_feedback
from cuvee.retrieval.tuning import ValidationSplit
from cuvee.stored import stored
from cuvee.utils.validation import check_choice, check_integer

MAX_RANK = 512
SOLVERS: dict[str, type[Solver]] = {"gibbs": Gibbs, "als": ALS, "sgd": SGD}


@runtime_checkable
class _TunableSolver(Protocol):
    def tune(self, split: ValidationSplit, structure: Structure) -> Solver:
        """Return the solver with its unset settings chosen on `split`."""


@runtime_checkable
class _DistributedSolver(Protocol):
    def adapt_to_partitions(self) -> tuple[Solver, tuple[str, ...]]:
        """Return the solver to run on partitioned rows, and descriptions of what it leaves out."""


@stored("cuvee.factorization")
class Factorization:
    """A joint factorization of IDs and features.

    score = mean + Σ bias_a + Σ ⟨e_a, e_b⟩ over pairs of modes, where e_a = A φ(features of a) + id_a + b.

    Parameters
    ----------
    rank
        The dimension of the vectors, from 1 to 512. By default it follows from the size of the data.
    solver
        A solver, or one of "gibbs", "als" and "sgd". The default is ALS for implicit feedback, SGD with `tucker`, and
        otherwise Gibbs sampling.
    pairs
        The pairs of modes that interact, named "user", "item" or by a context column. The default is user with item,
        and each of them with each context.
    tucker
        Whether a dense core over all modes replaces `pairs`.

    Raises
    ------
    SettingError
        If `rank` or `solver` is invalid.
    """

    rank: int | None = None
    solver: Solver | str | None = None
    pairs: tuple[tuple[str, str], ...] | None = None
    tucker: bool = False

    def __post_init__(self) -> None:
        if self.rank is not None:
            object.__setattr__(self, "rank", check_integer("rank", self.rank, 1, MAX_RANK))
        if isinstance(self.solver, str):
            check_choice("solver", self.solver, SOLVERS)
        if self.pairs is not None:
            object.__setattr__(self, "pairs", tuple(map(tuple, self.pairs)))

    @property
    def supported_feedback(self) -> tuple[FeedbackName, ...]:
        if self.solver is None:
            return EXPLICIT_FEEDBACK if self.tucker else ALL_FEEDBACK
        return get_supported_feedback(_create_solver(self.solver))

    def fit(self, data: Dataset, seed: int) -> Factors:
        check_feedback(self, data)
        return self.get_solver(data).solve(data, self.build_structure(data), seed)

    def tune(self, split: ValidationSplit) -> Self:
        """Return the settings with the solver's unset values chosen on `split`."""
        check_feedback(self, split.train)
        solver = self.get_solver(split.train)
        if not isinstance(solver, _TunableSolver):
            return self
        return replace(self, solver=solver.tune(split, self.build_structure(split.train)))

    def adapt_to_partitions(self, data: Dataset) -> tuple[Self | None, tuple[str, ...]]:
        solver = self.get_solver(data)
        if not isinstance(solver, _DistributedSolver):
            return None, (f"Factorization with the solver {type(solver).__name__}",)
        adapted, omissions = solver.adapt_to_partitions()
        return replace(self, solver=adapted) if omissions else self, omissions

    def get_solver(self, data: Dataset) -> Solver:
        """Return `solver`, or the default solver for `data`."""
        if self.solver is not None:
            return _create_solver(self.solver)
        if not data.feedback_type.has_target:
            return ALS()
        return SGD() if self.tucker else Gibbs()

    def build_structure(self, data: Dataset) -> Structure:
        """Return the structure with `pairs` as indices into `data.modes`."""
        names = [mode.name for mode in data.modes]
        if self.pairs is None:
            pairs = tuple(pair for pair in combinations(range(len(names)), 2) if pair[0] <= ITEM)
        elif all(len(set(pair) & set(names)) == len(pair) == 2 for pair in self.pairs):
            pairs = tuple((names.index(left), names.index(right)) for left, right in self.pairs)
        else:
            raise SettingError(f"Each of pairs must name two of {', '.join(names)}, got {self.pairs!r}.")
        return Structure(rank=self.rank, pairs=pairs, tucker=self.tucker)


def _create_solver(solver: Solver | str) -> Solver:
    return SOLVERS[solver]() if isinstance(solver, str) else solver
