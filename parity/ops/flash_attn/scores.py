"""Attention's terms in float64: which keys each query sees, and its scores."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from parity.arrays import Array, Doubles, Floats, as_bytes
from parity.formats import Format, activations_of
from parity.numeric import alibi
from parity.numeric.precision import rounded_to
from parity.ops.base import Case


def distances(case: Case) -> Array:
    """[tokens, keys]: how far each key lies before each query. The queries are the last of the keys."""
    keys = case.sizes["keys"]
    return np.asarray(np.arange(keys - case.tokens, keys)[:, None] - np.arange(keys))


def whole_mask(case: Case, causal: bool = True, window: bool = True) -> Floats | None:
    """The case's own mask, with what the named settings stand for. None if that leaves nothing."""
    settings = case.settings
    causal, window = causal and bool(settings["causal"]), window and bool(settings["window"])
    if not (causal or window):
        return case.operands.get("mask")
    behind = distances(case)
    is_hidden = (causal & (behind < 0)) | (window & (behind >= settings["window"]))
    bias = -behind if causal and settings["max_bias"] > 0 else 0
    return np.asarray(np.where(is_hidden, -np.inf, bias) + case.operands.get("mask", 0), np.float32)


def cache_format(case: Case, role: str) -> Format:
    return case.op.format_of(next(operand for operand in case.op.operands if operand.role == role))


def cache_rows(case: Case, role: str, kv_head: int) -> Doubles:
    return (
        cache_format(case, role).dequantize(as_bytes(np.ascontiguousarray(case[role][:, kv_head]))).astype(np.float64)
    )


def llamas_queries(case: Case) -> Floats:
    """The queries as llama.cpp rounds them, which is as it does a matmul's activations."""
    return rounded_to(activations_of(case.op.format), case.x)


@dataclass(frozen=True)
class Group:
    """The heads that share one KV head. Arrays of scores are [heads, tokens, keys]."""

    heads: slice
    queries: Doubles  # [heads, tokens, k]
    keys: Doubles
    values: Doubles
    scaled: Doubles
    capped: Doubles
    bias: Doubles
    sinks: Doubles  # [heads, 1, 1]

    @property
    def scores(self) -> Doubles:
        return self.capped + self.bias


def soft_capped(case: Case, scores: Doubles) -> Doubles:
    cap = case.settings["softcap"]
    return np.asarray(cap * np.tanh(scores / cap)) if cap else scores


def groups(case: Case, queries: Floats) -> Iterator[Group]:
    """One at a time, which bounds the memory."""
    heads, kv_heads, mask = case.sizes["heads"], case.sizes["kv_heads"], whole_mask(case)
    slopes = alibi.slopes(case.settings["max_bias"], heads)[:, None, None]
    sinks = np.broadcast_to(case.doubles("sinks", -np.inf), heads)[:, None, None]
    for kv_head in range(kv_heads):
        own = slice(kv_head * heads // kv_heads, (kv_head + 1) * heads // kv_heads)
        keys, values = (cache_rows(case, role, kv_head) for role in ("k_cache", "v_cache"))
        by_head = queries[:, own].swapaxes(0, 1).astype(np.float64)
        scaled = by_head @ keys.T * case.settings["scale"]
        bias = slopes[own] * (0 if mask is None else mask)
        yield Group(own, by_head, keys, values, scaled, soft_capped(case, scaled), bias, sinks[own])


def softmax(scores: Doubles, sinks: Doubles) -> tuple[Doubles, Doubles]:
    """The keys' weights and the sink's. A query that sees nothing has none."""
    top = np.maximum(scores.max(axis=-1, keepdims=True), sinks)
    top = np.where(top > -np.inf, top, 0)
    powers, of_sink = np.exp(scores - top), np.exp(sinks - top)
    total = np.maximum(powers.sum(axis=-1, keepdims=True) + of_sink, 1)
    return powers / total, of_sink / total


def by_token(of_groups: list[Doubles]) -> Doubles:
    """Each group's [heads, tokens, v_size] as the lines of the output."""
    return np.concatenate(of_groups).swapaxes(0, 1).reshape(-1, of_groups[0].shape[-1])
