"""The verdicts of every job: their words, their order, and which of them are faults."""

from collections.abc import Iterable
from typing import Literal, get_args

# From the best to the worst. docs/verdicts.md says what each means.
Verdict = Literal["skipped", "exact", "unchecked", "rounding", "approximate", "wrong", "crashed"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
# The audit does not ask for equal bits, so it has one word for every verdict that is sound.
NodeVerdict = Literal["right", "wrong", "unchecked"]


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=VERDICTS.index)


def is_fault(verdict: Verdict | None) -> bool:
    """Whether the verdict shows a bug, and not merely other bits. None stands for a kernel that did not run."""
    return verdict in ("wrong", "crashed")


def node_verdict(verdict: Verdict) -> NodeVerdict:
    """The audit's word for a verdict."""
    if is_fault(verdict):
        return "wrong"
    return "unchecked" if verdict in ("skipped", "unchecked") else "right"
