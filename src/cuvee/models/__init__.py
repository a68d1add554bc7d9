"""The fitted models that users hold."""
