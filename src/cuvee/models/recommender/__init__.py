"""The model that `cuvee.fit` returns, with one module for each method."""
