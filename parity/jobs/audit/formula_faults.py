"""Wrong formulas of an engine's norms and gates, beside those that the ops declare for any kernel."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from parity.arrays import Array
from parity.faults.rewrite import Rewrite
from parity.jobs.audit.fault_kinds import Candidate, groups_of
from parity.jobs.audit.spans import Span
from parity.trace.graph import Node
from parity.trace.node_faults import NodeCall


def _silu(x: Array) -> Array:
    return np.asarray(x / (1 + np.exp(-x)))


def _mean(x: Array, axis: int | None = -1) -> Array:
    return np.asarray(x.mean(axis=axis, keepdims=True))


# What x is divided by, from x and eps.
DIVISORS: dict[str, Callable[[Array, float], Array]] = {
    "divides by the standard deviation, and not by the root mean square": lambda x, eps: np.sqrt(
        _mean((x - _mean(x)) ** 2) + eps
    ),
    "divides by the sample standard deviation, and not by the root mean square": lambda x, eps: np.sqrt(
        x.var(axis=-1, ddof=1, keepdims=True) + eps
    ),
    "divides by the mean of the absolute values": lambda x, eps: _mean(np.abs(x)) + eps,
    "takes the mean of the absolute values, and not of the squares": lambda x, eps: np.sqrt(_mean(np.abs(x)) + eps),
    "takes one mean over all the tokens": lambda x, eps: np.sqrt(_mean(x * x, None) + eps),
    "takes the mean along the tokens, and not along a row": lambda x, eps: np.sqrt(_mean(x * x, -2) + eps),
    "adds eps to the sum of the squares, and not to their mean": lambda x, eps: np.sqrt(
        _mean(x * x) + eps / x.shape[-1]
    ),
    "squares its values in float16, where the large ones overflow": lambda x, eps: np.sqrt(
        _mean(np.where(x * x > np.finfo(np.float16).max, np.inf, x * x)) + eps
    ),
    "multiplies by the root mean square, and does not divide by it": lambda x, eps: (_mean(x * x) + eps) ** -0.5,
}
GATES: dict[str, Callable[[Array, Array], Array]] = {
    "applies SiLU to the product of gate and up": lambda gate, up: _silu(gate * up),
    "applies SiLU to up as well as to the gate": lambda gate, up: _silu(gate) * _silu(up),
    "applies SiLU twice": lambda gate, up: _silu(_silu(gate)) * up,
    "applies no activation to the gate": lambda gate, up: gate * up,
    "computes the square of ReLU": lambda gate, up: np.maximum(gate, 0) ** 2 * up,
    "computes leaky ReLU": lambda gate, up: np.maximum(gate, gate / 100) * up,
    "computes tanh": lambda gate, up: np.tanh(gate) * up,
    "computes hard swish": lambda gate, up: gate * np.clip(gate / 6 + 0.5, 0, 1) * up,
    "computes Mish": lambda gate, up: gate * np.tanh(np.logaddexp(0, gate)) * up,
}


def gates_in(span: Span) -> tuple[Node, ...]:
    """The SwiGLU nodes that take the gate and up apart."""
    return tuple(node for node in span.nodes if node.op == "SWIGLU" and any(node.sources[1:2]))


def formula_faults(span: Span) -> Iterator[Candidate]:
    def with_divisor(divisor: Callable[[Array, float], Array], call: NodeCall) -> Array:
        return call["src0"] / divisor(call["src0"].astype(np.float64), call.node.float_param(0))

    def with_gate(gate: Callable[[Array, Array], Array], call: NodeCall) -> Array:
        return gate(call["src0"].astype(np.float64), call["src1"])

    if norms := [node for node in span.nodes if node.op == "RMS_NORM"]:
        for detail, divisor in DIVISORS.items():
            fault = Rewrite("node", "wrong-formula", detail, partial(with_divisor, divisor))
            yield from ((fault, nodes) for nodes in groups_of(norms))
    if gates := gates_in(span):
        for detail, gate in GATES.items():
            fault = Rewrite("node", "wrong-formula", detail, partial(with_gate, gate))
            yield from ((fault, nodes) for nodes in groups_of(gates))
