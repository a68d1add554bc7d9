"""The only code that imports Numba: arrays in, arrays out."""
