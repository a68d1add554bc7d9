"""Predictors for tasks over examples, where an example has features and no ID."""
