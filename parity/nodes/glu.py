"""The gated ops: an activation of the gate, times the up values."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from parity.nodes import unary
from parity.nodes.op import UNUSED, NodeOp
from parity.nodes.sample import Sample, Shape, Source, uniform
from parity.numeric.bounded import COARSE_UNDERFLOW, ULP, Bounded, maximum, minimum, with_floor

PARAMS: dict[str, type] = {"function": int, "swapped": int}
FEED_FORWARD = (1, 1, 5, 14336)


def _gate_and_up(x: Bounded, y: Bounded | None, swapped: int) -> tuple[Bounded, Bounded]:
    """Without a second source, each row of the first has the gate in one half and the up values in the other."""
    if y is not None:
        return x, y
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return (second, first) if swapped else (first, second)


def gated(activated: Bounded, up: Bounded) -> Bounded:
    result = activated * up
    return with_floor(result, COARSE_UNDERFLOW) if activated.roundings else result


def _glu(name: str, activation: Callable[[Bounded], Bounded]) -> NodeOp:
    def formula(x: Bounded, y: Bounded | None = None, *, swapped: int) -> Bounded:
        gate, up = _gate_and_up(x, y, swapped)
        return gated(activation(gate), up)

    def samples(shape: Shape) -> Iterator[Sample]:
        yield Sample(Source(shape, values=uniform(-12, 12)), shape, swapped=0)
        for swapped in (0, 1):
            yield Sample((*shape[:3], 2 * shape[3]), swapped=swapped)

    def builder(ggml: Any, x: int, y: int | None = None, *, swapped: int) -> Any:
        if y:
            return getattr(ggml, f"{name.lower()}_split")(x, y)
        return getattr(ggml, f"{name.lower()}_swapped" if swapped else name.lower())(x)

    return NodeOp(name, formula, PARAMS, samples, builder, real_sizes=[Sample(FEED_FORWARD, FEED_FORWARD, swapped=0)])


REGLU = _glu("REGLU", unary.relu)
SWIGLU = _glu("SWIGLU", unary.silu)
GEGLU = _glu("GEGLU", unary.gelu)
GEGLU_ERF = _glu("GEGLU_ERF", unary.gelu_erf)
GEGLU_QUICK = _glu("GEGLU_QUICK", unary.gelu_quick)


def clamped_swish(gate: Bounded, limit: float, alpha: float) -> Bounded:
    return unary.gelu_quick(minimum(limit, gate), slope=alpha)


def times_clamped(activated: Bounded, up: Bounded, limit: float, added: int) -> Bounded:
    """activated * (up + added), with up clamped on both sides."""
    up = maximum(-limit, minimum(limit, up))
    if not added:
        return gated(activated, up)
    # A kernel may compute activated * up + activated, whose two terms are rounded before their sum cancels.
    result = gated(activated, up + added)
    return replace(result, error=result.error + 3 * added * np.abs(activated.value) * ULP)


def swiglu_oai(x: Bounded, y: Bounded | None = None, *, swapped: int, alpha: float, limit: float) -> Bounded:
    """gpt-oss's."""
    gate, up = _gate_and_up(x, y, swapped)
    return times_clamped(clamped_swish(gate, limit, alpha), up, limit, added=1)


def swiglu_clamp(x: Bounded, y: Bounded | None = None, *, swapped: int, limit: float) -> Bounded:
    gate, up = _gate_and_up(x, y, swapped)
    return times_clamped(clamped_swish(gate, limit, alpha=1), up, limit, added=0)


def _clamped_samples(shape: Shape, **params: Any) -> Iterator[Sample]:
    """The gate and the up values apart, and then as the halves of one source. Both reach beyond the limit."""
    half = Source(shape, values=uniform(-6, 6))
    yield Sample(half, half, **params, limit=3.0)
    yield Sample(replace(half, shape=(*shape[:3], 2 * shape[3])), None, **params, limit=3.0)


SWIGLU_OAI = NodeOp(
    "SWIGLU_OAI",
    swiglu_oai,
    {**PARAMS, "alpha": float, "limit": float},
    partial(_clamped_samples, alpha=1.702),
)
SWIGLU_CLAMP = NodeOp(
    "SWIGLU_CLAMP",
    swiglu_clamp,
    {**PARAMS, UNUSED: float, "limit": float},
    _clamped_samples,
)
