"""x + y"""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np

from parity.formats import F16, F32, Format
from parity.inputs.noise import Noise
from parity.inputs.real import real_activations
from parity.ops.base import Arithmetic, Case, Estimate, Op, Operand, Spelling, TracedNode
from parity.ops.base.floats import EDGES, LENGTHS


class Elementwise(Op):
    """One IEEE 754 operation, which has one right answer."""

    operands = (Operand("x"), Operand("y"))
    function: ClassVar[np.ufunc]

    def cases(self, noise: Noise) -> Iterator[Case]:
        yield self.case("real", x=real_activations(1, 576), y=real_activations(2, 576)[1:])
        for k in LENGTHS:
            yield replace(self.case(f"length-{k}", x=noise.floats(3, k), y=noise.floats(3, k) * 3), probed=k > 3)
        x, y = np.meshgrid(EDGES, EDGES)
        yield self.case("edges", x=x, y=y)

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        return Estimate(self.function(case.x, case["y"]))

    @classmethod
    def of_node(cls, node: TracedNode) -> list[Case]:
        x = node.numbers(0)
        return [node.by_rows(cls(), x=x, y=node.repeated(node.numbers(1, F32, F16), x.shape))]

    def misreadings(self, case: Case) -> dict[str, Case]:
        return {"negates y": case.having(y=-case["y"])}


class Add(Elementwise):
    name = "add"
    function = np.add
    nodes = ("ADD",)
    spellings = (Spelling(name, "add", "x, y, out, k", precedence=8),)
