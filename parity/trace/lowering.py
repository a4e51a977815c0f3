"""Restates a node of a trace as cases for kernels. Strides and broadcasting end here."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from parity.arrays import Array, Bytes, as_bytes
from parity.formats import Format
from parity.ops import OPS
from parity.ops.base import Case, InLlama, NoKernel, TracedNode
from parity.ops.casts import cases_of_cast
from parity.trace.graph import Node, row_positions
from parity.trace.memory import Memory

COPY_OPS = ("CONT", "DUP", "CPY")


class Unsupported(NoKernel):
    """No op of ours describes the node, so nobody's kernel can be held to it."""


class _InMemory(TracedNode):
    def __init__(self, node: Node, memory: Memory, threads: int) -> None:
        self.shape, self.threads = node.output.shape, threads
        self.op, self.out_format = node.op, node.output.format
        self._node, self._memory = node, memory
        self._unread_params = {index for index, value in enumerate(node.params) if value}
        self._unread_sources = {index for index, source in enumerate(node.sources) if source}

    def refuse_unread(self) -> None:
        """A newer llama.cpp may give an op more settings. A kernel must not be judged as if they were not there."""
        if self._unread_params:
            raise Unsupported(f"with parameter {min(self._unread_params)}")
        if self._unread_sources:
            raise Unsupported(f"with source {min(self._unread_sources)}")

    def int_param(self, index: int) -> int:
        self._unread_params.discard(index)
        return self._node.params[index]

    def ignore(self, params: Iterable[int] = (), sources: Iterable[int] = ()) -> None:
        self._unread_params.difference_update(params)
        self._unread_sources.difference_update(sources)

    def format(self, source: int) -> Format | None:
        tensor = self._node.sources[source] if source < len(self._node.sources) else None
        return tensor.format if tensor else None

    def blocks(self, source: int) -> Bytes:
        self._unread_sources.discard(source)
        return self._memory.read(self._node.source(source))

    def scattered(self) -> tuple[Array, Array]:
        output = self._node.output
        self.ignore(sources=[2])  # the destination, which is read through the output
        indices = np.ravel_multi_index(row_positions(self.blocks(1), self._node), output.shape[:3])
        rows, format = self._memory.read(output), output.format
        return rows.view(format.dtype["value"]) if format.block_size == 1 else rows, indices.ravel().astype(np.int64)


@cache
def _readers(ggml_op: str, for_kernels: bool) -> list[Callable[[TracedNode], list[Case]]]:
    """The functions that may restate such a node. Several ops may share its name, each for some of its settings."""
    parts = (InLlama.of(op) for op in OPS.values())
    return [part.of_node for part in parts if ggml_op in part.nodes and (for_kernels or not part.is_made_from_node)]


def _first_reading(node: Node, memory: Memory, threads: int, for_kernels: bool) -> list[Case]:
    """The cases of the first op that takes the node."""
    refusals = []
    for read in [cases_of_cast] if node.op in COPY_OPS else _readers(node.op, for_kernels):
        traced = _InMemory(node, memory, threads)
        try:
            cases = read(traced)
        except NoKernel as why:
            refusals.append(str(why))
        else:
            traced.refuse_unread()
            return cases
    raise Unsupported(refusals[0] if refusals else "")


def cases_of(node: Node, memory: Memory, name: str, threads: int = 1, *, for_kernels: bool = False) -> list[Case]:
    """The cases that a traced node computes. Their outputs, one after another, are the node's.

    An op that is made from its node's formula gives cases only `for_kernels`. To judge the node, use that formula.
    """
    cases = _first_reading(node, memory, threads, for_kernels)
    if cases[0].op.format_of(cases[0].op.out) is not node.output.format:
        raise Unsupported(f"to {node.output.type}")
    return [replace(case, name=name, fixed=False) for case in cases]


def recorded_outputs(node: Node, cases: Sequence[Case]) -> Sequence[Array]:
    """What llama.cpp computed for each case."""
    assert node.data is not None
    return InLlama.of(cases[0].op).node_outputs(cases, node.data.view(cases[0].op.out_dtype))


def node_data(node: Node, cases: Sequence[Case], outputs: Sequence[Array]) -> Bytes:
    """The cases' outputs, laid out like `node.data`."""
    assert node.data is not None
    return as_bytes(InLlama.of(cases[0].op).node_data(cases, outputs)).reshape(node.data.shape)
