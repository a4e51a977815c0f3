"""The maximum or the average of a window that slides over an image, and its gradient."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from parity.formats import F16, F32
from parity.nodes.op import NodeOp
from parity.nodes.pooling import AVERAGE, LOWEST, MAX
from parity.nodes.sample import Sample, Shape, Source, at_most, constant, integers, mixed, uniform
from parity.nodes.windows import Sliding, axis_params, by_axis, flat_indices
from parity.numeric.bounded import Bounded, maximum

PARAMS = {"mode": int} | axis_params(2, "kernel", "stride", "pad")
OVERLAPPING = by_axis(kernel=(5, 4), stride=(3, 2), pad=(2, 1))
APART = by_axis(kernel=(2, 3), stride=(3, 4), pad=(0, 2))


def _sliding(params: Mapping[str, int]) -> Sliding:
    return Sliding.of((params["kernel1"], params["kernel0"]), params)


def pool_2d(x: Bounded, *, mode: int, **params: int) -> Bounded:
    """Unlike that of POOL_1D, an average counts the padding."""
    if mode == AVERAGE:
        return x.rearranged(_sliding(params).windows).mean()[..., 0]
    return maximum(Bounded.exact(_sliding(params).windows(x.value, LOWEST).max(axis=-1)), LOWEST)


def _image(shape: Shape) -> Shape:
    batch, channels, height, width = at_most(shape, (3, 3, 20, 40))
    return batch, channels, height + 3, width + 4


def _pools(shape: Shape) -> Iterator[Sample]:
    """The last has only negative values, and windows of nothing but -inf.

    For some views the CPU would write beyond its result, so all are dense.
    """
    image, negative = _image(shape), mixed(uniform(-9, -1), constant(-np.inf), constant(-np.inf))
    for x, mode, params in (
        (Source(image, is_dense=True), MAX, OVERLAPPING),
        (Source(image, is_dense=True), AVERAGE, OVERLAPPING),
        (Source(image, F16, is_dense=True), AVERAGE, APART),
        (Source(image, values=negative, is_dense=True), MAX, APART),
    ):
        yield Sample(x, shape=None, format=F32, mode=mode, **params)


def _arguments(params: Mapping[str, int]) -> list[float]:
    """ggml takes the padding as floats."""
    return [float(params[name]) if name in ("pad0", "pad1") else params[name] for name in PARAMS]


POOL_2D = NodeOp("POOL_2D", pool_2d, PARAMS, _pools, lambda ggml, x, **params: ggml.pool_2d(x, *_arguments(params)))


def pool_2d_back(gradient: Bounded, x: Bounded, *, mode: int, **params: int) -> Bounded:
    """A window's gradient is shared among its values, or goes to the first of its largest."""
    places = _sliding(params).windows(flat_indices(x.shape), fill=-1)
    size = places.shape[-1]
    if mode == AVERAGE:
        shares: Bounded = gradient[..., None] / size
        return shares.rearranged(lambda array: array.repeat(size, -1)).summed_into(x.shape, places)
    windows = _sliding(params).windows(x.value, LOWEST)
    winners = np.take_along_axis(places, windows.argmax(axis=-1, keepdims=True), -1)[..., 0]
    return gradient.summed_into(x.shape, np.where(windows.max(axis=-1) > LOWEST, winners, -1))


def _gradients(shape: Shape) -> Iterator[Sample]:
    """The last has ties, and windows of nothing but -inf."""
    image, tied = _image(shape), mixed(integers(-3, -1), constant(-np.inf), constant(-np.inf))
    for x, mode, params in (
        (Source(image, is_dense=True), MAX, OVERLAPPING),
        (Source(image, is_dense=True), AVERAGE, OVERLAPPING),
        (Source(image, values=tied, is_dense=True), MAX, APART),
    ):
        gradient = Source(_sliding(params).windows(np.empty(image, bool)).shape[:4], is_dense=True)
        yield Sample(gradient, x, shape=None, format=F32, mode=mode, **params)


def _build_back(ggml: Any, gradient: int, x: int, **params: int) -> Any:
    return ggml.pool_2d_back(gradient, x, *_arguments(params))


POOL_2D_BACK = NodeOp("POOL_2D_BACK", pool_2d_back, PARAMS, _gradients, _build_back)
