"""Faults in what an engine feeds its graph: the tokens, their positions, the mask, and the choice of rows to pool."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from gguf import Keys

from parity.arrays import Array
from parity.faults.rewrite import Rewrite
from parity.formats import F32
from parity.inputs.gguf_reader import GgufFile
from parity.jobs.audit.engine_tokens import EMBEDDINGS, as_text, special_token
from parity.jobs.audit.fault_kinds import Candidate, TokenFault, groups_of
from parity.jobs.audit.spans import Graph, Span
from parity.samples.make import dense_tensor
from parity.trace.graph import Node
from parity.trace.node_faults import NodeCall

MASK_SOURCES = {"SOFT_MAX": 1, "FLASH_ATTN_EXT": 3}
POSITION_TABLE = "position_embd.weight"
SEES_EMPTY_CELL = "also attends to one empty cell of the cache, such as the one after its own"
FROM_THE_FIRST_TOKEN = (SEES_EMPTY_CELL, "sees only its own key", "sees the key after its own")
# From which keys each query should see, the queries' positions [queries, 1] and the keys' [keys], to those it sees.
Sight = Callable[[Array, Array, Array], Array]


def _is_input(node: Node, index: int) -> bool:
    source = node.sources[index] if index < len(node.sources) else None
    return source is not None and source.storage.kind == "input"


def _with_input(call: NodeCall, index: int, change: Callable[[Array], Array]) -> NodeCall:
    values = call[f"src{index}"]
    return call.having(**{f"src{index}": change(values).astype(values.dtype).reshape(values.shape)})


def token_faults(model: GgufFile, graph: Graph, span: Span) -> Iterator[Candidate]:
    """The ways in which two programs most often differ about one prompt."""
    lookups = _lookups(span)
    tokens = graph.sequence
    if not lookups:
        return

    def fault(cause: str, detail: str, others: list[int]) -> Candidate:
        return TokenFault(
            "node", cause, f"at position 0 the engine {detail}", partial(_running, graph, others)
        ), lookups

    for name, key in (("BOS", Keys.Tokenizer.BOS_ID), ("EOS", Keys.Tokenizer.EOS_ID)):
        if (token := special_token(model, key)) is not None:
            yield fault("extra-token", f"has an extra {name}: {as_text(model, [token])}", [token, *tokens])
    # The token after the last is not known, which a search allows for.
    yield fault("missing-token", f"lacks a token: {as_text(model, tokens[:1])}", [*tokens[1:], tokens[-1]])
    for kind in ("int16", "uint16", "uint8"):
        # A negative index counts from the table's end, as in Python.
        wrapped = (np.array(tokens).astype(kind).astype(np.int64) % model.tensors[EMBEDDINGS].rows).tolist()
        if wrapped != tokens:
            detail = f"takes the token ids as {kind}, so those over {np.iinfo(kind).max:,} get another row"
            yield Rewrite("node", "tokens", detail, partial(_running, graph, wrapped)), lookups


def stale_token_faults(graph: Graph, span: Span, start: int) -> Iterator[Candidate]:
    """Embeddings of other tokens of the sequence, from the position `start` on."""
    tokens = graph.sequence
    ways = {
        "the token before": [*tokens[:start], *tokens[start - 1 : -1]],
        f"the token of position {start - 1}": [*tokens[:start], *[tokens[start - 1]] * (len(tokens) - start)],
    }
    for which, others in ways.items() if (lookups := _lookups(span)) else ():
        detail = f"looks up {which} in place of its own, from position {start} on"
        yield Rewrite("node", "tokens", detail, partial(_running, graph, others)), lookups


def _lookups(span: Span) -> tuple[Node, ...]:
    return tuple(node for node in span.nodes if node.op == "GET_ROWS" and node.source(0).storage.name == EMBEDDINGS)


def _running(graph: Graph, tokens: list[int], call: NodeCall) -> NodeCall:
    positions = graph.positions(call.node)
    return _with_input(call, 1, lambda _: np.array(tokens[positions.start : positions.stop]))


def _moved(change: Callable[[Array], Array], call: NodeCall) -> NodeCall:
    return _with_input(call, 1, change)


def _takes_positions(node: Node) -> bool:
    is_lookup = node.op == "GET_ROWS" and node.source(0).storage.name == POSITION_TABLE
    return (is_lookup or node.op == "ROPE") and _is_input(node, 1)


def position_faults(span: Span, start: int) -> Iterator[Candidate]:
    """Wrong positions in rope or in a table of positions, from the position `start` on."""
    changes: dict[str, Callable[[Array], Array]] = {
        f"has positions that are one too high from position {start} on": lambda at: at + (at >= start),
        f"has positions that are one too low from position {start} on": lambda at: at - (at >= start),
        f"has a position that is one too high at position {start} alone": lambda at: at + (at == start),
        f"has a position that is one too low at position {start} alone": lambda at: at - (at == start),
        f"counts positions from 0 again at position {start}": lambda at: np.where(at >= start, at - start, at),
        f"counts positions from 0 again every {start} tokens": lambda at: at % start,
        f"has position 0 for every token from position {start} on": lambda at: at * (at < start),
        f"stops counting positions at {start - 1}": lambda at: np.minimum(at, start - 1),
    }
    if start == 1:  # some would say in other words that every position is 0
        changes = {detail: change for detail, change in changes.items() if change(np.arange(3)).any()}
    if not start:
        changes = {
            "has positions that are one too high": lambda at: at + 1,
            "has positions that are two too high": lambda at: at + 2,
            "has positions that are one too low": lambda at: at - 1,
            "has position 0 for every token, which in rope turns nothing": np.zeros_like,
        }
    takers = [node for node in span.nodes if _takes_positions(node)]
    for detail, change in changes.items():
        for nodes in reversed(groups_of(takers)) if takers else ():
            yield Rewrite("node", "positions", detail, partial(_moved, change)), nodes


def _seeing(graph: Graph, sight: Sight, call: NodeCall) -> NodeCall:
    def change(mask: Array) -> Array:
        seen = mask > -np.inf
        queries = graph.positions(call.node).start + np.arange(mask.shape[2])[:, None]
        return np.where(sight(seen, queries, np.arange(mask.shape[3])), np.where(seen, mask, 0), -np.inf)

    return _with_input(call, MASK_SOURCES[call.node.op], change)


def mask_faults(graph: Graph, span: Span, start: int, end: int) -> Iterator[Candidate]:
    """Wrong sets of keys, for the queries from the position `start` on, in an engine whose step ends at `end`.

    A key's cell is its position.
    """
    masked = tuple(node for node in span.nodes if node.op in MASK_SOURCES and _is_input(node, MASK_SOURCES[node.op]))
    if not masked:
        return
    sights: dict[str, Sight] = {
        f"has a window of {start} keys": lambda seen, query, key: seen & (query - key < start),
        f"sees no key before position {start}": lambda seen, query, key: seen & (key >= start),
        f"sees only the keys of its own chunk of {start}": lambda seen, query, key: (
            seen & (key >= query // start * start)
        ),
        "has a causal mask that ignores the tokens in the cache": lambda seen, query, key: key <= query - start,
        "has no causal mask among the new tokens": lambda seen, query, key: seen | (key < end),
        "sees the key after its own": lambda seen, query, key: seen | ((key == query + 1) & (key < end)),
        "sees only its own key": lambda seen, query, key: key == query,
        "sees only the first key": lambda seen, query, key: key == 0,
        "does not see its own key": lambda seen, query, key: seen & (key != query),
        "does not see the key before its own": lambda seen, query, key: seen & (key != query - 1),
        "does not see the first key": lambda seen, query, key: seen & (key > 0),
        f"does not see the key of position {start - 1}": lambda seen, query, key: seen & (key != start - 1),
        f"does not see the keys from position {start} on": lambda seen, query, key: seen & (key < start),
        f"sees no cached key from position {start - 1} on": lambda seen, query, key: (key < start - 1) | (key == query),
        SEES_EMPTY_CELL: _with_empty_cell,
    }
    if not start:  # the others would leave the first query with no key, or change nothing
        sights = {detail: sight for detail, sight in sights.items() if detail in FROM_THE_FIRST_TOKEN}
        sights |= {
            "has no causal mask": lambda seen, query, key: seen | (key < end),
            "has its causal mask transposed": lambda seen, query, key: np.where(
                query < end, (key >= query) & (key < end), seen
            ),
            "has a causal mask, which this model has not": lambda seen, query, key: seen & (key <= query),
        }
    for detail, sight in sights.items():
        apply = partial(_seeing, graph, partial(_from_start, start, sight))
        yield Rewrite("node", "mask", f"{detail}, from position {start} on" if start > 1 else detail, apply), masked

    def one_cell_late(call: NodeCall) -> NodeCall:
        if call.node.op == "ROPE":
            return _moved(lambda at: at + (at >= start), call)
        return _seeing(graph, partial(_from_start, start, _with_empty_cell), call)

    detail = (
        f"has positions that are one too high from position {start} on, and attends to the empty cell that it skips"
    )
    nodes = tuple(node for node in span.nodes if node in masked or (node.op == "ROPE" and _is_input(node, 1)))
    if start:
        yield Rewrite("node", "positions", detail, one_cell_late), nodes


def _with_empty_cell(seen: Array, _: Array, key: Array) -> Array:
    """llama.cpp pads the cache, so its last cell is nearly always empty."""
    return np.asarray(seen | (key == key[-1]))


def _from_start(start: int, sight: Sight, seen: Array, query: Array, key: Array) -> Array:
    return np.where(query >= start, sight(seen, query, key), seen)


def pooling_faults(graph: Graph, span: Span) -> Iterator[Candidate]:
    """Other ways to make one embedding of the tokens' rows. llama.cpp picks a row, or sums them with weights."""
    tokens = graph.tokens(span.target)
    poolings = [
        node for node in span.nodes if node.op in ("GET_ROWS", "MUL_MAT") and node.output.shape[:3] == (1, 1, 1)
    ]
    poolings = [node for node in poolings if _is_input(node, 1) and node.source(0).storage.kind == "node"]
    if graph.output_kind != "embeddings" or not poolings:
        return

    def pooled_by(weights: Array, call: NodeCall) -> NodeCall:
        rows = call.node.source(0)
        if call.node.op == "GET_ROWS":
            shape, strides = ((*each[:2], each[3], each[2]) for each in (rows.shape, rows.strides))
            rows = replace(rows, shape=shape, strides=strides)
        sources = rows, dense_tensor("weights", (1, 1, 1, tokens), F32)
        product = replace(call, node=replace(call.node, op="MUL_MAT", sources=sources))
        return product.having(src1=weights.astype(np.float32).reshape(1, 1, 1, tokens))

    at = np.arange(tokens)
    ways = {
        "takes the mean of the tokens": np.full(tokens, 1 / tokens),
        "takes the sum of the tokens": np.ones(tokens),
        "takes the first token": at == 0,
        "takes the last token": at == tokens - 1,
        "takes the mean without the first token": (at > 0) / max(tokens - 1, 1),
        "takes the mean without the first and last tokens": ((at > 0) & (at < tokens - 1)) / max(tokens - 2, 1),
    }
    for detail, weights in ways.items():
        yield Rewrite("node", "pooling", f"as the pooling, {detail}", partial(pooled_by, weights)), (poolings[-1],)
