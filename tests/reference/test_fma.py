import math
from fractions import Fraction
from itertools import product

import numpy as np
import pytest

from parity.ops.base.fma import fma

LARGEST = float(np.finfo(np.float32).max)
SMALLEST = 2.0**-149


def rational_fma(a, b, c):
    if not all(map(math.isfinite, (a, b, c))):
        return a * b + c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    if exact == 0:
        return a * b + c  # exact in float64, which has the same rule for the sign
    exponent = abs(exact).numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    ulp = Fraction(2) ** max(exponent - 23, -149)
    size = float(round(abs(exact) / ulp) * ulp)
    return math.copysign(size if size <= LARGEST else math.inf, -1 if exact < 0 else 1)


def bits(values):
    return np.where(np.isnan(values), np.nan, values).astype(np.float32).view(np.uint32)


def assert_exact(a, b, c):
    a, b, c = (np.asarray(values, np.float32) for values in (a, b, c))
    want = np.array([rational_fma(*case) for case in zip(a.tolist(), b.tolist(), c.tolist(), strict=True)])
    np.testing.assert_array_equal(bits(fma(a, b, c)), bits(want))
    return want


def test_special_values():
    sizes = [0.0, SMALLEST, 2.0**-126, 2.0**-75, 0.5, 1.0, 1.5, LARGEST, math.inf]
    values = [*sizes, *(-size for size in sizes), math.nan]
    assert_exact(*zip(*product(values, repeat=3), strict=True))


def test_any_bit_patterns():
    assert_exact(*np.random.default_rng(0).integers(0, 1 << 32, (3, 3000), np.uint32).view(np.float32))


@pytest.mark.parametrize("size", [1.0, 2.0**-60, 2.0**-70])
def test_cancellation_leaves_the_low_bits_of_the_product(size):
    a, b = (np.random.default_rng(1).normal(size=(2, 1000)) * size).astype(np.float32)
    assert_exact(a, b, -(a * b))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("a", "b", "c"),
    [
        pytest.param(1 + 2.0**-23, (1 - 2.0**-23) * 2.0**-24, 1 + 2.0**-23, id="just under a tie"),
        pytest.param(1 + 2.0**-23, (2.0**-23 - 1) * 2.0**-24, 1 + 2.0**-23, id="just over a tie"),
        pytest.param(1 + 2.0**-12, 1 + 2.0**-12, 2.0**-100, id="the product is the tie"),
        pytest.param((1 + 2.0**-23) * 2.0**-75, (1 - 2.0**-23) * 2.0**-75, 2.0**-127 + SMALLEST, id="subnormal"),
        pytest.param(1 + 2.0**-23, (1 - 2.0**-23) * 2.0**103, LARGEST, id="just under overflow"),
    ],
)
def test_cases_that_float64_rounds_twice(a, b, c, sign):
    want = assert_exact([sign * a], [b], [sign * c])
    with np.errstate(over="ignore"):
        assert np.float32(sign * (a * b + c)) != want[0]


def test_broadcasts_and_takes_scalars():
    assert fma(2, 3, 1) == 7
    got = fma([[1], [2]], [3, 4], 1)
    assert got.dtype == np.float32
    assert got.tolist() == [[4, 5], [7, 9]]
