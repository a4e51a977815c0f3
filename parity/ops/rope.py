"""Rotates pairs of elements in each head of x [tokens, heads, k], by angles that grow with the token's position."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from typing import ClassVar

import numpy as np

from parity.arrays import Array, Floats
from parity.formats import I32, Format
from parity.inputs.noise import Noise
from parity.inputs.real import real_activations
from parity.ops.base import Case, Formula, Graph, Number, Op, Operand, Setting, Spelling, TracedNode
from parity.ops.base.floats import libm
from parity.ops.base.fma import fma
from parity.ops.base.soundness import HALF_TABLE, ULP, UNDERFLOW, Arithmetic, Coarse, Estimate

ROPE_MODES = {"normal": 0, "neox": 2}
MODE_MEANINGS: dict[Number, str] = {
    0: "rotates neighbouring elements (mode normal)",
    2: "pairs element i with i + dims / 2 (mode neox)",
}
OFFSET_PARAMETER = 15  # says where in a head the rotated elements begin
COARSE_SINCOS = "is close to the true rotation, but by coarser sines and cosines than libm's"
BY_MULTIPLYING = "repeated multiplication"  # llama.cpp's way to each angle
BY_POWERS: dict[str, Callable[[Floats, float, Floats], Array]] = {
    "position * powf(base, -e)": lambda position, base, exponent: position * libm("powf", base, -exponent),
    "position * (1 / powf(base, e))": lambda position, base, exponent: position * (1 / libm("powf", base, exponent)),
    "position / powf(base, e)": lambda position, base, exponent: position / libm("powf", base, exponent),
}


def _pairs(case: Case) -> tuple[Array, Array, Array]:
    """The number of each pair, and the places of its two elements."""
    pair = np.arange(int(case.settings["dims"]) // 2)
    if case.settings["mode"] == ROPE_MODES["neox"]:
        return pair, pair, pair + len(pair)
    return pair, 2 * pair, 2 * pair + 1


def _in_float32(case: Case, way: str, fused: tuple[int, int] | None) -> Array:
    """`fused` says, for each element of a pair, which of its two products is not rounded."""
    it, (pair, first, second) = case.settings, _pairs(case)
    position, dims = case["positions"].astype(np.float32)[:, None, None], np.float32(it["dims"])
    if way == BY_MULTIPLYING:
        ratios = np.full((len(position), 1, len(pair) - 1), libm("powf", it["freq_base"], -2 / dims))
        theta = np.cumprod(np.concatenate([position, ratios], axis=-1), axis=-1)
    else:
        theta = BY_POWERS[way](position, it["freq_base"], (2 * pair).astype(np.float32) / dims)
    theta = np.float32(it["freq_scale"]) * (theta / np.resize(case.operands.get("factors", np.float32(1)), len(pair)))
    cosine, sine = (libm(name, theta) * np.float32(it["attn_factor"]) for name in ("cosf", "sinf"))
    a, b, out = case.x[..., first], case.x[..., second], case.x.copy()
    for side, (places, terms) in enumerate(((first, [(a, cosine), (b, -sine)]), (second, [(a, sine), (b, cosine)]))):
        if fused:
            out[..., places] = fma(*terms[fused[side]], np.multiply(*terms[1 - fused[side]]))
        else:
            out[..., places] = np.multiply(*terms[0]) + np.multiply(*terms[1])
    return out


class Rope(Op):
    name = "rope"
    axes = ("tokens", "heads")
    operands = (
        Operand("x", (*axes, "k")),
        Operand("positions", ("tokens",), I32, by_value="position", aliases="pos"),
        Operand("factors", ("pairs",), optional=True, neutral=1, aliases=".*factors"),
    )
    out = Operand("out", (*axes, "k"))
    settings: ClassVar = {
        "dims": Setting(0, usual=(0,), meanings={0: "rotates the whole head"}, aliases="ndims|nrot"),
        "mode": Setting(0, usual=(0, 2), names=ROPE_MODES, meanings=MODE_MEANINGS),
        "freq_base": Setting(10000.0, usual=(1e4, 1e5, 5e5, 1e6), aliases="theta|base"),
        "freq_scale": Setting(1.0, usual=(1.0,)),
        "attn_factor": Setting(1.0, usual=(1.0,)),
    }
    nodes = ("ROPE",)
    libm = ("sinf", "cosf", "powf")
    spellings = (Spelling(name, "rope", "x, k, position", precedence=7, sizes=(*axes, "k")),)

    def resolve(self, given: Mapping[str, Number], k: int) -> dict[str, Number]:
        return super().resolve({**given, "dims": given.get("dims") or k}, k)

    def cases(self, noise: Noise) -> Iterator[Case]:
        def case(name: str, mode: str, x: Floats, positions: list[int], **given: Number) -> Case:
            given["mode"] = ROPE_MODES[mode]
            return self.case(f"{mode}-{name}", given, x=x, positions=np.array(positions, np.int32))

        for mode, base in product(ROPE_MODES, (10000, 100000, 500000, 1000000)):
            yield case(f"real-base-{base}", mode, real_activations(2, 128).reshape(2, 2, 64), [1, 45], freq_base=base)
        for mode in ROPE_MODES:
            yield case("one-pair", mode, noise.floats(4, 1, 2), [0, 1, 2, 3])
            yield replace(case("odd-pairs", mode, noise.floats(3, 3, 22), [9, 0, 300]), probed=True)
            yield case("far", mode, noise.floats(2, 1, 64), [8191, 131071])
            yield case("wide", mode, noise.floats(1, 2, 160), [17])
            yield replace(case("partial", mode, noise.floats(2, 2, 40), [3, 70], dims=20), probed=True)
            yield case("scaled", mode, noise.floats(2, 1, 64), [5, 1000], freq_scale=0.3, attn_factor=1.1)
            factors = np.clip(np.arange(32, dtype=np.float32) * np.float32(1.7) - 24, 1, 8)
            yield case("factors", mode, noise.floats(2, 1, 64), [2, 900], freq_base=500000).having(factors=factors)

    def random(self, noise: Noise, sizes: Mapping[str, int]) -> Case:
        x = noise.floats(sizes["tokens"], sizes["heads"], sizes["k"])
        return self.case("random", x=x, positions=noise.integers(0, 500, sizes["tokens"]))

    def is_valid(self, case: Case) -> bool:
        return case.settings["dims"] <= case.k

    def k_step(self, case: Case, x_format: Format | None) -> int:
        return case.k

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        it, x, (pair, first, second) = case.settings, case.doubles("x"), _pairs(case)
        frequency = it["freq_base"] ** (-pair / len(pair)) / np.resize(case.doubles("factors"), len(pair))
        angle = case.doubles("positions")[:, None, None] * frequency * it["freq_scale"]
        cosine, sine = np.cos(angle) * it["attn_factor"], np.sin(angle) * it["attn_factor"]
        exact, size, drift = x.copy(), np.zeros_like(x), np.zeros_like(x)
        a, b = x[..., first], x[..., second]
        exact[..., first], exact[..., second] = a * cosine - b * sine, a * sine + b * cosine
        size[..., first] = size[..., second] = (np.abs(a) + np.abs(b)) * abs(it["attn_factor"])
        # llama.cpp reaches pair i by i multiplications; a direct power rounds its exponent instead.
        drift[..., first] = drift[..., second] = np.abs(angle) * (3 * pair + 3 * abs(np.log(it["freq_base"])) + 8)
        coarse = Coarse(size * HALF_TABLE, "coarse-sincos", COARSE_SINCOS)
        return Estimate(exact, size * (drift + 8) * ULP + UNDERFLOW, coarse)

    def ggml_graph(self, case: Case) -> Graph:
        it, original_context, no_yarn, yarn_betas = case.settings, 0, 0.0, (32.0, 1.0)
        scales = it["freq_base"], it["freq_scale"], no_yarn, it["attn_factor"], *yarn_betas
        return Graph("ggml_rope_ext", "x", "positions", "factors", it["dims"], it["mode"], original_context, *scales)

    @classmethod
    def of_node(cls, node: TracedNode) -> list[Case]:
        dims, mode = node.params[1:3]
        base, scale, yarn, attn_factor = map(node.float_param, range(5, 9))
        node.refuse(mode not in ROPE_MODES.values(), f"in mode {mode}")
        node.refuse(yarn, "with YaRN")
        node.refuse(node.params[OFFSET_PARAMETER], "with an offset")
        others = {"positions": node.numbers(1, I32).ravel()}
        if node.format(2):
            others["factors"] = node.numbers(2).ravel()[: dims // 2]
        given = {"dims": dims, "mode": mode, "freq_base": base, "freq_scale": scale, "attn_factor": attn_factor}
        return [cls().case("", given, x=x, **others) for x in node.numbers(0)]

    def misreadings(self, case: Case) -> dict[str, Case]:
        return {"rotates the other way": case.having(positions=-case["positions"])}

    def formulas(self) -> Mapping[str, Formula]:
        angles = {BY_MULTIPLYING: BY_MULTIPLYING} | {way: f"{way}, not by {BY_MULTIPLYING}" for way in BY_POWERS}
        fusings: dict[str, tuple[int, int] | None] = {"nothing": None}
        for sides in product((0, 1), (0, 1)):
            fusings[f"{('a * cos', 'b * sin')[sides[0]]} and {('a * sin', 'b * cos')[sides[1]]} (FMA)"] = sides
        return {
            f"gets each angle by {angles[way]}, and fuses {what}": partial(_in_float32, way=way, fused=fusings[what])
            for what, way in product(fusings, angles)
        }
