"""Faults of an engine's own rope and softmax that no kernel's signature allows, so that no op declares them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from parity.arrays import Array
from parity.faults.rewrite import Rewrite
from parity.jobs.audit.fault_kinds import Candidate
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.results import WIRING
from parity.jobs.audit.spans import Span, weights_of
from parity.nodes import NODE_OPS
from parity.trace.node_faults import NodeCall

Params = dict[str, int | float]


def attention_faults(span: Span) -> Iterator[Candidate]:
    ropes = tuple(node for node in span.nodes if node.op == "ROPE")
    # Each takes the right parameters and the size of a head.
    ways: dict[str, Callable[[Params, int], Params]] = {
        "turns only half of the elements that it should, as if dims were halved": (
            lambda given, _: {"dims": given["dims"] // 2}
        ),
        "turns only half of the elements that it should, at their right frequencies": (
            lambda given, _: {"dims": given["dims"] // 2, "freq_base": given["freq_base"] ** 0.5}
        ),
        "turns the whole head, and ignores dims": lambda _, size: {"dims": size},
        "has half the exponent in its frequencies, i / dims for 2 i / dims": (
            lambda given, _: {"freq_base": given["freq_base"] ** 0.5}
        ),
        "has twice the exponent in its frequencies": lambda given, _: {"freq_base": given["freq_base"] ** 2},
        "divides the exponent of its frequencies by the width of Q, and not by the size of a head": (
            lambda given, _: {"freq_base": given["freq_base"] ** (1 / max(rope.output.shape[2] for rope in ropes))}
        ),
    }
    for detail, change in ways.items() if ropes else ():
        yield Rewrite("node", "wrong-formula", detail, partial(_with_rope_params, change)), ropes
    if softmaxes := tuple(node for node in span.nodes if node.op == "SOFT_MAX" and any(node.sources[1:2])):
        divisors: dict[str, Callable[[Array, Array], Array]] = {
            "does not divide by the sum": lambda powers, _: np.ones(1),
            "divides by the number of keys, and not by the sum": lambda _, seen: seen.sum(axis=-1, keepdims=True),
            "starts its sum at 1": lambda powers, _: 1 + powers.sum(axis=-1, keepdims=True),
        }
        for detail, divisor in divisors.items():
            yield Rewrite("node", "wrong-formula", detail, partial(_softmax_over, divisor)), softmaxes
        yield Rewrite("node", "wrong-formula", "runs along the queries, not the keys", _softmax_of_queries), softmaxes
    for sums in (node for node in span.cache_sums if node.op == "MUL_MAT"):
        if (merged := span.last_uses.get(sums.output.storage)) and merged.op == "CONT":
            detail = "reshapes attention's [heads, tokens] to [tokens, heads] without transposing it"
            yield Rewrite("node", WIRING, detail, _heads_not_moved), (merged,)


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


def _with_rope_params(change: Callable[[Params, int], Params], call: NodeCall) -> NodeCall:
    op = NODE_OPS["ROPE"]
    given = op.read_params(call.node.params)
    params = op.op_params(given | change(given, call.node.output.shape[-1]))
    return replace(call, node=replace(call.node, params=params))


def _heads_not_moved(call: NodeCall) -> Array:
    return call["src0"].swapaxes(1, 2).reshape(call.node.output.shape)


def _masked_scores(call: NodeCall) -> Array:
    scores = call["src0"] * call.node.float_param(0)
    return np.asarray(scores + call["src1"][:, :, : scores.shape[2]])


def _softmax_of_queries(call: NodeCall) -> Array:
    scores = _masked_scores(call)
    powers = np.exp(scores - scores.max(axis=2, keepdims=True))
    return np.asarray(np.nan_to_num(powers / powers.sum(axis=2, keepdims=True)))  # no query sees an empty cell


def _softmax_over(divisor: Callable[[Array, Array], Array], call: NodeCall) -> Array:
    scores = _masked_scores(call)
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.asarray(powers / divisor(powers, scores > -np.inf))
