"""Scans over the bytes of delimited text."""

import numpy as np
from numpy.typing import NDArray

from cuvee.kernels.jit import kernel

_QUOTE, _PLUS, _ZERO, _NINE = (np.uint8(ord(character)) for character in '"+09')


@kernel
def has_leading_zeros(text: NDArray[np.uint8], delimiter: np.uint8) -> bool:
    """Return whether a cell starts with a zero or a plus sign and then a digit. The branchless loop vectorizes."""
    has_match = False
    for index in range(len(text) - 2):
        previous, first, second = text[index], text[index + 1], text[index + 2]
        is_cell_start = (previous == delimiter) | (previous <= _QUOTE)  # Newlines and spaces sort below the quote.
        has_match |= is_cell_start & ((first == _ZERO) | (first == _PLUS)) & (second >= _ZERO) & (second <= _NINE)
    return has_match
