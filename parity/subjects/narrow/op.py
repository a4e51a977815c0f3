"""The op of a kernel with narrow floats."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar

import numpy as np

from parity.arrays import bits
from parity.formats import F32, Format
from parity.inputs.noise import Noise
from parity.numeric.precision import NARROW_FLOATS
from parity.ops.base import (
    Arithmetic,
    Case,
    CaseMaker,
    CSignature,
    Diagnosis,
    Diagnostics,
    Experiments,
    InLlama,
    Lab,
    Number,
    Op,
    OpPart,
    Sizes,
    fitting,
)
from parity.subjects.narrow.arithmetic import NarrowArithmetic
from parity.subjects.narrow.causes import EXPERIMENTS
from parity.subjects.narrow.kernel_types import KernelTypes
from parity.subjects.narrow.values import stored
from parity.words import listed

Types = tuple[tuple[str, Format], ...]  # by role


class Narrowed(Op):
    """A mixin that rounds an op's inputs and outputs to a kernel's types, in its cases and in every experiment."""

    declared: ClassVar[type[Op]]
    kernel_types: ClassVar[KernelTypes]

    @property
    def wide(self) -> Op:
        return self.declared(self.format, self.second_format)

    @property
    def comparison(self) -> str:
        roundings = []
        if inputs := self.kernel_types.inputs:
            roundings.append(f"{listed(inputs)} rounded to {listed(sorted(set(map(str, inputs.values()))))}")
        if narrow_outputs := [fmt.name for fmt in NARROW_FLOATS if fmt in self.kernel_types.outputs]:
            roundings.append(f"its output rounded to {listed(narrow_outputs)}")
        return f"the bits compared are those of llama.cpp's op, with {listed(roundings)}"

    def rounded(self, case: Case) -> Case:
        """The case with its narrow inputs rounded, or the same object if that changes nothing."""
        changes = {}
        for operand in self.operands:
            if operand.role not in self.kernel_types.inputs or operand.role not in case:
                continue
            given, fmt, own = case[operand.role], self.kernel_types.inputs[operand.role], self.format_of(operand)
            values = stored(stored(given, fmt, own), own, fmt).view(given.dtype)
            if not np.array_equal(bits(values), bits(given)):
                changes[operand.role] = values
        return case.having(**changes) if changes else case

    def for_reference(self, case: Case) -> Case:
        rounded = self.rounded(case)
        return replace(rounded, op=self.wide, fixed=case.fixed and rounded is case)

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        if self.out_dtype != np.float32:
            return self.wide.arithmetic(self.for_reference(case), x_format)
        return NarrowArithmetic(self.kernel_types, self.for_reference(case), x_format)


class _NarrowCases(CaseMaker):
    op: Narrowed

    def cases(self, noise: Noise) -> Iterator[Case]:
        for case in super().cases(noise):
            rounded, suffix = self.op.rounded(case), "-".join(fmt.name.lower() for fmt in self.op.kernel_types.narrow)
            yield case if rounded is case else replace(rounded, name=f"{case.name}-in-{suffix}")  # no dump has it

    def random(self, noise: Noise, sizes: Mapping[str, int]) -> Case:
        return self.op.rounded(super().random(noise, sizes))

    def pool(self, noise: Noise, sizes: Sizes, optional: Collection[str], given: Mapping[str, Number]) -> Case:
        return self.op.rounded(super().pool(noise, sizes, optional, given))


class _NarrowDiagnostics(Diagnostics):
    op: Narrowed

    def explain_sound(self, lab: Any) -> Diagnosis | None:
        if self.op.out_dtype != np.float32:
            return super().explain_sound(lab)
        if lab.finding.cause:
            return None
        # A rounded output has too few bits to tell one float32 order from another.
        last = ", and one rounding of its output," if self.op.kernel_types.rounds_output else ""
        detail = f"is within float32 rounding{last} of the exact result"
        return Diagnosis("other-order", detail, "follow llama.cpp's steps in float32, or pass --accept rounding")

    def amend(self, lab: Any, found: Diagnosis) -> Diagnosis:
        return found


class _NarrowInLlama(InLlama):
    op: Narrowed

    @property
    def why_untimed(self) -> str:
        return f"llama.cpp has no such op on {self.op.kernel_types.names} to time beside it"


def _experiments_for_rounded_output(op: Op) -> Experiments:
    diagnostics = Diagnostics.of(op)
    experiments: dict[str, Callable[[Any], Diagnosis | None]] = dict(EXPERIMENTS)
    # An op with a lab of its own reads the values themselves, where the others ask the arithmetic.
    if diagnostics.lab is Lab:
        inexact = (fitting.constant_factor, fitting.wrong_formula, *EXPERIMENTS.values())
        for name, experiment in diagnostics.experiments.items():
            if experiment not in inexact:
                experiments.setdefault(name, experiment)
    return experiments


@cache
def _narrowed_op(op: Op, inputs: Types, outputs: tuple[Format, ...]) -> Op:
    members = {"declared": type(op), "kernel_types": KernelTypes(dict(inputs), outputs)}
    narrow_class: type[Op] = type(f"Narrow{type(op).__name__}", (Narrowed, type(op)), members)

    def declare(part: type[OpPart], **members: object) -> None:
        """Puts the part before the op's own part of that kind."""
        type(part.__name__, (part, type(part.of(op))), members, of=narrow_class)

    declare(_NarrowCases)
    declare(_NarrowInLlama)
    if NARROW_FLOATS.keys() & outputs:
        declare(
            _NarrowDiagnostics, experiments=_experiments_for_rounded_output(op), overrun_experiments={}, read_backs={}
        )
    else:
        declare(_NarrowDiagnostics)
    return narrow_class(op.format, op.second_format)


def narrowed(op: Op, types: Mapping[str, Format], holders: Sequence[str]) -> Op:
    """The op with these types by role, or `op` itself if none of them rounds a value. `holders` are the buffers of its
    results."""
    meant = {role: fmt for form, fmt in types.items() for role in CSignature.of(op).forms.get(form, ())} | dict(types)
    floats = (operand for operand in op.operands if op.format_of(operand) in (F32, *NARROW_FLOATS))
    inputs = tuple(
        (operand.role, meant[operand.role])
        for operand in floats
        if meant.get(operand.role) in NARROW_FLOATS.keys() - {operand.format}
    )
    outputs = tuple(types.get(role, F32) for role in holders)
    if not (inputs or NARROW_FLOATS.keys() & outputs):
        return op
    return _narrowed_op(op, inputs, outputs)


def output_type(op: Op) -> Format | None:
    """The narrow type that all the op's results have. None if they have none, or differ."""
    if not (isinstance(op, Narrowed) and op.kernel_types.rounds_output):
        return None
    first, *others = op.kernel_types.outputs
    return first if all(fmt == first for fmt in others) else None


def wide(op: Op) -> Op:
    """The op as llama.cpp has it, without a kernel's narrow types."""
    return op.wide if isinstance(op, Narrowed) else op
