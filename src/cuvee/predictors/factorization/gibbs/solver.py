"""The settings of the Gibbs solver, and a fit from a random state."""

from dataclasses import replace
from typing import ClassVar, Self

import numpy as np

from cuvee.data.dataset import ITEM, USER, Dataset
from cuvee.data.feedback import EXPLICIT_FEEDBACK, FeedbackName
from cuvee.errors import SettingError
from cuvee.options import format_option
from cuvee.predictors.factorization.factors import Factors, Structure
from cuvee.predictors.factorization.gibbs.chain import Chain, InitialState, draw_initial_states
from cuvee.predictors.factorization.gibbs.embeddings import build_embeddings
from cuvee.predictors.factorization.gibbs.likelihood import create_likelihood
from cuvee.predictors.factorization.gibbs.posterior import BURN_IN_DIVISOR, build_factors
from cuvee.predictors.factorization.gibbs.sample_averaging import run_chain
from cuvee.protocols import check_feedback
from cuvee.stored import stored
from cuvee.utils.memory import check_available_memory
from cuvee.utils.validation import check_integer


def count_entities(data: Dataset) -> int:
    """Return the number of users and items in all partitions."""
    return int(data.communicator.all_reduce_sum("user count", data.sizes[USER] - 1)) + data.sizes[ITEM]


def choose_rank(data: Dataset) -> int:
    """Return the default rank. With the bias, a vector of that rank fills whole SIMD registers."""
    return 31 if data.total_row_count >= max(300_000, 10 * count_entities(data)) else 15


@stored("cuvee.gibbs")
class Gibbs:
    """A Gibbs sampler of e_a ~ N(A φ(a) + b, K) for every entity, and of A, b, K, time effects and noise precisions.

    Parameters
    ----------
    sweeps
        The number of times that every variable is drawn.
    history
        Whether the items of each user, and the users of each item, are features.
    ordinal
        Whether a target of 2 to 21 levels has an ordered-probit likelihood. Clicks always have one.

    Raises
    ------
    SettingError
        If `sweeps` is not a positive integer.
    """

    supported_feedback: ClassVar[tuple[FeedbackName, ...]] = EXPLICIT_FEEDBACK

    sweeps: int = 80
    history: bool = True
    ordinal: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "sweeps", check_integer("sweeps", self.sweeps))

    def solve(self, data: Dataset, structure: Structure, seed: int) -> Factors:
        check_feedback(self, data)
        if structure.tucker:
            raise SettingError("tucker=True requires solver='sgd', got the Gibbs solver.")
        rank = structure.rank or choose_rank(data)
        advice = f"Use {format_option('effort', 'quick')}, a lower rank or fewer rows."
        check_available_memory(_estimate_memory(data, rank), f"Sampling at rank {rank}", advice)
        rng = np.random.default_rng(seed)
        initial = InitialState(draw_initial_states(data, rank, rng), create_likelihood(data, self.ordinal))
        chain = Chain(data, replace(structure, rank=rank), initial, self.history, rng)
        mean, mode_states = run_chain(chain, self.sweeps, self.sweeps // BURN_IN_DIVISOR, 2 * chain.table.shape[1])
        embeddings = build_embeddings(chain, mean)
        return build_factors(chain, embeddings, mean, mode_states, self.sweeps, self.history, self.ordinal)

    def adapt_to_partitions(self) -> tuple[Self, tuple[str, ...]]:
        if not self.history:
            return self, ()
        return replace(self, history=False), ("the factorization's implicit-feedback features",)


def _estimate_memory(data: Dataset, rank: int) -> int:
    """Return the peak bytes of a fit: a copy of the rows for each mode, and several windows of every vector."""
    mode_count = len(data.modes)
    feature_count = sum(mode.features.matrix.column_count for mode in data.modes if mode.features)
    bytes_per_row = mode_count * (28 + 4 * mode_count) + 40 + (0 if data.time is None else 60)
    return len(data) * bytes_per_row + 4 * (rank + 1) * (22 * sum(data.sizes) + 8 * feature_count)
