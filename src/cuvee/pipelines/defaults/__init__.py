"""The default predictors, by feedback type, effort and the shape of the data."""
