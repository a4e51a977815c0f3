"""Makes the node of a sample in a layout, with its sources' values."""

import math
from dataclasses import replace

import numpy as np

from parity.arrays import Bytes, as_bytes
from parity.formats import F32, Format, Plain
from parity.inputs.noise import Noise
from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Shape, Source
from parity.samples.layouts import DENSE, Layout
from parity.trace.formulas import evaluate, is_move, moved
from parity.trace.graph import Node, Storage, Tensor, window
from parity.trace.memory import Memory

ROW_GAP = 32  # elements, so that rows stay as aligned as they were


def make_node(op: NodeOp, sample: Sample, layout: Layout, noise: Noise) -> Node:
    """The node has no data yet."""
    sources: list[Tensor | None] = []
    for index, source in enumerate(sample.sources):
        if source is None:
            sources.append(None)
            continue
        format = layout.format if layout.format and source.format is F32 and not source.is_dense else source.format
        view = layout if layout.source == index else replace(DENSE, order=source.order)
        sources.append(_place(f"src{index}", _contents(source, format, noise), source.shape, format, view))
    while sources and sources[-1] is None:
        sources.pop()
    first = sources[0] if sources else dense_tensor(op.name, (1, 1, 1, 1), F32)
    assert first is not None
    output = dense_tensor(op.name, sample.shape or first.shape, sample.format or first.format)
    node = Node(op.name, op.name, op.op_params(sample.params), None, tuple(sources), output, None)
    if op.writes_into is not None:
        return replace(node, output=node.source(int(sample.params.get("result_in", op.writes_into))))
    if sample.shape is None:
        node = replace(node, output=dense_tensor(op.name, _result_shape(node), output.format))
    return node


def dense_tensor(name: str, shape: Shape, format: Format, order: tuple[int, ...] = DENSE.order) -> Tensor:
    """The result of a node."""
    strides, size = _strides(shape, format, order)
    return Tensor(name, format.name, shape, strides, Storage(0, "node", name, size), 0)


def _result_shape(node: Node) -> Shape:
    if is_move(node):
        result = moved(node, Memory())
        return (*result.shape[:3], node.output.format.row_length(result))
    return evaluate(node, Memory()).shape


def _contents(source: Source, format: Format, noise: Noise) -> Bytes:
    if isinstance(format, Plain):
        return format.encode(source.values(noise, source.shape).astype(np.float32))
    return as_bytes(noise.weights(format, math.prod(source.shape[:3]), source.shape[3]))


def _strides(shape: Shape, format: Format, order: tuple[int, ...]) -> tuple[Shape, int]:
    """In bytes, with the size of the whole."""
    blocks = (*shape[:3], shape[3] // format.block_size)
    strides, size = [0] * 4, format.block_bytes
    for axis in reversed(order):
        strides[axis] = size
        size *= blocks[axis]
    return tuple(strides), size


def _place(name: str, contents: Bytes, shape: Shape, format: Format, layout: Layout) -> Tensor:
    """A view lies at the end of the axis that has gaps, so it also has an offset."""
    whole, gap = list(shape), 0
    if layout.gap_axis is not None:
        gap = max(ROW_GAP, format.block_size) if layout.gap_axis == 3 else 2
        whole[layout.gap_axis] += gap
    strides, size = _strides(tuple(whole), format, layout.order)
    offset = 0
    if layout.gap_axis is not None:
        offset = format.row_bytes(gap) if layout.gap_axis == 3 else gap * strides[layout.gap_axis]
    # The gaps hold ordinary values, so that what a kernel makes of them shows which ones it read.
    memory = np.resize(contents.reshape(-1, format.block_bytes)[::-1], size)
    tensor = Tensor(name, format.name, shape, strides, Storage(0, "input", name, size, memory), offset)
    target = window(memory, tensor)
    target[...] = contents.reshape(target.shape)
    return tensor
