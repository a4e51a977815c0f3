"""The faults that an audit tries in a traced node. Each changes what the node's cases answer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from parity.arrays import Array
from parity.ops.base.causes import Diagnosis
from parity.ops.base.op import Case
from parity.ops.base.part import OpPart
from parity.ops.base.signature import CSignature

Formula = Callable[[Case], Array]

# From a node's cases to those that a faulty op really answers, or to its outputs.
Change = Callable[[list[Case]], Sequence[Case | Array]]


@dataclass(frozen=True)
class NodeFault:
    """Nodes that have equal faults may have them together, as when one function serves both."""

    cause: str
    detail: str
    change: Change = field(compare=False)


def in_each_case(cause: str, detail: str, change: Callable[[Case], Case | Array]) -> NodeFault:
    return NodeFault(cause, detail, lambda cases: [change(case) for case in cases])


def with_setting(name: str, value: float, detail: str = "") -> NodeFault:
    return in_each_case("setting", detail, lambda case: replace(case, given={**case.given, name: value}))


def _is_another(case: Case, other: Case) -> bool:
    if other.settings != case.settings or other.operands.keys() != case.operands.keys():
        return case.op.is_valid(other)
    alike = all(it is case[role] or np.array_equal(it, case[role]) for role, it in other.operands.items())
    return not alike and case.op.is_valid(other)


def declared(case: Case) -> Iterator[NodeFault]:
    """Those that follow from an op's operands, settings, misreadings and slips."""

    def reading(detail: str, case: Case) -> Case:
        return next((other for found, other in other_readings(case) if found.detail == detail), case)

    if case.op.out_dtype != np.float32 or CSignature.of(case.op).updates:
        return
    if case.x.dtype == np.float32 and case.x.size == np.prod(case.out_shape):
        yield in_each_case("not-written", "does nothing: its output is its input", lambda case: case.x)
    for found, other in other_readings(case):
        if _is_another(case, other):
            yield in_each_case(found.cause, found.detail, partial(reading, found.detail))
    for detail, formula in KnownFaults.of(case.op).slips().items():
        yield in_each_case("wrong-formula", detail, formula)


def of_mask(case: Case) -> Iterator[NodeFault]:
    """For the ops that take attention's mask."""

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
        yield from (in_each_case("operand", detail, partial(seeing, seen)) for detail, seen in ways.items())


def other_readings(case: Case) -> Iterator[tuple[Diagnosis, Case]]:
    """The same for every case of an op, in the same order."""
    for name, setting in case.op.settings.items():
        for value in setting.usual:
            acts = setting.meanings.get(value, f"acts as if {name} were {value:g}")
            yield Diagnosis("setting", f"always {acts}"), replace(case, given={**case.given, name: value})
    optional = (it.role for it in case.op.operands if it.neutral is not None)
    misreadings = {f"ignores {role}": case.having(**{role: None}) for role in optional}
    misreadings |= KnownFaults.of(case.op).misreadings(case)
    for role in (it.role for it in case.op.operands if it.is_index and it.role in case):
        misreadings |= {f"takes {role} {step:+d}": case.having(**{role: case[role] + step}) for step in (1, -1)}
        counting = np.broadcast_to(np.arange(case[role].shape[-1]), case[role].shape)
        misreadings[f"counts 0, 1, 2, ... in place of {role}"] = case.having(**{role: counting})
    for detail, changed in misreadings.items():
        yield Diagnosis("operand" if changed.given is case.given else "setting", detail), changed


class KnownFaults(OpPart):
    """The mistakes that kernels of an op make."""

    def misreadings(self, case: Case) -> dict[str, Case]:
        """Its own ways to misuse an operand, each with the case that such a kernel really answers."""
        return {}

    def slips(self) -> Mapping[str, Formula]:
        """Wrong formulas that kernels have, in float64."""
        return {}

    def node_faults(self, cases: Sequence[Case], shape: Sequence[int]) -> Iterator[NodeFault]:
        """What an audit tries in a traced node, which has these cases and this shape."""
        return declared(cases[0])

    def formulas(self) -> Mapping[str, Formula]:
        """Sound ways to write it, to the bit."""
        return {}
