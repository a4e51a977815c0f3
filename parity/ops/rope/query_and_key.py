"""Rope on the queries x [tokens, heads, k] and the keys y [tokens, kv_heads, k] in one call."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from parity.arrays import Array
from parity.inputs.noise import Noise
from parity.ops.base import Case, Diagnosis, Graph, Lab, Size, Sizes, marked_places, require, size_text
from parity.ops.base.roles import Operand
from parity.ops.rope.pairs import all_heads
from parity.ops.rope.plain import Rope, RopeCases, RopeInLlama
from parity.ops.rope.rotation import POOL_POSITIONS, RotationDiagnostics, rope_graph

QUERIES, KEYS = ("tokens", "heads", "k"), ("tokens", "kv_heads", "k")


def _keys_alone(lab: Lab) -> Diagnosis | None:
    """The queries are right, and each wrong key is as it was, or turned once for each query head that shares it."""
    case = lab.case
    require(marked_places(case, lab.bad)[0] == "y_out")
    queries, keys = case.split(lab.got)
    if (keys == case["y"])[case.split(lab.bad)[1]].all():
        return Diagnosis("operand", f"rotates x, but leaves y as it was, with {size_text(case)}")
    group = case.sizes["heads"] // case.sizes["kv_heads"]
    again = case.having(positions=case["positions"] * group)
    right_queries, _ = case.split(case.op.arithmetic(again).bounds[0].exact.astype(np.float32))
    if group > 1 and lab.explains(again, case.joined([right_queries, keys])) and queries.any():
        return Diagnosis("operand", "rotates each head of y once for each head of x that shares it")
    return None


class QueryAndKeyRope(Rope):
    name = "rope_qk"
    axes = ("tokens",)
    sizes: ClassVar = {"heads": Size(), "kv_heads": Size("heads")}
    operands = (
        Operand("x", QUERIES),
        Operand("y", KEYS),
        *Rope.operands[1:],
    )
    out = Operand("out", ("tokens", "columns"))
    pieces = (
        Operand("out", QUERIES, overwrites="x"),
        Operand("y_out", KEYS, overwrites="y"),
    )

    def is_valid(self, case: Case) -> bool:
        return super().is_valid(case) and case.sizes["heads"] % case.sizes["kv_heads"] == 0

    def work(self, sizes: Sizes) -> int:
        return sizes["tokens"] * (sizes["heads"] + sizes["kv_heads"]) * sizes["k"]


class QueryAndKeyRopeCases(RopeCases, of=QueryAndKeyRope):
    largest: ClassVar = {"tokens": 2048, "heads": 128, "kv_heads": 32, "k": 256}
    pool_lines: ClassVar = {"tokens": len(POOL_POSITIONS)}
    pool_axes = ("heads", "kv_heads", "k")
    model_shapes = ((1, 32, 8, 128), (65, 32, 8, 128), (1, 64, 8, 64), (17, 32, 32, 128), (9, 16, 1, 256))

    def cases(self, noise: Noise) -> Iterator[Case]:
        """Rope's, with as many heads of keys as of queries. The probed ones also come with grouped heads."""
        for case in super().cases(noise):
            tokens, _, k = case.x.shape
            # One head of each is enough for what the settings do, and keeps the dump small.
            x = case.x if case.probed else case.x[:, :1].copy()
            yield case.having(x=x, y=noise.floats(*x.shape))
            if case.probed:
                grouped = case.having(x=noise.floats(tokens, 4, k), y=noise.floats(tokens, 2, k))
                yield replace(grouped, name=f"{case.name}-grouped")

    def random(self, noise: Noise, sizes: Mapping[str, int]) -> Case:
        return super().random(noise, sizes).having(y=noise.floats(*(sizes[axis] for axis in KEYS)))

    @property
    def cost(self) -> int:
        return 256  # each count of heads has a pool of its own

    def fitted(self, sizes: Sizes) -> Sizes:
        return {**sizes, "heads": max(sizes["heads"] // sizes["kv_heads"], 1) * sizes["kv_heads"]}

    @property
    def cut_axes(self) -> tuple[str, ...]:
        return "tokens", "heads", "kv_heads"


class QueryAndKeyRopeInLlama(RopeInLlama, of=QueryAndKeyRope):
    nodes = ()

    def ggml_graph(self, case: Case) -> Graph:
        heads = Graph("ggml_concat", "x", "y", 1)
        return rope_graph(case, "ggml_rope_ext", heads, "positions", "factors", case.settings["dims"])

    def node_outputs(self, cases: Sequence[Case], values: Array) -> list[Array]:
        return [values.reshape(len(all_heads(cases[0])), -1)]


class QueryAndKeyRopeDiagnostics(RotationDiagnostics, of=QueryAndKeyRope):
    experiments: ClassVar = {"the keys alone": _keys_alone, **RotationDiagnostics.experiments}
