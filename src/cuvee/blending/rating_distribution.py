"""The probability of each rating on a discrete scale."""

import numpy as np

from cuvee.arrays import Doubles, Floats

_ITERATION_COUNT = 25
_MAX_VARIANCE_FRACTION = 0.7
"""Of the largest variance that the scale allows at a given mean, which would leave only its two ends."""
_VARIANCE_SLACK = 1e-3
"""No distribution on the scale may have exactly the requested variance."""


def tilt_histograms(histograms: Doubles, levels: Floats, mean: Floats, std: Floats) -> Doubles:
    """Return p(level) ∝ histogram(level) · exp(a z + b z²), the nearest distribution with this `mean` and `std`."""
    if len(levels) == 1:
        return np.ones_like(histograms)
    margin = 1e-3 * float(levels[-1] - levels[0])
    center = np.clip(mean.astype(np.float64), float(levels[0]) + margin, float(levels[-1]) - margin)
    std = np.minimum(std, np.sqrt(_MAX_VARIANCE_FRACTION * (center - levels[0]) * (levels[-1] - center)))
    scale = np.maximum(std, np.diff(levels).min() / 2)
    linear = (levels[:, None] - center) / scale
    quadratic = np.square(linear) - np.square(std / scale)
    log_histograms = np.log(histograms.T)
    a, b = np.zeros((2, len(mean)))
    for _ in range(_ITERATION_COUNT):  # Newton's method on the convex dual, with bounded steps
        logits = log_histograms + a * linear + b * quadratic
        probabilities = np.exp(logits - logits.max(axis=0))
        probabilities /= probabilities.sum(axis=0)
        gradient_a, gradient_b = (probabilities * linear).sum(axis=0), (probabilities * quadratic).sum(axis=0)
        x, y = linear - gradient_a, quadratic - gradient_b
        xx, xy, yy = ((probabilities * product).sum(axis=0) for product in (x * x, x * y, y * y))
        xx, yy, gradient_b = xx + 1e-9, yy + _VARIANCE_SLACK, gradient_b + _VARIANCE_SLACK * b
        determinant = xx * yy - xy * xy
        step_a = (yy * gradient_a - xy * gradient_b) / determinant
        step_b = (xx * gradient_b - xy * gradient_a) / determinant
        decrement = np.sqrt(np.abs(step_a * gradient_a + step_b * gradient_b))
        divisor = np.maximum(1 + decrement, np.hypot(step_a, step_b) / 2)
        a, b = a - step_a / divisor, b - step_b / divisor
    return probabilities.T
