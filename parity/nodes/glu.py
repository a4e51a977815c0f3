"""The gated ops: an activation of the gate, times the up values."""

from collections.abc import Callable, Iterator
from typing import Any

from parity.nodes import unary
from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Shape, Source, uniform
from parity.numeric.bounded import Bounded, either, minimum

PARAMS: dict[str, type] = {"function": int, "swapped": int}
CLAMPED_PARAMS: dict[str, type] = {**PARAMS, "alpha": float, "limit": float}


def _gate_and_up(x: Bounded, y: Bounded | None, swapped: int) -> tuple[Bounded, Bounded]:
    """Without a second source, each row of the first has the gate in one half and the up values in the other."""
    if y is not None:
        return x, y
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return (second, first) if swapped else (first, second)


def _gated(name: str, activation: Callable[[Bounded], Bounded]) -> NodeOp:
    def formula(x: Bounded, y: Bounded | None = None, *, swapped: int) -> Bounded:
        gate, up = _gate_and_up(x, y, swapped)
        return activation(gate) * up

    def samples(shape: Shape) -> Iterator[Sample]:
        yield Sample(shape, shape, swapped=0)
        for swapped in (0, 1):
            yield Sample((*shape[:3], 2 * shape[3]), swapped=swapped)

    def builder(ggml: Any, x: int, y: int | None = None, *, swapped: int) -> Any:
        if y:
            return getattr(ggml, f"{name.lower()}_split")(x, y)
        return getattr(ggml, f"{name.lower()}_swapped" if swapped else name.lower())(x)

    return NodeOp(name, formula, PARAMS, samples, builder)


REGLU = _gated("REGLU", unary.relu)
SWIGLU = _gated("SWIGLU", unary.silu)
GEGLU = _gated("GEGLU", unary.gelu)
GEGLU_ERF = _gated("GEGLU_ERF", unary.gelu_erf)
GEGLU_QUICK = _gated("GEGLU_QUICK", unary.gelu_quick)


def swiglu_oai(x: Bounded, y: Bounded | None = None, *, swapped: int = 0, alpha: float, limit: float) -> Bounded:
    """gpt-oss's."""
    gate, up = _gate_and_up(x, y, swapped)
    activated, up = unary.gelu_quick(minimum(gate, limit), slope=alpha), unary.clamp(up, -limit, limit)
    return either(activated * (up + 1), activated * up + activated)


def swiglu_clamp(x: Bounded, y: Bounded | None = None, *, swapped: int = 0, limit: float) -> Bounded:
    gate, up = _gate_and_up(x, y, swapped)
    return unary.silu(minimum(gate, limit)) * unary.clamp(up, -limit, limit)


def _beyond_the_limit(shape: Shape) -> list[Source]:
    return [Source(shape, values=uniform(-6, 6))] * 2


SWIGLU_OAI = NodeOp(
    "SWIGLU_OAI", swiglu_oai, CLAMPED_PARAMS, lambda shape: [Sample(*_beyond_the_limit(shape), alpha=1.702, limit=3.0)]
)
SWIGLU_CLAMP = NodeOp(
    "SWIGLU_CLAMP", swiglu_clamp, CLAMPED_PARAMS, lambda shape: [Sample(*_beyond_the_limit(shape), limit=3.0)]
)
