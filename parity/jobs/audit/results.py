"""What an audit found."""

from dataclasses import dataclass, replace
from typing import Literal

from parity.judge.result import exit_status_of
from parity.verdicts import NodeVerdict

Stage = Literal["tokens", "weights", "op"]
COPY = "a copy of another array"  # why an array is unused, where that is no loss
WIRING = "wiring"  # the cause of a fault between ops, such as a step that is skipped


@dataclass(frozen=True)
class Cause:
    """A change to the graph's ops with which the recomputed tensor is the recorded one."""

    cause: str  # a slug, as in `parity check`
    detail: str
    op: str
    labels: tuple[str, ...]  # of the nodes that were changed
    residual: float  # the relative error that is left
    alike: tuple[str, ...] = ()  # other changes that fit as well
    layer: int | None = None
    stage: Stage = "op"
    weight: str | None = None  # the model's tensor that the engine has wrong
    part: str = ""  # of the model, such as "attention"
    setting: str | None = None  # of the op, such as "eps", if that is what differs

    @property
    def is_of_engine(self) -> bool:
        """Whether the detail says what the engine does, and not what one op does."""
        return self.cause in (WIRING, "cache")

    def __str__(self) -> str:
        if self.is_of_engine:
            return f"the engine {self.detail}"
        return f"{self.op} {self.detail}" if self.stage == "op" else self.detail


@dataclass(frozen=True)
class Unseen:
    """How far a setting could be off in a tensor that is right."""

    op: str
    setting: str
    label: str  # of the node that has it
    share: float | None  # of its value; none where no likely value moves the tensor


@dataclass(frozen=True)
class Judged:
    """Errors are Euclidean lengths over that of the right values, for the token that is furthest beyond its limit."""

    step: int
    layer: int | None
    label: str
    op: str
    verdict: NodeVerdict
    arithmetic: str = ""  # that fits; of a wrong node, the nearest
    error: float | None = None  # none where it is not finite, or unknown
    allowed: float | None = None
    span: int = 1  # how many nodes were recomputed to reach it
    unseen: tuple[Unseen, ...] = ()
    # Of a wrong node
    facts: tuple[str, ...] = ()  # of an unchecked one, the reason
    cause: Cause | None = None
    sources: tuple[str, ...] = ()  # the recorded tensors that it was recomputed from
    narrow_with: tuple[str, ...] = ()  # the nodes in between
    sequence: int | None = None  # its place in the batch, if the arrays have several sequences
    array: str | None = None  # the engine's name for it
    # Of a wrong node
    stage: Stage | None = None
    weight: str | None = None
    part: str = ""  # of the model, such as "attention", if the fault is known to lie there
    position: int | None = None  # in the sequence, of the first wrong token

    def at_fault(self) -> "Judged":
        """With the op and place of the cause, which may lie earlier in the span."""
        if not (cause := self.cause):
            return self
        return replace(self, op=cause.op, layer=cause.layer, stage=cause.stage, weight=cause.weight, part=cause.part)

    @property
    def blamed(self) -> str:
        """Without a cause, the saved tensor's op is no likelier to be at fault than any other in its span."""
        is_open = self.verdict == "wrong" and not self.cause and self.span > 1
        return f"one of {self.span:,} nodes" if is_open else self.op

    def __str__(self) -> str:
        layer = "" if self.layer is None else f", layer {self.layer}"
        sequence = "" if self.sequence is None else f", sequence {self.sequence}"
        return f"{self.label}  {self.blamed}  step {self.step}{layer}{sequence}"


@dataclass(frozen=True)
class UnusedArray:
    name: str
    why: str


@dataclass(frozen=True)
class Agreement:
    """How near some logits are to those of float32, over all the tokens."""

    name: str
    kl_divergence: float | None  # the mean, in nats; none where it is not finite
    same_top_token: float  # the share of the positions


@dataclass(frozen=True)
class ChangedToken:
    """A position at which the engine's top token is not float32's."""

    position: int
    got: int
    want: int
    gap: float  # between those two logits, in float32
    near_tie: bool  # sound rounding moves the top logits by about that much


@dataclass(frozen=True)
class LogitReport:
    engine: Agreement
    sound: tuple[Agreement, ...]
    changed: tuple[ChangedToken, ...]


@dataclass(frozen=True)
class Audit:
    trace: str | None
    traced: str
    model: str
    arrays: str | None
    first_wrong: Judged | None  # with the op and layer that are at fault
    checked: int  # tensors that were compared
    covered: int  # nodes that they depend on directly or through a gap, themselves included
    total: int  # nodes in the trace, views apart
    arithmetics: dict[str, int]  # how many right tensors fit each
    unused: tuple[UnusedArray, ...]
    nodes: tuple[Judged, ...]  # in the order in which they ran
    too_little: str | None = None  # why what was checked cannot make a pass
    missing: tuple[str, ...] = ()  # the arrays to save so that it can, as STEP/LABEL
    filtered: bool = False  # the trace has only some of the model's nodes, and the audit is of those
    logits: LogitReport | None = None  # where only the logits were saved
    tokens: tuple[int, ...] = ()  # that the engine ran, in an audit without a trace

    def having(self, verdict: NodeVerdict) -> list[Judged]:
        return [node for node in self.nodes if node.verdict == verdict]

    def is_first_wrong(self, node: Judged) -> bool:
        return node.at_fault() == self.first_wrong

    @property
    def unproved(self) -> list[str]:
        if self.too_little:
            return [self.too_little]
        return [] if self.checked else ["Nothing was checked, since the trace has no nodes."]

    @property
    def exit_status(self) -> int:
        return exit_status_of(self.first_wrong is not None, self.unproved)
