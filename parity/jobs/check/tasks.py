"""Shares the parts of a check among processes. One interpreter cannot keep two cores busy."""

import os
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from parity.jobs.check.checker import Checker, Digests
from parity.jobs.request import Request
from parity.judge.result import Result
from parity.native.pool import map_in_processes
from parity.progress import part_of

MIN_TASKS_PER_PROCESS, MAX_PROCESSES = 16, 4


class Task(NamedTuple):
    """A part of a check that can run alone, such as one op."""

    title: str
    run: Callable[[], list[Result]]


TasksOf = Callable[[Checker], list[Task]]  # it must give each process the same list


class _Share(NamedTuple):
    """What another process found."""

    results: dict[int, list[Result]]  # by the task's number
    rows_checked: Counter[str]
    digests: dict[tuple[str, str], Digests]
    left_out: dict[tuple[str, str], set[str]]


def run_tasks(checker: Checker, tasks_of: TasksOf, may_share: bool) -> list[Result]:
    """The results of all the tasks, in their order. The checker also gets what the other processes gathered."""
    tasks = tasks_of(checker)
    most = min(len(os.sched_getaffinity(0)), MAX_PROCESSES) if may_share else 1
    shares = max(1, min(most, len(tasks) // MIN_TASKS_PER_PROCESS))
    elsewhere = partial(_run_share_anew, checker.request, checker.known_right, tasks_of, shares)
    with map_in_processes(elsewhere, range(1, shares)) as other_shares:
        results = _run_share(checker, tasks, shares, 0)
        for share in other_shares:
            results |= share.results
            checker.rows_checked |= share.rows_checked
            checker.digests |= share.digests
            for (build, why), names in share.left_out.items():
                checker.leave_out(build, why, *names)
    return [result for number in sorted(results) for result in results[number]]


def _run_share(checker: Checker, tasks: list[Task], shares: int, share: int) -> dict[int, list[Result]]:
    """Deal the tasks into `shares` piles, and run the pile with the number `share`."""
    results, whole, pile = {}, checker.progress, range(share, len(tasks), shares)
    for place, number in enumerate(pile):
        checker.progress = part_of(whole, place, len(pile))
        checker.progress(0, 0, tasks[number].title)
        results[number] = tasks[number].run()
    checker.progress = whole
    return results


def _run_share_anew(
    request: Request, known_right: frozenset[str], tasks_of: TasksOf, shares: int, share: int
) -> _Share:
    """Run a share in another process, which has workers of its own."""
    with Checker(request) as checker:
        checker.known_right = known_right
        results = _run_share(checker, tasks_of(checker), shares, share)
        return _Share(results, checker.rows_checked, checker.digests, checker.left_out)
