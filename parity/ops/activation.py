"""What the ops share that map each float by itself along a curve. A GLU op then multiplies the result by a factor."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import numpy as np

from parity.arrays import Array, Doubles, Floats
from parity.formats import Format
from parity.inputs.noise import Noise
from parity.inputs.real import real_activations
from parity.numeric.bounded import Bounded
from parity.ops.base import (
    Case,
    CaseMaker,
    CSignature,
    Estimate,
    InLlama,
    KnownFaults,
    Number,
    Op,
    Rewrite,
    Sizes,
    TracedNode,
    sound_formulas,
    wrong_formulas,
)
from parity.ops.base.floats import COARSE_EXP, EDGES, LENGTHS, NOT_FINITE
from parity.ops.base.soundness import CheapMethod

Numbers = Mapping[str, float]  # an op's constants and a case's settings, by name
Curve = Callable[[Array], Array]
HALF_OF_128 = 0x5800  # as bits
BY_A_COARSE_EXP = CheapMethod("coarse-exp", COARSE_EXP)
FUNCTION_PARAMETER = 0  # the op_param of a UNARY or GLU node that selects its function, after which the node is named


@dataclass(frozen=True)
class CurveDomain:
    """The values of x on which a curve is checked."""

    spread: float = 1  # the size of ordinary values
    sweep: tuple[int, int] = (16, 16)  # how far from 0 an even sweep goes, and its steps to a unit
    extremes: Floats = field(default_factory=lambda: EDGES[:-4])
    in_domain: Callable[[Floats], Floats] = np.asarray  # moves values to where the curve is defined
    fixed_settings: tuple[Mapping[str, Number], ...] = ({},)  # the fixed cases are repeated under each


@dataclass(frozen=True)
class CurveMistakes:
    """What kernels compute in place of a curve. The keys are the details that a diagnosis gives."""

    title: str = ""  # if set, a kernel of another op is told when it computes this one
    wrong_curves: Mapping[str, Curve] = field(default_factory=dict)  # in float64
    sound_curves: Mapping[str, Curve] = field(default_factory=dict)  # in float32, to the bit
    tame: float | None = None  # up to this size of x, no way to write the curve overflows
    against_overflow: str | None = None  # the fix for a kernel that overflows


class Activation(Op):
    """An op that is one `curve`. Its domain and mistakes are plain data, so that a GLU op inherits its gate's."""

    domain: ClassVar[CurveDomain] = CurveDomain()
    mistakes: ClassVar[CurveMistakes] = CurveMistakes()
    cheap_method: ClassVar[CheapMethod | None] = None
    constants: ClassVar[Numbers] = {}  # those that an author can mistype, by what a diagnosis calls them

    def curve(self, x: Bounded, numbers: Numbers) -> Bounded:
        """The formula of the op's node."""
        raise NotImplementedError

    def applied(self, case: Case, curve: Bounded) -> Bounded:
        return curve

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Estimate:
        return with_constants(self, case, {})


def factor_of(case: Case) -> Doubles:
    """What the op multiplies its curve by: the up values of a GLU, and otherwise 1."""
    assert isinstance(case.op, Activation)
    return case.op.applied(case, Bounded.exact(1.0)).value


class ActivationSignature(CSignature, of=Activation):
    along_k = "apart"


class ActivationCases(CaseMaker, of=Activation):
    op: Activation

    def __init__(self, op: Activation) -> None:
        super().__init__(op)
        self.spread = op.domain.spread

    def beside(self, x: Floats, noise: Noise) -> dict[str, Floats]:
        """A fixed case's other operands."""
        return {}

    def cases(self, noise: Noise) -> Iterator[Case]:
        def case(name: str, given: Mapping[str, Number], x: Floats) -> Case:
            name += "".join(f"-{setting}-{value:g}" for setting, value in given.items())
            return self.op.case(name, given, x=x, **self.beside(x, noise))

        reach, steps = self.op.domain.sweep
        marks = np.arange(-reach * steps, reach * steps, dtype=np.float32)
        for given in self.op.domain.fixed_settings:
            yield case("real", given, self.op.domain.in_domain(real_activations(1, 576)))
            yield case("sweep", given, self.op.domain.in_domain((marks + noise.floats(1, len(marks))) / steps))
            for k in LENGTHS:
                x = self.op.domain.in_domain(noise.floats(3, k) * self.spread)
                yield replace(case(f"length-{k}", given, x), probed=k > 3)
            yield case("extremes", given, self.op.domain.in_domain(self.op.domain.extremes[None]))
            yield replace(case("not-finite", given, np.resize(EDGES[-4:], (1, 16))), advisory=NOT_FINITE)

    def random(self, noise: Noise, sizes: Sizes) -> Case:
        case = super().random(noise, sizes)
        return case.having(x=self.op.domain.in_domain(case.x))

    def pool(self, noise: Noise, sizes: Sizes, optional: Collection[str], given: Mapping[str, Number]) -> Case:
        case = super().pool(noise, sizes, optional, given)
        return case.having(x=self.op.domain.in_domain(case.x))

    def sweeps(self, noise: Noise) -> Iterator[Case]:
        """Every half below 128, which meets each entry of a table and each piece of a polynomial."""
        sizes = np.arange(HALF_OF_128, dtype=np.uint16).view(np.float16).astype(np.float32)
        x = self.op.domain.in_domain(np.concatenate([sizes, -sizes]).reshape(-1, 512))
        yield self.op.case("halves", x=x, **self.beside(x, noise))


class ActivationInLlama(InLlama, of=Activation):
    has_vector_exp: ClassVar[bool] = True  # otherwise llama.cpp calls libm's expf for every element
    is_unary_node: ClassVar[bool] = True  # ggml has it as a function of GGML_OP_UNARY, and not as an op of its own

    def of_node(self, node: TracedNode) -> list[Case]:
        if self.is_unary_node:
            node.ignore(params=[FUNCTION_PARAMETER])
        return super().of_node(node)

    def libm_of(self, case: Case) -> tuple[str, ...]:
        return super().libm_of(case) if self.has_vector_exp else self.libm


class ActivationFaults(KnownFaults, of=Activation):
    op: Activation

    def own_faults(self, case: Case) -> Iterator[Rewrite]:
        op = self.op

        def in_float64(curve: Curve, case: Case) -> Array:
            return np.asarray(curve(case.doubles("x")) * factor_of(case))

        def in_float32(curve: Curve, case: Case) -> Array:
            return np.asarray(curve(case.x) * factor_of(case).astype(np.float32))

        def with_curve_of(other: Activation, case: Case) -> Estimate:
            return Estimate.of(
                op.applied(case, other.curve(Bounded.exact(case.x), other.constants)), other.cheap_method
            )

        wrong, sound = op.mistakes.wrong_curves, op.mistakes.sound_curves
        yield from wrong_formulas({detail: partial(in_float64, curve) for detail, curve in wrong.items()})
        yield from sound_formulas({detail: partial(in_float32, curve) for detail, curve in sound.items()})
        for other in Activation.__subclasses__():
            if other.mistakes.title and not isinstance(op, other):
                detail, fix = f"computes {other.mistakes.title}", "if it is meant to, list it in that op's section"
                yield Rewrite("other op", "wrong-formula", detail, partial(with_curve_of, other()), fix)


def with_constants(op: Activation, case: Case, other_constants: Numbers) -> Estimate:
    """The op's arithmetic, with other values for some of its constants."""
    numbers = {**op.constants, **case.settings, **other_constants}
    return Estimate.of(op.applied(case, op.curve(Bounded.exact(case.x), numbers)), op.cheap_method)
