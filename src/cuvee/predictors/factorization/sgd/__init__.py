"""Stochastic gradient descent, which supports any loss and scales to the largest data."""

from cuvee.predictors.factorization.sgd.solver import SGD

__all__ = ["SGD"]
