"""The windowed attention of Segment Anything's encoder. Here an image is [height, width, channels]."""

from collections.abc import Iterator

import numpy as np

from parity.arrays import Array
from parity.formats import F16
from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Shape, Source, at_most
from parity.numeric.bounded import Bounded, either


def win_part(x: Array, size: int) -> Array:
    """Square windows, row by row. Those at the edges are filled up with zeros."""
    _, height, width, channels = x.shape
    down, across = -(-height // size), -(-width // size)
    padded = np.zeros((down * size, across * size, channels), x.dtype)
    padded[:height, :width] = x[0]
    return padded.reshape(down, size, across, size, channels).swapaxes(1, 2).reshape(-1, size, size, channels)


def win_unpart(windows: Array, size: int, shape: Shape) -> Array:
    _, height, width, channels = shape
    across = -(-width // size)
    padded = windows.reshape(-1, across, size, size, channels).swapaxes(1, 2).reshape(1, -1, across * size, channels)
    return padded[:, :height, :width]


def _images(shape: Shape) -> Iterator[tuple[Shape, int]]:
    """With the size of a window. The first image ends within windows, and the second does not."""
    _, down, across, channels = at_most(shape, (1, 3, 5, 40))
    yield (1, 3 * down + 1, 3 * across + 2, channels), 3
    yield (1, 2 * down, 2 * across, channels), 2


def _partitions(shape: Shape) -> Iterator[Sample]:
    for image, size in _images(shape):
        yield Sample(Source(image, is_dense=True), size=size)


def _reunions(shape: Shape) -> Iterator[Sample]:
    for image, size in _images(shape):
        yield Sample(Source(win_part(np.empty(image, bool), size).shape, is_dense=True), shape=image, size=size)


WIN_PART = NodeOp("WIN_PART", win_part, dict.fromkeys(("across", "down", "size"), int), _partitions, moves_data=True)
WIN_UNPART = NodeOp(
    "WIN_UNPART",
    win_unpart,
    params={"size": int},
    samples=_reunions,
    builder=lambda ggml, windows, shape, size: ggml.win_unpart(windows, shape[2], shape[1], size),
    moves_data=True,
)


def get_rel_pos(table: Array) -> Array:
    """For each query and key, the table's row for the distance between them."""
    size = (table.shape[2] + 1) // 2
    queries, keys = np.indices((size, size))
    return np.asarray(table[0][:, queries - keys + size - 1])


GET_REL_POS = NodeOp(
    "GET_REL_POS",
    get_rel_pos,
    samples=lambda shape: [Sample(Source((1, 1, 2 * min(shape[2], 14) - 1, shape[3]), F16, is_dense=True))],
    builder=lambda ggml, table, shape: ggml.get_rel_pos(table, shape[1], shape[2]),
    moves_data=True,
)


def add_rel_pos(scores: Bounded, by_column: Bounded, by_row: Bounded) -> Bounded:
    """A query's scores are a square of keys. Each gets a bias for its column and one for its row, in any order."""
    size = by_row.shape[3]
    squares, columns, rows = scores.reshape(-1, size, size), by_column.reshape(-1, 1, size), by_row.reshape(-1, size, 1)
    return either(squares + columns + rows, squares + rows + columns, columns + rows + squares).reshape(*scores.shape)


def _biases(shape: Shape) -> Iterator[Sample]:
    height, heads, width, size = at_most(shape, (3, 3, 6, 7))
    bias = Source((heads, height, width, size), is_dense=True)
    yield Sample(Source((1, heads, height * width, size * size), is_dense=True), bias, bias)


ADD_REL_POS = NodeOp("ADD_REL_POS", add_rel_pos, {"inplace": int}, _biases)
