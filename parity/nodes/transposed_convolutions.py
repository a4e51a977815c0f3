"""Ops that spread each input over a window of a larger result, as decoders of sound and images do."""

from collections.abc import Iterator

from parity.formats import BF16, F16, F32, Format
from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Shape, Source, at_most
from parity.nodes.windows import Sliding, flat_indices
from parity.numeric.bounded import Bounded, product


def _overlapped(patches: Bounded, kernel: Shape, stride: int, pad: int = 0) -> Bounded:
    """Adds up [batch, *places, the window in each channel] into [batch, channels, *positions]."""
    batch, *places, _ = patches.shape
    axes = len(kernel)
    sizes = [(count - 1) * stride + size - 2 * pad for count, size in zip(places, kernel, strict=True)]
    channels = patches.reshape(*patches.shape[:-1], -1, *kernel).shape[1 + axes]
    shape, sliding = (batch, channels, *sizes), Sliding(kernel, (stride,) * axes, (pad,) * axes, (1,) * axes)
    return patches.summed_into(shape, sliding.patches(flat_indices(shape), fill=-1))


def col2im_1d(columns: Bounded, stride: int, channels: int, pad: int) -> Bounded:
    return _overlapped(columns[0], (columns.shape[3] // channels,), stride, pad)[None]


def _columns(shape: Shape) -> Iterator[Sample]:
    """Windows that overlap, and windows with gaps between them."""
    _, channels, length, _ = shape
    for format, taps, stride, pad in ((F32, 7, 2, 3), (F32, 2, 3, 0), (F16, 8, 4, 2), (BF16, 5, 1, 1)):
        columns = Source((1, 1, length, channels * taps), format, is_dense=True)
        yield Sample(columns, stride=stride, channels=channels, pad=pad)


COL2IM_1D = NodeOp("COL2IM_1D", col2im_1d, dict.fromkeys(("stride", "channels", "pad"), int), _columns)


def conv_transpose_1d(kernel: Bounded, x: Bounded, stride: int) -> Bounded:
    """The kernel is [inputs, outputs, taps], and x is [inputs, length]."""
    patches = product(x[0].swapaxes(), kernel.reshape(kernel.shape[1], -1))
    return _overlapped(patches, kernel.shape[3:], stride)[None]


def _in_1d(kernel: Shape, format: Format, length: int, stride: int, is_dense: bool = False) -> Sample:
    x = Source((1, 1, kernel[0], length), is_dense=is_dense)
    return Sample(Source((1, *kernel), format, is_dense=is_dense), x, format=F32, stride=stride, pad=0, dilation=1)


def _transposed_1ds(shape: Shape) -> Iterator[Sample]:
    _, outputs, length, inputs = shape
    for format in (F32, F16):
        yield _in_1d((inputs, outputs, 5), format, length, stride=2)
        yield _in_1d((3, outputs + 2, 2), format, length, stride=3, is_dense=True)


CONV_TRANSPOSE_1D = NodeOp(
    "CONV_TRANSPOSE_1D",
    conv_transpose_1d,
    dict.fromkeys(("stride", "pad", "dilation"), int),  # ggml takes no padding and no dilation
    _transposed_1ds,
    real_sizes=(_in_1d((256, 32, 16), F16, length=100, stride=8),),
)


def conv_transpose_2d(kernel: Bounded, x: Bounded, stride: int) -> Bounded:
    """The kernel is [inputs, outputs, height, width]."""
    patches = product(x.swapaxes(1, 2).swapaxes(), kernel.reshape(kernel.shape[0], -1))
    return _overlapped(patches, kernel.shape[2:], stride)


def _transposed_2ds(shape: Shape) -> Iterator[Sample]:
    """One image with windows that overlap, and then a batch with gaps between them."""
    batch, outputs, height, inputs = at_most(shape, (3, 3, 6, 160))
    for format in (F32, F16):
        kernel = Source((inputs, outputs, 3, 4), format, is_dense=True)
        yield Sample(kernel, Source((1, inputs, height, 4), is_dense=format is F16), format=F32, stride=2)
    kernel = Source((3, outputs + 2, 2, 1), is_dense=True)
    yield Sample(kernel, Source((batch, 3, height, 2), is_dense=True), stride=3).since_ggml(1)


CONV_TRANSPOSE_2D = NodeOp(
    "CONV_TRANSPOSE_2D",
    conv_transpose_2d,
    {"stride": int},
    _transposed_2ds,
    "conv_transpose_2d_p0",
    real_sizes=(Sample(Source((256, 64, 2, 2), F16), (1, 256, 16, 16), format=F32, stride=2),),
)
