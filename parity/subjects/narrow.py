"""An op as a kernel computes it whose inputs or outputs are F16 or BF16.

Cases and outputs stay float32, and hold only values of the narrow types. The op is right on the rounded inputs, and its
output may be rounded once more.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import chain
from typing import Any, ClassVar, NamedTuple

import numpy as np

from parity.arrays import POISON, Array, Bytes, Doubles, Floats, as_bytes, bits, unwritten
from parity.formats import BF16, F16, F32, Coded, Format, Plain
from parity.inputs.noise import Noise
from parity.ops.base import (
    ULP,
    Arithmetic,
    Bound,
    Case,
    Diagnosis,
    Lab,
    Number,
    Op,
    Sizes,
    Soundness,
    fitting,
    require,
)
from parity.words import listed

Types = tuple[tuple[str, Format], ...]  # by role


class Precision(NamedTuple):
    digits: int  # binary
    smallest: float
    largest: float

    @property
    def rounding(self) -> float:
        return 2.0**-self.digits


PRECISIONS: dict[Format, Precision] = {
    F16: Precision(11, 2.0**-24, 65504.0),
    BF16: Precision(8, 2.0**-133, 255 * 2.0**120),
}
NARROW_STEPS = "half-precision"  # the cause
# What narrow intermediates may cost, in roundings: of the result's size, and of its spread when the inputs move.
OF_RESULT, OF_SPREAD, TRIALS = 4, 8, 16
# Roundings do not all fall one way, so over many outputs the mean error is a small share of that.
MEAN_SHARE, MANY = 0.2, 32
F32_POISON = np.frombuffer(bytes([POISON]) * 4, np.float32)[0]


def stored(values: Array, fmt: Format, own: Format) -> Array:
    """An input of the type `own`, as a kernel gets it. What is finite stays so, and so inside the op's domain."""
    assert isinstance(fmt, Plain)
    if fmt.dtype["value"].kind == "i":
        return values.astype(fmt.dtype["value"])
    floats = own.dequantize(as_bytes(values))
    if it := PRECISIONS.get(fmt):
        floats = np.where(np.isfinite(floats), floats.clip(-it.largest, it.largest), floats)
    return fmt.encode(floats).view(fmt.dtype["value"])


def widened(data: Bytes, fmt: Format, own: Format) -> Array:
    """An output, in the op's own type. Poison stays poison, so that what was not written still shows."""
    values, dtype = data.view(fmt.dtype["value"]), own.dtype["value"]
    poison = np.frombuffer(bytes([POISON]) * dtype.itemsize, dtype)[0]
    if dtype.kind == "i":  # no index is that large, and it must not wrap around to one
        return np.where(unwritten(values), poison, values.clip(-(2**31), 2**31 - 1).astype(dtype))
    return np.where(unwritten(values), poison, fmt.dequantize(data))


def encoded(values: Array, fmt: Format) -> Bytes:
    """Of an output. Poison is a number too in a narrow type, and may be the right one."""
    assert isinstance(fmt, Plain)
    data = fmt.encode(values.astype(np.float32))
    data.view("<u2")[values == F32_POISON] = POISON * 0x101
    return data


def _reach(got: Floats, fmt: Format) -> Doubles:
    """The least and the greatest values that round to each of these."""
    if fmt not in PRECISIONS:
        return np.stack([got, got]).astype(np.float64)
    it, value = PRECISIONS[fmt], fmt.dequantize(encoded(got, fmt)).astype(np.float64)
    size = np.minimum(np.abs(value), it.largest)
    fraction, exponent = np.frexp(np.maximum(size, it.smallest))
    up = np.maximum(np.ldexp(it.rounding, exponent), it.smallest)
    down = np.maximum(np.where(fraction == 0.5, up / 2, up), it.smallest)
    ends = np.where(np.isinf(value), [size + up / 2, np.abs(value)], [size - down / 2, size + up / 2])
    return np.sort(np.where(np.isnan(value), np.nan, ends * np.where(np.signbit(value), -1, 1)), axis=0)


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


def _truncation(lab: Lab) -> Diagnosis | None:
    """Only a case with many outputs shows it."""
    return next((Diagnosis("truncation", it.detail) for it in lab.history.findings if it.cause == "truncation"), None)


def _factor(lab: Lab) -> Diagnosis | None:
    runs = [(case, got, case.op.arithmetic(case).judge(got)) for case, got in fitting.runs_of(lab)]
    wrong = [(got, it.ideal) for _, got, it in runs if it.ideal is not None]
    require(2 * len(wrong) > len(runs))
    got, ideal = max(wrong, key=lambda run: run[0].size)
    usable = np.isfinite(ideal) & (ideal != 0)
    require(usable.sum() >= MANY)
    factor = float(np.median(got[usable] / ideal[usable]))
    if not all(lab.explains(case, got / np.float32(factor)) for case, got, _ in runs):
        return None
    return Diagnosis("constant-factor", f"every value is about {factor:.3g} times the right one")


def _slip(lab: Lab) -> Diagnosis | None:
    op = lab.op
    assert isinstance(op, Narrowed)
    require(op.slips())
    within = OF_RESULT * max(PRECISIONS[it].rounding for it in op.narrow_types)
    runs = [run for run in fitting.runs_of(lab) if run[0] is lab.case or re.search("real|length-37", run[0].name)]

    def fits(want: Array, got: Array) -> bool:
        finite = np.isfinite(want + got) & (got != F32_POISON)
        return bool(finite.any() and (np.abs(got - want) <= within * (np.abs(want) + 1e-3))[finite].all())

    fitted = [
        detail
        for detail, slip in op.slips().items()
        if all(fits(slip(op.rounded(case)).reshape(got.shape), got) for case, got in runs)
    ]
    return Diagnosis("wrong-formula", fitted[0]) if len(fitted) == 1 else None


# The ops' own experiments read a fault from the last bits of an output, which are lost here.
EXPERIMENTS = {
    "the rounding of its output": _truncation,
    "a dropped tail": fitting.dropped_tail,
    "unwritten output": fitting.not_written,
    "its settings and operands": fitting.other_inputs,
    "common slips in the formula": _slip,
    "a constant factor": _factor,
}


@cache
def _narrowed_op(op: Op, inputs: Types, outputs: tuple[Format, ...]) -> Op:
    kind = type(op)
    members: dict[str, object] = {"declared": kind, "inputs": dict(inputs), "outputs": outputs}
    if PRECISIONS.keys() & outputs:
        members |= {"experiments": EXPERIMENTS, "overrun_experiments": {}}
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


class NarrowArithmetic(Arithmetic):
    """An output is sound if some value that rounds to it is. The one nearest to the exact value decides."""

    def __init__(self, op: Narrowed, case: Case, x_format: Format | None) -> None:
        self._op, self._case, self._x_format = op, case, x_format
        self._wide = case.op.arithmetic(case, x_format)
        self._precision = min(PRECISIONS[it] for it in op.narrow_types)

    def _half_step(self, size: Array) -> Array:
        def half_step(size: Array, fmt: Format) -> Array:
            it = PRECISIONS.get(fmt)
            return np.maximum(size * it.rounding, it.smallest / 2) if it else np.zeros(size.shape)

        return self._op.by_result(self._case, size, half_step)

    def _with_rounding(self, bound: Bound) -> Bound:
        return replace(bound, allowed=bound.allowed + self._half_step(np.abs(bound.exact) + bound.allowed))

    @cached_property
    def bounds(self) -> Sequence[Bound]:
        return [self._with_rounding(it) for it in self._wide.bounds]

    @cached_property
    def _only_answer(self) -> Bound:
        """For an op that has one. A kernel may round straight to its type, which differs near a tie."""
        ideal = self._wide.judge(np.full(self._case.out_shape, F32_POISON)).ideal
        assert ideal is not None
        exact = ideal.astype(np.float64)
        return Bound(exact, np.nan_to_num(np.abs(exact), posinf=0) * ULP, np.ones(exact.shape, bool))

    @cached_property
    def _has_steps(self) -> bool:
        """Whether there is anything to round between its inputs and its output."""
        op, floats = self._op, (it.role for it in self._op.operands if it.passed and it.format is F32)
        rounds_inputs = op.rounds_output and not op.inputs.keys() >= set(floats)
        return bool(self._wide.bounds or op.format.block_size > 1 or rounds_inputs)

    @cached_property
    def _of_steps(self) -> Doubles:
        """What it may cost to keep intermediates in the narrow type. To round one is much as to move the inputs that it
        came from, so the op's own arithmetic shows how far that goes, through any cancellation or exp."""
        case, op, unit = self._case, self._case.op, self._precision.rounding
        exact = (self._wide.bounds or [self._only_answer])[0].exact
        floats = [it.role for it in op.operands if it.passed and it.role in case and case[it.role].dtype == np.float32]
        random, squares = np.random.default_rng(0), np.zeros(exact.shape)
        for _ in range(TRIALS if floats else 0):
            moved = {
                role: case[role] * (1 + unit * random.standard_normal(case[role].shape, np.float32)) for role in floats
            }
            other = NarrowArithmetic(self._op, case.having(**moved), self._x_format)
            change = (other._wide.bounds or [other._only_answer])[0].exact - exact
            squares += np.nan_to_num(change, posinf=0, neginf=0) ** 2
        size = np.nan_to_num(np.abs(exact), posinf=0)
        if op.along_k == "apart" and floats:  # as in 1 + tanh(x), terms as large as the inputs may cancel
            size = np.maximum(
                size, np.abs(np.prod([case.doubles(role) for role in floats], axis=0)).reshape(size.shape) / 2
            )
        elif isinstance(op.format, Coded) and op.format.min_field and op.out.axes[-1] == "k":  # or a scale and a min
            size = size.reshape(len(size), -1, op.format.block_size).max(axis=-1).repeat(op.format.block_size, axis=1)
        return np.asarray(OF_RESULT * (unit * size + self._precision.smallest) + OF_SPREAD * np.sqrt(squares / TRIALS))

    def _is_cut(self, got: Floats, bound: Bound, nearest: Array) -> bool:
        """Whether it is the exact value cut toward zero, so often that no chance would do that."""
        reach = self._reach(got)
        short = np.abs(bound.exact) - np.abs(got)
        is_cut = (short > 0) & (short <= reach[1] - reach[0] + self._half_step(np.abs(got)) / 2 + bound.allowed)
        is_off = _outside(bound, nearest)
        return bool(
            len(np.unique(bound.exact[is_off])) >= MANY
            and is_cut[is_off].all()
            and (short > -bound.allowed)[short != 0].all()
        )

    def _reach(self, got: Floats) -> list[Array]:
        return [self._op.by_result(self._case, got, lambda it, fmt: _reach(it, fmt)[end]) for end in (0, 1)]  # noqa: B023

    def judge(self, got: Array, want: Array | None = None) -> Soundness:
        low, high = self._reach(got)

        def nearest(bound: Bound) -> Array:
            return np.asarray(np.where(np.isnan(bound.exact), got, bound.exact.clip(low, high)))

        def as_the_op_judges(bound: Bound) -> Soundness | None:
            if _outside(bound, values := nearest(bound)).any():
                return None
            if not self._wide.bounds:
                return Soundness("rounding")
            sound = self._wide.judge(np.where(bound.applies, values, got).astype(np.float32))
            if sound.bad is not None:
                return None
            return replace(sound, bound=sound.bound and self._with_rounding(sound.bound))

        first, *others = self._wide.bounds or [self._only_answer]
        coarser = [it for it in others if it.exact is first.exact]
        methods = (it for it in self._wide.every_bound if it.exact is not first.exact)
        if sound := next(filter(None, map(as_the_op_judges, chain([first], methods))), None):
            return sound
        ideal, names = self._op.rounded_output(self._case, first.exact), self._op.type_names
        if self._is_cut(got, first, nearest(first)):
            method, bad = (
                f"cuts its output to {names}, and does not round it to nearest",
                _outside(first, nearest(first)),
            )
            return Soundness("wrong", "truncation", method, bad=bad, ideal=ideal, bound=self._with_rounding(first))
        for bound in (first, *coarser):
            if bound is not first and (sound := as_the_op_judges(bound)):
                return sound
            steps = self._of_steps if self._has_steps else np.zeros(got.shape)
            values, loose = nearest(bound), replace(bound, allowed=bound.allowed + steps)
            bad, usual = _outside(loose, values), replace(bound, allowed=bound.allowed + steps * MEAN_SHARE)
            counted = bound.applies & np.isfinite(values - bound.exact) & (bound.exact != 0)
            if not bad.any() and counted.sum() >= MANY and replace(usual, applies=counted).misfit(values) > 1:
                bad, loose = _outside(usual, values), usual
            if not bad.any():
                method = f"is off by a few roundings to {names}, as when intermediate values are kept in it"
                return Soundness("approximate", NARROW_STEPS, method, undecided=~bound.applies)
        return Soundness("wrong", bad=bad, ideal=ideal, undecided=~first.applies, bound=self._with_rounding(loose))


def _outside(bound: Bound, values: Array) -> Array:
    """No distance covers Inf and NaN."""
    is_same = (values == bound.exact) | (np.isnan(values) & np.isnan(bound.exact))
    return np.asarray(bound.outside(values) & ~is_same)
