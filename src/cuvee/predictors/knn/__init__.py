"""Nearest-neighbor predictors of ratings."""

from cuvee.predictors.knn.predictor import Neighbours

__all__ = ["Neighbours"]
