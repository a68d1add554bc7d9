"""The shared kernel functions, against NumPy and published values."""

import numba
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import stats

from cuvee.arrays import as_codes, as_floats
from cuvee.data.sparse import group_rows
from cuvee.kernels import simd
from cuvee.kernels.indexing import add_pair_dots, lower_bound
from cuvee.kernels.random import bits, fill_normal, uniform


def test_simd_operations_match_numpy():
    @numba.njit
    def apply_operations(values, out):
        left, right = simd.load(values, 1), simd.load(values, 11)
        simd.prefetch(values, 10**6)
        left *= simd.load_splat(values, 20)
        left -= simd.splat(2)
        simd.store(out, 3, left * right - right + left)
        simd.add_scaled(out, 12, values, 5, 0.5, 16)
        return simd.total(right)

    values, out = as_floats(np.random.default_rng(0).normal(size=24)), np.ones(30, np.float32)
    expected, left, right = out.copy(), values[1:9] * values[20] - 2, values[11:19]
    expected[3:11] = left * right - right + left
    expected[12:28] += 0.5 * values[5:21]
    assert apply_operations(values.reshape(3, 8), out) == pytest.approx(right.sum(), abs=1e-5)
    assert out == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("array", [np.zeros(8), np.zeros(16, np.float32)[::2]])
def test_simd_load_requires_contiguous_float32(array):
    with pytest.raises(numba.TypingError, match="load"):
        numba.njit(lambda values: simd.total(simd.load(values, 0)))(array)


@pytest.mark.parametrize("column_count", [0, 8, 40])
def test_pair_dot_products_match_numpy(column_count):
    random = np.random.default_rng(0)
    left, right = random.standard_normal((2, 5, column_count), np.float32)
    first, second = as_codes(random.integers(5, size=(2, 20)))
    out = np.ones(20, np.float32)
    add_pair_dots(left, first, right, second, out)
    assert out == pytest.approx(1 + (left[first] * right[second]).sum(axis=1), abs=1e-4)


@given(st.lists(st.integers(0, 5)), st.integers(-1, 6))
@settings(deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow])
def test_grouping_and_binary_search_match_numpy(numbers, key):
    codes = as_codes(numbers)
    order = as_codes(np.random.default_rng(0).permutation(len(codes)))
    indptr, rows = group_rows(codes, 6, order)
    assert rows.tolist() == order[np.argsort(codes[order], kind="stable")].tolist()
    assert indptr.tolist() == np.searchsorted(codes[rows], np.arange(7)).tolist()
    start = len(codes) // 3
    assert find_lower_bound(codes[rows], start, len(codes), key) == start + np.searchsorted(codes[rows][start:], key)


@numba.njit
def find_lower_bound(keys, start, stop, key):
    return lower_bound(keys, start, stop, key)


def test_random_numbers_have_the_expected_distributions():
    @numba.njit
    def draw_uniform(seed, out):
        for position in range(len(out)):
            out[position] = uniform(seed, position)
        return bits(seed, 1), bits(seed, 2)

    uniform_values = np.empty(50_000)
    assert draw_uniform(1234567, uniform_values) == (
        6457827717110365317,
        3203168211198807973,
    )  # SplitMix64's first two outputs
    assert stats.kstest(uniform_values, "uniform").pvalue > 0.01
    draw_uniform(0, uniform_values)
    assert uniform_values.min() > 0 and uniform_values.max() < 1

    first, second = np.empty((2, 50_000), np.float32)
    fill_normal(1, first)
    fill_normal(2, second)
    assert stats.kstest(first, "norm").pvalue > 0.01
    assert np.cov([first[1:], first[:-1], second[1:], second[:-1]]) == pytest.approx(np.eye(4), abs=0.02)
