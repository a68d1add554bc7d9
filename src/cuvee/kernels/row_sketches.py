"""Linear sketches of each entity's set of rows.

A sketch is eight signed 16-bit counters, packed into two 64-bit words so that a row costs two additions.
"""

import numpy as np

from cuvee.arrays import Codes, Longs
from cuvee.kernels.jit import kernel
from cuvee.kernels.random import bits

SKETCH_WORDS = 2
COUNTER_ONES = 0x0001_0001_0001_0001
"""The word in which every counter is 1."""


@kernel
def add_to_sketches(codes: Codes, row_keys: Longs, sketches: Longs) -> None:
    """Add a pseudorandom sign, which depends only on the row's key, to each counter of the sketch of its entity."""
    for row in range(len(codes)):
        random_bits = np.int64(bits(row_keys[row], 0))
        for word in range(SKETCH_WORDS):
            sketches[np.uint32(codes[row]), word] += 2 * ((random_bits >> word) & COUNTER_ONES) - COUNTER_ONES
