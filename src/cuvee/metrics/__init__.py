"""Metrics for predictions and for ranked lists."""
