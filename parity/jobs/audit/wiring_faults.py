"""Faults between an engine's ops: a skipped step, a wrong buffer that is read, or a result that is cut short."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations

from parity.arrays import Array, Floats
from parity.faults.rewrite import Rewrite
from parity.jobs.audit.fault_kinds import Candidate
from parity.jobs.audit.placing import has_row_for_each_token
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.results import WIRING
from parity.jobs.audit.spans import Graph, Span, weights_of
from parity.trace.graph import Node
from parity.trace.node_faults import NodeCall

INPUT = "the layer's input"
LAYER_NUMBER = re.compile(r"-\d+")
# What llama.cpp's usual names stand for. An engine's author need not know them.
MEANINGS = {
    "attn_norm": "the norm before attention",
    "kqv_out": "attention's result",
    "attn_out": "attention's output projection",
    "ffn_inp": "the residual sum after attention",
    "ffn_norm": "the norm before the feed-forward",
    "ffn_swiglu": "the gated activation",
    "ffn_out": "the feed-forward's output",
    "l_out": "the layer's output",
    "result_norm": "the final norm",
    "result_output": "the logits",
}
TAILS = (1, 2, 4, 8, 16, 32, 64)


def plain_name(node: Node) -> str:
    """A node's name in any layer, with its meaning if that is known."""
    name = LAYER_NUMBER.sub("", node.label)
    if name in MEANINGS:
        return f"{MEANINGS[name]} ({name})"
    return f"the embedding ({name})" if node.op == "GET_ROWS" and weights_of(node) else name


def finished_tensors(graph: Graph, span: Span) -> list[Node]:
    """The span's nodes that an engine has a buffer for, in the target's step."""
    labels, step = {*graph.savable(span), span.target.label}, graph.step_of[span.target]
    nodes = (node for node in span.nodes if node.label in labels and graph.step_of[node] == step)
    return [node for node in nodes if has_row_for_each_token(graph, node) or node is span.target]


@dataclass
class WiringFaults:
    """Each fault refers to tensors by their plain names, so that it can be tried again in another layer or step."""

    graph: Graph
    recomputer: Recomputer
    saved: Collection[Node]
    _values: dict[Node, Floats] = field(default_factory=dict)

    def faults(self, span: Span) -> Iterator[list[Candidate]]:
        """A list for each kind of fault."""
        self._values.clear()
        nodes = finished_tensors(self.graph, span)
        inputs = [node for node in span.given if self.graph.step_of[node] == self.graph.step_of[span.target]]
        pairs = [
            (earlier, later)
            for earlier, later in combinations(sorted([*inputs, *nodes], key=self.graph.order.__getitem__), 2)
            if later in nodes and _size(earlier) == _size(later) and self._named(self._name(earlier, later), later)
        ]
        yield list(self._lost_heads(span, nodes))
        yield [self._skipped(earlier, later) for earlier, later in pairs]
        yield list(self._misread(span, [*inputs, *nodes]))
        yield [self._added(earlier, later) for earlier, later in pairs]
        yield list(self._lost_tails(nodes))

    def _name(self, node: Node, reader: Node) -> str:
        if node.layer == reader.layer and node.layer is not None:
            return plain_name(node)
        if node is self._input_of(reader):
            return INPUT if reader.layer is not None else "the last layer's output"
        return plain_name(node)

    def _step_of(self, reader: Node) -> list[Node]:
        """The nodes of the reader's step that run before it. Each has as many tokens as it can."""
        graph = self.graph
        nodes = [node for node in graph.steps[graph.step_of[reader]] if not node.is_view]
        if reader not in graph.for_all_tokens:
            nodes = [graph.for_all_tokens.get(node, node) for node in nodes]
        return [node for node in nodes if graph.order[node] < graph.order[reader]]

    def _input_of(self, reader: Node) -> Node | None:
        return next((node for node in reversed(self._step_of(reader)) if node.layer != reader.layer), None)

    def _named(self, name: str, reader: Node) -> Node | None:
        if (first := self._input_of(reader)) and name == self._name(first, reader):
            return first
        alike = (node for node in reversed(self._step_of(reader)) if node.layer == reader.layer)
        return next((node for node in alike if plain_name(node) == name), None)

    def _values_of(self, node: Node | None) -> Floats:
        if node is None:
            raise ValueError("this layer has no such tensor")
        if node in self.saved:
            return self.recomputer.recorded(node)
        if node not in self._values:
            self._values |= self.recomputer.in_float32(self.graph.span([node], self.saved), {node})
        return self._values[node]

    def _rows(self, name: str, reader: Node, shape: tuple[int, ...]) -> Floats:
        """A named tensor in this shape. Where that has only the step's last token, so has the result."""
        return self._values_of(self._named(name, reader)).ravel()[-math.prod(shape) :].reshape(shape)

    def _skipped(self, earlier: Node, later: Node) -> Candidate:
        name = self._name(earlier, later)
        detail = f"skips what lies between {name} and {plain_name(later)}: it passes the first on unchanged"

        def apply(call: NodeCall) -> Array:
            return self._rows(name, call.node, call.node.output.shape)

        return Rewrite("node", WIRING, detail, apply), (later,)

    def _added(self, earlier: Node, later: Node) -> Candidate:
        name = self._name(earlier, later)
        detail = f"adds {name} to {plain_name(later)}, as a buffer that is not cleared or a second sum does"

        def apply(call: NodeCall) -> Array:
            return self.recomputer.result_of(call) + self._rows(name, call.node, call.node.output.shape)

        return Rewrite("node", WIRING, detail, apply), (later,)

    def _misread(self, span: Span, tensors: list[Node]) -> Iterator[Candidate]:
        """One of a tensor's several readers takes another. With a single reader, that is a skipped step."""
        graph = self.graph
        reads = [
            (node, index, writer)
            for node in span.nodes
            for index, source in enumerate(node.sources)
            if source and (writer := graph.writer_of(node, index)) in tensors
        ]
        # Those outside the span count too, since they may have read the right one.
        in_layer = (node for node in graph.steps[graph.step_of[span.target]] if node.layer == span.target.layer)
        outside = [node for node in in_layer if not node.is_view and node not in map(graph.traced, span.nodes)]
        readers: Counter[Node | None] = Counter(graph.traced(writer) for _, _, writer in reads if writer)
        readers.update(
            graph.writer_of(node, at) for node in outside for at, source in enumerate(node.sources) if source
        )
        # A buffer that is used again may hold a tensor that the span does not need.
        earlier = (node for node in self._step_of(span.target) if graph.traced(node) in outside)
        others = [*tensors, *(node for node in earlier if LAYER_NUMBER.sub("", node.label) in MEANINGS)]
        for node, index, right in reads:
            assert right is not None
            for other in dict.fromkeys(others) if readers[graph.traced(right)] > 1 else ():
                if other is not right and graph.order[other] < graph.order[node] and _size(other) == _size(right):
                    name = self._name(other, node)
                    purpose = next((weight.storage.name for weight in weights_of(node)), "")
                    purpose = (
                        purpose.split(".")[-2] if "." in purpose else plain_name(self._leads_to(node, span, tensors))
                    )
                    detail = f"reads {name} in place of {self._name(right, node)} for {purpose}"
                    yield Rewrite("node", WIRING, detail, partial(self._reading, name, f"src{index}")), (node,)

    def _leads_to(self, node: Node, span: Span, tensors: list[Node]) -> Node:
        """The node itself if an engine has a buffer for it, or else the first such node that depends on it."""
        while node not in tensors and node.output.storage in span.last_uses:
            if (reader := span.last_uses[node.output.storage]) is node:
                break
            node = reader
        return node

    def _reading(self, name: str, source: str, call: NodeCall) -> NodeCall:
        return call.having(**{source: self._rows(name, call.node, call[source].shape)})

    def _with_zeros(self, elements: slice, call: NodeCall) -> Array:
        rows = self.recomputer.result_of(call).reshape(len(self.graph.positions(call.node)), -1).copy()
        rows[:, elements] = 0
        return rows.reshape(call.node.output.shape)

    def _zeros(self, node: Node, cause: str, detail: str, elements: slice) -> Candidate:
        apply: Callable[[NodeCall], Array] = partial(self._with_zeros, elements)
        return Rewrite("node", cause, detail, apply), (node,)

    def _lost_heads(self, span: Span, nodes: list[Node]) -> Iterator[Candidate]:
        for node in nodes:
            if node.sources and (sums := self.graph.writer_of(node, 0)) in span.cache_sums and node.op == "CONT":
                assert sums is not None
                _, heads, _, size = sums.output.shape
                for head in dict.fromkeys((heads - 1, 0)):
                    elements = slice(head * size, (head + 1) * size)
                    detail = f"leaves out head {head} of attention: elements {elements.start}-{elements.stop - 1} are 0"
                    yield self._zeros(node, WIRING, detail, elements)

    def _lost_tails(self, nodes: list[Node]) -> Iterator[Candidate]:
        for node in nodes:
            for count in TAILS if node.op == "MUL_MAT" else ():
                yield self._zeros(
                    node, "dropped-tail", f"leaves the last {count} of its outputs 0", slice(-count, None)
                )


def _size(node: Node) -> int:
    return math.prod(node.output.shape)
