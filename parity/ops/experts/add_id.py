"""out[token, slot] = x[token, slot] + bias[ids[token, slot]]"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from parity.formats import Format
from parity.inputs.noise import Noise
from parity.inputs.real import real_activations
from parity.ops.base import (
    Arithmetic,
    Case,
    CaseMaker,
    Estimate,
    Extremes,
    HardInput,
    InLlama,
    Number,
    Op,
    Operand,
    Pool,
    Sizes,
    TracedNode,
)
from parity.ops.base.floats import EDGES, LENGTHS, with_hazards
from parity.ops.base.pool import pick_lines
from parity.ops.experts import routing
from parity.ops.experts.routing import POOL_EXPERTS

X_LINES = 7


class AddId(Op):
    name = "add_id"
    axes = ("tokens", "used")
    operands = (Operand("x", (*axes, "k")), Operand("bias", ("experts", "k")), routing.IDS)
    out = Operand("out", (*axes, "k"))
    sizes: ClassVar = {"experts": routing.EXPERTS}

    def is_valid(self, case: Case) -> bool:
        return bool(case["ids"].min() >= 0) and super().is_valid(case)

    def work(self, sizes: Sizes) -> int:
        return max(sizes["tokens"] * sizes["used"], sizes["experts"]) * sizes["k"]

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        return Estimate(case.x + case["bias"][case["ids"]])


class AddIdCases(CaseMaker, of=AddId):
    largest: ClassVar = {"experts": 1024, "used": 16, "tokens": 4096, "k": 16_384}
    pool_lines: ClassVar = {"experts": POOL_EXPERTS, "tokens": X_LINES * POOL_EXPERTS, "used": 2}
    model_shapes = ((32, 4, 1, 2880), (128, 4, 512, 2880), (512, 8, 67, 2048))  # the first two are gpt-oss's

    def cases(self, noise: Noise) -> Iterator[Case]:
        real, bias = real_activations(4, 160).reshape(2, 2, -1), noise.floats(8, 160)
        yield self.op.case("real", x=real, bias=bias, ids=routing.even_ids(noise, 2, 2, 8))
        for k in LENGTHS:
            x, bias, ids = noise.floats(5, 4, k), noise.floats(8, k), routing.uneven_ids(noise, 5, 4, 8)
            yield replace(self.op.case(f"length-{k}", x=x, bias=bias, ids=ids), probed=k > 3)
        twice = np.array([[1, 1], [2, 0], [2, 2]], np.int32)
        yield self.op.case("repeated", x=noise.floats(3, 2, 16), bias=noise.floats(3, 16), ids=twice)
        x, bias = np.meshgrid(EDGES, EDGES)
        yield self.op.case("edges", x=x[:, None], bias=bias, ids=np.arange(len(bias), dtype=np.int32)[:, None])

    def random(self, noise: Noise, sizes: Sizes) -> Case:
        tokens, used, experts, k = sizes["tokens"], sizes["used"], sizes["experts"], sizes["k"]
        ids = routing.even_ids(noise, tokens, used, experts)
        return self.op.case("random", x=noise.floats(*ids.shape, k), bias=noise.floats(experts, k), ids=ids)

    def fitted(self, sizes: Sizes) -> Sizes:
        return {**sizes, "experts": max(sizes["experts"], sizes["used"])}

    @property
    def cut_axes(self) -> tuple[str, ...]:
        return "experts", *self.op.axes

    def pool(self, noise: Noise, sizes: Sizes, optional: Collection[str], given: Mapping[str, Number]) -> Case:
        x, ids = with_hazards(noise.floats(X_LINES, sizes["k"]), noise, 1), routing.pool_ids(X_LINES, sizes)
        bias = noise.floats(routing.pool_experts(sizes), sizes["k"])
        return self.op.case(
            "", x=x.repeat(POOL_EXPERTS, axis=0)[:, None].repeat(ids.shape[1], axis=1), bias=bias, ids=ids
        )

    def enlarge(self, small: Case, sizes: Mapping[str, int], turn: int) -> Pool:
        ids, lines = routing.generated_ids(sizes, turn), routing.lines_by_slot(X_LINES, sizes["used"])
        picks = {
            "tokens": pick_lines(sizes["tokens"], X_LINES, turn),
            "used": np.arange(sizes["used"]) % lines.shape[1],
            "experts": np.arange(sizes["experts"]) % POOL_EXPERTS,
        }
        large = replace(small.having(x=small.x[::POOL_EXPERTS, 0][lines], ids=ids), picks=picks)
        return routing.RoutedPool(small, large, routing.pool_lines(lines[picks["tokens"]][:, picks["used"]], ids))


class AddIdExtremes(Extremes, of=AddId):
    def hard_inputs(self) -> Sequence[HardInput]:
        return [routing.CROWDED]


class AddIdInLlama(InLlama, of=AddId):
    nodes = ("ADD_ID",)

    def of_node(self, node: TracedNode) -> list[Case]:
        bias, ids = node.numbers(1)[0, 0], routing.ids_of(node)
        return [self.op.case("", x=x, bias=bias, ids=ids) for x in node.numbers(0)]
