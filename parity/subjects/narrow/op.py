"""The op of a kernel with narrow floats."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar

import numpy as np

from parity.arrays import Array, bits
from parity.formats import F32, Format
from parity.inputs.noise import Noise
from parity.ops.base import Arithmetic, Case, Diagnosis, Lab, Number, Op, Sizes, fitting
from parity.subjects.narrow.arithmetic import NarrowArithmetic
from parity.subjects.narrow.causes import EXPERIMENTS
from parity.subjects.narrow.values import PRECISIONS, encoded, stored, widened
from parity.words import listed

Types = tuple[tuple[str, Format], ...]  # by role


class Narrowed(Op):
    """Mixed in before an op, so that its cases and experiments all meet the one arithmetic."""

    declared: ClassVar[type[Op]]
    inputs: ClassVar[Mapping[str, Format]]  # the narrow ones
    outputs: ClassVar[tuple[Format, ...]]  # of each result

    @property
    def wide(self) -> Op:
        return self.declared(self.format, self.second_format)

    @property
    def narrow_types(self) -> list[Format]:
        return [it for it in PRECISIONS if it in (*self.inputs.values(), *self.outputs)]

    @property
    def rounds_output(self) -> bool:
        return bool(PRECISIONS.keys() & self.outputs)

    @property
    def type_names(self) -> str:
        return listed(map(str, self.narrow_types))

    @property
    def comparison(self) -> str:
        ends = {f"its inputs rounded to {listed(sorted(set(map(str, self.inputs.values()))))}": bool(self.inputs)}
        narrow_outputs = [it.name for it in PRECISIONS if it in self.outputs]
        ends[f"its output rounded to {listed(narrow_outputs)}"] = bool(narrow_outputs)
        return f"the bits compared are those of llama.cpp's op, with {listed(it for it in ends if ends[it])}"

    def rounded(self, case: Case) -> Case:
        """The case itself, if that changes nothing."""
        changes = {}
        for operand in (it for it in self.operands if it.role in self.inputs and it.role in case):
            given, fmt, own = case[operand.role], self.inputs[operand.role], self.format_of(operand)
            values = stored(stored(given, fmt, own), own, fmt).view(given.dtype)
            if not np.array_equal(bits(values), bits(given)):
                changes[operand.role] = values
        return case.having(**changes) if changes else case

    def for_reference(self, case: Case) -> Case:
        rounded = self.rounded(case)
        return replace(rounded, op=self.wide, fixed=case.fixed and rounded is case)

    def by_result(self, case: Case, output: Array, change: Callable[[Array, Format], Array]) -> Array:
        pieces = [change(piece, fmt) for piece, fmt in zip(case.split(output), self.outputs, strict=True)]
        return case.joined(pieces) if self.pieces else pieces[0].reshape(case.out_shape)

    def rounded_output(self, case: Case, output: Array) -> Array:
        def rounded(values: Array, fmt: Format) -> Array:
            return widened(encoded(values, fmt), fmt, F32) if fmt in PRECISIONS else values

        with np.errstate(all="ignore"):
            return case.canonical(self.by_result(case, output, rounded))

    def cases(self, noise: Noise) -> Iterator[Case]:
        for case in super().cases(noise):
            rounded, suffix = self.rounded(case), "-".join(it.name.lower() for it in self.narrow_types)
            yield case if rounded is case else replace(rounded, name=f"{case.name}-in-{suffix}")  # no dump has it

    def random(self, noise: Noise, sizes: Mapping[str, int]) -> Case:
        return self.rounded(super().random(noise, sizes))

    def pool(self, noise: Noise, sizes: Sizes, optional: Collection[str], given: Mapping[str, Number]) -> Case:
        return self.rounded(super().pool(noise, sizes, optional, given))

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        if self.out_dtype != np.float32:
            return self.wide.arithmetic(self.for_reference(case), x_format)
        return NarrowArithmetic(self, self.for_reference(case), x_format)

    def explain_sound(self, lab: Any) -> Diagnosis | None:
        if self.out_dtype != np.float32:
            return super().explain_sound(lab)
        if lab.finding.cause:
            return None
        # A rounded output has too few bits to tell one float32 order from another.
        detail = f"is within float32 rounding, and one rounding of its output, on its {self.type_names} values"
        return Diagnosis("other-order", detail, "follow llama.cpp's steps in float32, or pass --accept rounding")

    def amend(self, lab: Any, found: Diagnosis) -> Diagnosis:
        return found

    @property
    def why_untimed(self) -> str:
        return f"llama.cpp has no such op on {self.type_names} to time beside it"


@cache
def _narrowed_op(op: Op, inputs: Types, outputs: tuple[Format, ...]) -> Op:
    kind = type(op)
    members: dict[str, object] = {"declared": kind, "inputs": dict(inputs), "outputs": outputs}
    if PRECISIONS.keys() & outputs:
        # An op with a lab of its own reads the values themselves, where the others ask the arithmetic.
        inexact = (fitting.constant_factor, fitting.wrong_formula, *EXPERIMENTS.values())
        own = {name: it for name, it in kind.experiments.items() if kind.lab is Lab and it not in inexact}
        members |= {
            "experiments": EXPERIMENTS | {name: it for name, it in own.items() if name not in EXPERIMENTS},
            "overrun_experiments": {},
        }
    narrow_kind: type[Op] = type(f"Narrow{kind.__name__}", (Narrowed, kind), members)
    return narrow_kind(op.format, op.second_format)


def narrowed(op: Op, types: Mapping[str, Format], holders: Sequence[str]) -> Op:
    """`holders` are the buffers that end up with its results. It is the same op if no value is rounded."""
    meant = {role: fmt for form, fmt in types.items() for role in op.forms.get(form, ())} | dict(types)
    floats = (it for it in op.operands if op.format_of(it) in (F32, *PRECISIONS))
    inputs = tuple((it.role, meant[it.role]) for it in floats if meant.get(it.role) in PRECISIONS.keys() - {it.format})
    outputs = tuple(types.get(role, F32) for role in holders)
    if not (inputs or PRECISIONS.keys() & outputs):
        return op
    return _narrowed_op(op, inputs, outputs)


def output_type(op: Op) -> Format | None:
    """The narrow type of all its results, if they have one."""
    return op.outputs[0] if isinstance(op, Narrowed) and op.rounds_output and len(set(op.outputs)) == 1 else None


def wide(op: Op) -> Op:
    """As llama.cpp has it."""
    return op.wide if isinstance(op, Narrowed) else op
