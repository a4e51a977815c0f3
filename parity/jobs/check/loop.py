"""The check loop, which C kernels, Python functions and ggml's graphs all go through."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from parity.judge.case_judge import CaseJudge
from parity.judge.tally import Tally
from parity.subjects.subject import Subject

AnySubject = TypeVar("AnySubject", bound=Subject)
Run = TypeVar("Run")


def tally_cases(
    cases: Iterable[tuple[CaseJudge, Mapping[AnySubject, Run]]],
    new_tally: Callable[[AnySubject], Tally],
    add: Callable[[AnySubject, Tally, CaseJudge, Run], bool],
    rows_checked: Counter[str],
) -> dict[AnySubject, Tally]:
    """Go through the cases of one op, and return a tally for each subject that was given a case.

    Each case comes as its judge, which all subjects share, and a run for each subject that takes it. `add` puts a run
    into the subject's tally, and returns False if the subject declined it. `rows_checked` is raised to the number of
    the model's rows that some subject ran. The loop holds one case at a time, so a large model is never in memory.
    """
    tallies: dict[AnySubject, Tally] = {}
    rows: Counter[str] = Counter()
    for judge, runs in cases:
        has_run = False
        for subject, run in runs.items():
            if subject not in tallies:
                tallies[subject] = new_tally(subject)
            has_run |= add(subject, tallies[subject], judge, run)
        if has_run and judge.case.row_numbers is not None:
            rows[judge.case.op.format.name] += judge.case.rows
    rows_checked |= rows  # the larger count, since several ops take the same rows
    return tallies
