"""Alternating least squares over all user-item pairs, for implicit feedback."""

from cuvee.predictors.factorization.als.solver import ALS

__all__ = ["ALS"]
