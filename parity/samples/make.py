"""Makes the dense node of a sample, with its sources' values."""

import math
from dataclasses import replace
from typing import cast

import numpy as np

from parity.arrays import Bytes, as_bytes
from parity.formats import F32, Format, Plain
from parity.inputs.noise import Noise
from parity.nodes.op import NodeOp
from parity.nodes.sample import ROW_MAJOR, Sample, Shape, Source
from parity.samples.layouts import strides_of
from parity.trace.formulas import evaluate, is_move, moved
from parity.trace.graph import Node, Storage, Tensor, window
from parity.trace.memory import Memory

MOST_DISTINCT_ROWS = 251  # of weights; making a real model's matrix would take longer than multiplying by it


def make_node(op: NodeOp, sample: Sample, noise: Noise) -> Node:
    """The node has no data yet."""
    sources = [
        _input(f"src{index}", source, _contents(source, noise)) if source else None
        for index, source in enumerate(sample.sources)
    ]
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


def narrowed(node: Node, sample: Sample) -> Node:
    """The node of a sample that differs from this node's only in the types of its sources."""
    tensors = zip(node.sources, sample.sources, strict=False)
    sources = tuple(_converted(tensor, source) if tensor and source else None for tensor, source in tensors)
    if node.output in node.sources:
        output = sources[node.sources.index(node.output)]
    else:
        output = dense_tensor(node.name, node.output.shape, sample.format or cast(Tensor, sources[0]).format)
    assert output is not None
    return replace(node, sources=sources, output=output)


def dense_tensor(name: str, shape: Shape, format: Format, order: tuple[int, ...] = ROW_MAJOR) -> Tensor:
    """The result of a node."""
    strides, size = strides_of(shape, format, order)
    return Tensor(name, format.name, shape, strides, Storage(0, "node", name, size), 0)


def _converted(tensor: Tensor, source: Source) -> Tensor:
    if tensor.format is source.format:
        return tensor
    assert isinstance(source.format, Plain)
    return _input(tensor.name, source, as_bytes(source.format.encode(Memory().values(tensor))))


def _input(name: str, source: Source, contents: Bytes) -> Tensor:
    tensor = dense_tensor(name, source.shape, source.format, source.order)
    memory = np.empty(tensor.storage.size, np.uint8)
    blocks = window(memory, tensor)
    blocks[...] = contents.reshape(blocks.shape)
    return replace(tensor, storage=replace(tensor.storage, kind="input", data=memory))


def _result_shape(node: Node) -> Shape:
    if is_move(node):
        result = moved(node, Memory())
        return (*result.shape[:3], node.output.format.row_length(result))
    return evaluate(node, Memory()).shape


def _contents(source: Source, noise: Noise) -> Bytes:
    format, rows, length = source.format, math.prod(source.shape[:3]), source.shape[3]
    if source.is_weight and rows > MOST_DISTINCT_ROWS:
        distinct = _contents(replace(source, shape=(1, 1, MOST_DISTINCT_ROWS, length)), noise)
        return distinct.reshape(MOST_DISTINCT_ROWS, -1)[noise.integers(0, MOST_DISTINCT_ROWS - 1, rows)]
    if isinstance(format, Plain):
        return as_bytes(format.encode(source.values(noise, source.shape).astype(np.float32)))
    return as_bytes(noise.weights(format, rows, length))
