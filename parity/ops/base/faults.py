"""The faults that an op's kernels may have: the general rewrites, and those that the op declares as its own."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from parity.arrays import Array, differing, unwritten
from parity.faults.indexing import Broadcast, misread_axes, wrong_broadcasts
from parity.faults.operands import ignored_operands, wrong_operands
from parity.faults.rewrite import Holds, Input, Kind, Rewrite, with_setting
from parity.faults.settings import wrong_settings
from parity.ops.base.op import Case
from parity.ops.base.part import OpPart
from parity.ops.base.signature import CSignature
from parity.ops.base.soundness import SOUND, Arithmetic, Soundness
from parity.words import ranges

VECTOR_WIDTHS = (2, 4, 8, 16, 32, 64)
USE_THE_SETTING = "use the value that is passed, or state the built-in one in the manifest"
Formula = Callable[[Case], Array]
Answer = Case | Array | Arithmetic | None  # what a rewrite of a case gives


def misreadings(rewrites: Mapping[str, Callable[[Case], Case]], cause: str = "operand") -> Iterator[Rewrite]:
    """Ways to misuse an operand or a setting, by their details. Each gives the case that is really answered."""
    return (Rewrite("input", cause, detail, rewrite) for detail, rewrite in rewrites.items())


def wrong_formulas(formulas: Mapping[str, Callable[[Case], Answer]], in_audit: bool = True) -> Iterator[Rewrite]:
    """Other functions that kernels compute, by their details. Each is in float64, and may bring its own bound."""
    for detail, formula in formulas.items():
        yield Rewrite("formula", "wrong-formula", detail, formula, in_audit=in_audit)


def sound_formulas(formulas: Mapping[str, Formula], cause: str = "other-formula") -> Iterator[Rewrite]:
    """Right ways to write the op that give other bits, by their details. Each is in float32, to the bit."""
    return (Rewrite("sound", cause, detail, formula, in_audit=False) for detail, formula in formulas.items())


def dropped_tails(
    detail: str, rewrite: Callable[[int, Case], Answer], widths: Iterable[int] = VECTOR_WIDTHS
) -> Iterator[Rewrite]:
    """Loops that stop after their last whole step. A step's width fills `{}` in the detail, and goes to `rewrite`."""
    for width in widths:
        yield Rewrite("tail", "dropped-tail", detail.format(width), partial(rewrite, width), in_audit=False)


class KnownFaults(OpPart):
    """Every op gets the general rewrites. It declares only `own_faults`, which are particular to it."""

    def own_faults(self, case: Case) -> Iterator[Rewrite]:
        """`case` is an example, for the faults that depend on its sizes."""
        return iter(())

    def faults(self, case: Case) -> Iterator[Rewrite]:
        """Every fault worth trying on cases like this one. Of two that fit, the earlier is named."""
        op, inputs = self.op, _inputs_of(case)
        if case.x.dtype == np.float32 and case.x.size == np.prod(case.out_shape):
            yield Rewrite("model", "not-written", "does nothing: its output is its input", lambda case: case.x)
        if not CSignature.of(op).updates and op.out.axes[-1] == "k":
            yield from _unwritten_tails(case.k)
        for name, setting in op.settings.items():
            for value in setting.usual:
                acts = setting.meanings.get(value, f"acts as if {name} were {value:g}")
                yield replace(with_setting(name, value, f"always {acts}"), fix=USE_THE_SETTING)
        yield from ignored_operands(inputs)
        yield from self.own_faults(case)
        for axis, size in op.sizes.items():
            if size.shared_by:
                places = {operand.role: operand.axes.index(axis) for operand in op.operands if axis in operand.axes}
                yield from wrong_broadcasts(Broadcast(axis, size.shared_by, places))
        settings = {name: value for name, value in case.settings.items() if not op.settings[name].is_hint}
        yield from wrong_settings(settings, tuple(case.sizes))
        yield from wrong_operands(inputs, [name for name, value in settings.items() if isinstance(value, float)])
        for operand in inputs:
            yield from misread_axes(operand, tuple(case.sizes))

    def of_kind(self, kind: Kind, case: Case) -> list[Rewrite]:
        return [fault for fault in self.faults(case) if fault.kind == kind]

    def for_audit(self, case: Case) -> Iterator[Rewrite]:
        """What an audit tries in a traced node that has cases like this one."""
        if self.op.out_dtype != np.float32 or CSignature.of(self.op).updates:
            return
        for fault in self.faults(case):
            if fault.in_audit and (fault.kind not in ("input", "misread") or _is_another(case, fault.apply(case))):
                yield fault


def _inputs_of(case: Case) -> list[Input]:
    """The operands that the case has. One that is only another form of the same values is left out."""
    inputs = []
    for operand in case.op.operands:
        if operand.role in case and operand.passed:
            dtype = case[operand.role].dtype
            holds: Holds = "blocks" if dtype == np.uint8 else "floats" if dtype.kind == "f" else "indices"
            inputs.append(Input(operand.role, operand.axes, holds, is_optional=operand.neutral is not None))
    return inputs


def changed_roles(case: Case, other: Case) -> list[str]:
    """The operands that only one of two cases has, or that have other values in them."""

    def is_same(role: str) -> bool:
        return role in case and role in other and (case[role] is other[role] or np.array_equal(case[role], other[role]))

    return [role for role in {**case.operands, **other.operands} if not is_same(role)]


def _is_another(case: Case, other: Case) -> bool:
    """Whether a rewrite changes the case at all, and into one that the op allows."""
    return bool(other.settings != case.settings or changed_roles(case, other)) and case.op.is_valid(other)


@dataclass(frozen=True)
class _UnwrittenTail(Arithmetic):
    """Each row is right up to its last whole step of `width`, and untouched after that."""

    width: int
    case: Case

    def judge(self, got: Array, want: Array | None = None) -> Soundness:
        case, start = self.case, self.case.k // self.width * self.width
        untouched = unwritten(got)
        if CSignature.of(case.op).without_out == "overwrites x":
            untouched |= ~differing(got, case.canonical(case.x).reshape(got.shape))
        bad = ~untouched
        wrong = case.op.arithmetic(case).judge(got).bad
        bad[:, :start] = False if wrong is None else wrong[:, :start]
        return Soundness("wrong", bad=bad) if bad.any() else SOUND


def _unwritten_tails(k: int) -> Iterator[Rewrite]:
    for width in VECTOR_WIDTHS:
        if k % width:
            left = ranges("element", range(k // width * width, k))
            detail = f"leaves the tail after whole steps of {width} alone: at K = {k}, {left}"
            yield Rewrite("unwritten tail", "dropped-tail", detail, partial(_UnwrittenTail, width), in_audit=False)


def mask_faults(case: Case) -> Iterator[Rewrite]:
    """Wrong masks in attention, where the mask is llama.cpp's, with its padding."""

    def seeing(seen: Callable[[Array], Array], case: Case) -> Case:
        was_seen = case["mask"] > -np.inf
        is_seen = seen(was_seen) & was_seen.any(axis=0)  # no engine has llama.cpp's padding
        return case.having(mask=np.where(is_seen, np.where(was_seen, case["mask"], 0), -np.inf).astype(np.float32))

    def later(seen: Array) -> Array:
        return np.pad(seen[:, :-1], ((0, 0), (1, 0)))

    def earlier(seen: Array) -> Array:
        return np.pad(seen[:, 1:], ((0, 0), (0, 1)))

    ways: dict[str, Callable[[Array], Array]] = {
        "lets each query see the key after its own": lambda seen: seen | later(seen),
        "lets each query see every key of the step: the mask is not applied": np.ones_like,
        "hides each query's own key from it": lambda seen: seen & (earlier(seen) | ~later(seen)),
        "has a window that is one key too long": lambda seen: seen | earlier(seen),
    }
    if "mask" in case:
        yield from (Rewrite("model", "operand", detail, partial(seeing, seen)) for detail, seen in ways.items())
