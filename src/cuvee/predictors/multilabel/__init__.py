"""Predictors of the labels of documents, and the decoders that turn their scores into label sets."""
