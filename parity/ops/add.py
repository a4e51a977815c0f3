"""x + y, x - y, x * y and x / y"""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np

from parity.arrays import Floats
from parity.formats import F16, F32, Format
from parity.inputs.noise import Noise
from parity.inputs.real import real_activations
from parity.numeric.bounded import Bounded
from parity.ops.base import (
    Arithmetic,
    Case,
    CaseMaker,
    CSignature,
    Estimate,
    InLlama,
    KnownFaults,
    Op,
    Operand,
    Rewrite,
    TracedNode,
    sound_formulas,
    wrong_formulas,
)
from parity.ops.base.floats import EDGES, LENGTHS, both_signs
from parity.ops.base.soundness import CheapMethod


class Elementwise(Op):
    """One IEEE 754 operation, which has one right answer."""

    operands = (Operand("x"), Operand("y"))
    function: ClassVar[np.ufunc]

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        return Estimate(self.function(case.x, case["y"]))


class ElementwiseSignature(CSignature, of=Elementwise):
    along_k = "apart"


class ElementwiseCases(CaseMaker, of=Elementwise):
    edges: ClassVar[Floats] = EDGES

    def cases(self, noise: Noise) -> Iterator[Case]:
        yield self.op.case("real", x=real_activations(1, 576), y=real_activations(2, 576)[1:])
        for k in LENGTHS:
            yield replace(self.op.case(f"length-{k}", x=noise.floats(3, k), y=noise.floats(3, k) * 3), probed=k > 3)
        x, y = np.meshgrid(self.edges, self.edges)
        yield self.op.case("edges", x=x, y=y)


class ElementwiseInLlama(InLlama, of=Elementwise):
    def of_node(self, node: TracedNode) -> list[Case]:
        x = node.numbers(0)
        return [node.by_rows(self.op, x=x, y=node.repeated(node.numbers(1, F32, F16), x.shape))]


class Add(Elementwise):
    name = "add"
    function = np.add


class AddInLlama(ElementwiseInLlama, of=Add):
    nodes = ("ADD",)


class Sub(Elementwise):
    name = "sub"
    function = np.subtract


class SubInLlama(ElementwiseInLlama, of=Sub):
    nodes = ("SUB",)


class Mul(Elementwise):
    name = "mul"
    function = np.multiply


class MulInLlama(ElementwiseInLlama, of=Mul):
    nodes = ("MUL",)


class Div(Elementwise):
    """Kernels often multiply by a reciprocal, so this one has more than one right answer."""

    name = "div"
    function = np.divide

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        estimated = "is close to the true quotient, but by an estimated or half-precision reciprocal"
        return Estimate.of(Bounded.exact(case.x) / Bounded.exact(case["y"]), CheapMethod("coarse-division", estimated))


class DivCases(ElementwiseCases, of=Div):
    edges = both_signs(2.0**-60, 2.0**-14, 1, 1 + 2.0**-23, 3, 2.0**60)  # their reciprocals and quotients are normal


class DivInLlama(ElementwiseInLlama, of=Div):
    nodes = ("DIV",)


class DivFaults(KnownFaults, of=Div):
    def own_faults(self, case: Case) -> Iterator[Rewrite]:
        yield from wrong_formulas({"multiplies by y": lambda case: case.doubles("x") * case["y"]})
        yield from sound_formulas(
            {"multiplies by 1 / y, where llama.cpp divides": lambda case: case.x * (1 / case["y"])}
        )
