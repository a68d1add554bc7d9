"""Predictors of ratings and clicks that treat every mode alike, as one of many fields."""
