"""A fault is a rewrite of a call: a kernel with that fault gives the right result of the rewritten call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, Self

from parity.arrays import Array

Number = int | float
Holds = Literal["floats", "indices", "blocks"]
# Which search tries a rewrite. Each experiment of a check takes one of the first seven.
Kind = Literal[
    "input",  # a usual misuse of a setting or an operand
    "misread",  # any other; there are hundreds
    "formula",
    "other op",
    "tail",
    "unwritten tail",
    "sound",  # a right way to write the op that gives other bits
    "model",  # only a model's graph shows it
    "node",  # it takes a whole node, and not the cases to which an audit lowers that
]


class Call(Protocol):
    """One call of an op: a case of a C kernel, or a node with its sources."""

    @property
    def settings(self) -> Mapping[str, Number]: ...

    @property
    def sizes(self) -> Mapping[str, int]:
        """The length of each named axis."""

    def __contains__(self, name: str) -> bool: ...

    def __getitem__(self, name: str) -> Array:
        """An operand. One of quantized blocks is uint8, and its last axis counts bytes."""

    def having(self, **changes: Array | Number | None) -> Self:
        """The call with other operands or settings. None takes an operand away."""


@dataclass(frozen=True)
class Input:
    """What the general rewrites must know about an operand."""

    name: str
    axes: tuple[str, ...]  # outermost first
    holds: Holds
    is_optional: bool = False


@dataclass(frozen=True)
class Rewrite:
    """`apply` takes a call, and gives the call that the faulty kernel really answers. Where no call has that answer, it
    gives the output's values, or an `Arithmetic` with their bound. None says that the output is undefined.

    It must work on any call of the op, since a fault that is found in one call is then tried on others. A NaN in what
    it gives stands for memory outside the operand.
    """

    kind: Kind
    cause: str
    detail: str
    apply: Callable[[Any], Any] = field(compare=False)
    fix: str | None = None  # where the cause's usual one does not fit
    in_audit: bool = True  # False where each try would cost an audit a run of a span, and models seldom show it
    # A check holds the kernel to it only on these calls.
    shows_on: Callable[[Any], bool] = field(default=lambda call: True, compare=False)
    setting: str | None = field(default=None, compare=False)  # the name of the one that it gives another value


def with_setting(name: str, value: Number, detail: str = "") -> Rewrite:
    """The fault of having one value built in for a setting."""
    return Rewrite("input", "setting", detail, lambda call: call.having(**{name: value}), setting=name)
