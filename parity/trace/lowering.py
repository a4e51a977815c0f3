"""Restates a node of a trace as cases for kernels. Strides and broadcasting end here."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from parity.arrays import Array, Bytes, as_bytes
from parity.formats import Format
from parity.ops import OPS
from parity.ops.base import Case, NoKernel, TracedNode
from parity.ops.casts import cases_of_cast
from parity.trace.graph import Node, row_positions
from parity.trace.memory import Memory
from parity.trace.moves import COPY_OPS

# How many parameters and sources these nodes can have in the pinned llama.cpp.
_KNOWN_COUNTS = {
    **dict.fromkeys(("ADD", "SUB", "MUL", "DIV", "GET_ROWS", "SSM_CONV", *COPY_OPS), (0, 2)),
    **dict.fromkeys(("ADD_ID", "SET_ROWS"), (0, 3)),
    **dict.fromkeys(("SUM_ROWS", "TOP_K"), (0, 1)),
    **dict.fromkeys(("NORM", "RMS_NORM", "L2_NORM", "ARGSORT"), (1, 1)),
    **dict.fromkeys(("GELU", "GELU_ERF", "GELU_QUICK", "SILU", "SIGMOID", "SOFTPLUS", "TANH", "RELU", "EXP"), (1, 1)),
    **dict.fromkeys(("SWIGLU", "GEGLU", "GEGLU_ERF", "GEGLU_QUICK", "REGLU"), (2, 2)),
    **dict.fromkeys(("SCALE", "CLAMP"), (2, 1)),
    "SWIGLU_OAI": (4, 2),
    "MUL_MAT": (4, 2),
    "MUL_MAT_ID": (4, 3),
    "SOFT_MAX": (2, 3),
    "ROPE": (16, 3),
    "FLASH_ATTN_EXT": (5, 6),
    "SSM_SCAN": (1, 7),
    "GATED_DELTA_NET": (1, 6),
}


class Unsupported(NoKernel):
    """No op of ours describes the node, so nobody's kernel can be held to it."""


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
        rows, format = self._memory.read(output), output.format
        return rows.view(format.dtype["value"]) if format.block_size == 1 else rows, indices.ravel().astype(np.int64)


def _refuse_newer_settings(node: Node) -> None:
    """An op would ignore them, and a kernel would get the blame."""
    params, sources = _KNOWN_COUNTS.get(node.op, (len(node.params), len(node.sources)))
    for index, value in enumerate(node.params[params:], params):
        if value:
            raise Unsupported(f"with parameter {index}")
    if len(node.sources) > sources:
        raise Unsupported(f"with source {len(node.sources) - 1}")


def _first_reading(node: TracedNode) -> list[Case]:
    """Several ops may share a node's name, each for some of its settings."""
    readers: list[Callable[[TracedNode], list[Case]]] = [op.of_node for op in OPS.values() if node.op in op.nodes]
    refusals = []
    for read in [cases_of_cast] if node.op in COPY_OPS else readers:
        try:
            return read(node)
        except NoKernel as why:
            refusals.append(str(why))
    raise Unsupported(refusals[0] if refusals else "")


def cases_of(node: Node, memory: Memory, name: str, threads: int = 1) -> list[Case]:
    """Their outputs, one after another, are the node's."""
    _refuse_newer_settings(node)
    cases = _first_reading(_InMemory(node, memory, threads))
    if cases[0].op.format_of(cases[0].op.out) is not node.output.format:
        raise Unsupported(f"to {node.output.type}")
    return [replace(case, name=name, fixed=False) for case in cases]


def recorded_outputs(node: Node, cases: Sequence[Case]) -> Sequence[Array]:
    """What llama.cpp computed for each case."""
    assert node.data is not None
    return cases[0].op.node_outputs(cases, node.data.view(cases[0].op.out_dtype))


def node_data(node: Node, cases: Sequence[Case], outputs: Sequence[Array]) -> Bytes:
    """The reverse: outputs laid out like `node.data`."""
    assert node.data is not None
    return as_bytes(cases[0].op.node_data(cases, outputs)).reshape(node.data.shape)
