"""Fold strategies: which rows validation withholds, and which queries it asks, so that validation resembles use."""
