"""The verdicts of every job: their words, their order, and which of them are faults."""

from collections.abc import Iterable
from typing import Literal, get_args

# From the best to the worst. docs/verdicts.md says what each means.
Verdict = Literal["skipped", "exact", "unchecked", "rounding", "approximate", "wrong", "crashed"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=VERDICTS.index)


def is_fault(verdict: Verdict | None) -> bool:
    """Whether the verdict shows a bug, and not merely other bits. None stands for a kernel that did not run."""
    return verdict in ("wrong", "crashed")
