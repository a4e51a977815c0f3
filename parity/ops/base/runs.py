"""One run of a kernel: how the case was laid before it, what came out, and what that showed."""

from dataclasses import dataclass
from typing import Literal

from parity.arrays import POISON, Array
from parity.ops.base.op import Case
from parity.ops.base.soundness import Bound
from parity.verdicts import Verdict, is_fault

# end, start: the buffer touches a guard page on that side. odd: as badly aligned as its type allows.
# roomy: aligned to a cache line, with readable poison on both sides.
Position = Literal["end", "start", "odd", "roomy"]
# together: each part in a thread of its own. apart: each part on a fresh output, which shows who writes what.
PartOrder = Literal["forwards", "backwards", "together", "apart"]


@dataclass(frozen=True)
class Lead:
    """Lines of zeros before a case's own, which put those gigabytes into their buffers and take almost no memory."""

    axis: str
    buffers: tuple[str, ...]
    indices: str | None = None  # the operand that points into the axis. The kernel then has no need to read the zeros
    counters: tuple[str, ...] = ()  # the arguments that count the axis's lines
    is_vast: bool = False  # real models have over 2^31 elements in such a table
    lines: int = 0


@dataclass(frozen=True)
class Layout:
    """No kernel's result may depend on it."""

    position: Position = "end"
    only: str | None = None  # the one buffer in that position; the others are roomy
    padded: bool = False  # gaps between rows, where the kernel takes a stride
    splits: int = 1  # parts of the rows, where the kernel takes ith and nth or a row range
    cleared: str | None = None  # a buffer that starts as zeros, and not as poison
    order: PartOrder = "forwards"
    poison: int = POISON  # the byte in all memory that the case does not fill
    lead: Lead | None = None

    def position_of(self, role: str) -> Position:
        return self.position if self.only in (None, role) else "roomy"


GUARDED, ROOMY = Layout(), Layout("roomy")


@dataclass(frozen=True)
class Fault:
    """Something that a kernel did, besides computing."""

    cause: str  # what it shows without any experiment
    what: str
    verdict: Verdict = "crashed"

    @property
    def is_runaway(self) -> bool:
        """Whether the kernel went on until the limit on time or memory stopped it."""
        return self.cause in ("timeout", "memory")


@dataclass(frozen=True)
class Outcome:
    output: Array | None
    fault: Fault | None = None


@dataclass(frozen=True)
class Finding:
    """What a run showed. `rounding` may mean only that nothing is wrong."""

    verdict: Verdict
    case: Case
    layout: Layout = GUARDED
    output: Array | None = None
    bad: Array | None = None
    ideal: Array | None = None
    fault: Fault | None = None
    cause: str | None = None
    detail: str = ""
    bound: Bound | None = None  # the one that decided the verdict

    @property
    def convicts(self) -> bool:
        return is_fault(self.verdict)
