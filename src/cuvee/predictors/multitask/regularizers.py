"""For each regularizer Γ, the minimum of tr(K⁻¹ S) + Γ(K) over the kernel K, where S = W Wᵀ is the scatter matrix.

trace    Γ = tr K                      K = S^½
inverse  Γ = tr K + ε tr K⁻¹           K = (S + ε I)^½  ε = task_count × prior_variance
wishart  Γ = ν log det K + tr(Ψ K⁻¹)   K = (S + Ψ) / ν  Ψ = 5 × prior_variance × I, ν = task_count + 5
convex   K = Σ θ_m K_m, Σ θ_m = 1      θ_m ∝ √tr S_m    K_m is the identity on feature group m
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from cuvee.arrays import Codes, Doubles

type Regularizer = Literal["wishart", "trace", "inverse", "convex"]

_PRIOR_TASK_COUNT = 5


class KernelSolution(NamedTuple):
    kernel: Doubles
    penalty: float
    """The value of tr(K⁻¹ S) + Γ(K) at `kernel`."""


def apply_to_eigenvalues(matrix: Doubles, function: Callable[[Doubles], Doubles]) -> Doubles:
    """Return the matrix function of a positive semidefinite `matrix`."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return (eigenvectors * function(np.maximum(eigenvalues, 0))) @ eigenvectors.T


def solve_kernel(
    regularizer: Regularizer, scatter: Doubles, task_count: int, groups: Codes, prior_variance: float
) -> KernelSolution:
    """Return the optimal kernel and its penalty. `prior_variance` is the expected variance of one weight."""
    identity = np.eye(len(scatter))
    match regularizer:
        case "trace" | "inverse":
            epsilon = task_count * prior_variance if regularizer == "inverse" else 0
            kernel = apply_to_eigenvalues(scatter + epsilon * identity, np.sqrt)
            return KernelSolution(kernel, 2 * float(np.trace(kernel)))
        case "wishart":
            degrees_of_freedom = task_count + _PRIOR_TASK_COUNT
            kernel = (scatter + _PRIOR_TASK_COUNT * prior_variance * identity) / degrees_of_freedom
            return KernelSolution(kernel, degrees_of_freedom * (len(kernel) + np.linalg.slogdet(kernel).logabsdet))
        case "convex":
            squared_norms = np.diag(scatter)
            kernel = np.diag(compute_group_fractions(squared_norms, groups)[groups])
            return KernelSolution(kernel, float(np.sqrt(np.bincount(groups, squared_norms)).sum()) ** 2)


def compute_group_fractions(squared_norms: Doubles, groups: Codes) -> Doubles:
    """Return each group's norm as a fraction of the sum of all groups' norms."""
    norms = np.sqrt(np.bincount(groups, squared_norms)) + 1e-30
    return norms / norms.sum()
