"""Generated and downloaded data sets."""

from cuvee.datasets._movielens import movielens

__all__ = ["movielens"]
