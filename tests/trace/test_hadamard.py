"""The rotation that a quantized cache brings into a graph."""

import numpy as np
import pytest

import parity

F = np.float32


def matrix(k):
    return np.ones((1, 1), F) if k == 1 else np.kron(F([[1, 1], [1, -1]]), matrix(k // 2))


def butterflies(x):
    if x.shape[1] == 1:
        return x
    low, high = map(butterflies, np.hsplit(x, 2))
    return np.hstack([low + high, low - high])


def scale(x):
    return 1 / np.sqrt(F(x.shape[1]))


VERDICTS = {
    "scaled first": (lambda x: butterflies(x * scale(x)), "exact", ""),
    "scaled last": (lambda x: butterflies(x) * scale(x), "rounding", "scales after the butterflies"),
    "by the matrix": (lambda x: x @ (matrix(x.shape[1]) * scale(x)), "rounding", ""),
    "not scaled": (butterflies, "wrong", "does not divide by sqrt(k)"),
    "scaled twice": (lambda x: butterflies(x) / F(x.shape[1]), "wrong", "divides by k"),
}


@pytest.mark.parametrize("name", VERDICTS)
def test_verdicts(pinned_llama, name):
    function, verdict, words = VERDICTS[name]
    (result,) = parity.check_function(function, op="hadamard", llama=pinned_llama, effort="quick").results
    assert (result.verdict, words in result.detail) == (verdict, True), result.detail
