"""What the ops share that map each float by itself along a curve. A GLU op then multiplies the result by a factor."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from parity.arrays import Array, Doubles, Floats
from parity.formats import Format
from parity.inputs.noise import Noise
from parity.inputs.real import real_activations
from parity.ops import curve_faults
from parity.ops.base import Case, Diagnosis, Estimate, Experiments, Formula, Lab, Number, Op, Sizes, TracedNode
from parity.ops.base.causes import ACCEPT
from parity.ops.base.floats import EDGES, LENGTHS, NOT_FINITE
from parity.ops.base.node_faults import NodeFault, in_each_case

Numbers = Mapping[str, float]  # an op's constants and a case's settings, by name
Curve = Callable[[Array], Array]
HALF_OF_128 = 0x5800  # as bits
FUNCTION_PARAMETER = 0  # the op_param of a UNARY or GLU node that selects its function, after which the node is named


class Activation(Op):
    along_k = "apart"
    title: ClassVar[str] = ""  # if set, a kernel of another op is told when it computes this one
    constants: ClassVar[Numbers] = {}  # those that an author can mistype, by what a diagnosis calls them
    wrong_curves: ClassVar[Mapping[str, Curve]] = {}  # in float64
    sound_curves: ClassVar[Mapping[str, Curve]] = {}  # in float32, to the bit
    tame: ClassVar[float | None] = None  # up to this size of x, no way to write it overflows
    against_overflow: ClassVar[str | None] = None
    is_unary_node: ClassVar[bool] = True  # ggml has it as a function of GGML_OP_UNARY, and not as an op of its own

    # Its fixed cases
    sweep: ClassVar[tuple[int, int]] = (16, 16)  # how far from 0, and the steps to a unit
    extremes: ClassVar[Floats] = EDGES[:-4]
    fixed_settings: ClassVar[tuple[Mapping[str, Number], ...]] = ({},)

    experiments: ClassVar[Experiments] = curve_faults.EXPERIMENTS

    def curve(self, x: Doubles, numbers: Numbers) -> Estimate:
        raise NotImplementedError

    def factor(self, case: Case) -> Doubles:
        return np.ones(())

    def applied(self, case: Case, curve: Estimate) -> Estimate:
        return curve

    def estimate(self, case: Case, other_constants: Numbers | None = None) -> Estimate:
        numbers = {**self.constants, **case.settings, **(other_constants or {})}
        return self.applied(case, self.curve(case.doubles("x"), numbers))

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Estimate:
        return self.estimate(case)

    def look_alikes(self) -> Iterator[tuple[str, Callable[[Case], Estimate]]]:
        """The other ops that have a title, with this one's factor."""

        def estimate(other: Activation, case: Case) -> Estimate:
            return self.applied(case, other.curve(case.doubles("x"), other.constants))

        others = (kind for kind in Activation.__subclasses__() if kind.title and not isinstance(self, kind))
        return ((kind.title, partial(estimate, kind())) for kind in others)

    @classmethod
    def of_node(cls, node: TracedNode) -> list[Case]:
        if cls.is_unary_node:
            node.ignore(params=[FUNCTION_PARAMETER])
        return super().of_node(node)

    def node_faults(self, cases: Sequence[Case], shape: Sequence[int]) -> Iterator[NodeFault]:
        def exact(estimate: Callable[[Case], Estimate], case: Case) -> Array:
            return estimate(case).exact

        yield from super().node_faults(cases, shape)
        for title, estimate in self.look_alikes():
            yield in_each_case("wrong-formula", f"computes {title}", partial(exact, estimate))

    def in_domain(self, x: Floats) -> Floats:
        return x

    def beside(self, x: Floats, noise: Noise) -> dict[str, Floats]:
        """A fixed case's other operands."""
        return {}

    def cases(self, noise: Noise) -> Iterator[Case]:
        def case(name: str, given: Mapping[str, Number], x: Floats) -> Case:
            name += "".join(f"-{setting}-{value:g}" for setting, value in given.items())
            return self.case(name, given, x=x, **self.beside(x, noise))

        reach, steps = self.sweep
        marks = np.arange(-reach * steps, reach * steps, dtype=np.float32)
        for given in self.fixed_settings:
            yield case("real", given, self.in_domain(real_activations(1, 576)))
            yield case("sweep", given, self.in_domain((marks + noise.floats(1, len(marks))) / steps))
            for k in LENGTHS:
                x = self.in_domain(noise.floats(3, k) * self.spread)
                yield replace(case(f"length-{k}", given, x), probed=k > 3)
            yield case("extremes", given, self.in_domain(self.extremes[None]))
            yield replace(case("not-finite", given, np.resize(EDGES[-4:], (1, 16))), advisory=NOT_FINITE)

    def random(self, noise: Noise, sizes: Sizes) -> Case:
        case = super().random(noise, sizes)
        return case.having(x=self.in_domain(case.x))

    def pool(self, noise: Noise, sizes: Sizes, optional: Collection[str], given: Mapping[str, Number]) -> Case:
        case = super().pool(noise, sizes, optional, given)
        return case.having(x=self.in_domain(case.x))

    def sweeps(self, noise: Noise) -> Iterator[Case]:
        """Every half below 128, which meets each entry of a table and each piece of a polynomial."""
        sizes = np.arange(HALF_OF_128, dtype=np.uint16).view(np.float16).astype(np.float32)
        x = self.in_domain(np.concatenate([sizes, -sizes]).reshape(-1, 512))
        yield self.case("halves", x=x, **self.beside(x, noise))

    def slips(self) -> Mapping[str, Formula]:
        def slip(curve: Curve, case: Case) -> Array:
            return np.asarray(curve(case.doubles("x")) * self.factor(case))

        return {detail: partial(slip, curve) for detail, curve in self.wrong_curves.items()}

    def formulas(self) -> Mapping[str, Formula]:
        def formula(curve: Curve, case: Case) -> Array:
            return np.asarray(curve(case.x) * self.factor(case).astype(np.float32))

        return {detail: partial(formula, curve) for detail, curve in self.sound_curves.items()}

    def explain_sound(self, lab: Lab) -> Diagnosis | None:
        return curve_faults.harmless_slip(lab) or super().explain_sound(lab)

    def amend(self, lab: Lab, found: Diagnosis) -> Diagnosis:
        if found.cause != "signed-zero":
            return found
        return replace(
            found, fix="0 times a negative number is -0, and 0 - 0 is +0: select as llama.cpp does, " + ACCEPT
        )


class ByLibm(Op):
    """llama.cpp has no vector code for it, and calls libm for every element."""

    def libm_of(self, case: Case) -> tuple[str, ...]:
        return self.libm
