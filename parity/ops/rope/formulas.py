"""The usual ways to write a rotation in float32, to the bit."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import numpy as np

from parity.arrays import Array, Floats
from parity.ops.base import Case, Rewrite, sound_formulas
from parity.ops.base.floats import libm
from parity.ops.base.fma import fma
from parity.ops.rope.arithmetic import SHORTEST_RAMP
from parity.ops.rope.pairs import Settings, all_heads, pair_count, pair_positions, pairs_of

F = np.float32
BY_MULTIPLYING = "repeated multiplication"  # llama.cpp's way to each angle
BY_POWERS: dict[str, Callable[[Floats, float, Floats], Array]] = {
    "position * powf(base, -e)": lambda position, base, exponent: position * libm("powf", base, -exponent),
    "position * (1 / powf(base, e))": lambda position, base, exponent: position * (1 / libm("powf", base, exponent)),
    "position / powf(base, e)": lambda position, base, exponent: position / libm("powf", base, exponent),
}


def _yarn_mix(settings: Settings) -> Array:
    turns = F(settings["n_ctx_orig"]) / (np.array([settings["beta_fast"], settings["beta_slow"]], F) * 2 * F(np.pi))
    low, high = F(settings["dims"]) * libm("logf", turns) / (2 * libm("logf", settings["freq_base"]))
    if settings["truncate"]:
        low, high = np.floor(low), np.ceil(high)
    low, high = max(low, F(0)), min(high, F(settings["dims"] - 1))
    along = (np.arange(pair_count(settings), dtype=F) - low) / max(high - low, F(SHORTEST_RAMP))
    return np.asarray((1 - np.clip(along, 0, 1)) * F(settings["ext_factor"]))


def cosines_and_sines(settings: Settings, positions: Array, factors: Array | None, way: str = BY_MULTIPLYING) -> Floats:
    """[2, tokens, pairs], from positions [tokens, pairs] or [tokens, 1]."""
    step, dims, scale, magnitude = (
        pairs_of(settings).step,
        F(settings["dims"]),
        F(settings["freq_scale"]),
        F(settings["attn_factor"]),
    )
    if way == BY_MULTIPLYING:
        theta, ratio = positions.astype(F) * np.ones(len(step), F), libm("powf", settings["freq_base"], -2 / dims)
        for done in range(step.max()):
            np.multiply(theta, ratio, out=theta, where=step > done)
    else:
        theta = BY_POWERS[way](positions.astype(F), settings["freq_base"], (2 * step).astype(F) / dims)
    theta = theta if factors is None else np.asarray(theta / factors, F)
    angle = scale * theta
    if settings["ext_factor"]:
        angle = angle * (1 - (mix := _yarn_mix(settings))) + theta * mix
        magnitude *= F(1 + F(0.1) * libm("logf", 1 / scale))
    return np.stack([libm(name, angle) * magnitude for name in ("cosf", "sinf")])


def _in_float32(case: Case, way: str, fused: tuple[int, int] | None) -> Array:
    """`fused` says, for each element of a pair, which of its two products is not rounded."""
    x, (first, second, *_) = all_heads(case), pairs_of(case.settings)
    cosine, sine = cosines_and_sines(case.settings, pair_positions(case), case.operands.get("factors"), way)[:, :, None]
    a, b, out = x[..., first], x[..., second], x.copy()
    for side, (places, terms) in enumerate(((first, [(a, cosine), (b, -sine)]), (second, [(a, sine), (b, cosine)]))):
        if fused:
            out[..., places] = fma(*terms[fused[side]], np.multiply(*terms[1 - fused[side]]))
        else:
            out[..., places] = np.multiply(*terms[0]) + np.multiply(*terms[1])
    return out


def usual_formulas() -> Iterator[Rewrite]:
    """llama.cpp's own comes first."""
    angles = {BY_MULTIPLYING: BY_MULTIPLYING} | {way: f"{way}, not by {BY_MULTIPLYING}" for way in BY_POWERS}
    fusings: dict[str, tuple[int, int] | None] = {"nothing": None}
    first_terms, second_terms = ("a * cos", "b * sin"), ("a * sin", "b * cos")
    for first, second in product((0, 1), (0, 1)):
        fusings[f"{first_terms[first]} and {second_terms[second]} (FMA)"] = first, second
    for what, fused in fusings.items():
        formulas = {
            f"gets each angle by {words}, and fuses {what}": partial(_in_float32, way=way, fused=fused)
            for way, words in angles.items()
        }
        yield from sound_formulas(formulas, "fused-multiply-add" if fused else "other-formula")
