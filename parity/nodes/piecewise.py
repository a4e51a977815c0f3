"""Functions of one value that are made of pieces. A source is exact, so a value on an edge has one right result."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from parity.arrays import Array
from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Shape, Source, constant, integers, magnitudes, mixed, uniform
from parity.nodes.unary import expm1
from parity.numeric.bounded import ULP, Bounded, either, maximum, minimum, off_by, where, with_floor

ON_AND_OFF_THE_EDGES = mixed(uniform(-6, 6), integers(-8, 8, step=0.5), magnitudes(-20, 7))
# The float below a half, the last halves, the first odd number that has no halves beside it, and more than any int.
HARD_TO_ROUND = (0.5 - 2**-25, 2**23 - 0.5, 2**23 - 1.5, 2**23 + 1, 2.0**31, 1e20, 1e-30, math.inf)


def _samples(shape: Shape, **params: Any) -> Iterator[Sample]:
    yield Sample(Source(shape, values=ON_AND_OFF_THE_EDGES), **params)


def _with_extremes(shape: Shape) -> Iterator[Sample]:
    yield from _samples(shape)
    extremes = constant(*HARD_TO_ROUND, *(-value for value in HARD_TO_ROUND))
    yield Sample(Source((1, 1, 1, shape[3]), values=extremes, is_dense=True))


def _exact(name: str, function: Callable[[Array], Array]) -> NodeOp:
    return NodeOp(name, lambda x: Bounded.exact(function(x.value)), {"function": int}, _with_extremes)


ABS = _exact("ABS", np.abs)
SGN = _exact("SGN", lambda x: np.sign(np.nan_to_num(x)))
STEP = _exact("STEP", lambda x: x > 0)
FLOOR = _exact("FLOOR", np.floor)
CEIL = _exact("CEIL", np.ceil)
TRUNC = _exact("TRUNC", np.trunc)


def round_half_away(x: Bounded) -> Bounded:
    """As C's roundf. Shaders add the half in float32, where the sum may itself round up to the next whole number."""
    sums = x.value + np.copysign(0.5, x.value)
    return either(*(Bounded.exact(np.trunc(each)) for each in (sums, sums.astype(np.float32))))


ROUND = NodeOp("ROUND", round_half_away, {"function": int}, _with_extremes)


def hard_sigmoid(x: Bounded) -> Bounded:
    return minimum(maximum(either((x + 3) / 6, x / 6 + 0.5), 0), 1)


HARDSIGMOID = NodeOp("HARDSIGMOID", hard_sigmoid, {"function": int}, _samples)
HARDSWISH = NodeOp("HARDSWISH", lambda x: with_floor(x * hard_sigmoid(x)), {"function": int}, _samples)
ELU = NodeOp("ELU", lambda x: where(x.value > 0, x, expm1(x)), {"function": int}, _samples)
LEAKY_RELU = NodeOp(
    "LEAKY_RELU",
    lambda x, slope: where(x.value > 0, x, x * slope),
    params={"slope": float},
    samples=lambda shape: _samples(shape, slope=0.1),
    builder=lambda ggml, x, slope: ggml.leaky_relu(x, slope, False),
)


def xielu(x: Bounded, alpha_n: float, alpha_p: float, beta: float, eps: float) -> Bounded:
    # ggml's builder makes each alpha with a softplus, so a sample gets its own only to a few ulp.
    below, above = (off_by(alpha, 8 * (abs(alpha) + 1) * ULP) for alpha in (alpha_n, alpha_p))
    return where(x.value > 0, above * x * x, (expm1(minimum(x, eps)) - x) * below) + beta * x


def _xielu_samples(shape: Shape) -> Iterator[Sample]:
    """The second eps is far enough from zero to show."""
    yield from _samples(shape, alpha_n=0.8, alpha_p=1.3, beta=0.5, eps=-1e-6)
    yield Sample(
        Source(shape, values=ON_AND_OFF_THE_EDGES, is_dense=True), alpha_n=2.5, alpha_p=0.4, beta=-0.7, eps=-0.9
    )


def _build_xielu(ggml: Any, x: int, alpha_n: float, alpha_p: float, beta: float, eps: float) -> Any:
    return ggml.xielu(x, math.log(math.expm1(alpha_n - beta)), math.log(math.expm1(alpha_p)), beta, eps)


XIELU = NodeOp(
    "XIELU",
    xielu,
    params={"function": int} | dict.fromkeys(("alpha_n", "alpha_p", "beta", "eps"), float),
    samples=_xielu_samples,
    builder=_build_xielu,
)
