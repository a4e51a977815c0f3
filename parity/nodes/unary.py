"""Functions of one value."""

import math
from collections.abc import Callable

import numpy as np

from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Source, uniform
from parity.numeric import bounded
from parity.numeric.bounded import Bounded, from_half_table, maximum, minimum, or_roughly, sigmoid, where

SQRT_2_OVER_PI, CUBIC, SQRT_HALF, QUICK = math.sqrt(2 / math.pi), 0.044715, math.sqrt(0.5), 1.702


def relu(x: Bounded) -> Bounded:
    return maximum(x, 0)


def silu(x: Bounded) -> Bounded:
    return x * sigmoid(x)


def softplus(x: Bounded) -> Bounded:
    """log(1 + exp(x)), which above 20 is x itself in float32."""
    return where(x.value > 20, x, bounded.log(1 + bounded.exp(x)))


def _gelu_by_tanh(x: Bounded, outer: float, cubic: float) -> Bounded:
    return where(x.value == -np.inf, 0, 0.5 * x * (1 + bounded.tanh(outer * x * (1 + cubic * x * x))))


def _gelu_by_erf(x: Bounded, slope: float) -> Bounded:
    return 0.5 * x * bounded.erfc(-slope * x)


def gelu(x: Bounded, *, outer: float = SQRT_2_OVER_PI, cubic: float = CUBIC) -> Bounded:
    """The tanh form, which llama.cpp looks up in a table."""
    return or_roughly(from_half_table(lambda x: _gelu_by_tanh(x, outer, cubic), x), _gelu_by_erf(x, SQRT_HALF))


def gelu_erf(x: Bounded, *, slope: float = SQRT_HALF) -> Bounded:
    return or_roughly(_gelu_by_erf(x, slope), gelu(x))


def gelu_quick(x: Bounded, *, slope: float = QUICK) -> Bounded:
    return x * sigmoid(slope * x)


def scale(x: Bounded, scale: float, bias: float) -> Bounded:
    return x * scale + bias if bias else x * scale


def clamp(x: Bounded, low: float, high: float) -> Bounded:
    return maximum(minimum(x, high), low)


def _unary(name: str, formula: Callable[..., Bounded]) -> NodeOp:
    """An op that ggml has as a function of GGML_OP_UNARY."""
    return NodeOp(name, formula, {"function": int}, lambda shape: [Sample(Source(shape, values=uniform(-6, 6)))])


NEG = _unary("NEG", lambda x: -x)
RELU = _unary("RELU", relu)
EXP = _unary("EXP", bounded.exp)
TANH = _unary("TANH", bounded.tanh)
SIGMOID = _unary("SIGMOID", sigmoid)
SILU = _unary("SILU", silu)
SOFTPLUS = _unary("SOFTPLUS", softplus)
GELU = _unary("GELU", gelu)
GELU_ERF = _unary("GELU_ERF", gelu_erf)
GELU_QUICK = _unary("GELU_QUICK", gelu_quick)

SQR = NodeOp("SQR", lambda x: x * x)
SQRT = NodeOp("SQRT", bounded.sqrt, samples=lambda shape: [Sample(Source(shape, values=uniform(0, 9)))])
SCALE = NodeOp(
    "SCALE",
    scale,
    params={"scale": float, "bias": float},
    samples=lambda shape: [Sample(shape, scale=0.3, bias=0.0), Sample(shape, scale=-2.5, bias=1.1)],
    builder="scale_bias",
)
CLAMP = NodeOp(
    "CLAMP",
    clamp,
    params={"low": float, "high": float},
    samples=lambda shape: [Sample(shape, low=-0.5, high=1.25)],
)
