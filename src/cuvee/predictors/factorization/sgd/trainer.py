"""The schedule of step sizes and the number of epochs, chosen on validation rows."""

import math

import numpy as np

from cuvee.arrays import Floats, Longs
from cuvee.data.dataset import USER, Dataset
from cuvee.errors import DataError
from cuvee.kernels.sgd import sum_losses
from cuvee.predictors.factorization.sgd.block_schedule import GridShape
from cuvee.predictors.factorization.sgd.link import Link
from cuvee.predictors.factorization.sgd.objective import BlockedRows, BlockGradient, Objective
from cuvee.predictors.factorization.sgd.regularization_tuner import PenaltyTuner
from cuvee.utils.parallel import parallel_map, split_range
from cuvee.utils.progress import track_progress

_MIN_VALIDATION_ROWS = 20
_WARM_UP_EPOCHS = 5
_TOLERANCE = 3e-4
_STEP_DECAY = 0.5
_MAX_STALLED_EPOCHS = 3
_MAX_RETRIES = 12
_RELATIVE_LOSS_SLACK, _ABSOLUTE_LOSS_SLACK = 0.05, 1e-3
"""The increase of the monitored loss that the penalty and the noise of the steps can account for."""
_MONITORED_ROWS = 2_000
_ENTITIES_PER_CHUNK = 32_768


def choose_validation_rows(data: Dataset, by_user: bool, rng: np.random.Generator) -> Longs:
    """Return about 20 √n rows, at most a tenth. With `by_user` they belong to few users, so that they form pairs."""
    fraction = min(0.1, 20 / math.sqrt(len(data)))
    is_eligible = np.ones(len(data), bool) if data.weight is None else data.weight > 0
    if by_user:
        user_fraction = max(3 * fraction, 30 / np.count_nonzero(data.counts[USER]))
        is_eligible &= (rng.random(data.sizes[USER]) < user_fraction)[data.codes[USER]]
        fraction /= min(1, user_fraction)
    drawn = np.sort(rng.choice(len(data), int(fraction * len(data)), replace=False))
    validation_rows = drawn[is_eligible[drawn]]
    return validation_rows if len(validation_rows) >= _MIN_VALIDATION_ROWS else validation_rows[:0]


def _split_arrays(arrays: list[Floats]) -> list[Floats]:
    return [array[rows] for array in arrays for rows in split_range(len(array), _ENTITIES_PER_CHUNK)]


def _copy_arrays(sources: list[Floats], destinations: list[Floats]) -> None:
    parallel_map(lambda pair: np.copyto(*pair), zip(_split_arrays(destinations), _split_arrays(sources), strict=True))


class Trainer:
    """Runs epochs and evaluates each. Epochs that diverge or increase the loss are repeated with smaller steps.

    `validation_rows` are excluded until `fine_tune`. If there are none, training rows are used to detect divergence.
    """

    def __init__(
        self, objective: Objective, data: Dataset, rng: np.random.Generator, step_scale: float, validation_rows: Longs
    ) -> None:
        self.objective, self.rng, self.step_scale = objective, rng, step_scale
        weight = np.ones(len(data), np.float32) if data.relative_weight is None else data.relative_weight.copy()
        monitored_rows = validation_rows
        if not len(validation_rows):
            monitored_rows = rng.integers(len(data), size=min(len(data), _MONITORED_ROWS))
        monitored = data.take(monitored_rows), weight[monitored_rows]
        self.validation = BlockedRows.from_dataset(
            *monitored, objective.loss, GridShape(2, 1, 1), rng, keeps_scores=True
        )
        weight[validation_rows] *= -1
        shape = GridShape.from_dataset(data, any(parameters.shared for parameters in objective.mode_parameters))
        rows = BlockedRows.from_dataset(data, weight, objective.loss, shape, rng, keeps_scores=False)
        self.blocked_rows = objective.share_id_table(rows)
        self.checkpoint = [np.empty_like(array) for array in objective.arrays]
        _copy_arrays(objective.arrays, self.checkpoint)
        self.gradients: list[BlockGradient] = []
        self.retry_count = 0
        self.initial_loss, self.gradient_scale = self._evaluate()
        self.checkpoint_loss = self.initial_loss

    def warm_up(self) -> None:
        """Run epochs without the L1 penalty, which would otherwise set the small initial values to zero."""
        l1, self.objective.l1 = self.objective.l1, 0.0
        self._run_schedule([1.0] * _WARM_UP_EPOCHS, "SGD, warm-up", self._divergent_loss)
        self.objective.l1 = l1

    def train_without_validation(self, epochs: int) -> None:
        """Run `epochs` epochs. Training rows underestimate the gradient scale, so it has a lower bound."""
        fractions = [min(1, 3 * remaining / epochs) for remaining in range(epochs, 0, -1)]
        self._run_schedule(fractions, "SGD", self.initial_loss, min_gradient_scale=self.gradient_scale / 2)

    def train_with_early_stopping(self, max_epochs: int) -> int:
        """Train for up to `max_epochs`, restore the epoch with the lowest validation loss, and return its number."""
        objective, stalled_epochs, recent_losses = self.objective, 0, (self.initial_loss, self.initial_loss)
        best_loss, best_epoch, best_regularization = self.initial_loss, 0, (objective.penalties, self.gradient_scale)
        objective.gradient_scale, tuner = self.gradient_scale, PenaltyTuner(objective, self.validation.grid)
        for epoch in track_progress(range(1, max_epochs + 1), "SGD"):
            while math.isinf(loss := self._run_epoch(1.0)):
                self._reduce_steps()
            has_improved, recent_losses = loss < min(recent_losses) * (1 - _TOLERANCE), (recent_losses[-1], loss)
            if loss < best_loss:
                best_loss, best_epoch, best_regularization = loss, epoch, (objective.penalties, self.gradient_scale)
                objective.gradient_scale = self.gradient_scale
                self._save_checkpoint(loss)
            if not has_improved and epoch > _WARM_UP_EPOCHS:
                stalled_epochs, self.step_scale = stalled_epochs + 1, self.step_scale * _STEP_DECAY
            if stalled_epochs == _MAX_STALLED_EPOCHS:
                break
            objective.penalties = tuner.adapt_penalties(self.gradients)
        if best_epoch < epoch:
            self._restore_checkpoint()
        objective.penalties, objective.gradient_scale = best_regularization
        return best_epoch

    def fine_tune(self, epochs: int, initial_scale: float = 1.0) -> None:
        """Run `epochs` epochs on all rows, with step sizes that decrease linearly from `initial_scale` times theirs."""
        for weight in (self.blocked_rows.weight, *(block.rows.weight for block in self.blocked_rows.grid.blocks)):
            np.abs(weight, out=weight)
        fractions = [initial_scale * remaining / epochs for remaining in range(epochs, 0, -1)]
        self._run_schedule(fractions, "SGD, all rows", self.checkpoint_loss)

    def calibrate_link(self, link: Link) -> Link:
        return link.calibrate(self.validation.scores, self.validation.target, self.validation.weight)

    @property
    def _divergent_loss(self) -> float:
        return 2 * self.initial_loss + 1

    def _run_schedule(
        self, step_fractions: list[float], label: str, target_loss: float, min_gradient_scale: float | None = None
    ) -> None:
        """Run an epoch for each of `step_fractions`, and start again with smaller steps if they miss `target_loss`.

        With `min_gradient_scale`, the objective follows the measured gradient scale down to that value.
        """
        while True:
            for epoch, fraction in enumerate(track_progress(step_fractions, label), 1):
                if min_gradient_scale is not None:
                    self.objective.gradient_scale = max(self.gradient_scale, min_gradient_scale)
                if math.isinf(loss := self._run_epoch(fraction, checks_parameters=epoch == len(step_fractions))):
                    break
            if loss <= target_loss * (1 + _RELATIVE_LOSS_SLACK) + _ABSOLUTE_LOSS_SLACK:
                self._save_checkpoint(loss)
                return
            self._reduce_steps()

    def _run_epoch(self, step_fraction: float, checks_parameters: bool = True) -> float:
        """Return the loss after one epoch, or infinity if it diverged.

        With many entities, `checks_parameters` costs as much as the steps. A parameter that is not finite stays so,
        and the check is therefore needed only before a checkpoint.
        """
        with np.errstate(all="ignore"):
            self.objective.run_epoch(self.blocked_rows, step_fraction * self.step_scale, self.rng)
            loss, self.gradient_scale = self._evaluate()
            chunks = _split_arrays(self.objective.arrays) if checks_parameters else []
            is_finite = np.isfinite(parallel_map(np.sum, chunks)).all()
        return loss if is_finite and loss <= self._divergent_loss else math.inf

    def _reduce_steps(self) -> None:
        """Return to the checkpoint, with a quarter of the step sizes."""
        self.step_scale, self.retry_count = self.step_scale / 4, self.retry_count + 1
        if self.retry_count > _MAX_RETRIES:
            raise DataError("SGD diverges at every step size. Check for extreme targets, weights or features.")
        self.blocked_rows.scores[:] = 0
        self._restore_checkpoint()

    def _evaluate(self) -> tuple[float, float]:
        """Return the mean loss and the gradient scale of the validation rows."""
        self.gradients = self.objective.compute_gradients(self.validation)
        _, target, weight, scores, user_groups, _ = self.validation
        loss_sum, squared_gradient_sum = sum_losses(self.objective.loss, scores, target, weight, user_groups)
        total_weight = float(weight.sum(dtype=np.float64)) or 1.0
        return loss_sum / total_weight, math.sqrt(squared_gradient_sum / total_weight)

    def _save_checkpoint(self, loss: float) -> None:
        self.checkpoint_loss = loss
        _copy_arrays(self.objective.arrays, self.checkpoint)

    def _restore_checkpoint(self) -> None:
        _copy_arrays(self.checkpoint, self.objective.arrays)
        _, self.gradient_scale = self._evaluate()
