"""Functions of one value."""

import math
from collections.abc import Callable

import numpy as np

from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Shape, Source, constant, integers, magnitudes, mixed, uniform
from parity.numeric import bounded
from parity.numeric.bounded import (
    COARSE_UNDERFLOW,
    Bounded,
    either,
    from_half_table,
    maximum,
    minimum,
    or_roughly,
    where,
    with_floor,
)

SQRT_2_OVER_PI, CUBIC, SQRT_HALF, QUICK = math.sqrt(2 / math.pi), 0.044715, math.sqrt(0.5), 1.702
BETWEEN_GELU_FORMS = 2.0**-10  # twice the most by which the tanh form and the erf form differ


def relu(x: Bounded) -> Bounded:
    return maximum(x, 0)


def _from_an_exp(result: Bounded) -> Bounded:
    """Kernels clamp the argument of an exp, so the tails of these curves need not reach zero."""
    return with_floor(result, coarse=COARSE_UNDERFLOW)


def exp(x: Bounded) -> Bounded:
    return _from_an_exp(bounded.exp(x))


def tanh(x: Bounded) -> Bounded:
    return _from_an_exp(bounded.tanh(x))


def sigmoid(x: Bounded) -> Bounded:
    return _from_an_exp(bounded.sigmoid(x))


def silu(x: Bounded) -> Bounded:
    return _from_an_exp(x * bounded.sigmoid(x))


def gelu_quick(x: Bounded, *, slope: float = QUICK) -> Bounded:
    return _from_an_exp(x * bounded.sigmoid(slope * x))


def softplus(x: Bounded) -> Bounded:
    """log(1 + exp(x)), which above 20 is x itself in float32."""
    smooth = bounded.log(1 + bounded.exp(x))
    return _from_an_exp(where(x.value > 20, either(x, smooth), smooth))


def gelu_by_tanh(x: Bounded, outer: float, cubic: float) -> Bounded:
    return where(x.value == -np.inf, 0, 0.5 * x * (1 + bounded.tanh(outer * x * (1 + cubic * x * x))))


def gelu(x: Bounded, *, outer: float = SQRT_2_OVER_PI, cubic: float = CUBIC) -> Bounded:
    """The tanh form, which llama.cpp looks up in a table. The erf form is roughly right too."""
    looked_up = from_half_table(lambda x: gelu_by_tanh(x, outer, cubic), x)
    return or_roughly(looked_up, np.minimum(np.abs(x.value), 1) * BETWEEN_GELU_FORMS)


def gelu_erf(x: Bounded, *, slope: float = SQRT_HALF) -> Bounded:
    by_tanh = gelu(x)
    return or_roughly(with_floor(0.5 * x * bounded.erfc(-slope * x)), by_tanh.error + by_tanh.coarse)


def scale(x: Bounded, scale: float, bias: float) -> Bounded:
    return x * scale + bias if bias else x * scale


def clamp(x: Bounded, low: float, high: float) -> Bounded:
    return maximum(minimum(x, high), low)


def _unary(name: str, formula: Callable[..., Bounded]) -> NodeOp:
    """An op that ggml has as a function of GGML_OP_UNARY."""
    return NodeOp(name, formula, {"function": int}, lambda shape: [Sample(Source(shape, values=uniform(-6, 6)))])


NEG = _unary("NEG", lambda x: -x)
RELU = _unary("RELU", relu)
EXP = _unary("EXP", exp)
TANH = _unary("TANH", tanh)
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


def expm1(x: Bounded) -> Bounded:
    """The CPU computes it as written, so a small result is good only to an ulp of 1."""
    return bounded.without_cheap_methods(exp(x) - 1)


def _logarithms(shape: Shape) -> list[Sample]:
    positive = mixed(uniform(0, 3), lambda noise, shape: abs(magnitudes(-14, 15)(noise, shape)), integers(0, 2))
    return [Sample(Source(shape, values=positive))]


LOG = NodeOp("LOG", bounded.log, samples=_logarithms)
EXPM1 = NodeOp(
    "EXPM1",
    expm1,
    params={"function": int},
    samples=lambda shape: [Sample(Source(shape, values=mixed(uniform(-6, 6), magnitudes(-20, 3), constant(-np.inf))))],
)
