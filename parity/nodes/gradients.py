"""Ops of the backward pass. Their first source is the gradient of the forward op's result, except in OUT_PROD."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from parity.formats import F16, F32, FORMATS, I32, Q8_0
from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Shape, Source, at_most, integers, magnitudes, mixed, uniform, whole_blocks
from parity.nodes.windows import flat_indices
from parity.numeric.bounded import Bounded, product, rsqrt, sigmoid, with_floor


def sigmoid_back(gradient: Bounded, x: Bounded) -> Bounded:
    y = sigmoid(x)
    return with_floor(gradient * y * (1 - y))


def silu_back(gradient: Bounded, x: Bounded) -> Bounded:
    y = sigmoid(x)
    return with_floor(gradient * y * (1 + x * (1 - y)))


def _activations(shape: Shape) -> list[Sample]:
    return [Sample(shape, Source(shape, values=mixed(uniform(-6, 6), magnitudes(-10, 6))))]


SIGMOID_BACK = NodeOp("SIGMOID_BACK", sigmoid_back, samples=_activations)
SILU_BACK = NodeOp("SILU_BACK", silu_back, samples=_activations)


def rms_norm_back(gradient: Bounded, x: Bounded, eps: float) -> Bounded:
    square = (x * x).mean() + eps
    return with_floor((gradient - x * ((x * gradient).mean() / square)) * rsqrt(square))


def _norms(shape: Shape) -> Iterator[Sample]:
    """The second has rows so short that a wrong count shows, and an eps that changes every value."""
    yield Sample(shape, shape, eps=1e-6)
    short = Source((*shape[:3], 3), is_dense=True)
    yield Sample(short, short, eps=2.0)


RMS_NORM_BACK = NodeOp("RMS_NORM_BACK", rms_norm_back, {"eps": float}, _norms)


def soft_max_back(gradient: Bounded, y: Bounded, scale: float) -> Bounded:
    """`y` is the result of the forward op."""
    return with_floor((gradient - (gradient * y).sum()) * y * scale)


def _softmaxes(shape: Shape) -> Iterator[Sample]:
    y = Source(shape, values=uniform(0, 2 / shape[3]), is_dense=True)
    yield Sample(Source(shape, values=uniform(-1, 3), is_dense=True), y, scale=0.7, max_bias=0.0)


SOFT_MAX_BACK = NodeOp(
    "SOFT_MAX_BACK", soft_max_back, {"scale": float, "max_bias": float}, _softmaxes, "soft_max_ext_back"
)


def repeat_back(gradient: Bounded, shape: Shape) -> Bounded:
    repeats = [whole // part for whole, part in zip(gradient.shape, shape, strict=True)]
    return gradient.summed_into(shape, np.tile(flat_indices(shape), repeats))


def _repeats(shape: Shape) -> Iterator[Sample]:
    """Between them, each axis is repeated. The last sums whole axes, as for a bias."""
    shape = at_most(shape, (3, 3, 9, 160))
    for repeats, is_dense in (((2, 1, 3, 2), False), ((3, 2, 1, 1), True)):
        yield Sample(Source(tuple(map(math.prod, zip(shape, repeats, strict=True))), is_dense=is_dense), shape=shape)
    yield Sample(Source(shape, is_dense=True), shape=(1, 1, 1, shape[3]))


def _like(ggml: Any, shape: Shape) -> Any:
    """A tensor that only tells a builder the result's shape."""
    return ggml.new_tensor_4d(F32.id, *reversed(shape))


REPEAT_BACK = NodeOp(
    "REPEAT_BACK", repeat_back, samples=_repeats, builder=lambda ggml, x, shape: ggml.repeat_back(x, _like(ggml, shape))
)


def get_rows_back(gradient: Bounded, rows: Bounded, shape: Shape) -> Bounded:
    return gradient.summed_into(shape, flat_indices(shape)[0, 0, rows.value.ravel().astype(int)])


def _lookups(shape: Shape) -> Iterator[Sample]:
    """Some rows of the table were taken several times, and some never."""
    *_, rows, k = shape
    taken = Source((1, 1, 1, rows + 4), I32, integers(0, rows), is_dense=True)
    yield Sample((1, 1, rows + 4, k), taken, shape=(1, 1, rows + 2, k), format=F32)


GET_ROWS_BACK = NodeOp(
    "GET_ROWS_BACK",
    get_rows_back,
    samples=_lookups,
    builder=lambda ggml, gradient, rows, shape: ggml.get_rows_back(gradient, rows, _like(ggml, shape)),
)


def out_prod(a: Bounded, b: Bounded) -> Bounded:
    """The sum of the outer products of their rows. Neighbouring matrices of `b` may share one of `a`."""
    sequences, heads = (np.arange(b.shape[axis]) // (b.shape[axis] // a.shape[axis]) for axis in (0, 1))
    return product(b.swapaxes(), a[sequences[:, None], heads])


def _outer_products(shape: Shape) -> Iterator[Sample]:
    """The CPU takes 32 rows and 16 columns of `b` at a time. Only an F32 `a` may be shared."""
    sequences, heads, columns, k = at_most(shape, (2, 3, 20, 160))
    yield Sample((sequences, heads, 35, k), (2 * sequences, 3 * heads, 35, columns))
    for format, rows in ((F32, 3), (F32, 64), (F16, 5), (Q8_0, 5), (FORMATS["Q4_0"], 3), (FORMATS["Q4_K"], 3)):
        is_dense = format not in (F16, Q8_0)
        a = Source((sequences, heads, rows, whole_blocks(k, format)), format, is_dense=is_dense)
        yield Sample(a, Source((sequences, heads, rows, columns), is_dense=is_dense), format=F32)


OUT_PROD = NodeOp(
    "OUT_PROD", out_prod, samples=_outer_products, real_sizes=(Sample((1, 1, 200, 576), (1, 1, 200, 192)),)
)
