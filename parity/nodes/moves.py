"""Ops that only move or fill in data. An item of their arrays is a value, or a whole block of a quantized type."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from parity.arrays import Array
from parity.formats import BF16, F16, F32, FORMATS, I32, Q8_0
from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Shape, Source, at_most, indices, whole_blocks

F8, Q4_0 = FORMATS["F8_E4M3"], FORMATS["Q4_0"]


def _copy(x: Array, destination: None = None, *, shape: Shape) -> Array:
    return x.reshape(shape)


def _merged(shape: Shape) -> Shape:
    """As attention's heads are merged into one row."""
    return 1, shape[0], shape[1], shape[2] * shape[3]


def _copies(shape: Shape) -> Iterator[Sample]:
    """The check derives the other pairs of float types from these."""
    of_floats = (F32, F32), (F32, F16), (F16, F32), (F32, BF16), (BF16, F16), (F32, F8), (F8, F32), (F32, I32)
    of_blocks = (Q8_0, F32), (Q4_0, F32), (Q8_0, Q8_0), (F32, Q8_0), (F32, Q4_0), (F16, Q8_0)
    for source, target in (*of_floats, *of_blocks):
        whole = (*shape[:3], whole_blocks(whole_blocks(shape[3], source), target))
        yield Sample(Source(whole, source), Source(whole, target))
    yield Sample(indices(shape, 1000), shape)
    for target in (F32, F16):
        yield Sample(shape, Source(_merged(shape), target))
        yield Sample(shape, Source(shape[::-1], target))


DUP = NodeOp("DUP", _copy, samples=lambda shape: [Sample(shape, shape=shape)], moves_data=True)
CPY = NodeOp("CPY", _copy, samples=_copies, moves_data=True, writes_into=1)
CONT = NodeOp(
    "CONT",
    _copy,
    samples=lambda shape: [Sample(shape, shape=shape), Sample(shape, shape=_merged(shape))],
    builder=lambda ggml, x, shape: ggml.cont_4d(x, *reversed(shape)),
    moves_data=True,
)


def _joins(shape: Shape) -> Iterator[Sample]:
    for dim in range(4):
        axis = 3 - dim
        yield Sample(shape, (*shape[:axis], 3, *shape[axis + 1 :]), dim=dim)
    yield Sample(indices(shape, 100), indices(shape, 100), dim=0)
    blocks = Source((*shape[:3], whole_blocks(shape[3], Q8_0)), Q8_0)
    yield Sample(blocks, blocks, dim=1)


CONCAT = NodeOp("CONCAT", lambda x, y, dim: np.concatenate([x, y], 3 - dim), {"dim": int}, _joins, moves_data=True)


def _repeat(x: Array, shape: Shape) -> Array:
    return np.tile(x, [whole // part for whole, part in zip(shape, x.shape, strict=True)])


def _repeats(shape: Shape) -> Iterator[Sample]:
    shape = at_most(shape, (3, 3, 7, 256))
    for source, repeats in ((shape, (2, 1, 3, 2)), (shape, (3, 2, 1, 1)), (indices(shape, 1000), (2, 3, 2, 4))):
        yield Sample(source, shape=tuple(np.multiply(shape, repeats).tolist()))


REPEAT = NodeOp(
    "REPEAT",
    _repeat,
    samples=_repeats,
    builder=lambda ggml, x, shape: ggml.repeat_4d(x, *reversed(shape)),
    moves_data=True,
)

PADS = [f"{side}{dim}" for dim in range(4) for side in ("before", "after")]


def _pad(x: Array, shape: Shape, before0: int, before1: int, before2: int, before3: int, circular: int) -> Array:
    """A negative length crops."""
    for axis, before in enumerate((before3, before2, before1, before0)):
        places = np.arange(shape[axis]) - before
        is_outside = (places < 0) | (places >= x.shape[axis])
        x = x.take(places, axis, mode="wrap")
        if not circular:
            x.swapaxes(0, axis)[is_outside] = np.zeros((), x.dtype)
    return x


def _paddings(shape: Shape) -> Iterator[Sample]:
    for lengths, circular in (
        ((0, 3, 0, 1, 0, 0, 0, 0), 0),
        ((2, 1, 0, 3, 1, 0, 1, 1), 0),
        ((1, 1, 1, 0, 0, 1, 1, 0), 1),
        ((0, 1, 0, 1, 1, 1, 0, 1), 1),
    ):
        padded = tuple(size + sum(lengths[6 - 2 * axis : 8 - 2 * axis]) for axis, size in enumerate(shape))
        yield Sample(shape, shape=padded, format=None, circular=circular, **dict(zip(PADS, lengths, strict=True)))


def _build_pad(ggml: Any, x: int, circular: int, **pads: int) -> Any:
    return (ggml.pad_ext_circular if circular else ggml.pad_ext)(x, *(pads[name] for name in PADS))


PAD = NodeOp("PAD", _pad, dict.fromkeys([*PADS, "circular"], int), _paddings, _build_pad, moves_data=True)
FILL = NodeOp(
    "FILL",
    lambda x, value: np.full(x.shape, value, np.float32),
    params={"value": float},
    samples=lambda shape: [Sample(shape, value=-2.5)],
    moves_data=True,
)


def set_window(whole: Array, part: Array, nb1: int, nb2: int, nb3: int, offset: int) -> Array:
    """The first source, with the second in a window of it. The window's strides and offset are in bytes."""
    whole = whole.copy()
    if part.size:
        window = np.ndarray(part.shape, part.dtype, whole.view(np.uint8).data, offset, (nb3, nb2, nb1, part.itemsize))
        window[...] = part
    return whole


def _windows(shape: Shape) -> Iterator[Sample]:
    whole = tuple(size + 1 for size in shape)
    nb3, nb2, nb1, nb0 = np.empty(whole, np.float32).strides
    for first, second in (
        (Source(whole, is_dense=True), shape),
        (indices(whole, 1000, is_dense=True), indices(shape, 1000)),
    ):
        yield Sample(first, second, nb1=nb1, nb2=nb2, nb3=nb3, offset=nb2 + nb1 + nb0)


SET = NodeOp(
    "SET", set_window, dict.fromkeys(("nb1", "nb2", "nb3", "offset", "inplace"), int), _windows, moves_data=True
)
