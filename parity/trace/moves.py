"""Nodes that only move or fill in data. They have no arithmetic, so they need no kernel."""

from collections.abc import Callable

import numpy as np

from parity.arrays import Array, Bytes
from parity.formats import Plain
from parity.trace.graph import Node
from parity.trace.memory import Memory

COPY_OPS = ("CONT", "DUP", "CPY")


def _blocks(node: Node, memory: Memory, source: int) -> Array:
    """With one opaque item for each block, so that no NaN changes on its way."""
    return memory.read(node.source(source)).view(f"V{node.source(source).format.block_bytes}")


def _copy(node: Node, memory: Memory) -> Array:
    return memory.read(node.source(0))


def _concat(node: Node, memory: Memory) -> Array:
    return np.concatenate([_blocks(node, memory, 0), _blocks(node, memory, 1)], axis=3 - node.params[0])


def _repeat(node: Node, memory: Memory) -> Array:
    repeats = [whole // part for whole, part in zip(node.output.shape, node.source(0).shape, strict=True)]
    return np.tile(_blocks(node, memory, 0), repeats)


def _pad(node: Node, memory: Memory) -> Array:
    """The parameters are the lengths before and after each axis, which crop if negative, and whether it wraps."""
    padded, is_circular = _blocks(node, memory, 0), node.params[8]
    for axis, length in enumerate(node.output.shape):
        places = np.arange(length) - node.params[2 * (3 - axis)]
        is_outside = (places < 0) | (places >= padded.shape[axis])
        padded = padded.take(places, axis, mode="wrap")
        if not is_circular:
            padded.swapaxes(0, axis)[is_outside] = np.zeros((), padded.dtype)
    return padded


def _fill(node: Node, memory: Memory) -> Array:
    format = node.output.format
    assert isinstance(format, Plain)
    return format.encode(np.full(node.output.shape, node.float_param(0), np.float32))


def _set(node: Node, memory: Memory) -> Array:
    """Source 0, with source 1 in a window of it. The parameters are the window's strides and offset."""
    whole, part = _blocks(node, memory, 0).copy(), _blocks(node, memory, 1)
    strides, offset = (*node.params[2::-1], part.itemsize), node.params[3]
    if part.size:
        np.ndarray(part.shape, part.dtype, whole.view(np.uint8).data, offset, strides)[...] = part
    return whole


_MOVES: dict[str, Callable[[Node, Memory], Array]] = {
    **dict.fromkeys(COPY_OPS, _copy),
    "CONCAT": _concat,
    "REPEAT": _repeat,
    "PAD": _pad,
    "FILL": _fill,
    "SET": _set,
}


def is_move(node: Node) -> bool:
    """A node with no values counts, whatever its op. A copy to another type does not."""
    return 0 in node.written_shape or (node.op in _MOVES and node.source(0).type == node.output.type)


def moved(node: Node, memory: Memory) -> Bytes:
    """Its output, laid out like `node.data`."""
    assert node.data is not None
    if not node.data.size:
        return node.data
    return np.ascontiguousarray(_MOVES[node.op](node, memory)).view(np.uint8).reshape(node.data.shape)
