"""The optimizer of parameters that all blocks share, which are updated once after each stratum."""

import numpy as np

from cuvee.arrays import Floats, as_floats

MOMENTUM = 0.7


class SharedParameters:
    """A matrix under AdaGrad with momentum, with one step size for each row's vector and one for its bias.

    `input_scales` is the typical magnitude of each row's input, and `rate` the first step size for unit inputs.
    """

    def __init__(self, values: Floats, padded_dim: int, input_scales: Floats, rate: float) -> None:
        self.values = values
        self.padded_dim = padded_dim
        self.rates = as_floats(rate / input_scales)[:, None]
        self.accumulators = np.repeat(as_floats(input_scales**2)[:, None], 2, axis=1)
        self.velocity = np.zeros_like(values)
        self.unshrunk, self.thresholds = values.copy(), np.zeros_like(self.accumulators)

    @property
    def arrays(self) -> list[Floats]:
        return [self.values, self.accumulators, self.velocity, self.unshrunk, self.thresholds]

    def apply_gradient(self, gradient: Floats, step_scale: float, l2: Floats, l1: Floats | None = None) -> None:
        """Take one step. `l2` has two columns, for vectors and for biases, and `l1` has one.

        The L1 threshold is accumulated over all steps and applied to an unthresholded copy (dual averaging). If it were
        applied at each step, the gradient noise would exceed it and no value would be zero.
        """
        vectors, biases = gradient[:, : self.padded_dim], gradient[:, self.padded_dim :]
        self.accumulators[:, 0] += np.einsum("ij,ij->i", vectors, vectors) / self.padded_dim
        self.accumulators[:, 1] += np.einsum("ij,ij->i", biases, biases)
        steps = as_floats(step_scale * self.rates / np.sqrt(self.accumulators))
        steps /= 1 + steps * l2
        self.velocity += (1 - MOMENTUM) * (gradient - self.velocity)
        update = self._expand_columns(steps) * (self.velocity + self._expand_columns(l2) * self.values)
        if l1 is None:
            self.values -= update
            return
        self.unshrunk -= update
        self.thresholds += steps * l1
        thresholds = self._expand_columns(self.thresholds)
        self.values[:] = self.unshrunk - np.clip(self.unshrunk, -thresholds, thresholds)

    def _expand_columns(self, columns: Floats) -> Floats:
        """Expand a column for vectors and a column for biases to the columns of `values`."""
        return np.repeat(columns, [self.padded_dim, self.values.shape[1] - self.padded_dim], axis=1)
