"""The nodes that lie between a recorded tensor and the recorded ones that it comes from."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from parity.arrays import as_bytes
from parity.formats import F32, Format
from parity.trace.file import Trace
from parity.trace.graph import Node, Storage, Tensor, decode


def reads_cache(node: Node) -> bool:
    return node.output.storage.kind != "state" and any(it and it.storage.kind == "state" for it in node.sources)


def _weights_of(node: Node) -> list[Tensor]:
    return [it for it in node.sources if it and it.storage.kind == "weight"]


@dataclass(frozen=True)
class Span:
    nodes: tuple[Node, ...]  # in order, with the target last
    given: tuple[Node, ...] = ()  # the recorded ones that they read

    @property
    def target(self) -> Node:
        return self.nodes[-1]

    @cached_property
    def last_uses(self) -> dict[Storage, Node]:
        return {it.storage: node for node in self.nodes for it in node.sources if it}

    @cached_property
    def cache_sums(self) -> set[Node]:
        """In each layer, the node that reads the cache last. It adds up the values, perhaps in their own type."""
        return set({node.layer: node for node in self.nodes if reads_cache(node)}.values())


class Graph:
    """A trace's computing nodes, with every cache widened to float32, since an engine's may have any type."""

    def __init__(self, trace: Trace) -> None:
        self._wide: dict[Storage, Storage] = {}
        self.cache_types: dict[Format, None] = {}
        self.steps = [[self._widened(node) for node in step.nodes] for step in trace.steps]
        self.step_of = {node: index for index, nodes in enumerate(self.steps) for node in nodes if not node.is_view}
        self.order = {node: place for place, node in enumerate(self.step_of)}
        self._writers: dict[Storage, list[Node]] = {}
        for node in self.order:
            self._writers.setdefault(node.output.storage, []).append(node)

    def _widened(self, node: Node) -> Node:
        if not any(it and it.storage.kind == "state" for it in (node.output, *node.sources)):
            return node
        sources, output = tuple(it and self._in_float32(it) for it in node.sources), self._in_float32(node.output)
        data = node.data if node.data is None or output is node.output else as_bytes(node.values())
        return replace(node, sources=sources, output=output, data=data)

    def _in_float32(self, tensor: Tensor) -> Tensor:
        storage = tensor.storage
        if storage.kind != "state" or (fmt := tensor.format) is F32:
            return tensor

        def scaled(size: int) -> int:
            return size // fmt.block_bytes * fmt.block_size * F32.block_bytes

        if storage not in self._wide:
            data = None if storage.data is None else as_bytes(decode(storage.data, fmt))
            self._wide[storage] = replace(storage, size=scaled(storage.size), data=data)
        self.cache_types[fmt] = None
        *outer, last = map(scaled, tensor.strides)
        strides, wide = (*outer, last // fmt.block_size), self._wide[storage]
        return replace(tensor, type=F32.name, strides=strides, offset=scaled(tensor.offset), storage=wide)

    def _read_by(self, node: Node) -> Iterator[Node]:
        for storage in (it.storage for it in node.sources if it):
            yield from (it for it in self._writers.get(storage, ()) if self.order[it] < self.order[node])

    def savable(self, span: Span) -> Iterator[str]:
        """The names in a span that an engine has a tensor for.

        That leaves out attention's inner steps, which depend on llama.cpp's cache; what a norm's weight or a bias is
        then applied to, which engines do in one go; and what has neither a name nor a weight.
        """
        step, is_attending = self.step_of[span.target], False
        views = {it.output.storage: it.name for it in self.steps[step] if it.is_view and "(" not in it.name}
        for node in (it for it in span.nodes[:-1] if self.step_of[it] == step):
            storage, weights = node.output.storage, _weights_of(node)
            if is_attending or reads_cache(node):
                is_attending = node not in span.cache_sums
                if not is_attending and storage in views:  # flash attention's result is named only in a view
                    yield views[storage]
            elif storage.kind == "node" and node.output.format is F32:
                is_finished = not any(
                    math.prod(it.shape[:3]) == 1 for it in _weights_of(span.last_uses.get(storage, node))
                )
                is_named = bool(weights) or not node.name.startswith("node_")
                if is_finished and is_named:
                    yield node.label

    def span(self, target: Node, recorded: Collection[Node]) -> Span:
        found, waiting = {target}, [target]
        while waiting:
            earlier = set(self._read_by(waiting.pop())) - found
            found |= earlier
            waiting += [node for node in earlier if node not in recorded]
        *before, _ = sorted(found, key=self.order.__getitem__)
        return Span(
            (*(it for it in before if it not in recorded), target), tuple(it for it in before if it in recorded)
        )
