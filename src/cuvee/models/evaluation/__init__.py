"""Evaluation of a recommender beside its predictors and the baselines."""
