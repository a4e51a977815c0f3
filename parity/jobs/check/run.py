"""Runs a whole check: of libraries, of a ggml backend, or of one Python function."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from parity.jobs.check.checker import Checker
from parity.jobs.check.functions import FunctionCheck, check_op
from parity.jobs.check.graphs import device_kernels, graph_tasks, require_device, with_scope
from parity.jobs.check.summary import build_status, make_report, with_lines_never_run
from parity.jobs.check.tasks import Task, run_tasks
from parity.jobs.check.validation import require_model_is_used, require_references, require_runnable, require_selected
from parity.judge.known_failures import with_known_failures
from parity.judge.result import BuildStatus, Report, Result
from parity.subjects.subject import Subject


def run_check(checker: Checker) -> Report:
    """Check what the checker's request names."""
    request, known = checker.request, checker.known_failures
    report = _check_device(checker, request.backend) if request.backend else _check_libraries(checker)
    return with_known_failures(report, known, is_whole=not request.select) if known else report


def check_callable(checker: Checker, subject: Subject) -> Report:
    """Check a Python function, in this process."""
    kernel = subject.kernel
    require_selected(checker, [kernel.name, subject.build], [kernel.op])
    require_references(checker, [kernel])
    require_model_is_used(checker, [kernel])
    results = FunctionCheck(checker, kernel.op, strict=False).run([subject])
    return make_report(checker, results, [BuildStatus(subject.build, subject.ran)], [kernel])


def _check_device(checker: Checker, name: str) -> Report:
    device = require_device(checker, name)
    results = run_tasks(checker, _tasks, may_share=True)
    status = with_scope(checker, BuildStatus(name, device.build.ran, device.description), results)
    return make_report(checker, results, [status], device_kernels(results), [name] if checker.request.require else [])


def _check_libraries(checker: Checker) -> Report:
    lineup = checker.lineup
    require = lineup.known(checker.request.require, "--require")
    require_runnable(checker)
    checker.progress(0, 0, "building")
    statuses = [build_status(checker, build) for build in lineup.builds(checker.request.isa)]
    # The lines of a user's library that never ran are gathered in one process.
    results = run_tasks(checker, _tasks, may_share=lineup.is_ggml or not lineup.libraries)
    statuses = [with_scope(checker, with_lines_never_run(checker, status), results) for status in statuses]
    report = make_report(checker, _in_manifest_order(checker, results), statuses, lineup.kernels, require)
    return replace(report, commented_out=lineup.commented_out)


def _tasks(checker: Checker) -> list[Task]:
    """A task for each op of the manifest's kernels, and then those of ggml's graphs."""
    tasks = []
    if not checker.request.backend:
        builds = checker.lineup.builds(checker.request.isa)
        for op in dict.fromkeys(kernel.op for kernel in checker.kernels):
            tasks.append(Task(str(op), partial(check_op, checker, op, builds)))
    return [*tasks, *graph_tasks(checker)]


def _in_manifest_order(checker: Checker, results: Sequence[Result]) -> list[Result]:
    """The kernels' results by kernel and then by build. Those of graphs follow as they are."""
    names = [*(kernel.name for kernel in checker.kernels), *checker.lineup.choices]
    places = {name: place for place, name in enumerate(names)}
    of_kernels = (result for result in results if result.kernel in places)
    of_graphs = (result for result in results if result.kernel not in places)
    return [*sorted(of_kernels, key=lambda result: (places[result.kernel], places[result.build])), *of_graphs]
