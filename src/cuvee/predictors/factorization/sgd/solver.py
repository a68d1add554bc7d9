"""The settings of the SGD solver, and the state of a fit."""

import math
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np

from cuvee.arrays import LANES, Codes, Floats, as_codes, round_up_to_lanes
from cuvee.data.dataset import ITEM, UNKNOWN, USER, Dataset, Queries
from cuvee.data.feedback import EXPLICIT_FEEDBACK, FeedbackName
from cuvee.errors import DataError, SettingError
from cuvee.kernels import losses
from cuvee.predictors.factorization.factors import Factors, Structure
from cuvee.predictors.factorization.sgd.cold_start import transfer_to_feature_map
from cuvee.predictors.factorization.sgd.fold_in import fit_user_parameters
from cuvee.predictors.factorization.sgd.link import Link
from cuvee.predictors.factorization.sgd.objective import Objective
from cuvee.predictors.factorization.sgd.parameters import ModeParameters
from cuvee.predictors.factorization.sgd.regularization import Penalty, compute_default_penalty, count_free_vectors
from cuvee.predictors.factorization.sgd.trainer import Trainer, choose_validation_rows
from cuvee.predictors.factorization.sgd.tucker_core import LearnedCore, initialize_core
from cuvee.predictors.factorization.warm_start import (
    Sketches,
    check_sketches,
    compute_sketches,
    compute_total_fraction,
    estimate_changed_fractions,
    select_sketches,
)
from cuvee.protocols import Estimates, check_feedback
from cuvee.stored import require, stored
from cuvee.utils.memory import check_available_memory
from cuvee.utils.validation import check_choice, check_integer, check_range

_INITIAL_NORM, _INITIAL_TUCKER_NORM = 0.1, 0.25
_MAX_EPOCHS = 100
_EPOCHS_WITHOUT_VALIDATION = 30
"""For data with too few rows for a validation set."""
_UPDATE_GAIN = 10
"""In an update, a parameter takes full steps if at least 1 / _UPDATE_GAIN of its rows changed."""
_NO_ROWS = np.zeros(0, np.int64)


@stored("cuvee.sgd")
class SGD:
    """Stochastic gradient descent on Σ weight · loss(score, target) + ½ Σ λ · |parameter|².

    Parameters
    ----------
    loss
        One of "squared", "absolute", "huber", "logistic", "hinge" and "ranking". The default is "logistic" for clicks
        and "squared" otherwise.
    epochs
        A fixed number of passes over all rows. By default, training stops early on validation rows.
    step
        The multiplier of the default step sizes.
    id_penalty, feature_penalty
        The multipliers of the default penalties on the ID parameters and on the feature maps.
    l1
        The L1 penalty on the feature maps, in units of the gradient noise. Useful values are about 1 to 20.

    Raises
    ------
    SettingError
        If a setting is out of range.
    """

    supported_feedback: ClassVar[tuple[FeedbackName, ...]] = EXPLICIT_FEEDBACK

    loss: str | None = None
    epochs: int | None = None
    step: float = 1.0
    id_penalty: float = 1.0
    feature_penalty: float = 1.0
    l1: float = 0.0

    def __post_init__(self) -> None:
        if self.loss is not None:
            check_choice("loss", self.loss, losses.LOSS_NAMES)
        if self.epochs is not None:
            check_integer("epochs", self.epochs)
        check_range("step", self.step)
        for name in ("id_penalty", "feature_penalty", "l1"):
            check_range(name, getattr(self, name), is_inclusive=True)

    def solve(self, data: Dataset, structure: Structure, seed: int) -> Factors:
        check_feedback(self, data)
        if not len(data):
            raise DataError("There are no rows to fit.")
        rng = np.random.default_rng(seed)
        loss = self.loss or ("logistic" if data.feedback_type.has_binary_target else "squared")
        rank = structure.rank or _choose_rank(data, structure)
        vector_count = sum(
            mode.size + (mode.features.matrix.column_count if mode.features else 0) for mode in data.modes
        )
        required_bytes = len(data) * (16 + 4 * len(data.modes)) + 16 * round_up_to_lanes(rank) * vector_count
        check_available_memory(required_bytes, f"SGD at rank {rank}", "Use a lower rank or fewer rows.")
        structure = replace(structure, rank=rank)
        link = Link.from_dataset(data, losses.get_loss(loss).task, is_squared_loss=loss == "squared")
        core = initialize_core(data, rank, rng) if structure.tucker else None
        mode_parameters = _create_parameters(data, structure, round_up_to_lanes(rank))
        for mode, parameters in enumerate(mode_parameters):
            if core is not None and parameters.matrix is not None and mode > ITEM:
                # The gradient of a product of three small vectors would vanish.
                parameters.randomize(core.shape[mode], 1.0, rng)
                parameters.matrix[-1] = np.arange(parameters.matrix.shape[1]) == 0
            else:
                parameters.randomize(rank, _INITIAL_NORM if core is None else _INITIAL_TUCKER_NORM, rng)
        state = SGDState(
            settings=replace(self, loss=loss),
            link=link,
            penalties=(),
            gradient_scale=1.0,
            step_scale=1.0,
            epochs=0,
            sketches=compute_sketches(data),
        )
        start = Factors(structure=structure, mean=link.compute_base_score(data), embeddings=(), state=state, core=core)
        objective = state.create_objective(start, data, mode_parameters, is_trainable=True)

        validation_rows = _NO_ROWS if self.epochs else choose_validation_rows(data, link.task == "order", rng)
        trainer = Trainer(objective, link.standardize(data), rng, self.step, validation_rows)
        objective.gradient_scale = trainer.gradient_scale
        if self.l1:
            trainer.warm_up()
        if len(validation_rows):
            epochs = trainer.train_with_early_stopping(_MAX_EPOCHS)
            link = trainer.calibrate_link(link)
            trainer.fine_tune(2 + epochs // 8, initial_scale=2.0)
        else:
            trainer.train_without_validation(epochs := self.epochs or _EPOCHS_WITHOUT_VALIDATION)
            link = trainer.calibrate_link(link)
        step_scale = self.step / 4**trainer.retry_count
        del trainer  # It holds copies of the rows and of the parameters.
        return _build_factors(start, objective, replace(state, link=link, step_scale=step_scale, epochs=epochs))


@stored("cuvee.sgd_state")
class SGDState:
    settings: SGD
    link: Link
    penalties: tuple[Penalty, ...]
    gradient_scale: float
    step_scale: float
    """The multiplier of the default step sizes at which the fit did not diverge."""
    epochs: int
    sketches: tuple[Sketches, ...] | None
    """By mode, of the training rows. If None, an update treats all rows as changed."""

    def compute_estimates(self, factors: Factors, queries: Queries, scores: Floats) -> Estimates:
        return Estimates({"factorization": self.link(scores)})

    def fold_in_users(self, factors: Factors, history: Dataset) -> Factors:
        """Return the factors with parameters for the users of `history`, given all other parameters."""
        trained, mode = factors.embeddings[USER], history.modes[USER]
        if trained.feature_map is None:
            mode = replace(mode, features=None)
        padded_dim = trained.vectors.shape[1]
        users = ModeParameters.create_zero(mode, history.counts[USER], padded_dim, is_exclusive=True, has_offset=True)
        users.restore_feature_map(trained)
        if users.ids is not None and len(history):
            frozen = map(ModeParameters.create_frozen, history.modes[ITEM:], factors.embeddings[ITEM:], strict=True)
            objective = self.create_objective(factors, history, [users, *frozen], is_trainable=False)
            cold_queries = Queries(codes=(np.full_like(history.codes[USER], UNKNOWN), *history.codes[ITEM:]))
            score_gradients = factors.compute_score_gradients(cold_queries, USER)
            fit_user_parameters(objective, self.link.standardize(history), score_gradients, self.step_scale)
        embedding = users.build_embedding(is_centered=False)
        return factors.replace_embedding(USER, replace(embedding, feature_map=trained.feature_map))

    def refit(self, factors: Factors, data: Dataset, seed: int) -> Factors:
        """Continue from `factors` with the same penalties.

        The fit was regularized by early stopping, which cannot be repeated since it has seen every old row. Full steps
        in every update would overfit, so a parameter's steps follow the fraction of its rows that changed.
        """
        mode_parameters = _create_parameters(data, factors.structure, factors.embeddings[USER].vectors.shape[1])
        for parameters, embedding in zip(mode_parameters, factors.embeddings, strict=True):
            parameters.restore(embedding, accumulator_per_row=self.gradient_scale**2)
        objective = self.create_objective(factors, data, mode_parameters, is_trainable=True)
        sketches = compute_sketches(data)
        changed_fractions = estimate_changed_fractions(self.sketches, sketches, data)
        shared_multiplier = min(_UPDATE_GAIN * compute_total_fraction(changed_fractions, data), 1)
        for parameters, fractions in zip(mode_parameters, changed_fractions, strict=True):
            parameters.scale_id_steps(np.minimum(_UPDATE_GAIN * fractions, 1))
            parameters.scale_feature_steps(shared_multiplier)
        if objective.core and objective.core.shared:
            objective.core.shared.rates *= shared_multiplier

        if objective.has_ids_only and objective.loss.task != "order":  # A row then affects only its user and item.
            is_affected = (changed_fractions[USER] > 0)[data.codes[USER]] | (changed_fractions[ITEM] > 0)[
                data.codes[ITEM]
            ]
            data = replace(data.take(is_affected), global_mean_weight=data.mean_weight)
        if len(data):
            rng = np.random.default_rng(seed)
            trainer = Trainer(objective, self.link.standardize(data), rng, self.step_scale, _NO_ROWS)
            trainer.fine_tune(5 + self.epochs // 4, initial_scale=0.5)
            del trainer  # It holds copies of the rows and of the parameters.
        return _build_factors(factors, objective, replace(self, sketches=sketches))

    def create_objective(
        self, factors: Factors, data: Dataset, mode_parameters: list[ModeParameters], is_trainable: bool
    ) -> Objective:
        """Return the objective over `mode_parameters`. Feature maps and the core are frozen unless `is_trainable`."""
        settings, penalties = self.settings, list(self.penalties)
        for mode, parameters in enumerate(mode_parameters if is_trainable else ()):
            # A context's offset is frozen: it is the 1 through which a core multiplies user and item alone.
            parameters.unfreeze_feature_map(learns_offset=mode <= ITEM)
            default = compute_default_penalty(
                data, mode, parameters.design, settings.id_penalty, settings.feature_penalty
            )
            if factors.core is not None:
                default = default.scale_for_core()
            if mode == len(penalties) or penalties[mode].groups.shape != default.groups.shape:
                penalties[mode : mode + 1] = [default]
        pairs = as_codes(np.reshape(() if factors.structure.tucker else factors.structure.pairs, (-1, 2)))
        if pairs.size and not 0 <= pairs.min() <= pairs.max() < len(mode_parameters):
            raise SettingError(f"pairs must name modes from 0 to {len(mode_parameters) - 1}, got {pairs.tolist()}.")
        core = None if factors.core is None else LearnedCore(factors.core, is_trainable)
        loss = losses.get_loss(str(settings.loss))
        return Objective(
            loss, factors.mean, mode_parameters, pairs, core, penalties, settings.l1 or None, self.gradient_scale
        )

    def select_entities(self, factors: Factors, mode: int, codes: Codes) -> Self:
        return replace(self, sketches=select_sketches(self.sketches, mode, codes))

    def check_factors(self, factors: Factors) -> None:
        require([penalty.ids.shape for penalty in self.penalties] == [(2,)] * len(factors.sizes), "SGDState.penalties")
        check_sketches(self.sketches, factors.sizes)
        require(self.settings.loss in losses.LOSS_NAMES, "SGDState.settings and the available losses")


def _choose_rank(data: Dataset, structure: Structure) -> int:
    """Return the default rank, which grows with the square root of the number of rows per vector."""
    if structure.tucker:
        return LANES
    sizes = sorted(count_free_vectors(data))
    return min(round_up_to_lanes(math.ceil(min(4 * math.sqrt(len(data) / sum(sizes)), sizes[-2]))), 64)


def _create_parameters(data: Dataset, structure: Structure, padded_dim: int) -> list[ModeParameters]:
    return [
        ModeParameters.create_zero(mode, counts, padded_dim, is_exclusive=index <= ITEM, has_offset=structure.tucker)
        for index, (mode, counts) in enumerate(zip(data.modes, data.counts, strict=True))
    ]


def _build_factors(start: Factors, objective: Objective, state: SGDState) -> Factors:
    if objective.l1 is None:  # The transfer would make sparse maps dense.
        for parameters in objective.mode_parameters:
            transfer_to_feature_map(parameters)
    return replace(
        start,
        embeddings=tuple(parameters.build_embedding() for parameters in objective.mode_parameters),
        core=objective.core.to_array() if objective.core else None,
        state=replace(state, penalties=tuple(objective.penalties), gradient_scale=objective.gradient_scale),
    )
