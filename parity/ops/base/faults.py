"""The mistakes that kernels make. Each is declared once, and both a check and an audit try it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np

from parity.arrays import Array, differing, unwritten
from parity.ops.base.causes import Diagnosis
from parity.ops.base.op import Case
from parity.ops.base.part import OpPart
from parity.ops.base.signature import CSignature
from parity.ops.base.soundness import SOUND, Arithmetic, Soundness
from parity.words import ranges

VECTOR_WIDTHS = (2, 4, 8, 16, 32, 64)
Formula = Callable[[Case], Array]
# What a faulty kernel does with a case: it answers another case, gives these values, or keeps within this bound.
# None says that its output is undefined there.
Answer = Case | Array | Arithmetic | None
# An experiment of a check tries one kind. No experiment tries `node`, which only a model's graph shows.
Kind = Literal["input", "formula", "other op", "tail", "unwritten tail", "node", "sound"]
# From a node's cases to those that a faulty op really answers, or to its outputs.
Change = Callable[[list[Case]], Sequence[Case | Array]]


@dataclass(frozen=True)
class KnownFault:
    """A mistake, as a rewrite of any case into what a kernel with that mistake answers."""

    kind: Kind
    cause: str
    detail: str
    rewrite: Callable[[Case], Answer]
    fix: str | None = None  # where the cause's usual one does not fit
    in_audit: bool = True  # False where each try would cost an audit a run of a span, and models seldom show it
    shows_on: Callable[[Case], bool] = lambda case: True  # a check holds the kernel to it only on these cases

    @property
    def diagnosis(self) -> Diagnosis:
        return Diagnosis(self.cause, self.detail, self.fix)


def misreadings(rewrites: Mapping[str, Callable[[Case], Case]], cause: str = "operand") -> Iterator[KnownFault]:
    """Ways to misuse an operand or a setting, by their details. Each gives the case that is really answered."""
    return (KnownFault("input", cause, detail, rewrite) for detail, rewrite in rewrites.items())


def wrong_formulas(formulas: Mapping[str, Callable[[Case], Answer]], in_audit: bool = True) -> Iterator[KnownFault]:
    """Other functions that kernels compute, by their details. Each is in float64, and may bring its own bound."""
    for detail, formula in formulas.items():
        yield KnownFault("formula", "wrong-formula", detail, formula, in_audit=in_audit)


def sound_formulas(formulas: Mapping[str, Formula], cause: str = "other-formula") -> Iterator[KnownFault]:
    """Right ways to write the op that give other bits, by their details. Each is in float32, to the bit."""
    return (KnownFault("sound", cause, detail, formula, in_audit=False) for detail, formula in formulas.items())


def dropped_tails(
    detail: str, rewrite: Callable[[int, Case], Answer], widths: Iterable[int] = VECTOR_WIDTHS
) -> Iterator[KnownFault]:
    """Loops that stop after their last whole step. A step's width fills `{}` in the detail, and goes to `rewrite`."""
    for width in widths:
        yield KnownFault("tail", "dropped-tail", detail.format(width), partial(rewrite, width), in_audit=False)


@dataclass(frozen=True)
class NodeFault:
    """A fault as an audit applies it, to all the cases of a traced node.

    Nodes that have equal faults may have them together, as when one function serves both.
    """

    cause: str
    detail: str
    change: Change = field(compare=False)


class KnownFaults(OpPart):
    """An op adds its `own_faults` to those that follow from its operands and settings."""

    def own_faults(self, case: Case) -> Iterator[KnownFault]:
        """The mistakes that are particular to the op. `case` is an example, for those that depend on its sizes."""
        return iter(())

    def faults(self, case: Case) -> Iterator[KnownFault]:
        """Every mistake worth trying on cases like this one. Of two that fit, the earlier is named."""
        op = self.op
        if case.x.dtype == np.float32 and case.x.size == np.prod(case.out_shape):
            yield KnownFault("node", "not-written", "does nothing: its output is its input", lambda case: case.x)
        if not CSignature.of(op).updates and op.out.axes[-1] == "k":
            yield from _unwritten_tails(case.k)
        for name, setting in op.settings.items():
            for value in setting.usual:
                acts = setting.meanings.get(value, f"acts as if {name} were {value:g}")
                yield KnownFault("input", "setting", f"always {acts}", partial(with_settings, **{name: value}))
        for operand in op.operands:
            if operand.neutral is not None:
                yield KnownFault("input", "operand", f"ignores {operand.role}", partial(_without, operand.role))
        yield from self.own_faults(case)
        for operand in op.operands:
            if operand.is_index and operand.role in case:
                yield from _misread_indices(operand.role)

    def of_kind(self, kind: Kind, case: Case) -> list[KnownFault]:
        return [fault for fault in self.faults(case) if fault.kind == kind]

    def node_faults(self, cases: Sequence[Case], shape: Sequence[int]) -> Iterator[NodeFault]:
        """What an audit tries in a traced node, which has these cases and this shape."""
        case = cases[0]
        if self.op.out_dtype != np.float32 or CSignature.of(self.op).updates:
            return
        for fault in self.faults(case):
            if fault.in_audit and (fault.kind != "input" or _is_another(case, fault.rewrite(case))):
                yield NodeFault(fault.cause, fault.detail, partial(_in_each_case, fault.rewrite))


def with_settings(case: Case, /, **settings: float) -> Case:
    return replace(case, given={**case.given, **settings})


def with_setting(name: str, value: float, detail: str = "") -> NodeFault:
    """The fault of a node that has another value for one setting."""
    return NodeFault("setting", detail, partial(_in_each_case, partial(with_settings, **{name: value})))


def _in_each_case(rewrite: Callable[[Case], Answer], cases: list[Case]) -> list[Case | Array]:
    answers = []
    for answer in map(rewrite, cases):
        known = answer.value if isinstance(answer, Arithmetic) else answer
        assert known is not None, "a fault that an audit tries must have a defined output"
        answers.append(known)
    return answers


def _is_another(case: Case, other: Answer) -> bool:
    """Whether a misreading changes the case at all, and into one that the op allows."""
    assert isinstance(other, Case)
    if other.settings != case.settings or other.operands.keys() != case.operands.keys():
        return case.op.is_valid(other)
    alike = all(array is case[role] or np.array_equal(array, case[role]) for role, array in other.operands.items())
    return not alike and case.op.is_valid(other)


def _without(role: str, case: Case) -> Case:
    return case.having(**{role: None})


def _misread_indices(role: str) -> Iterator[KnownFault]:
    def shifted(step: int, case: Case) -> Case:
        return case.having(**{role: case[role] + step})

    def counting(case: Case) -> Case:
        return case.having(**{role: np.broadcast_to(np.arange(case[role].shape[-1]), case[role].shape)})

    yield from misreadings({f"takes {role} {step:+d}": partial(shifted, step) for step in (1, -1)})
    yield from misreadings({f"counts 0, 1, 2, ... in place of {role}": counting})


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


def _unwritten_tails(k: int) -> Iterator[KnownFault]:
    for width in VECTOR_WIDTHS:
        if k % width:
            left = ranges("element", range(k // width * width, k))
            detail = f"leaves the tail after whole steps of {width} alone: at K = {k}, {left}"
            yield KnownFault("unwritten tail", "dropped-tail", detail, partial(_UnwrittenTail, width), in_audit=False)


def mask_faults(case: Case) -> Iterator[KnownFault]:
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
        yield from (KnownFault("node", "operand", detail, partial(seeing, seen)) for detail, seen in ways.items())
