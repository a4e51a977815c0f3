"""Faults of an engine's own attention that no kernel's signature allows, so that no op declares them."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from parity.arrays import Array
from parity.faults.rewrite import Rewrite
from parity.jobs.audit.fault_kinds import Candidate
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.results import WIRING
from parity.jobs.audit.spans import Graph, Span, weights_of
from parity.trace.graph import Node
from parity.trace.node_faults import NodeCall


def softmaxes_in(span: Span) -> tuple[Node, ...]:
    """Those of attention, which have a mask."""
    return tuple(node for node in span.nodes if node.op == "SOFT_MAX" and any(node.sources[1:2]))


def attention_faults(graph: Graph, span: Span, step_end: int) -> Iterator[Candidate]:
    """`step_end` is the position at which the engine's own step seems to end."""
    if softmaxes := softmaxes_in(span):
        divisors: dict[str, Callable[[Array, Array], Array]] = {
            "does not divide by the sum": lambda powers, _: np.ones(1),
            "divides by the number of keys, and not by the sum": lambda _, seen: seen.sum(axis=-1, keepdims=True),
            "starts its sum at 1": lambda powers, _: 1 + powers.sum(axis=-1, keepdims=True),
        }
        for detail, divisor in divisors.items():
            yield Rewrite("node", "wrong-formula", detail, partial(_softmax_over, divisor)), softmaxes
        ways: dict[str, Callable[[Array, Array], Array]] = {
            "runs along the queries, not the keys": lambda scores, _: _softmax(scores, axis=2),
            "runs along the heads, not the keys": lambda scores, _: _softmax(scores, axis=1),
            "leaves out the query's own key, whose score is used as it is": lambda scores, own: np.where(
                own, scores, _softmax(np.where(own, -np.inf, scores))
            ),
            "has its share of the query's own value dropped from the sum": lambda scores, own: _softmax(scores) * ~own,
            "has only its share of the query's own value kept, as if the sum had = for +=": lambda scores, own: (
                _softmax(scores) * own
            ),
            "has ALiBi's bias added to its scores": lambda scores, own: _softmax(scores + _alibi(scores, own)),
            "is left out: the scores are used as they are": lambda scores, _: np.nan_to_num(scores, neginf=0),
            "is applied twice": lambda scores, _: _softmax(np.where(scores > -np.inf, _softmax(scores), -np.inf)),
        }
        yield (
            Rewrite(
                "node", "mask", "sets a masked score to 0, and not to minus infinity", partial(_zero_mask, step_end)
            ),
            softmaxes,
        )
        for detail, way in ways.items():
            yield Rewrite("node", "wrong-formula", detail, partial(_shares_by, graph, way)), softmaxes
    for sums in (node for node in span.cache_sums if node.op == "MUL_MAT"):
        if (merged := span.last_uses.get(sums.output.storage)) and merged.op == "CONT":
            detail = "reshapes attention's [heads, tokens] to [tokens, heads] without transposing it"
            yield Rewrite("node", WIRING, detail, partial(_heads_not_moved, graph, step_end)), (merged,)


def fused_projection_faults(recomputer: Recomputer, span: Span) -> Iterator[Candidate]:
    """Other ways to cut the result of one fused projection into Q, K and V."""
    fused = [node for node in span.nodes if any(".attn_qkv." in weight.storage.name for weight in weights_of(node))]
    sums = next((node for node in span.cache_sums if node.op == "MUL_MAT"), None)
    if not fused or not sums:
        return
    _, heads, _, size = sums.output.shape
    width = fused[-1].output.shape[-1]
    if width != (heads + 2 * (kv_heads := sums.source(0).shape[1])) * size:
        return
    q, k, v = np.split(np.arange(width), [heads * size, (heads + kv_heads) * size])
    orders = {"takes V for K, and K for V": [q, v, k]}
    if heads == kv_heads:
        by_head = np.arange(width).reshape(heads, 3, size).swapaxes(0, 1)
        orders |= {
            "takes K for Q, and Q for K": [k, q, v],
            "takes V for Q, and Q for V": [v, k, q],
            "takes each head's Q, K and V for neighbours": list(by_head.reshape(3, -1)),
        }

    def reordered(order: Array, call: NodeCall) -> Array:
        return recomputer.result_of(call)[..., order]

    for detail, parts in orders.items():
        apply = partial(reordered, np.concatenate(parts))
        yield Rewrite("node", WIRING, f"{detail} in its fused projection", apply), (fused[-1],)


def _heads_not_moved(graph: Graph, step_end: int, call: NodeCall) -> Array:
    """Later steps of the engine have one token, where the two orders are the same."""
    by_token, count = call["src0"][0].copy(), step_end - graph.positions(call.node).start
    by_token[:count] = by_token[:count].swapaxes(0, 1).reshape(by_token[:count].shape)
    return np.reshape(by_token, call.node.output.shape)


def masked_scores(call: NodeCall) -> Array:
    scores = call["src0"] * call.node.float_param(0)
    return np.asarray(scores + call["src1"][:, :, : scores.shape[2]])


def _softmax(scores: Array, axis: int = -1) -> Array:
    powers = np.exp(scores - scores.max(axis=axis, keepdims=True))
    return np.asarray(np.nan_to_num(powers / powers.sum(axis=axis, keepdims=True)))  # 0 where all are masked


def _alibi(scores: Array, own: Array) -> Array:
    slopes = 2.0 ** (-8 * np.arange(1, scores.shape[1] + 1) / scores.shape[1])
    return np.asarray(slopes[:, None, None] * (np.arange(scores.shape[-1]) - own.argmax(axis=1)[:, None]))


def _shares_by(graph: Graph, way: Callable[[Array, Array], Array], call: NodeCall) -> Array:
    """`way` takes the masked scores, and which key is each query's own."""
    scores = masked_scores(call)
    return way(scores, np.array(graph.positions(call.node))[:, None] == np.arange(scores.shape[-1]))


def _zero_mask(step_end: int, call: NodeCall) -> Array:
    scores = masked_scores(call)
    scores[..., :step_end] = np.nan_to_num(scores[..., :step_end], neginf=0)
    return _softmax(scores)


def _softmax_over(divisor: Callable[[Array, Array], Array], call: NodeCall) -> Array:
    scores = masked_scores(call)
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.asarray(powers / divisor(powers, scores > -np.inf))
