"""Rope on x [tokens, heads, k], with one position for each token."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import ClassVar

import numpy as np

from parity.arrays import Array, Floats
from parity.formats import I32
from parity.inputs.noise import Noise
from parity.inputs.real import real_activations
from parity.ops.base import Case, Graph, Number, Pool, TracedNode, written_out
from parity.ops.base.roles import Operand, Setting
from parity.ops.rope.pairs import NEOX, NORMAL
from parity.ops.rope.rotation import (
    ANGLE_SETTINGS,
    DIMS,
    FACTORS,
    OFFSET,
    YARNS,
    Rotation,
    RotationCases,
    RotationInLlama,
    cases_of_node,
    rope_graph,
)
from parity.ops.rope.tables import BY_POSITION, BY_TOKEN

ROPE_MODES = {"normal": NORMAL, "neox": NEOX}
MODE_MEANINGS: dict[Number, str] = {
    NORMAL: "rotates neighbouring elements (mode normal)",
    NEOX: "pairs element i with i + dims / 2 (mode neox)",
}


def _consecutive(given: Mapping[str, Number]) -> bool:
    """Whether a generated case with these settings has consecutive positions. In a table, any rotations can be put in
    rows that follow each other, which saves working out each token's own."""
    return "n_past" in given and "table_rows" not in given


class Rope(Rotation):
    name = "rope"
    operands: ClassVar[tuple[Operand, ...]] = (
        Operand("x", ("tokens", "heads", "k")),
        Operand("positions", ("tokens",), I32, by_value="position"),
        FACTORS,
        *BY_TOKEN,
        *BY_POSITION,
    )
    settings: ClassVar = {
        "dims": DIMS,
        "mode": Setting(NORMAL, usual=(NORMAL, NEOX), tried=(NEOX,), names=ROPE_MODES, meanings=MODE_MEANINGS),
        **ANGLE_SETTINGS,
        "offset": OFFSET,
        # These two only mark the cases that are made for such a kernel. Its values come from their positions.
        "n_past": Setting(0, tried=(45, 32_760, 1_040_000), on_request=True),
        "table_rows": Setting(0, tried=(1,), is_hint=True, on_request=True),
    }


class RopeCases(RotationCases, of=Rope):
    model_shapes: ClassVar[tuple[tuple[int, ...], ...]] = (
        (1, 32, 128), (512, 32, 128), (1, 64, 128), (129, 64, 128), (33, 8, 128), (17, 16, 256),
    )  # fmt: skip

    def _case(self, name: str, mode: str, x: Floats, positions: Sequence[int], **given: Number) -> Case:
        given["mode"] = ROPE_MODES[mode]
        return self.op.case(f"{mode}-{name}", given, x=x, positions=np.array(positions, np.int32))

    def cases(self, noise: Noise) -> Iterator[Case]:
        case = self._case
        for mode, base in product(ROPE_MODES, (10000, 100000, 500000, 1000000)):
            yield case(f"real-base-{base}", mode, real_activations(2, 128).reshape(2, 2, 64), [1, 45], freq_base=base)
        factors = np.clip(np.arange(32, dtype=np.float32) * np.float32(1.7) - 24, 1, 8)
        for mode in ROPE_MODES:
            yield case("one-pair", mode, noise.floats(4, 1, 2), [0, 1, 2, 3])
            yield replace(case("odd-pairs", mode, noise.floats(3, 3, 22), [9, 0, 300]), probed=True)
            yield case("far", mode, noise.floats(2, 1, 64), [8191, 131071])
            yield case("wide", mode, noise.floats(1, 2, 160), [17])
            yield replace(case("partial", mode, noise.floats(2, 2, 40), [3, 70], dims=20), probed=True)
            yield case("scaled", mode, noise.floats(2, 1, 64), [5, 1000], freq_scale=0.3, attn_factor=1.1)
            yield case("factors", mode, noise.floats(2, 1, 64), [2, 900], freq_base=500000).having(factors=factors)
        for mode in ROPE_MODES:
            for name, yarn in YARNS.items():
                yield case(f"yarn-{name}", mode, noise.floats(2, 1, 64), [700, 701], **yarn)
            yield case("yarn-untruncated", mode, noise.floats(2, 1, 64), [700, 701], **YARNS["by-32"], truncate=0)
            every = {"ext_factor": 0.5, "freq_scale": 0.3, "attn_factor": 0.8, "beta_fast": 8, "beta_slow": 2}
            mixed = case("yarn-mixed", mode, noise.floats(2, 1, 72), [3, 5000], dims=64, n_ctx_orig=512, **every)
            yield mixed.having(factors=factors)
            yield replace(case("offset", mode, noise.floats(2, 2, 26), [70, 71], dims=12, offset=8), probed=True)
            yield case("offset-last", mode, noise.floats(1, 1, 192), [9], dims=64, offset=128)
            for base in (10000, 100000, 500000, 1000000):
                x = noise.floats(2, 2, 16)
                yield case(f"past-base-{base}", mode, x, [45, 46], freq_base=base, n_past=45)
            x, scales = noise.floats(3, 2, 22), {"freq_scale": 0.3, "attn_factor": 1.1}
            yield replace(case("past-partial", mode, x, [7, 8, 9], dims=14, n_past=7), probed=True)
            scaled = case("past-scaled", mode, noise.floats(2, 1, 16), [900, 901], n_past=900, **scales)
            yield scaled.having(factors=factors[14:22])

    def random(self, noise: Noise, sizes: Mapping[str, int]) -> Case:
        x, first = noise.floats(sizes["tokens"], sizes["heads"], sizes["k"]), noise.integers(1, 500, 1)
        return self.op.case("random", x=x, positions=first + np.arange(len(x), dtype=np.int32))

    def pool_positions(self, given: Mapping[str, Number]) -> Array:
        scattered = super().pool_positions(given)
        return np.arange(len(scattered), dtype=np.int32) + int(given["n_past"]) if _consecutive(given) else scattered

    def enlarge(self, small: Case, sizes: Mapping[str, int], turn: int) -> Pool:
        pool = super().enlarge(small, sizes, turn)
        if not _consecutive(small.given):
            return pool
        # No two tokens have the same position, so only heads can be copies.
        heads = dict(pool.lines)
        whole = written_out(replace(small, picks={"tokens": heads.pop("tokens")}))
        return Pool.of(whole.having(positions=small["positions"][0] + np.arange(whole.tokens, dtype=np.int32)), heads)

    def sweeps(self, noise: Noise) -> Iterator[Case]:
        """A prompt's positions follow each other, which lets a kernel step from one angle to the next."""
        for first in (0, 30_000):
            case = self.random(noise, {"tokens": 600, "heads": 1, "kv_heads": 1, "k": 8})
            yield case.having(positions=np.arange(first, first + 600, dtype=np.int32))


class RopeInLlama(RotationInLlama, of=Rope):
    nodes: ClassVar[tuple[str, ...]] = ("ROPE",)

    def ggml_graph(self, case: Case) -> Graph:
        return rope_graph(case, "ggml_rope_ext", "x", "positions", "factors", case.settings["dims"])

    def of_node(self, node: TracedNode) -> list[Case]:
        node.refuse(node.int_param(2) not in ROPE_MODES.values(), f"in mode {node.int_param(2)}")
        return list(cases_of_node(self.op, node, node.numbers(1, I32).ravel()))
