"""Runs a whole check: of libraries, of a ggml backend, or of one Python function."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from parity.jobs.check.checker import Checker
from parity.jobs.check.functions import FunctionCheck, check_op
from parity.jobs.check.graphs import check_backend, check_cpu_graphs
from parity.jobs.check.summary import build_status, make_report, with_lines_never_run
from parity.jobs.check.validation import require_model_is_used, require_references, require_runnable, require_selected
from parity.jobs.request import Request
from parity.judge.known_failures import read_known_failures, with_known_failures
from parity.judge.result import BuildStatus, NotChecked, Report, Result
from parity.native.pool import map_in_processes
from parity.ops.base import Op
from parity.subjects.library import Build
from parity.subjects.subject import Subject

MIN_OPS_PER_PROCESS, MAX_PROCESSES = 16, 4


def run_check(checker: Checker) -> Report:
    """Check what the checker's request names."""
    request = checker.request
    known = read_known_failures(Path(request.known_failures)) if request.known_failures else frozenset()
    report = check_backend(checker, request.backend) if request.backend else _check_libraries(checker)
    return with_known_failures(report, known, is_whole=not request.select) if known else report


def _check_libraries(checker: Checker) -> Report:
    request, lineup = checker.request, checker.lineup
    require = lineup.known(request.require, "--require")
    require_runnable(checker)
    checker.progress(0, 0, "building")
    builds = lineup.builds(request.isa)
    statuses = [build_status(checker, build) for build in builds]
    results = _check_kernels(checker, builds)
    not_checked: list[NotChecked] = []
    if lineup.is_ggml:
        of_graphs, not_checked = check_cpu_graphs(checker, builds)
        results += of_graphs
    statuses = [with_lines_never_run(checker, status) for status in statuses]
    report = make_report(checker, results, statuses, lineup.kernels, require)
    return replace(report, not_checked=tuple(not_checked), commented_out=lineup.commented_out)


def check_callable(checker: Checker, subject: Subject) -> Report:
    """Check a Python function, in this process."""
    kernel = subject.kernel
    require_selected(checker, [kernel.name, subject.build], [kernel.op])
    require_references(checker, [kernel])
    require_model_is_used(checker, [kernel])
    results = FunctionCheck(checker, kernel.op, strict=False).run([subject])
    return make_report(checker, results, [BuildStatus(subject.build, subject.ran)], [kernel])


def _ops_of(checker: Checker) -> list[Op]:
    return list(dict.fromkeys(kernel.op for kernel in checker.kernels))


def _process_count(checker: Checker) -> int:
    """How many processes share the ops, this one included. One interpreter cannot keep two cores busy."""
    if checker.lineup.libraries:  # the lines of a user's library that never ran are gathered in one process
        return 1
    return max(1, min(len(os.sched_getaffinity(0)), len(_ops_of(checker)) // MIN_OPS_PER_PROCESS, MAX_PROCESSES))


def _check_kernels(checker: Checker, builds: Sequence[Build]) -> list[Result]:
    """The results of every selected kernel, in the order of the manifest and then of the builds."""
    shares = _process_count(checker)
    with map_in_processes(partial(_check_share_anew, checker.request, shares), range(1, shares)) as other_shares:
        results = _check_share(checker, builds, shares, 0)
        for their_results, rows_checked in other_shares:
            results += their_results
            checker.rows_checked |= rows_checked
    names = [*(kernel.name for kernel in checker.kernels), *checker.lineup.choices]
    places = {name: place for place, name in enumerate(names)}
    return sorted(results, key=lambda result: (places[result.kernel], places[result.build]))


def _check_share(checker: Checker, builds: Sequence[Build], shares: int, share: int) -> list[Result]:
    """Deal the ops into `shares` piles, and check the pile with the number `share`."""
    ops, results = _ops_of(checker)[share::shares], []
    for done, op in enumerate(ops):
        checker.progress(done, len(ops), str(op))
        results += check_op(checker, op, builds)
    return results


def _check_share_anew(request: Request, shares: int, share: int) -> tuple[list[Result], Counter[str]]:
    """Check a share in another process, which has workers of its own. Also return the model's rows that it checked."""
    with Checker(request) as checker:
        return _check_share(checker, checker.lineup.builds(request.isa), shares, share), checker.rows_checked
