"""The `fit` pipelines. Each reshapes a table and chooses defaults, and has no numerics."""
