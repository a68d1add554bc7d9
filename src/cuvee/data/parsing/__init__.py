"""Parsing of numbers and timestamps from text."""
