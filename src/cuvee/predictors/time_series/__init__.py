"""Forecasting and imputation of related time series."""
