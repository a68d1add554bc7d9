"""Stacking: the combiners that weight the predictors' estimates for each query, and the blend that applies them."""
