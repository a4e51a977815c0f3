"""A derived bound must hold float32 code, however it is ordered, and must not hold a small mistake."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from parity.nodes import rows, unary
from parity.numeric.bounded import ULP, Bounded, either, exp, maximum, off_by, sin

F = np.float32


def in_order(x):
    return np.cumsum(x, axis=-1, dtype=F)[..., -1:]


def layer_norm_in_one_pass(x):
    mean = in_order(x) / F(x.shape[-1])
    return (x - mean) / np.sqrt(in_order(x * x) / F(x.shape[-1]) - mean * mean + F(1e-5))


KERNELS = {
    "rms_norm": (lambda x: rows.rms_norm(x, 1e-5), lambda x: x / np.sqrt(in_order(x * x) / F(x.shape[-1]) + F(1e-5))),
    "layer_norm": (lambda x: rows.layer_norm(x, 1e-5), layer_norm_in_one_pass),
    "silu": (unary.silu, lambda x: x / (1 + np.exp(-x))),
    "softplus": (unary.softplus, lambda x: np.where(x > 20, x, np.log(1 + np.exp(x)))),
    "product": (lambda x: x @ x.swapaxes(), lambda x: in_order(x[:, None] * x)[..., 0]),
    "sine": (sin, np.sin),
    "cumsum": (lambda x: x.cumsum(), lambda x: np.cumsum(x, axis=-1, dtype=F)),
    "soft_max": (lambda x: exp(x - x.max()) / exp(x - x.max()).sum(), lambda x: np.exp(x) / in_order(np.exp(x))),
}


@pytest.mark.parametrize("name", KERNELS)
@given(seed=st.integers(0, 1000), k=st.integers(8, 600), mean=st.sampled_from([0, 1, 20]))
def test_float32_code_is_within_the_bound(name, seed, k, mean):
    formula, kernel = KERNELS[name]
    x = np.random.default_rng(seed).normal(mean, 3, (3, k)).astype(F)
    expected = formula(Bounded.exact(x))
    assert (np.abs(kernel(x) - expected.value) <= expected.error).all()


@pytest.mark.parametrize("name", KERNELS)
def test_an_error_of_a_thousandth_is_outside(name):
    formula, kernel = KERNELS[name]
    x = np.random.default_rng(0).normal(0, 3, (3, 64)).astype(F)
    expected = formula(Bounded.exact(x))
    assert (np.abs(kernel(x) * 1.001 - expected.value) > expected.error).mean() > 0.8


@pytest.mark.parametrize("k", [7, 37, 576, 4096])
def test_the_bound_of_rms_norm_is_half_a_rounding_for_each_term(k):
    expected = rows.rms_norm(Bounded.exact(np.linspace(1, 2, k)), 0.0)
    assert k / 2 <= (expected.error / expected.value).max() / ULP <= k / 2 + 10


def test_one_ieee_operation_has_one_right_result():
    x = Bounded.exact(np.array([1.5, -2.25]))
    assert [value.roundings for value in (-x, x * x, x + 3, x * x + 1, x / x, x * 0.1)] == [0, 1, 1, 2, 2, 2]


def test_moving_values_moves_their_errors():
    x = Bounded.exact(np.array([[1.0, 1000.0]]))
    squares = x * x
    assert np.array_equal(squares[..., ::-1].error, squares.error[..., ::-1])


def test_a_maximum_keeps_the_error_of_a_value_that_nearly_wins():
    assert maximum(off_by(np.array([-1.0, -5.0]), 3.0), 0).error.tolist() == [2, 0]


def test_values_are_summed_into_their_places():
    sums = Bounded.exact(np.array([1.0, 2.0, 4.0, 8.0])).summed_into((3,), np.array([2, -1, 2, 0]))
    assert sums.value.tolist() == [8, 0, 5]
    assert sums.error[1] == 0 < sums.error[2]


def test_either_allows_both_ways():
    x = Bounded.exact(np.array([3.0]))
    assert either(x, x + 1).error >= 1
