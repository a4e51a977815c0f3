"""Faults of the KV cache, with which some queries read other keys or values than were computed for those positions."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from parity.arrays import Array, Floats
from parity.faults.rewrite import Rewrite
from parity.jobs.audit.fault_kinds import Candidate
from parity.jobs.audit.precision import FLOAT32
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.rope_faults import Rope
from parity.jobs.audit.spans import Graph, Span, reads_cache, role_of
from parity.trace.graph import Node
from parity.trace.node_faults import NodeCall

PRODUCTS_IN_ATTENTION = 2  # with K, and then with V
CONTEXT_SIZES = 256, 512, 1024, 2048, 4096
ZEROS = -1
# From the queries' positions [queries, 1] and the keys' [keys], to the position whose row is read for each, or ZEROS.
Rows = Callable[[Array, Array], Array]
# From a product's node and its right cache, [KV heads, positions, head size], to the caches that it reads rows of.
Reads = Callable[[Node, Floats], Iterable[tuple[Floats, Rows]]]


def _wrong_rows(start: int) -> dict[str, Rows]:
    """The faults that first show at the position `start`, by what the cache then has."""
    ways: dict[str, Rows] = {
        f"zeros from position {start} on": lambda query, key: np.where(key >= start, ZEROS, key),
        f"zeros at position {start}": lambda query, key: np.where(key == start, ZEROS, key),
        f"zeros for the token's own row, which it writes too late, from position {start} on": lambda query, key: (
            np.where((key == query) & (key >= start), ZEROS, key)
        ),
        f"each row one cell late, from position {start} on, with zeros in the cell that it skips": lambda query, key: (
            np.where(key == start, ZEROS, key - (key > start))
        ),
    }
    if not start:
        return ways
    since = f"from position {start} on"
    ways |= {
        f"zeros from position {start - 1} on, once the next token runs": lambda query, key: np.where(
            (key >= start - 1) & (key < query), ZEROS, key
        ),
        f"zeros for the earlier tokens, {since}": lambda query, key: np.where(key < query, ZEROS, key),
        f"a stale row at position {start}: that of the token before": lambda query, key: key - (key == start),
        f"each row one position late, {since}": lambda query, key: key - (key >= start),
        f"every row one position late, for the queries {since}": lambda query, key: key - 1,
        f"the row of position {start} at position {start - 1} too": lambda query, key: key + (key == start - 1),
        f"each row one cell early, {since}": lambda query, key: key + (key >= start - 1),
        f"the token's own row for every key, {since}": lambda query, key: query + 0 * key,
        f"the first row for every key, {since}": lambda query, key: 0 * key,
        f"only {start} cells, which later rows overwrite and later keys wrap around to": lambda query, key: (
            query - (query - key) % start
        ),
        f"only {start} cells, which later rows overwrite, and zeros after them": lambda query, key: np.where(
            key < start, query - (query - key) % start, ZEROS
        ),
        f"only {start} cells, the last of which each later row overwrites": lambda query, key: np.where(
            key >= start - 1, query, key
        ),
    }
    for cell in dict.fromkeys((0, start - 1, start)):
        ways[f"each new row in cell {cell}, {since}"] = partial(_all_in_one_cell, cell, start)
    return {what: partial(_from_start, start, rows) for what, rows in ways.items()}


def _all_in_one_cell(cell: int, start: int, query: Array, key: Array) -> Array:
    return np.where(key == cell, query, np.where(key >= start, ZEROS, key))


def _from_start(start: int, rows: Rows, query: Array, key: Array) -> Array:
    return np.where(query >= start, rows(query, key), key)


def _own_rows(_: Array, key: Array) -> Array:
    return key


@dataclass
class CacheFaults:
    graph: Graph
    recomputer: Recomputer
    saved: Collection[Node]
    _caches: dict[Node, Floats] = field(default_factory=dict)

    def faults(self, span: Span, start: int) -> Iterator[Candidate]:
        """Those that first show at the position `start`, in attention's two products with the cache."""
        step = self.graph.step_of[span.target]
        products = tuple(node for node in span.nodes if _reads_rows(node) and self.graph.step_of[node] == step)
        if len(products) != PRODUCTS_IN_ATTENTION:
            return

        def fault(detail: str, reads: Reads, nodes: tuple[Node, ...] = products) -> Candidate:
            return Rewrite("node", "cache", detail, partial(self._reading, reads)), nodes

        for what, rows in _wrong_rows(start).items():
            for name, nodes in {"K and V": products, "K": products[:1], "V": products[1:]}.items():
                yield fault(f"reads a cache of {name} that has {what}", partial(_rearranged, rows), nodes)
        if start <= 1:
            for detail, reads, part in self._mixups(products[0]):
                yield fault(detail, reads, products[part])
        if not start:
            return
        layer, last = products[0].layer or 0, max(node.layer or 0 for node in self.graph.steps[step])
        for other in dict.fromkeys((last, layer + 1, layer - 1, 0)):
            if other != layer and 0 <= other <= last:
                detail = f"reads the cache of layer {other} for the earlier tokens, from position {start} on"
                yield fault(detail, partial(_in_place_of_own, start, 1, partial(self._cache_of_layer, other)))
        row = products[0].source(0).shape[1] * products[0].source(0).shape[3]
        of_queries = products[0].output.shape[1] * products[0].source(0).shape[3]
        for stride in dict.fromkeys((row, of_queries, *CONTEXT_SIZES)) if layer else ():
            if start == stride // row:  # the position that first overwrites the next layer's
                detail = f"has caches that overlap: a layer's starts {stride:,} values after that of the layer before"
                yield fault(f"{detail}, where one row has {row:,}", partial(self._overlapping, stride))
        for what, turns in {"from before rope": -1, "that rope has turned twice": 1}.items():
            for which, age in {"earlier": 1, "all": 0}.items():
                detail = f"reads K {what} from its cache, for {which} tokens, from position {start} on"
                yield fault(detail, partial(_in_place_of_own, start, age, partial(self._turned, turns)), products[:1])

    def _mixups(self, scores: Node) -> Iterator[tuple[str, Reads, slice]]:
        """Faults of every query. Each has the products that it is in: K's, V's or both."""
        both, of_k, of_v = slice(2), slice(1), slice(1, 2)

        def whole(cache_of: Callable[[Node, Floats], Floats]) -> Reads:
            return lambda node, own: [(cache_of(node, own), _own_rows)]

        def swapped(node: Node, own: Floats) -> Floats:
            return self._turned(-1 if self._sums_values(node) else 1, node, self._other_cache(node, own))

        yield "reads the cache of K in place of V", whole(self._other_cache), of_v
        yield "reads the cache of V in place of K", whole(self._other_cache), of_k
        yield "has K and V swapped in the cache", whole(self._other_cache), both
        yield "takes V for K and K for V, before rope", whole(swapped), both
        yield "reads V that rope has turned too", whole(partial(self._turned, 1)), of_v
        if (group := scores.output.shape[1] // scores.source(0).shape[1]) > 1:
            for name, which in {"K and V": both, "K": of_k, "V": of_v}.items():
                detail = (
                    f"finds a head in the cache of {name} by the query head's index, so it reads on into later rows"
                )
                yield detail, partial(_by_query_head, group), which
                detail = f"steps through the cache of {name} by the width of Q, which is {group} rows"
                yield detail, partial(_rearranged, lambda _, key: group * key), which

    def _reading(self, reads: Reads, call: NodeCall) -> Array:
        """The product's values, if its queries read other rows. A row that is not yet written is zeros."""
        node, x, right = call.node, call["src1"][0], self._cache_in(call)
        queries, keys = np.array(self.graph.positions(node))[:, None], np.arange(right.shape[1])
        result = np.zeros(node.output.shape[1:], np.float32)
        for cache, rows_of in reads(node, right):
            rows = np.broadcast_to(rows_of(queries, keys), (len(queries), len(keys)))
            query, key = np.nonzero((rows >= 0) & (rows <= queries) & (keys <= queries))
            by_head = np.repeat(cache, len(x) // len(cache), axis=0)
            if self._sums_values(node):
                shares = np.zeros_like(x)
                np.add.at(shares, (np.arange(len(x))[:, None], query, rows[query, key]), x[:, query, key])
                result += shares @ by_head
            else:
                result[:, query, key] += (x @ by_head.swapaxes(1, 2))[:, query, rows[query, key]]
        return result[None]

    def _overlapping(self, stride: int, node: Node, own: Floats) -> Iterator[tuple[Floats, Rows]]:
        """Each layer's cache starts `stride` values after the last one's. So as later tokens run, each layer before
        this one overwrites a value in turn."""
        layer, (heads, cells, size) = node.layer or 0, own.shape
        place = np.arange(heads * size).reshape(heads, 1, size)

        def age_when_written(writer: int) -> Array:
            return ((layer - writer) * stride + place) // place.size if writer >= 0 else np.full(place.shape, cells)

        for writer in range(layer + 1):
            cache = own if writer == layer else self._cache_of_layer(writer, node, own)
            by_cell = np.roll(cache.swapaxes(0, 1), (writer - layer) * stride).swapaxes(0, 1)
            since, until = age_when_written(writer), age_when_written(writer - 1)
            for ages in set(zip(since.ravel().tolist(), until.ravel().tolist(), strict=True)):
                yield by_cell * ((since == ages[0]) & (until == ages[1])), partial(_of_ages, *ages)

    def _sums_values(self, node: Node) -> bool:
        writer = self.graph.writer_of(node, 1)
        return writer is not None and writer.op == "SOFT_MAX"

    def _cache_in(self, call: NodeCall) -> Floats:
        cache: Floats = call["src0"][0]
        return cache.swapaxes(1, 2) if self._sums_values(call.node) else cache

    def _in_step(self, node: Node, layer: int | None) -> list[Node]:
        return [other for other in self.graph.steps[self.graph.step_of[node]] if other.layer == layer]

    def _cache_of_layer(self, layer: int, node: Node, own: Floats) -> Floats:
        alike = (other for other in self._in_step(node, layer) if role_of(other) == role_of(node))
        return self._cache_read_by(next(alike, None), own)

    def _other_cache(self, node: Node, own: Floats) -> Floats:
        """That of V for K's product, and the reverse."""
        others = (other for other in self._in_step(node, node.layer) if _reads_rows(other) and other is not node)
        return self._cache_read_by(next(others, None), own)

    def _turned(self, turns: int, node: Node, cache: Floats) -> Floats:
        """The cache after so many more turns of the layer's rope. NaN, which explains nothing, without a rope."""
        rope = next((other for other in self._in_step(node, node.layer) if other.op == "ROPE"), None)
        if rope is None:
            return cache * np.nan
        return Rope.of(rope).turn(cache.swapaxes(0, 1), turns * np.arange(cache.shape[1])).swapaxes(0, 1)

    def _cache_read_by(self, product: Node | None, like: Floats) -> Floats:
        """What a product reads, computed from the engine's own input to its layer.

        NaN if that is not saved, or if the cache has another shape than `like`.
        """
        if product is None or (span := self.graph.span([product], self.saved)).layers > 1:
            return like * np.nan

        def keep(call: NodeCall) -> Array:
            self._caches[product] = self._cache_in(call)
            return np.zeros(product.output.shape)

        if product not in self._caches:
            self.recomputer.changed(span, FLOAT32, {product: Rewrite("node", "", "", keep)}, {})
        return self._caches[product] if self._caches[product].shape == like.shape else like * np.nan


def _reads_rows(node: Node) -> bool:
    return node.op == "MUL_MAT" and reads_cache(node)


def _of_ages(least: int, end: int, query: Array, key: Array) -> Array:
    return np.where((query - key >= least) & (query - key < end), key, ZEROS)


def _rearranged(rows: Rows, _: Node, own: Floats) -> list[tuple[Floats, Rows]]:
    return [(own, rows)]


def _in_place_of_own(
    start: int, age: int, cache_of: Callable[[Node, Floats], Floats], node: Node, own: Floats
) -> Iterator[tuple[Floats, Rows]]:
    """The queries from `start` on read another cache for the keys that lie at least `age` positions back."""
    yield own, lambda query, key: np.where((query >= start) & (query - key >= age), ZEROS, key)
    yield cache_of(node, own), lambda query, key: np.where((query >= start) & (query - key >= age), key, ZEROS)


def _by_query_head(group: int, _: Node, own: Floats) -> Iterator[tuple[Floats, Rows]]:
    """Query head h reads KV head h % kv_heads, of the row that lies h // kv_heads positions later."""
    later, kv_head = np.divmod(np.arange(group * len(own)), len(own))
    for rows_later in range(group):
        yield own[kv_head] * (later == rows_later)[:, None, None], partial(_shifted, rows_later)


def _shifted(by: int, _: Array, key: Array) -> Array:
    return key + by
