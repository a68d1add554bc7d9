"""One module or package for each predictor."""
