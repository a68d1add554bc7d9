"""The array helpers."""

import numpy as np

from cuvee.arrays import as_floats, round_mantissas


def test_rounded_mantissas_match_float16_at_any_magnitude():
    values = as_floats(np.random.default_rng(0).uniform(1, 9, 500) * np.tile([1, -1], 250))
    for scale in as_floats([0, 1, 2.0**60, 2.0**-60]):
        np.testing.assert_array_equal(round_mantissas(values * scale), as_floats(values.astype(np.float16)) * scale)
