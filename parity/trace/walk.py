"""The graph walker. Replay, the audit and `diff` all use it, and differ only in where a node's result comes from."""

from collections.abc import Callable, Iterator, Sequence

from parity.arrays import Bytes
from parity.trace.graph import Node, Storage
from parity.trace.memory import Memory


def recorded_result(node: Node) -> list[Bytes]:
    """The result that the trace holds, so that every node reads llama.cpp's own sources."""
    assert node.data is not None
    return [node.data]


def walk(
    nodes: Sequence[Node], memories: Sequence[Memory], results_of: Callable[[Node], Sequence[Bytes]] = recorded_result
) -> Iterator[tuple[Node, Sequence[Bytes]]]:
    """Go through the nodes in order, and yield each with its results.

    Several memories hold several runs of the same nodes side by side, and `results_of` gives a node's result for each
    of them. A view has no results. A node is yielded before its results are written, so the memories still hold its
    sources. Afterwards they drop what no later node uses, except for state such as the KV cache.
    """
    last_user = {storage: node for node in nodes for storage in _temporary_storages(node)}
    for node in nodes:
        if node.is_view:
            yield node, ()
        else:
            results = results_of(node)
            yield node, results
            for memory, data in zip(memories, results, strict=True):
                memory.write(node, data)
        unused = [storage for storage in _temporary_storages(node) if last_user[storage] is node]
        for memory in memories:
            memory.forget(unused)


def _temporary_storages(node: Node) -> list[Storage]:
    """The storages that the node reads or writes, other than the state."""
    return [tensor.storage for tensor in (*node.sources, node.output) if tensor and tensor.storage.kind != "state"]
