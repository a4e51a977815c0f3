"""Faults between an engine's ops: a skipped step, a wrong buffer that is read, or a result that is cut short."""

import math
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations, product

import numpy as np

from parity.arrays import Array, Floats
from parity.faults.rewrite import Rewrite
from parity.jobs.audit.fault_kinds import Candidate
from parity.jobs.audit.placing import has_row_for_each_token
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.results import WIRING
from parity.jobs.audit.spans import Graph, Span, weights_of
from parity.trace.graph import Node
from parity.trace.node_faults import NodeCall
from parity.words import listed

INPUT = "the layer's input"
SKIPS_LAYER = "skips the whole layer"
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
STEPS = (128, 256, 512, 1024)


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
    return [
        node
        for node in nodes
        if has_row_for_each_token(graph, node) or node in graph.for_all_tokens or node is span.target
    ]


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
        # A buffer that is used again may hold a tensor that the span does not need.
        nearby = [node for node in self._step_of(span.target) if LAYER_NUMBER.sub("", node.label) in MEANINGS]
        nearby = [node for node in nearby if node.layer == span.target.layer]
        tensors = dict.fromkeys([*inputs, *nodes, *nearby, *filter(None, [self._input_of(span.target)])])
        ordered = sorted(tensors, key=self.graph.order.__getitem__)
        pairs = [
            (earlier, later)
            for earlier, later in combinations(ordered, 2)
            if later in nodes
            and self._width(earlier) == self._width(later)
            and self._named(self._name(earlier, later), later)
        ]
        yield list(self._lost_heads(span, nodes))
        yield [self._skipped(earlier, later) for earlier, later in pairs]
        yield list(self._misread(span, [*inputs, *nodes], ordered))
        yield [self._added(earlier, later) for earlier, later in pairs]
        yield [*self._other_token(span), *self._as_probabilities(span.target)]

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
        terms = [self._origin(later, index) for index in range(2)] if later.op == "ADD" else []
        if earlier in terms and (lost := terms[1 - terms.index(earlier)]):
            detail = f"leaves {self._name(lost, later)} out of the sum that gives {plain_name(later)}"
        elif name == INPUT and later.label.startswith("l_out"):
            detail = SKIPS_LAYER

        def apply(call: NodeCall) -> Array:
            return self._rows(name, call.node, call.node.output.shape)

        return Rewrite("node", WIRING, detail, apply), (later,)

    def _origin(self, node: Node, index: int) -> Node | None:
        """The writer of a source. In the last layer, that lies before llama.cpp's choice of the rows to keep."""
        writer = self.graph.writer_of(node, index)
        is_choice = writer is not None and writer.op == "GET_ROWS" and not weights_of(writer)
        return self.graph.writer_of(writer, 0) if writer and is_choice else writer

    def _added(self, earlier: Node, later: Node) -> Candidate:
        name = self._name(earlier, later)
        detail = f"adds {name} to {plain_name(later)}, as if a buffer were not cleared, or a term were added twice"

        def apply(call: NodeCall) -> Array:
            return self.recomputer.result_of(call) + self._rows(name, call.node, call.node.output.shape)

        return Rewrite("node", WIRING, detail, apply), (later,)

    def _misread(self, span: Span, tensors: list[Node], others: list[Node]) -> Iterator[Candidate]:
        """A node reads one of `others` in place of one of the span's `tensors`."""
        graph, step = self.graph, self.graph.step_of[span.target]
        readers: dict[Node, list[tuple[Node, int]]] = {}
        for node in (node for node in span.nodes if graph.step_of[node] == step):
            for index in (index for index, source in enumerate(node.sources) if source):
                if (
                    (writer := self._origin(node, index))
                    and writer in tensors
                    and node.op not in ("GET_ROWS", "SET_ROWS")
                ):
                    readers.setdefault(writer, []).append((node, index))
        for right, reads in readers.items():
            if right not in span.given and not self._has_several_readers(right):
                continue  # that is a skipped step
            groups = [[read] for read in reads]
            if right in span.given and len(reads) > 1 and len({index for _, index in reads}) == 1:
                groups.append(reads)
            for group, other in product(groups, others):
                nodes, (first, index) = tuple(node for node, _ in group), group[0]
                if (
                    other is not right
                    and graph.order[other] < graph.order[first]
                    and self._width(other) == self._width(right)
                ):
                    name, purposes = (
                        self._name(other, first),
                        listed(self._purpose(node, span, tensors) for node in nodes),
                    )
                    detail = f"reads {name} in place of {self._name(right, first)} for {purposes}"
                    yield Rewrite("node", WIRING, detail, partial(self._reading, name, f"src{index}")), nodes

    def _has_several_readers(self, node: Node) -> bool:
        traced = self.graph.traced(node)
        readers = [
            other
            for other in self.graph.steps[self.graph.step_of[node]]
            if not other.is_view and any(source and source.storage is traced.output.storage for source in other.sources)
        ]
        return len(readers) > 1

    def _purpose(self, node: Node, span: Span, tensors: list[Node]) -> str:
        if node.layer is not None and (weights := weights_of(node)):
            return weights[0].storage.name.split(".")[-2]
        return plain_name(self._leads_to(node, span, tensors))

    def _other_token(self, span: Span) -> Iterator[Candidate]:
        """The logits are those of another token of the step than its last."""
        head, graph = span.target, self.graph
        if head not in graph.for_all_tokens or head.op != "MUL_MAT":
            return

        def of_row(row: int, call: NodeCall) -> NodeCall:
            rows = self._values_of(graph.writer_of(graph.for_all_tokens.get(call.node, call.node), 1))
            return call.having(src1=rows.reshape(-1, rows.shape[-1])[row].reshape(call["src1"].shape))

        for which, row in {"first": 0, "last but one": -2}.items():
            detail = f"computes {plain_name(head)} from the step's {which} token, and not from its last"
            yield Rewrite("node", WIRING, detail, partial(of_row, row)), (head,)

    def _as_probabilities(self, node: Node) -> Iterator[Candidate]:
        def logarithms(call: NodeCall) -> Array:
            logits = self.recomputer.result_of(call).astype(np.float64)
            return np.asarray(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))

        if self.graph.traced(node) in self.graph.results and self.graph.output_kind == "logits":
            yield Rewrite("node", WIRING, "applies a log-softmax to the logits", logarithms), (node,)
            yield (
                Rewrite("node", WIRING, "applies a softmax to the logits", lambda call: np.exp(logarithms(call))),
                (node,),
            )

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

    def short_loops(self, span: Span) -> Iterator[Candidate]:
        """A loop over a token's values that ends early: at the last whole step of some size, or at another width."""
        in_layer = (node for node in self._step_of(span.target) if node.layer == span.target.layer)
        widths = {node.output.shape[-1] for node in in_layer if has_row_for_each_token(self.graph, node)}
        for node in reversed(finished_tensors(self.graph, span)):
            width = node.output.shape[-1]
            ends = {width // 2, *widths, *(width - tail for tail in TAILS), *(width // step * step for step in STEPS)}
            if node is span.target:  # whose zeros show where it ended
                ends.add(1 + int(np.nonzero(self.recomputer.recorded(node))[-1].max(initial=-1)))
            kept = [index for index, source in enumerate(node.sources) if source and source.shape == node.output.shape]
            for end in sorted(end for end in ends if 0 < end < width and node.op != "ROPE"):
                detail = f"computes only the first {end:,} of the {width:,} values of {plain_name(node)}, and leaves"
                yield self._zeros(node, WIRING, f"{detail} the rest 0", slice(end, None))
                for index in kept if node.op != "MUL_MAT" else ():
                    if left := self._origin(node, index):
                        apply = partial(self._with_tail_of, f"src{index}", end)
                        yield Rewrite("node", WIRING, f"{detail} {self._name(left, node)} in the rest", apply), (node,)

    def _with_tail_of(self, source: str, end: int, call: NodeCall) -> Array:
        return np.concatenate([self.recomputer.result_of(call)[..., :end], call[source][..., end:]], axis=-1)

    def _width(self, node: Node) -> int:
        return math.prod(node.output.shape) // len(self.graph.positions(node))
