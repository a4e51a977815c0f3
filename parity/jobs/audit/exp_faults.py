"""The cheap stand-ins for exp that engines put into softmax and SiLU."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from parity.arrays import Array
from parity.faults.rewrite import Rewrite
from parity.jobs.audit.attention_faults import masked_scores, softmaxes_in
from parity.jobs.audit.fault_kinds import AmountFault
from parity.jobs.audit.formula_faults import gates_in
from parity.jobs.audit.spans import Span
from parity.trace.node_faults import NodeCall

Exp = Callable[[Array], Array]


@dataclass(frozen=True)
class _CheapExp:
    words: str  # with a place for its constant
    usual_constant: float
    formula: Callable[[float, Array], Array]


def _schraudolph(shift: float, x: Array) -> Array:
    """Writing x / ln 2 into a float's bits gives a power of two that is linear between whole exponents."""
    fraction, whole = np.modf(np.maximum(x / np.log(2) - shift + 127, 0))
    return np.asarray(np.where(whole > 0, (1 + fraction) * 2 ** (whole - 127), 0))


def _compounded(power: float, x: Array) -> Array:
    return np.asarray(np.maximum(1 + x / power, 0) ** power)


CHEAP_EXPS = (
    _CheapExp("Schraudolph's fast exp, which is linear between powers of two (shifted by {:g})", 0.058, _schraudolph),
    _CheapExp("(1 + x / n)^n for exp, with n = {:g}", 256.0, _compounded),
)


def exp_faults(span: Span) -> Iterator[AmountFault]:
    def with_constant(op: Callable[[Exp, NodeCall], Array], cheap: _CheapExp, constant: float) -> Rewrite:
        detail = f"uses {cheap.words.format(constant)}"
        return Rewrite("node", "wrong-formula", detail, partial(op, partial(cheap.formula, constant)))

    for op, nodes in ((_softmax_with, softmaxes_in(span)), (_swiglu_with, gates_in(span))):
        for cheap in CHEAP_EXPS if nodes else ():
            yield AmountFault(partial(with_constant, op, cheap), cheap.usual_constant, nodes)


def _softmax_with(exp: Exp, call: NodeCall) -> Array:
    scores = masked_scores(call).astype(np.float64)
    powers = exp(scores - scores.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def _swiglu_with(exp: Exp, call: NodeCall) -> Array:
    gate = call["src0"].astype(np.float64)
    return np.asarray(gate / (1 + exp(-gate)) * call["src1"])
