"""A decoder's ops in float64. Not exact, but enough to tell whether a trace gives a node its true sources."""

import numpy as np

from parity.formats import by_name, encode_activations
from parity.trace.graph import decode
from parity.trace.memory import Memory

NEOX = 2


def mul_mat(node, w, x):
    target = by_name(node.source(0).format.dot_type)
    rows = encode_activations(target, x.reshape(-1, x.shape[-1]).astype(np.float32))
    return decode(rows, target).reshape(x.shape) @ np.repeat(w, x.shape[1] // w.shape[1], 1).swapaxes(2, 3)


def rope(node, x, positions):
    n, half = node.params[1], node.params[1] // 2
    angle = positions.reshape(-1, 1, 1) * node.float_param(5) ** (-np.arange(half) / half)
    first, second = (np.s_[..., :half], np.s_[..., half:n])
    if node.params[2] != NEOX:
        first, second = np.s_[..., 0:n:2], np.s_[..., 1:n:2]
    out = x.copy()
    out[first] = x[first] * np.cos(angle) - x[second] * np.sin(angle)
    out[second] = x[first] * np.sin(angle) + x[second] * np.cos(angle)
    return out


def soft_max(node, x, mask):
    scores = x * node.float_param(0) + mask[:, :, : x.shape[2]]
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


OPS = {
    "ADD": lambda node, a, b: a + b,
    "MUL": lambda node, a, b: a * b,
    "CONT": lambda node, a: a,
    "DUP": lambda node, a: a,
    "GET_ROWS": lambda node, rows, indices: rows[0, 0, indices.ravel().astype(int)],
    "SET_ROWS": lambda node, rows, indices, target: rows,
    "RMS_NORM": lambda node, x: x / np.sqrt(np.mean(x * x, -1, keepdims=True) + node.float_param(0)),
    "SWIGLU": lambda node, gate, up: gate / (1 + np.exp(-gate)) * up,
    "MUL_MAT": mul_mat,
    "ROPE": rope,
    "SOFT_MAX": soft_max,
}


def check_sources(trace, model):
    """Recompute each node from its rebuilt sources. Returns the ops that were met."""
    memory, met = Memory(model), set()
    for step in trace.steps:
        for node in step.nodes:
            if node.is_view:
                continue
            sources = [memory.values(source).astype(np.float64) for source in node.sources]
            got, want = OPS[node.op](node, *sources).reshape(node.written_shape), node.values()
            # Where halves are involved, b9222 rounds the other operand to half too.
            halves = "F16" in (node.output.type, node.source(0).type)
            assert np.abs(got - want).max() <= (2e-3 if halves else 2e-5) * np.abs(want).max(), node.label
            memory.write(node, node.data)
            met.add(node.op)
        memory.end_step()
    return met
