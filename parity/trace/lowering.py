"""Restates a node of a trace as cases for kernels. Strides and broadcasting end here."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from parity.arrays import Array, Bytes, as_bytes
from parity.formats import Format
from parity.ops import OPS
from parity.ops.base import Case, NoKernel, TracedNode
from parity.trace.graph import Node, row_positions
from parity.trace.memory import Memory

COPY_OPS = ("CONT", "DUP", "CPY")
OP_OF_NODE = {node: op for op in OPS.values() for node in op.nodes}


def is_copy(node: Node) -> bool:
    """It only moves bytes, so there is no arithmetic to supply."""
    return node.op in COPY_OPS and node.source(0).type == node.output.type


class _InMemory(TracedNode):
    def __init__(self, node: Node, memory: Memory, threads: int) -> None:
        self.shape, self.threads = node.output.shape, threads
        self.op, self.params, self.out_format = node.op, node.params, node.output.format
        self._node, self._memory = node, memory

    def format(self, source: int) -> Format | None:
        tensor = self._node.sources[source] if source < len(self._node.sources) else None
        return tensor.format if tensor else None

    def blocks(self, source: int) -> Bytes:
        return self._memory.read(self._node.source(source))

    def scattered(self) -> tuple[Array, Array]:
        output = self._node.output
        indices = np.ravel_multi_index(row_positions(self.blocks(1), self._node), output.shape[:3])
        return self._memory.read(output).view(output.format.dtype["value"]), indices.ravel().astype(np.int64)


def cases_of(node: Node, memory: Memory, name: str, threads: int = 1) -> list[Case]:
    """Their outputs, one after another, are the node's."""
    if node.op not in OP_OF_NODE:
        raise NoKernel("")
    cases = OP_OF_NODE[node.op].of_node(_InMemory(node, memory, threads))
    if cases[0].op.format_of(cases[0].op.out) is not node.output.format:
        raise NoKernel(f"to {node.output.type}")
    return [replace(case, name=name, fixed=False) for case in cases]


def recorded_outputs(node: Node, cases: Sequence[Case]) -> Sequence[Array]:
    """What llama.cpp computed for each case."""
    assert node.data is not None
    return cases[0].op.node_outputs(cases, node.data.view(cases[0].op.out_dtype))


def node_data(node: Node, cases: Sequence[Case], outputs: Sequence[Array]) -> Bytes:
    """The reverse: outputs laid out like `node.data`."""
    assert node.data is not None
    return as_bytes(cases[0].op.node_data(cases, outputs)).reshape(node.data.shape)
