"""Histogram gradient-boosted trees on dense features, for predictors and combiners."""
