"""Rotates pairs of elements in each head of x [tokens, heads, k], by angles that grow with the token's position."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import ClassVar

import numpy as np

from parity.arrays import Array, Floats, first_place
from parity.formats import I32, Format
from parity.inputs.noise import Noise
from parity.inputs.real import real_activations
from parity.ops.base import Case, Diagnosis, Graph, Lab, Number, Sizes, TracedNode, fitting, last_passing
from parity.ops.base.floats import libm
from parity.ops.base.fma import fma
from parity.ops.base.op import Formula, Op, Operand, Setting, Spelling
from parity.ops.base.soundness import HALF_TABLE, ULP, UNDERFLOW, Arithmetic, Coarse, Estimate

ROPE_MODES = {"normal": 0, "neox": 2}
MODE_MEANINGS: dict[Number, str] = {
    0: "rotates neighbouring elements (mode normal)",
    2: "pairs element i with i + dims / 2 (mode neox)",
}
POOL_POSITIONS = (1, 0, 1_048_576, 2049, 32_768, 65_537, 200_000, 4097, 777_777, 131_072, 45)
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


def _first_wrong_position(lab: Lab) -> Diagnosis | None:
    """One head that is wrong, at lower and lower positions."""
    token, head, _ = first_place(lab.bad.reshape(lab.case.out_extents))
    alone = lab.case.take(tokens=slice(token, token + 1), heads=slice(head, head + 1))

    def is_right_at(position: int) -> bool:
        output = lab.kernel.attempt(case := alone.having(positions=np.array([position], np.int32)))
        return output is not None and lab.explains(case, output)

    failing = int(alone["positions"][0])
    if failing < 64 or is_right_at(failing) or not all(map(is_right_at, (1, 7, 45))):
        return None
    last = last_passing(is_right_at, 45, failing)
    return Diagnosis("position-limit", f"the same head is right at position {last:,}, and wrong at {last + 1:,}")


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
        "mode": Setting(0, usual=(0, 2), tried=(2,), names=ROPE_MODES, meanings=MODE_MEANINGS),
        "freq_base": Setting(10000.0, usual=(1e4, 1e5, 5e5, 1e6), tried=(5e5, 1e6), aliases="theta|base"),
        "freq_scale": Setting(1.0, usual=(1.0,), tried=(1.0, 0.25)),
        "attn_factor": Setting(1.0, usual=(1.0,), tried=(1.0, 1.1)),
    }
    largest: ClassVar = {"tokens": 2048, "heads": 128, "k": 512}
    pool_lines: ClassVar = {"tokens": len(POOL_POSITIONS), "heads": 3}
    model_shapes = ((1, 32, 128), (512, 32, 128), (1, 64, 128), (129, 64, 128), (33, 8, 128), (17, 16, 256))
    experiments: ClassVar = {**fitting.EXPERIMENTS, "the position": _first_wrong_position}
    nodes = ("ROPE",)
    libm = ("sinf", "cosf", "powf")
    spellings = (Spelling(name, "rope", "x, k, position", precedence=7, sizes=(*axes, "k")),)

    def resolve(self, given: Mapping[str, Number], k: int) -> dict[str, Number]:
        return super().resolve({**given, "dims": given.get("dims") or k}, k)

    def implied_sizes(self, settings: Mapping[str, Number]) -> dict[str, int]:
        return {"pairs": int(settings["dims"]) // 2}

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

    def k_unit(self, x_format: Format | None) -> int:
        return 2

    def tried_settings(self, k: int) -> dict[str, Sequence[Number]]:
        return super().tried_settings(k) | {"dims": (0, 0, k // 4 * 2, k // 8 * 2)}

    def pool(self, noise: Noise, sizes: Sizes, optional: Collection[str], given: Mapping[str, Number]) -> Case:
        pairs = self.implied_sizes(self.resolve(given, sizes["k"]))["pairs"]
        case = super().pool(noise, sizes, (), given).having(positions=np.array(POOL_POSITIONS, np.int32))
        return case.having(factors=1 + 7 * np.abs(noise.floats(pairs))) if optional else case

    def sweeps(self, noise: Noise) -> Iterator[Case]:
        """A prompt's positions follow each other, which lets a kernel step from one angle to the next."""
        for first in (0, 30_000):
            yield self.case("", x=noise.floats(600, 1, 8), positions=np.arange(first, first + 600, dtype=np.int32))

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
        # llama.cpp reaches pair i by i multiplications with a rounded ratio; a direct power rounds its exponent,
        # which the logarithm magnifies. The first pair's frequency is 1 either way, so its angle is exact.
        of_frequency = np.where(pair, 3 * pair + 3 * abs(np.log(it["freq_base"])) * pair / len(pair) + 5, 0)
        of_scales = 2 * (it["freq_scale"] != 1) + 2 * ("factors" in case)
        turned = np.zeros_like(x)
        turned[..., first] = turned[..., second] = np.abs(angle)
        drift[..., first] = drift[..., second] = np.abs(angle) * (of_frequency + of_scales)
        # A fast sine takes whole turns off its angle in float32, which rounds the angle a few times more.
        coarse = Coarse(size * (HALF_TABLE + 4 * turned * ULP), "coarse-sincos", COARSE_SINCOS)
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
        base, share = case.settings["freq_base"], case.settings["dims"] / case.k
        return {
            "rotates the other way": case.having(positions=-case["positions"]),
            "takes its frequencies from the whole head, not from dims: as if freq_base were freq_base^(dims / k)": (
                replace(case, given={**case.given, "freq_base": base**share})
            ),
        }

    def formulas(self) -> Mapping[str, Formula]:
        angles = {BY_MULTIPLYING: BY_MULTIPLYING} | {way: f"{way}, not by {BY_MULTIPLYING}" for way in BY_POWERS}
        fusings: dict[str, tuple[int, int] | None] = {"nothing": None}
        for sides in product((0, 1), (0, 1)):
            fusings[f"{('a * cos', 'b * sin')[sides[0]]} and {('a * sin', 'b * cos')[sides[1]]} (FMA)"] = sides
        return {
            f"gets each angle by {angles[way]}, and fuses {what}": partial(_in_float32, way=way, fused=fusings[what])
            for what, way in product(fusings, angles)
        }
