"""Rope for images and video: a token has four positions, and each turns its own section of a head's pairs."""

import struct
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from parity.arrays import Array
from parity.formats import I32
from parity.inputs.noise import Noise
from parity.ops.base import Case, Graph, Number, Rewrite, TracedNode, misreadings
from parity.ops.base.roles import Operand, Setting
from parity.ops.rope.pairs import INTERLEAVED, NEOX, SECTION_NAMES, SECTIONS, VISION, pair_count, pair_positions
from parity.ops.rope.plain import Rope
from parity.ops.rope.rotation import (
    ANGLE_SETTINGS,
    DIMS,
    FACTORS,
    OFFSET,
    POOL_POSITIONS,
    YARNS,
    Rotation,
    RotationCases,
    RotationFaults,
    RotationInLlama,
    RotationSignature,
    cases_of_node,
    rope_graph,
)

MODES = {"sections": SECTIONS, "interleaved": INTERLEAVED, "vision": VISION}
MODE_MEANINGS: dict[Number, str] = {
    SECTIONS: "takes the sections one after another (mode sections)",
    INTERLEAVED: "lets the sections take turns (mode interleaved)",
}
THE_REST = -1  # as a section's length: the pairs that the others leave
SECTIONS_PARAMETERS = range(11, 15)


def _lengths(settings: Mapping[str, Number]) -> list[int]:
    return [int(settings[name]) for name in SECTION_NAMES]


class MultiSectionRope(Rotation):
    name = "mrope"
    operands = (
        Operand("x", ("tokens", "heads", "k")),
        Operand("positions", ("coordinates", "tokens"), I32),
        FACTORS,
        Operand("sections", ("lengths",), I32, optional=True),
        Operand("sections_thw", ("lengths",), I32, optional=True),
    )
    settings: ClassVar = {
        "dims": DIMS,
        "mode": Setting(SECTIONS, tuple(MODE_MEANINGS), (INTERLEAVED, VISION), MODES, MODE_MEANINGS),
        **ANGLE_SETTINGS,
        "offset": OFFSET,
        "section_t": Setting(THE_REST, signed=True),
        **{name: Setting(0) for name in SECTION_NAMES[1:]},
    }

    def resolve(self, given: Mapping[str, Number], k: int) -> dict[str, Number]:
        if given.get("mode") == VISION:  # by default, half of the pairs for a patch's row and half for its column
            given = {"section_h": k // 4, **given, "dims": k // 2, "offset": 0}
        settings = super().resolve(given, k)
        if settings["section_t"] == THE_REST:
            settings["section_t"] = pair_count(settings) - sum(_lengths(settings)[1:])
        return settings

    def is_valid(self, case: Case) -> bool:
        lengths = _lengths(case.settings)
        fit = min(lengths) >= 0 and lengths[0] > 0 and sum(lengths) <= case.k and case.settings["dims"] % 2 == 0
        # What llama.cpp does after an empty section of the vision mode is no rule to hold a kernel to.
        has_gap = case.settings["mode"] == VISION and 0 in np.trim_zeros(np.array(lengths), "b")
        return super().is_valid(case) and fit and not has_gap


class MultiSectionRopeSignature(RotationSignature, of=MultiSectionRope):
    # A kernel that is told the later sections may take the first to be what they leave.
    forms: ClassVar = {"sections": SECTION_NAMES, "sections_thw": SECTION_NAMES[:3], "section_h": ("section_t",)}

    def conflict(self, said: Collection[str]) -> str | None:
        if "tokens" not in said:
            return "args must have 'tokens', which is the length of each row of 'positions'."
        return super().conflict(said)

    def role_refusal(self, case: Case, roles: Collection[str]) -> str | None:
        """Sections that repeat or overshoot are ggml's own, as is the array of four."""
        is_the_rest = sum(_lengths(case.settings)) == pair_count(case.settings)
        return None if is_the_rest or "sections" in roles else "takes only sections that add up to the pairs"

    def in_forms(self, case: Case, roles: Collection[str]) -> Mapping[str, Array | Number]:
        lengths = np.array(_lengths(case.settings), np.int32)
        return {"sections": lengths, "sections_thw": lengths[:3]}

    def equivalent(self, case: Case) -> Case | None:
        """A token of text has one position for all of its sections."""
        positions = pair_positions(case)
        if case.settings["mode"] == VISION or (positions != positions[:, :1]).any():
            return None
        return replace(case.having(positions=positions[:, 0].copy()), op=Rope(), given={**case.given, "mode": NEOX})


class MultiSectionRopeCases(RotationCases, of=MultiSectionRope):
    model_shapes = ((1, 28, 128), (512, 32, 128), (33, 16, 256), (1024, 16, 80))

    def cases(self, noise: Noise) -> Iterator[Case]:
        def case(name: str, mode: str, shape: tuple[int, int, int], *lengths: int, **given: Number) -> Case:
            given |= {"mode": MODES[mode], **dict(zip(SECTION_NAMES, lengths, strict=False))}
            positions = noise.integers(1, 250, 4, shape[0]) * np.array([[8], [1], [2], [3]], np.int32)
            return self.op.case(f"{mode}-{name}", given, x=noise.floats(*shape), positions=positions)

        for mode in ("sections", "interleaved"):
            for base in (10000, 1000000, 5000000):
                yield case(f"real-base-{base}", mode, (1, 1, 128), 16, 24, 24, freq_base=base)
                yield case(f"long-first-base-{base}", mode, (1, 1, 128), 24, 20, 20, freq_base=base)
            yield case("quarter", mode, (1, 1, 256), 11, 11, 10, dims=64, freq_base=1e7)
            yield case("one-section", mode, (2, 1, 16))
            yield replace(case("odd-pairs", mode, (3, 2, 22), 4, 4, 3), probed=True)
            yield replace(case("four", mode, (2, 2, 26), 4, 2, 3, 1, dims=20), probed=True)
            yield case("offset", mode, (2, 1, 26), 2, 2, 2, dims=12, offset=8)
            yield case("yarn", mode, (2, 1, 64), 8, 12, 12, **YARNS["by-4"])
            scaled = case("factors", mode, (2, 1, 16), 3, 3, 2, freq_scale=0.3, attn_factor=1.1)
            yield scaled.having(factors=2 + noise.floats(8))
        yield case("real", "vision", (2, 1, 80))
        yield replace(case("odd-sections", "vision", (3, 2, 20)), probed=True)
        yield case("four", "vision", (2, 1, 32), 5, 4, 4, 3)
        yield case("past-the-head", "vision", (2, 1, 32), 8, 8, 8, 8)  # as llama.cpp's encoders give them

    def random(self, noise: Noise, sizes: Mapping[str, int]) -> Case:
        x = noise.floats(sizes["tokens"], sizes["heads"], sizes["k"])
        return self.op.case("random", x=x, positions=noise.integers(0, 500, 4, len(x)))

    def tried_settings(self, k: int) -> dict[str, Sequence[Number]]:
        halves = (0, 0, 0, k // 4 * 2)
        lengths = {"section_h": (k // 10, k // 8), "section_w": (k // 10, k // 16), "section_e": (0, 0, k // 48)}
        return super().tried_settings(k) | {"dims": halves, "offset": halves} | lengths

    def pool_positions(self, given: Mapping[str, Number]) -> Array:
        return np.stack([np.roll(POOL_POSITIONS, 3 * coordinate) for coordinate in range(4)])


class MultiSectionRopeInLlama(RotationInLlama, of=MultiSectionRope):
    nodes = ("ROPE", "ROPE_BACK")

    def cpu_only(self, case: Case) -> str | None:
        first, second, *later = _lengths(case.settings)
        if case.settings["mode"] == VISION and any(later) and first + second < pair_count(case.settings):
            return "llama.cpp's GPU kernels read two sections in the vision mode, and its models reach no third"
        return None

    def ggml_graph(self, case: Case) -> Graph:
        positions = Graph("ggml_reshape_1d", "positions", case["positions"].size)
        lengths = struct.pack("4i", *_lengths(case.settings))
        return rope_graph(case, "ggml_rope_multi", "x", positions, "factors", case.settings["dims"], lengths)

    def of_node(self, node: TracedNode) -> list[Case]:
        node.refuse(node.int_param(2) not in MODES.values(), f"in mode {node.int_param(2)}")
        lengths = dict(zip(SECTION_NAMES, map(node.int_param, SECTIONS_PARAMETERS), strict=True))
        positions = node.numbers(1, I32).reshape(4, -1)
        return list(cases_of_node(self.op, node, -positions if node.op == "ROPE_BACK" else positions, **lengths))


class MultiSectionRopeFaults(RotationFaults, of=MultiSectionRope):
    def own_faults(self, case: Case) -> Iterator[Rewrite]:
        def reordered(order: list[int], case: Case) -> Case:
            return case.having(positions=case["positions"][order])

        def by_token(case: Case) -> Case:
            return case.having(positions=case["positions"].reshape(-1, 4).T)

        orders = {
            "takes the first position in place of the fourth, which llama.cpp gives to the pairs that the other "
            "three leave": [0, 1, 2, 0],
            "turns every section by the first position": [0, 0, 0, 0],
            "takes the second position for the third, and the reverse": [0, 2, 1, 3],
        }
        yield from super().own_faults(case)
        yield from misreadings({detail: partial(reordered, order) for detail, order in orders.items()})
        yield from misreadings({"reads positions as [tokens, 4], not [4, tokens]": by_token})
