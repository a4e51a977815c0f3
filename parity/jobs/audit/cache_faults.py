"""Faults of the KV cache, with which some queries read other keys or values than were computed for those positions."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from parity.arrays import Array, Floats
from parity.faults.rewrite import Rewrite
from parity.jobs.audit.fault_kinds import Candidate
from parity.jobs.audit.precision import FLOAT32
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.spans import Graph, Span, reads_cache, role_of
from parity.trace.graph import Node
from parity.trace.node_faults import NodeCall

Where = Callable[[Array, Array], Array]  # from the queries' positions [queries, 1] and the keys' [keys]
Contents = Callable[[Floats], Floats]  # from the right cache, [KV heads, positions, head size], to the one that is read


@dataclass
class CacheFaults:
    graph: Graph
    recomputer: Recomputer
    saved: Collection[Node]
    _caches: dict[tuple[Node, int | None], Floats] = field(default_factory=dict)

    def faults(self, span: Span, start: int) -> Iterator[Candidate]:
        """Those that first show at the position `start`, in attention's two products with the cache."""
        step = self.graph.step_of[span.target]
        products = [
            node
            for node in span.nodes
            if node.op == "MUL_MAT" and reads_cache(node) and self.graph.step_of[node] == step
        ]
        if len(products) != 2:
            return
        ways: dict[str, tuple[Where, Contents]] = {
            f"zeros from position {start} on": (lambda query, key: key >= start, np.zeros_like),
            f"zeros at position {start}": (lambda query, key: key == start, np.zeros_like),
            f"zeros from position {start - 1} on, once the next token runs": (
                lambda query, key: (key >= start - 1) & (key < query),
                np.zeros_like,
            ),
            f"zeros for the earlier tokens, from position {start} on": (
                lambda query, key: (query >= start) & (key < query),
                np.zeros_like,
            ),
            f"a stale row at position {start}: that of the token before": (lambda query, key: key == start, _one_late),
            f"each row one position late, from position {start} on": (lambda query, key: key >= start, _one_late),
            f"every row one position late, for the queries from position {start} on": (
                lambda query, key: (query >= start) & (key >= 0),
                _one_late,
            ),
            f"the row of position {start} at position {start - 1} too": (
                lambda query, key: (query >= start) & (key == start - 1),
                partial(np.roll, shift=-1, axis=1),
            ),
        }
        for what, (where, contents) in ways.items():
            for name, nodes in {"K and V": products, "K": products[:1], "V": products[1:]}.items():
                change = partial(self._reading, where, partial(_changed, contents))
                yield Rewrite("node", "cache", f"reads a cache of {name} that has {what}", change), tuple(nodes)

        def of_earlier_tokens(query: Array, key: Array) -> Array:
            return np.asarray((query >= start) & (key < query))

        layer, last = products[0].layer or 0, max(node.layer or 0 for node in self.graph.steps[step])
        for other in dict.fromkeys((last, layer + 1, layer - 1, 0)):
            if other != layer and 0 <= other <= last:
                detail = f"reads the cache of layer {other} for the earlier tokens, from position {start} on"
                change = partial(self._reading, of_earlier_tokens, partial(self._cache_of_layer, other))
                yield Rewrite("node", "cache", detail, change), tuple(products)
        if layer == 1:  # deeper layers would read a mixture of several
            detail = "has caches that overlap: a layer's starts one row after that of the layer before"
            change = partial(
                self._reading, of_earlier_tokens, lambda *own: np.roll(self._cache_of_layer(0, *own), -1, 1)
            )
            yield Rewrite("node", "cache", detail, change), tuple(products)
        readers: dict[str, Where] = {
            "earlier": of_earlier_tokens,
            "all": lambda query, key: (query >= start) & (key >= 0),
        }
        for what, turns in {"from before rope": 0, "that rope has turned twice": 2}.items():
            for which, where in readers.items():
                detail = f"reads K {what} from its cache, for {which} tokens, from position {start} on"
                change = partial(self._reading, where, partial(self._keys_turned, turns))
                yield Rewrite("node", "cache", detail, change), (products[0],)

    def _reading(self, where: Where, cache_of: Callable[[Node, Floats], Floats], call: NodeCall) -> Array:
        """The product's values, if some queries read another cache for some keys."""
        node, x, right = call.node, call["src1"], self._cache_in(call)
        right, wrong = (np.repeat(cache, x.shape[1] // len(cache), axis=0) for cache in (right, cache_of(node, right)))
        is_wrong = where(np.array(self.graph.positions(node))[:, None], np.arange(right.shape[1]))
        if self._sums_values(node):
            return np.asarray((x * ~is_wrong) @ right + (x * is_wrong) @ wrong)
        return np.where(is_wrong, x @ wrong.swapaxes(1, 2), x @ right.swapaxes(1, 2))

    def _sums_values(self, node: Node) -> bool:
        writer = self.graph.writer_of(node, 1)
        return writer is not None and writer.op == "SOFT_MAX"

    def _cache_in(self, call: NodeCall) -> Floats:
        cache: Floats = call["src0"][0]
        return cache.swapaxes(1, 2) if self._sums_values(call.node) else cache

    def _cache_of_layer(self, layer: int, node: Node, own: Floats) -> Floats:
        """What the same product of another layer reads, computed from the engine's own input to that layer.

        NaN, which explains nothing, if that is not saved or has another shape.
        """
        alike = (other for other in self.graph.steps[self.graph.step_of[node]] if role_of(other) == role_of(node))
        other = next((other for other in alike if other.layer == layer), None)
        if other is None or (span := self.graph.span([other], self.saved)).layers > 1:
            return own * np.nan
        return self._cache_after(span, {}, None, own)

    def _keys_turned(self, turns: int, node: Node, own: Floats) -> Floats:
        """The cache of K if rope were applied so many times. NaN without a rope, or a saved input of the layer."""
        span = self.graph.span([node], {other for other in self.saved if other.op != "ROPE"})
        ropes = [other for other in span.nodes if other.op == "ROPE" and other.layer == node.layer]
        if not ropes or span.layers > 1:
            return own * np.nan
        turn = Rewrite("node", "", "", lambda call: call.having(src1=call["src1"] * turns))
        return self._cache_after(span, dict.fromkeys(ropes, turn), turns, own)

    def _cache_after(self, span: Span, changes: dict[Node, Rewrite], variant: int | None, own: Floats) -> Floats:
        """The cache that the span's target reads after these changes, which `variant` stands for."""
        key = span.target, variant

        def keep(call: NodeCall) -> Array:
            self._caches[key] = self._cache_in(call)
            return np.zeros(span.target.output.shape)

        if key not in self._caches:
            self.recomputer.changed(span, FLOAT32, changes | {span.target: Rewrite("node", "", "", keep)}, {})
        return self._caches[key] if self._caches[key].shape == own.shape else own * np.nan


def _changed(contents: Contents, _: Node, cache: Floats) -> Floats:
    return contents(cache)


def _one_late(cache: Floats) -> Floats:
    return np.roll(cache, 1, axis=1)
