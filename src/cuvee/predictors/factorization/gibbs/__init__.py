"""The Gibbs solver, which samples its regularization and so has no hyperparameter to tune."""

from cuvee.predictors.factorization.gibbs.solver import Gibbs

__all__ = ["Gibbs"]
