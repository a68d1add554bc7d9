"""Predictors for implicit feedback that keep, for each item, a short row of related items."""
