"""Convolutions, and the ops that cut an image into patches for them. An image is [batch, channels, height, width].

A volume has one axis too many for ggml, so its batch and its channels share the first.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from parity.formats import F16, F32, Format
from parity.nodes.op import NodeOp
from parity.nodes.sample import CHANNELS_LAST, Sample, Shape, Source, at_most
from parity.nodes.windows import Sliding, axis_params, by_axis, flat_indices
from parity.numeric.bounded import Bounded, product

PARAMS_2D, PARAMS_3D = (axis_params(axes, "stride", "pad", "dilation") for axes in (2, 3))
# Each parameter differs from its fellow on another axis, and is more than its default in one of the two.
WIDE = by_axis(stride=(2, 3), pad=(3, 1), dilation=(3, 2))
TALL = by_axis(stride=(1, 2), pad=(0, 2), dilation=(2, 1))
SAME_SIZE = by_axis(stride=(1, 1), pad=(1, 1), dilation=(1, 1))
ALONG_A_ROW = by_axis(stride=(2, 0), pad=(3, 0), dilation=(3, 0))
DEEP = by_axis(stride=(2, 1, 3), pad=(1, 3, 2), dilation=(1, 3, 2))
SHALLOW = by_axis(stride=(1, 3, 2), pad=(2, 0, 1), dilation=(3, 2, 1))
KERNEL_2D, KERNEL_3D = (2, 3), (3, 2, 4)


def _sample(*sources: Source | Shape, params: Mapping[str, int], format: Format = F32) -> Sample:
    return Sample(*sources, shape=None, format=format, **params)


def _dense(shape: Shape, format: Format = F32) -> Source:
    return Source(shape, format, is_dense=True)


def _image(shape: Shape) -> Shape:
    """Large enough for every window, and with channels for several threads."""
    batch, channels, height, width = at_most(shape, (3, 3, 12, 37))
    return batch, channels + 1, height + 3, width + 6


def _volume(shape: Shape) -> tuple[int, int, Shape]:
    """The batch, the channels and the source's shape."""
    batch, channels, height, width = at_most(shape, (2, 3, 5, 6))
    return batch, channels, (batch * channels, 4, height + 2, width + 6)


def _dims(params: Mapping[str, int], names: Mapping[str, type]) -> list[int]:
    return [params[name] for name in names]


def _sliding(kernel: Bounded, is_2d: int, params: Mapping[str, int]) -> Sliding:
    return Sliding.of(kernel.shape[2:] if is_2d else kernel.shape[3:], params)


def im2col(kernel: Bounded, x: Bounded, *, is_2d: int, **params: int) -> Bounded:
    """A row for each place of the kernel, of which only the shape counts."""
    sliding = _sliding(kernel, is_2d, params)
    return x.rearranged(sliding.patches) if is_2d else x[0].rearranged(sliding.patches)[None]


def _im2cols(shape: Shape) -> Iterator[Sample]:
    """Images and then rows, in each pair of types."""
    batch, channels, _, width = image = _image(shape)
    kernel, taps, rows = (1, channels, *KERNEL_2D), (1, 1, channels, 3), (1, batch, channels, width)
    for source, target, params in ((F32, F32, WIDE), (F32, F16, WIDE), (F16, F16, TALL), (F32, F32, TALL)):
        x = Source(image, source, is_dense=params is TALL)
        yield _sample(_dense(kernel, target), x, params=params | {"is_2d": 1}, format=target)
    for source, target in ((F32, F32), (F32, F16), (F16, F16)):
        yield _sample(_dense(taps, target), _dense(rows, source), params=ALONG_A_ROW | {"is_2d": 0}, format=target)


def _build_im2col(ggml: Any, kernel: int, x: int, format: Format, is_2d: int, **params: int) -> Any:
    return ggml.im2col(kernel, x, *_dims(params, PARAMS_2D), is_2d, format.id)


VIT_PATCHES = by_axis(stride=(14, 14), pad=(0, 0), dilation=(1, 1))
WHISPER = by_axis(stride=(1, 0), pad=(1, 0), dilation=(1, 0))
IM2COL = NodeOp(
    "IM2COL",
    im2col,
    PARAMS_2D | {"is_2d": int},
    _im2cols,
    _build_im2col,
    real_sizes=(
        _sample(_dense((1, 3, 14, 14), F16), (1, 3, 224, 224), params=VIT_PATCHES | {"is_2d": 1}, format=F16),
        _sample(_dense((1, 1, 80, 3)), (1, 1, 80, 1500), params=WHISPER | {"is_2d": 0}),
    ),
)


def im2col_back(gradient: Bounded, kernel: Bounded, *, shape: Shape, is_2d: int, **params: int) -> Bounded:
    places = _sliding(kernel, is_2d, params).patches(flat_indices(shape if is_2d else shape[1:]), fill=-1)
    return gradient.summed_into(shape, places)


def _im2col_backs(shape: Shape) -> Iterator[Sample]:
    """A gradient for each kind of IM2COL."""
    batch, channels, _, width = image = _image(shape)
    for x, kernel, format, params in (
        (image, KERNEL_2D, F32, WIDE),
        (image, KERNEL_2D, F16, TALL),
        ((batch, channels, width), (3,), F32, ALONG_A_ROW),
    ):
        patches = Sliding.of(kernel, params).patches(np.empty(x, bool)).shape
        gradient, weights = _dense((1, *patches)[-4:]), _dense((1, 1, channels, *kernel)[-4:], format)
        yield Sample(gradient, weights, shape=(1, *x)[-4:], format=F32, is_2d=len(kernel) - 1, **params)


def _build_im2col_back(ggml: Any, gradient: int, kernel: int, shape: Shape, is_2d: int, **params: int) -> Any:
    ne = ggml.pointer_to(np.array(shape[::-1], np.int64).tobytes())
    return ggml.im2col_back(gradient, kernel, ne, *_dims(params, PARAMS_2D), is_2d)


IM2COL_BACK = NodeOp("IM2COL_BACK", im2col_back, IM2COL.params, _im2col_backs, _build_im2col_back)


def im2col_3d(kernel: Bounded, x: Bounded, *, channels: int, **params: int) -> Bounded:
    patches = x.reshape(-1, channels, *x.shape[1:]).rearranged(Sliding.of(kernel.shape[1:], params).patches)
    return patches.reshape(-1, *patches.shape[2:])


def _im2col_3ds(shape: Shape) -> Iterator[Sample]:
    _, channels, volume = _volume(shape)
    for format in (F32, F16):
        for params in (DEEP, SHALLOW):
            kernel, x = _dense((channels, *KERNEL_3D), format), Source(volume, is_dense=params is SHALLOW)
            yield _sample(kernel, x, params=params | {"channels": channels}, format=format)


def _build_im2col_3d(ggml: Any, kernel: int, x: int, format: Format, channels: int, **params: int) -> Any:
    return ggml.im2col_3d(kernel, x, channels, *_dims(params, PARAMS_3D), format.id)


IM2COL_3D = NodeOp("IM2COL_3D", im2col_3d, PARAMS_3D | {"channels": int}, _im2col_3ds, _build_im2col_3d)


def _convolved(kernel: Bounded, x: Bounded, params: Mapping[str, int]) -> Bounded:
    """[outputs, channels, *window] over [batch, channels, *positions]"""
    patches = x.rearranged(Sliding.of(kernel.shape[2:], params).patches)
    batch, *places, size = patches.shape
    result = product(patches.reshape(batch, -1, size), kernel.reshape(-1, size).swapaxes())
    return result.swapaxes().reshape(batch, -1, *places)


def _conv_2ds(shape: Shape) -> Iterator[Sample]:
    image = _image(shape)
    yield _sample(_dense((5, image[1], *KERNEL_2D)), image, params=WIDE)
    yield _sample(_dense((8, image[1], 4, 2), F16), _dense(image), params=TALL)


CONV_2D = NodeOp(
    "CONV_2D",
    lambda kernel, x, **params: _convolved(kernel, x, params),
    PARAMS_2D,
    _conv_2ds,
    "conv_2d_direct",
    # The CPU takes 16 MB of patches at a time.
    real_sizes=(_sample(_dense((4, 64, 3, 3), F16), (2, 64, 60, 62), params=SAME_SIZE),),
)


def conv_3d(kernel: Bounded, x: Bounded, *, channels: int, **params: int) -> Bounded:
    kernel, x = (source.reshape(-1, channels, *source.shape[1:]) for source in (kernel, x))
    result = _convolved(kernel, x, params)
    return result.reshape(-1, *result.shape[2:])


def _conv_3d(kernel: Source, x: Source, channels: int, params: dict[str, int]) -> Sample:
    counts = {"channels": channels, "batch": x.shape[0] // channels, "outputs": kernel.shape[0] // channels}
    return _sample(kernel, x, params=params | counts)


def _conv_3ds(shape: Shape) -> Iterator[Sample]:
    _, channels, volume = _volume(shape)
    yield _conv_3d(_dense((5 * channels, *KERNEL_3D)), Source(volume), channels, DEEP)
    yield _conv_3d(_dense((4 * channels, *KERNEL_3D), F16), _dense(volume), channels, SHALLOW)


SAME_VOLUME = by_axis(stride=(1, 1, 1), pad=(1, 1, 1), dilation=(1, 1, 1))
CONV_3D = NodeOp(
    "CONV_3D",
    conv_3d,
    PARAMS_3D | {"channels": int, "batch": int, "outputs": int},
    _conv_3ds,
    "conv_3d_direct",
    real_sizes=(_conv_3d(_dense((3 * 16, 3, 3, 3)), _dense((2 * 16, 5, 30, 33)), 16, SAME_VOLUME),),
)


def conv_2d_dw(kernel: Bounded, x: Bounded, **params: int) -> Bounded:
    """Each channel has a kernel of its own."""
    windows = x.rearranged(Sliding.of(kernel.shape[2:], params).windows)
    return product(windows, kernel.reshape(-1, 1, math.prod(kernel.shape[2:]), 1))[..., 0]


def _channels_last(image: Shape, window: Shape, format: Format, params: Mapping[str, int]) -> Sample:
    kernel = Source((image[1], 1, *window), format, is_dense=True, order=(2, 3, 0, 1))
    return _sample(kernel, Source(image, is_dense=True, order=CHANNELS_LAST), params=params)


def _depthwise(shape: Shape) -> Iterator[Sample]:
    """With the channels last in memory, the CPU takes them a vector at a time."""
    batch, channels, height, width = image = _image(shape)
    for format, params, version in ((F32, WIDE, 0), (F32, TALL, 0), (F16, WIDE, 1)):
        yield _sample(_dense((channels, 1, *KERNEL_2D), format), _dense(image), params=params).since_ggml(version)
        yield _channels_last((batch, width - 5, height, channels + 5), KERNEL_2D, format, params).since_ggml(version)


CONV_2D_DW = NodeOp(
    "CONV_2D_DW",
    conv_2d_dw,
    PARAMS_2D,
    _depthwise,
    "conv_2d_dw_direct",
    real_sizes=(_channels_last((1, 96, 28, 28), (3, 3), F32, SAME_SIZE),),
)
