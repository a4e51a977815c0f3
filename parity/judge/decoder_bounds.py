"""The decoder's ops in float64, with how far from that a sound kernel may land.

`rounding` allows for float32 operations in any order, and for exp, sin and cos that are good to a few ulp.
`coarse` allows for another method: an exp within 1/16, or half-precision tables and reciprocal estimates.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from parity.arrays import Array, Doubles
from parity.inputs.decoder_case import DecoderCase
from parity.inputs.decoder_ops import ROPE_MODES
from parity.judge.compare import unwritten
from parity.judge.soundness import SOUND, Soundness

U = 2.0**-24
UNDERFLOW = 2.0**-115  # an exp may flush its subnormals, and silu multiplies those by up to 128
COARSE_EXP, HALF_TABLE, COARSE_UNDERFLOW = 2.0**-4, 2.0**-9, 2.0**-20
COARSE_CAUSES = {
    "coarse-exp": "is close to the true function, but by a coarser exp than llama.cpp's",
    "coarse-sqrt": "is close to the true norm, but by an estimated or half-precision reciprocal square root",
    "coarse-sincos": "is close to the true rotation, but by coarser sines and cosines than libm's",
}


@dataclass(frozen=True)
class Estimate:
    exact: Array
    rounding: Doubles | None = None  # None where IEEE 754 leaves no freedom
    coarse: Doubles | float = 0.0  # on top of `rounding`
    cause: str | None = None
    sums_to_one: bool = False  # which holds however coarse the exp is


def _operand(case: DecoderCase, role: str, neutral: float = 1.0) -> Doubles:
    return np.asarray(case.operands.get(role, neutral), np.float64)


def _set_rows(case: DecoderCase) -> Estimate:
    cache = case.others["cache"].copy()
    cache[case.others["indices"]] = case.x
    return Estimate(cache)


def _rms_norm(case: DecoderCase) -> Estimate:
    x = _operand(case, "x")
    exact = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + case.settings["eps"]) * _operand(case, "weight")
    return Estimate(exact, np.abs(exact) * (case.k / 2 + 8) * U + UNDERFLOW, np.abs(exact) * HALF_TABLE, "coarse-sqrt")


def _gated(case: DecoderCase) -> Estimate:
    x, up = _operand(case, "x"), _operand(case, "y")
    exact = x / (1 + np.exp(-x)) * up
    size, floor = np.abs(exact), np.maximum(np.abs(up), 1)
    share = 1 / (1 + np.exp(x))  # of exp's relative error, that which reaches the result
    rounding = size * (8 + (8 + 3 * np.abs(x)) * share) * U + UNDERFLOW * floor
    return Estimate(exact, rounding, size * (COARSE_EXP * share + HALF_TABLE) + COARSE_UNDERFLOW * floor, "coarse-exp")


def _soft_max(case: DecoderCase) -> Estimate:
    scaled = _operand(case, "x") * case.settings["scale"]
    scores = scaled + _operand(case, "mask", 0.0)
    below_top = scores - scores.max(axis=-1, keepdims=True)
    exact = np.exp(below_top) / np.exp(below_top).sum(axis=-1, keepdims=True)
    # An absolute error in exp's argument is a relative one in its result.
    own = np.where(exact > 0, 3 * (np.abs(scaled) + np.abs(scores) + np.abs(below_top)) + 8, 0)
    rounding = exact * (own + (exact * own).sum(axis=-1, keepdims=True) + case.k + 4) * U + UNDERFLOW
    coarse = exact * (2 * COARSE_EXP * (1 - exact) + HALF_TABLE) + COARSE_UNDERFLOW * (scores > -np.inf)
    return Estimate(exact, rounding, coarse, "coarse-exp", sums_to_one=True)


def _rope(case: DecoderCase) -> Estimate:
    it, x = case.settings, _operand(case, "x")
    pair = np.arange(int(it["dims"]) // 2)
    first, second = (pair, pair + len(pair)) if it["mode"] == ROPE_MODES["neox"] else (2 * pair, 2 * pair + 1)
    factors = np.resize(_operand(case, "factors"), len(pair))
    angle = _operand(case, "positions")[:, None, None] * it["freq_base"] ** (-pair / len(pair)) / factors
    angle *= it["freq_scale"]
    cosine, sine = np.cos(angle) * it["attn_factor"], np.sin(angle) * it["attn_factor"]
    exact, size, drift = x.copy(), np.zeros_like(x), np.zeros_like(x)
    a, b = x[..., first], x[..., second]
    exact[..., first], exact[..., second] = a * cosine - b * sine, a * sine + b * cosine
    size[..., first] = size[..., second] = (np.abs(a) + np.abs(b)) * abs(it["attn_factor"])
    # llama.cpp reaches pair i by i multiplications; a direct power rounds its exponent instead.
    drift[..., first] = drift[..., second] = np.abs(angle) * (3 * pair + 3 * abs(np.log(it["freq_base"])) + 8)
    return Estimate(exact, size * (drift + 8) * U + UNDERFLOW, size * HALF_TABLE, "coarse-sincos")


ESTIMATES: dict[str, Callable[[DecoderCase], Estimate]] = {
    "get_rows": lambda case: Estimate(case.op.format.dequantize(case.x[case.others["indices"]])),
    "set_rows": _set_rows,
    "add": lambda case: Estimate(case.x + case.others["y"]),
    "mul": lambda case: Estimate(case.x * case.others["y"]),
    "rms_norm": _rms_norm,
    "silu": _gated,
    "swiglu": _gated,
    "soft_max": _soft_max,
    "rope": _rope,
}


def decoder_soundness(case: DecoderCase, got: Array) -> Soundness:
    with np.errstate(all="ignore"):
        estimate = ESTIMATES[case.op.section](case)
        ideal = case.canonical(estimate.exact.astype(got.dtype).reshape(got.shape))
        bad = (got != ideal) & ~(np.isnan(got) & np.isnan(ideal))
        if estimate.rounding is not None:
            error = np.abs(got.reshape(estimate.exact.shape) - estimate.exact)
            # Written so that a NaN is outside.
            if not (bad & ~(error <= estimate.rounding).reshape(got.shape)).any():
                return SOUND
            outside = ~(error <= estimate.rounding + estimate.coarse).reshape(got.shape) | unwritten(got)
            if estimate.sums_to_one and not (bad & outside).any():
                outside = np.abs(got.sum(axis=-1, keepdims=True, dtype=np.float64) - 1) > HALF_TABLE + case.k * U
            if not (bad := bad & outside).any():
                return Soundness("approximate", estimate.cause, COARSE_CAUSES[estimate.cause or ""])
    return Soundness("wrong", bad=bad, ideal=ideal) if bad.any() else SOUND
