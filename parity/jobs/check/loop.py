"""The check loop, which C kernels, Python functions and ggml's graphs and nodes all go through."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol, TypeVar


class Judge(Protocol):
    @property
    def model_rows(self) -> Counter[str]:
        """How many rows of the model's tensors the case has, by type."""


AnyJudge = TypeVar("AnyJudge", bound=Judge)
AnyTally = TypeVar("AnyTally")
Subject = TypeVar("Subject")
Run = TypeVar("Run")


def tally_cases(
    cases: Iterable[tuple[AnyJudge, Mapping[Subject, Run]]],
    new_tally: Callable[[Subject], AnyTally],
    add: Callable[[Subject, AnyTally, AnyJudge, Run], bool],
    rows_checked: Counter[str],
) -> dict[Subject, AnyTally]:
    """Go through the cases of one op, and return a tally for each subject that was given a case.

    Each case comes as its judge, which all subjects share, and a run for each subject that takes it. `add` puts a run
    into the subject's tally, and returns False if the subject declined it. `rows_checked` is raised to the number of
    the model's rows that some subject ran. The loop holds one case at a time, so a large model is never in memory.
    """
    tallies: dict[Subject, AnyTally] = {}
    rows: Counter[str] = Counter()
    for judge, runs in cases:
        has_run = False
        for subject, run in runs.items():
            if subject not in tallies:
                tallies[subject] = new_tally(subject)
            has_run |= add(subject, tallies[subject], judge, run)
        if has_run:
            rows += judge.model_rows
    rows_checked |= rows  # the larger count, since several ops take the same rows
    return tallies
