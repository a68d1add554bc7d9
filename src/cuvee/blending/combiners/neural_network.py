"""A small ReLU network on the estimates and signals. It is piecewise linear, so each estimate has a weight."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from cuvee.arrays import Floats, allocate_aligned, as_floats, concatenate_ranges
from cuvee.blending.combiners.base import register_combiner
from cuvee.blending.combiners.residual import ResidualCombiner, ResidualProblem, build_features
from cuvee.kernels.blending import UNIT_TILE, add_network_outputs
from cuvee.stored import require, stored
from cuvee.trees.objectives import Objective
from cuvee.utils.validation import check_integer

_BATCH_ROWS = 1536
_MAX_EPOCHS = 16
_LEARNING_RATE = 0.015
_WEIGHT_DECAY = 0.7
_MOMENT_RATES = 0.1, 0.01


@stored("cuvee.network_weights")
class NetworkWeights:
    coefficients: Floats
    hidden_weights: Floats
    hidden_bias: Floats
    output_weights: Floats

    @classmethod
    def merge(cls, members: Sequence[Self], factors: Sequence[float]) -> Self:
        """Return one network with the hidden units of all `members`."""
        return cls(
            coefficients=as_floats(np.dot(factors, [member.coefficients for member in members])),
            hidden_weights=np.hstack([member.hidden_weights for member in members]),
            hidden_bias=np.concatenate([member.hidden_bias for member in members]),
            output_weights=as_floats(
                np.concatenate(
                    [factor * member.output_weights for member, factor in zip(members, factors, strict=True)]
                )
            ),
        )

    def weights(self, values: Floats, signals: Floats) -> Floats:
        hidden = build_features(values, signals) @ self.hidden_weights + self.hidden_bias
        active_weights = (hidden > 0) * self.output_weights
        weights = np.empty_like(values)
        weights[:, :-1] = active_weights @ self.hidden_weights[: values.shape[1] - 1].T
        # The constant carries the part of the output that is due to the signals and the biases.
        output = np.einsum("ij,ij->i", active_weights, hidden)
        weights[:, -1] = output - np.einsum("ij,ij->i", weights[:, :-1], values[:, :-1])
        return weights + self.coefficients

    def compute_scores(self, values: Floats, signals: Floats) -> Floats:
        require(values.shape[1] + signals.shape[1] + 1 == self._tiles.shape[1], "a network must weight each input")
        scores = as_floats(values @ self.coefficients)
        add_network_outputs(as_floats(values), as_floats(signals), self._tiles, scores)
        return scores

    @cached_property
    def _tiles(self) -> Floats:
        """The parameters in the layout of `add_network_outputs`. The bias is the weight of the constant."""
        estimate_rows, signal_rows = np.split(self.hidden_weights, [len(self.coefficients) - 1])
        rows = np.vstack([estimate_rows, self.hidden_bias, signal_rows, self.output_weights])
        padded = np.pad(rows, ((0, 0), (0, -rows.shape[1] % UNIT_TILE)))
        tiles = allocate_aligned(padded.shape[1] // UNIT_TILE, len(rows), UNIT_TILE)
        tiles[:] = padded.reshape(len(rows), -1, UNIT_TILE).transpose(1, 0, 2)
        return tiles


@register_combiner("network")
class NeuralNetwork(ResidualCombiner):
    """The global weights, corrected by a network with one hidden layer that is trained by AdamW.

    Parameters
    ----------
    units
        The number of hidden units.
    steps
        The maximum number of minibatches.
    """

    units: int = 48
    steps: int = 500

    def __post_init__(self) -> None:
        check_integer("units", self.units)
        check_integer("steps", self.steps)

    def fit_residual(self, problem: ResidualProblem, global_weights: Floats, seed: int) -> NetworkWeights:
        random = np.random.default_rng(seed)
        batches = _build_minibatches(problem, self.steps, random)
        step_count, input_count = min(self.steps, _MAX_EPOCHS * len(batches)), problem.features.shape[1] + 1
        schedule = np.concatenate([random.permutation(len(batches)) for _ in range(_MAX_EPOCHS)])[:step_count]

        # The last row holds the output weights, which start at zero so that training starts from the global blend.
        parameters = as_floats(random.standard_normal((input_count + 1, self.units)) / np.sqrt(input_count))
        hidden_weights, output_weights = parameters[:-1], parameters[-1]
        output_weights[:] = 0
        gradient, first_moment, second_moment = np.zeros((3, *parameters.shape), np.float32)
        for step, index in enumerate(schedule):
            inputs, initial_scores, objective = batches[index]
            activations = hidden_weights.T @ inputs
            np.maximum(activations, 0, out=activations)
            score_gradients = objective.compute_derivatives(initial_scores + output_weights @ activations)[0]
            gradient[-1] = activations @ score_gradients
            is_active = np.greater(activations, 0, out=activations)
            gradient[:-1] = (inputs * score_gradients) @ is_active.T * output_weights

            first_moment += _MOMENT_RATES[0] * (gradient - first_moment)
            second_moment += _MOMENT_RATES[1] * (np.square(gradient) - second_moment)
            scale = np.sqrt(second_moment / (1 - (1 - _MOMENT_RATES[1]) ** (step + 1))) + 1e-6
            parameters -= _LEARNING_RATE * (1 - step / step_count) * (first_moment / scale + _WEIGHT_DECAY * parameters)
        return NetworkWeights(
            coefficients=global_weights,
            hidden_weights=hidden_weights[:-1].copy(),
            hidden_bias=hidden_weights[-1].copy(),
            output_weights=output_weights.copy(),
        )


class _Minibatch(NamedTuple):
    inputs: Floats
    """A row for each feature, then a row of ones."""
    initial_scores: Floats
    objective: Objective


def _build_minibatches(problem: ResidualProblem, max_count: int, random: np.random.Generator) -> list[_Minibatch]:
    """Return a random partition of the groups. All epochs share it, since a gather costs as much as a step."""
    run_starts = np.flatnonzero(np.r_[True, problem.groups[1:] != problem.groups[:-1]])
    run_lengths = np.diff(run_starts, append=len(problem.groups))
    batch_count = min(len(run_starts), -(-len(problem.groups) // _BATCH_ROWS))
    batches = []
    for runs in map(np.sort, np.array_split(random.permutation(len(run_starts)), batch_count)[:max_count]):
        rows = concatenate_ranges(run_starts[runs], run_lengths[runs])
        inputs = np.ones((problem.features.shape[1] + 1, len(rows)), np.float32)
        inputs[:-1] = problem.features.take(rows, axis=0).T
        batches.append(_Minibatch(inputs, problem.initial_scores[rows], problem.create_objective(rows)))
    return batches
