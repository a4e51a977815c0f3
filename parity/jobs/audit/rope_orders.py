"""The two orders of a head of Q or K. One kind of rope turns neighbours, and the other pairs a head's two halves."""

from collections.abc import Iterable, Iterator

import numpy as np

from parity.arrays import Array
from parity.jobs.audit.spans import Graph
from parity.trace.graph import Node

ROPE_MODE, ADJACENT_PAIRS = 2, 0  # in a ROPE node's op_params


def rotated_nodes(graph: Graph, nodes: Iterable[Node]) -> Iterator[tuple[Node, Node]]:
    """Each node from a projection of Q or K to its rope, with that rope."""
    for rope in nodes:
        if rope.op != "ROPE" or rope.output.shape[-1] % 2:
            continue
        node: Node | None = rope
        while node and np.prod(node.output.shape) == np.prod(rope.output.shape):
            yield node, rope
            node = None if node.op == "MUL_MAT" else graph.writer_of(node, 0)


def other_order(rope: Node) -> Array:
    """For each value of a token in llama.cpp's order, where an engine with the other kind of rope has it."""
    _, _, heads, size = rope.output.shape
    in_halves = np.arange(heads * size).reshape(heads, 2, size // 2).swapaxes(1, 2).ravel()
    return in_halves if rope.params[ROPE_MODE] == ADJACENT_PAIRS else in_halves.argsort()
