"""The walker gives each node its sources, and keeps nothing that is no longer read."""

import numpy as np
import pytest

from parity.arrays import as_bytes
from parity.trace.graph import Node, Storage, Tensor
from parity.trace.memory import Memory
from parity.trace.walk import walk


def row(name, kind="node"):
    return Tensor(name, "F32", (1, 1, 1, 2), (8, 8, 8, 4), Storage(0, kind, name, 8), 0)


def node(output, *sources, op="ADD"):
    return Node(output.name, op, (), None, sources, output, None if op == "VIEW" else as_bytes(np.ones(2, np.float32)))


def test_each_memory_chains_its_own_results_and_the_state_outlives_the_walk():
    first, second, cache = row("first"), row("second"), row("cache", "state")
    memories = [Memory(), Memory()]

    def results_of(node):
        sums = [sum((memory.values(source) for source in node.sources), np.zeros(2)) for memory in memories]
        return [as_bytes(np.float32(sums[0] + 1)), as_bytes(np.float32(sums[1] + 10))]

    nodes = [node(first), node(second, first), node(cache, first, second)]
    assert [walked for walked, _ in walk(nodes, memories, results_of)] == nodes
    assert [memory.values(cache).ravel().tolist() for memory in memories] == [[4, 4], [40, 40]]


def test_a_result_lives_until_its_last_reader_even_if_that_is_a_view():
    first, second, memory = row("first"), row("second"), Memory()
    steps = walk([node(first), node(second, first), node(first, first, op="VIEW"), node(row("last"), second)], [memory])
    for _ in range(3):
        next(steps)
    assert memory.values(first).ravel().tolist() == [1, 1]
    next(steps)
    with pytest.raises(LookupError):
        memory.read(first)
