"""The preconditioned conjugate-gradient method for many linear systems at once."""

from collections.abc import Callable

import numpy as np

from cuvee.arrays import Floats, Longs

type Operator = Callable[[Floats], Floats]


def solve_conjugate_gradient(
    multiply: Operator, rhs: Floats, precondition: Operator, max_steps: int | Longs, tolerance: float = 0
) -> Floats:
    """Return x with `multiply(x) ≈ rhs`, where each column is an independent symmetric positive definite system.

    `precondition` approximates the inverse of `multiply`. The iteration starts at zero, and stops after `max_steps`
    (a number, or one for each column), or when every column's preconditioned residual norm is at most `tolerance` times
    its initial value.
    """
    solution, direction, residual = np.zeros_like(rhs), np.zeros_like(rhs), rhs
    squared_norms, initial_norms = np.zeros(rhs.shape[1], np.float32), None
    for step in range(np.max(max_steps)):
        preconditioned = precondition(residual)
        previous_norms, squared_norms = squared_norms, np.einsum("ij,ij->j", residual, preconditioned)
        initial_norms = squared_norms if initial_norms is None else initial_norms
        if np.all(squared_norms <= tolerance**2 * initial_norms):
            break
        direction = preconditioned + divide_safely(squared_norms, previous_norms) * direction
        product = multiply(direction)
        step_sizes = divide_safely(squared_norms, np.einsum("ij,ij->j", direction, product)) * (step < max_steps)
        solution, residual = solution + step_sizes * direction, residual - step_sizes * product
    return solution


def divide_safely(numerator: Floats, denominator: Floats) -> Floats:
    """Return `numerator / denominator`, with 0 where the denominator is not positive."""
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 1e-20)
