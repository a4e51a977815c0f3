"""Ways to write the decoder's ops: sound ones, to the bit, and common slips, in float64."""

from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
from cffi import FFI
from numpy.typing import ArrayLike

from parity.arrays import Array
from parity.inputs.decoder_case import DecoderCase
from parity.inputs.decoder_ops import ROPE_MODES
from parity.reference.orders.fma import fma

F = np.float32
Formula = Callable[[DecoderCase], Array]
SUMS = {"in float32, left to right": F, "in double precision": np.float64}


@cache
def _libm() -> Any:
    ffi = FFI()
    ffi.cdef("float sinf(float); float cosf(float); float powf(float, float); float expf(float);")
    return ffi.dlopen("m")


def _call(name: str, *arguments: ArrayLike) -> Array:
    """NumPy's own float32 functions round otherwise."""
    return np.asarray(np.frompyfunc(getattr(_libm(), name), len(arguments), 1)(*arguments), F)


def _sum(values: Array, kind: type) -> Array:
    return np.cumsum(values, axis=-1, dtype=kind)[..., -1:]


def _gated() -> dict[str, Formula]:
    def gated(case: DecoderCase, divides: bool) -> Array:
        below = 1 + _call("expf", -case.x)
        return np.asarray((case.x / below if divides else case.x * (1 / below)) * case.others.get("y", F(1)))

    return {
        "computes x / (1 + expf(-x)) with libm, where llama.cpp has a polynomial": partial(gated, divides=True),
        "computes x * (1 / (1 + expf(-x))) with libm, where llama.cpp divides": partial(gated, divides=False),
    }


def _soft_max() -> dict[str, Formula]:
    def soft_max(case: DecoderCase, kind: type, divides: bool) -> Array:
        scores = case.x * F(case.settings["scale"]) + case.others.get("mask", F(0))
        powers = _call("expf", scores - scores.max(axis=1, keepdims=True))
        total = _sum(powers, kind)
        return np.asarray(powers / total if divides else powers * (1 / total).astype(F), F)

    ends = {"divides by the sum": True, "multiplies by the sum's reciprocal": False}
    return {
        f"uses libm's expf where llama.cpp has a polynomial, sums {how} and {end}": partial(
            soft_max, kind=SUMS[how], divides=ends[end]
        )
        for how, end in product(SUMS, ends)
    }


def _rms_norm() -> dict[str, Formula]:
    def rms_norm(case: DecoderCase, kind: type, end: str) -> Array:
        x, weight = case.x, case.others.get("weight", F(1))
        root = np.sqrt((_sum(x * x, kind) / kind(case.k)).astype(F) + F(case.settings["eps"]))
        ends = (x * (1 / root) * weight, x / root * weight, x * (weight * (1 / root)), x * weight * (1 / root))
        return np.asarray(ends[endings.index(end)])

    endings = ["(x * (1 / rms)) * weight", "(x / rms) * weight", "x * (weight * (1 / rms))", "(x * weight) * (1 / rms)"]
    return {
        f"sums the squares {how} and computes {end}; llama.cpp sums in double precision and computes {endings[0]}": (
            partial(rms_norm, kind=SUMS[how], end=end)
        )
        for how, end in product(SUMS, endings)
    }


def _rope() -> dict[str, Formula]:
    def rope(case: DecoderCase, angles: str, fused: tuple[int, int] | None) -> Array:
        it, x = case.settings, case.x
        pair, position = np.arange(int(it["dims"]) // 2), case.others["positions"].astype(F)[:, None, None]
        exponent = (2 * pair).astype(F) / F(it["dims"])
        if angles == ways[0]:
            ratios = np.full((len(x), 1, len(pair) - 1), _call("powf", it["freq_base"], F(-2) / F(it["dims"])))
            theta = np.cumprod(np.concatenate([position, ratios], axis=-1), axis=-1)
        elif angles == ways[1]:
            theta = position * _call("powf", it["freq_base"], -exponent)
        else:
            power = _call("powf", it["freq_base"], exponent)
            theta = position * (1 / power) if angles == ways[2] else position / power
        theta = F(it["freq_scale"]) * (theta / np.resize(case.others.get("factors", F(1)), len(pair)))
        cosine, sine = (_call(name, theta) * F(it["attn_factor"]) for name in ("cosf", "sinf"))
        first, second = (pair, pair + len(pair)) if it["mode"] == ROPE_MODES["neox"] else (2 * pair, 2 * pair + 1)
        a, b, out = x[..., first], x[..., second], x.copy()
        for side, (places, terms) in enumerate(
            ((first, [(a, cosine), (b, -sine)]), (second, [(a, sine), (b, cosine)]))
        ):
            exact, rounded = terms[::-1] if fused and fused[side] else terms
            out[..., places] = (
                fma(*exact, np.multiply(*rounded)) if fused else np.multiply(*exact) + np.multiply(*rounded)
            )
        return out

    ways = [
        "repeated multiplication",
        "position * powf(base, -e)",
        "position * (1 / powf(base, e))",
        "position / powf(base, e)",
    ]
    fusings: dict[str, tuple[int, int] | None] = {", and fuses nothing": None}
    for sides in product((0, 1), (0, 1)):  # in each output, the product that is not rounded
        fusings[f", and fuses {('a * cos', 'b * sin')[sides[0]]} and {('a * sin', 'b * cos')[sides[1]]} (FMA)"] = sides
    angles = {way: f"gets each angle by {way}" + f", not by {ways[0]}" * (way != ways[0]) for way in ways}
    return {angles[way] + how: partial(rope, angles=way, fused=fusings[how]) for how, way in product(fusings, ways)}


RIGHT_FORMULAS: dict[str, Callable[[], dict[str, Formula]]] = {
    "silu": _gated,
    "swiglu": _gated,
    "soft_max": _soft_max,
    "rms_norm": _rms_norm,
    "rope": _rope,
}


def _norm(rms: Callable[[Array, float], Array], centred: bool = False) -> Formula:
    def norm(case: DecoderCase) -> Array:
        x = case.x.astype(np.float64)
        x = x - x.mean(axis=1, keepdims=True) * centred
        return np.asarray(x / rms(x * x, case.settings["eps"])[:, None] * case.others.get("weight", 1))

    return norm


def _gate(function: Callable[[Array], Array]) -> Formula:
    return lambda case: np.asarray(function(case.x.astype(np.float64)) * case.others.get("y", 1))


_GATE_SLIPS = {
    "computes the sigmoid, without the factor x": _gate(lambda x: 1 / (1 + np.exp(-x))),
    "has exp(x) in place of exp(-x)": _gate(lambda x: x / (1 + np.exp(x))),
    "computes quick GELU, x * sigmoid(1.702 x)": _gate(lambda x: x / (1 + np.exp(-1.702 * x))),
    "computes GELU": _gate(lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))),
}
SLIPS: dict[str, dict[str, Formula]] = {
    "silu": _GATE_SLIPS,
    "swiglu": _GATE_SLIPS,
    "rms_norm": {
        "adds eps after the square root, not under it": _norm(lambda sq, eps: np.sqrt(sq.mean(axis=1)) + eps),
        "divides the sum of squares by k - 1": _norm(lambda sq, eps: np.sqrt(sq.sum(axis=1) / (sq.shape[1] - 1) + eps)),
        "takes the sum of the squares, not their mean": _norm(lambda sq, eps: np.sqrt(sq.sum(axis=1) + eps)),
        "takes no square root": _norm(lambda sq, eps: sq.mean(axis=1) + eps),
        "subtracts the mean, as a layer norm does": _norm(lambda sq, eps: np.sqrt(sq.mean(axis=1) + eps), centred=True),
    },
}
