"""Computes a node by the formula of its op."""

from collections.abc import Callable
from typing import Any

import numpy as np

from parity.arrays import Array, Bytes, as_bytes
from parity.formats import BF16, F16, F32, I32, I64, Plain
from parity.nodes import NODE_OPS
from parity.nodes.op import argument_names, call_with
from parity.numeric.bounded import Bounded
from parity.trace.graph import Node, Tensor
from parity.trace.lowering import Unsupported
from parity.trace.memory import Memory

FLOAT_TYPES = (F32, F16, BF16)


def has_formula(node: Node) -> bool:
    return node.op in NODE_OPS and NODE_OPS[node.op].formula is not None


def is_move(node: Node) -> bool:
    """Whether the node only moves or fills in data. One with no values does, and a copy to another type does not."""
    moves_data = node.op in NODE_OPS and NODE_OPS[node.op].moves_data
    return 0 in node.written_shape or (moves_data and node.source(0).type == node.output.type)


def moved(node: Node, memory: Memory) -> Bytes:
    """The result of a move, as [n3, n2, n1, row bytes]."""
    format, shape = node.output.format, node.written_shape
    if 0 in shape:
        return np.zeros((*shape[:3], format.row_bytes(shape[3])), np.uint8)

    def blocks(tensor: Tensor) -> Array:
        """One opaque item for each block, so that no NaN changes on its way."""
        return memory.read(tensor).view(f"V{tensor.format.block_bytes}")

    result = _apply(node, blocks, (*shape[:3], shape[3] // format.block_size))
    if result.dtype == np.float32:  # values that the op made itself
        return encoded(node, result)
    return np.ascontiguousarray(result).view(np.uint8)


def evaluate(node: Node, memory: Memory) -> Bounded:
    """The result of a node that computes, with its bound. Raises Unsupported if there is no formula for it."""
    if not has_formula(node) or node.output.format not in (*FLOAT_TYPES, I32, I64):
        raise Unsupported(f"to {node.output.type}" if has_formula(node) else "")
    with np.errstate(all="ignore"):
        if NODE_OPS[node.op].moves_data:
            return Bounded.exact(_apply(node, memory.values, node.output.shape))
        result: Bounded = _apply(node, lambda tensor: Bounded.exact(memory.values(tensor)), node.output.shape)
    return result


def encoded(node: Node, values: Array) -> Bytes:
    """Values rounded to the node's type."""
    format = node.output.format
    assert isinstance(format, Plain)
    with np.errstate(over="ignore"):
        return as_bytes(format.encode(np.ascontiguousarray(values, np.float32)))


def _apply(node: Node, read: Callable[[Tensor], object], shape: tuple[int, ...]) -> Any:
    op = NODE_OPS[node.op]
    assert op.formula is not None
    # A newer llama.cpp may give an op more settings. It must not be judged as if they were not there.
    if unknown := op.unknown_params(node.params):
        raise Unsupported(f"with parameter {unknown[0]}")
    if len(node.sources) > op.most_sources:
        raise Unsupported(f"with source {len(node.sources) - 1}")
    unread = op.writes_into if op.moves_data else None  # the destination of a copy may hold nothing yet
    sources = [read(source) if source and index != unread else None for index, source in enumerate(node.sources)]
    keywords: dict[str, Any] = {**op.read_params(node.params), "shape": shape}
    if "answer" in argument_names(op.formula):
        keywords["answer"] = None if node.data is None else node.values()
    result = call_with(op.formula, sources, keywords)
    if not isinstance(result, dict):
        return result
    for index, updated in result.items():
        if node.source(index).storage is node.output.storage:
            return updated
    raise Unsupported("with a result in another source")
