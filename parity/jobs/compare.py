"""Checks two builds of ggml on the same cases, and says which kernels changed their bits."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from parity.errors import ParityError
from parity.jobs.base_cache import Checked, cached_check
from parity.jobs.changed_lines import ChangeCoverage, ChangedLines
from parity.jobs.check.checker import EFFORT_VARIABLE, Checker, Digests
from parity.jobs.check.run import run_check
from parity.jobs.request import Request
from parity.judge.result import NotChecked, Result, Scope, exit_status_of, is_known
from parity.progress import Progress, no_progress, part_of
from parity.reference.llama import find_subject
from parity.subjects.ggml_files import exported_functions, is_ggml, unchecked_exports
from parity.verdicts import Verdict, is_fault
from parity.words import some_of

DEVICE_LINES = ChangedLines("they are followed only in CPU libraries, and not with --backend")


@dataclass(frozen=True)
class Change:
    """A kernel whose outputs are not the same in the two builds."""

    kernel: str
    before: Verdict | None  # none if that build did not run it
    after: Verdict | None
    changed: tuple[str, ...]  # the runs that gave other bits, or that only one build took
    runs: int
    result: Result | None  # in the changed build
    lost: tuple[str, ...] = ()  # the runs that only the base took

    @property
    def is_wrong(self) -> bool:
        return bool(self.result and _is_new_fault(self.result))


@dataclass(frozen=True)
class Comparison:
    base: str
    changed: str
    changes: tuple[Change, ...]
    unchanged: tuple[str, ...]
    wrong_in_both: tuple[str, ...]  # of the unchanged
    not_checked: tuple[NotChecked, ...]  # in the changed build
    same_bits: bool = False  # any change fails
    new_exports: tuple[str, ...] = ()  # those that the base lacks, and that nothing called by name
    faults: tuple[Result, ...] = ()  # of the changed build, known or not
    no_longer_failing: tuple[str, ...] = ()  # entries of --known-failures
    changed_lines: ChangedLines = DEVICE_LINES
    scope: Scope | None = None  # of the changed build

    @property
    def unproved(self) -> list[str]:
        """What the comparison cannot vouch for, each with the way to leave it out."""
        reasons = []
        if lost := [change.kernel for change in self.changes if change.lost or change.after is None]:
            reasons.append(
                f"The changed build lacks or declines cases that the base ran, of {some_of(lost)}. "
                "If that is meant, leave them out with -k."
            )
        if unjudged := [change.kernel for change in self.changes if change.result and change.result.is_unknown_op]:
            reasons.append(
                f"parity does not know the op, so it cannot say if the new bits are right: {some_of(unjudged)}."
            )
        if self.wrong_in_both:
            reasons.append(
                f"Wrong in both builds, and so not compared past the fault: {some_of(self.wrong_in_both)}. "
                "`parity check` gives the cause. List them in --known-failures, or leave them out with -k."
            )
        return reasons

    @property
    def exit_status(self) -> int:
        return exit_status_of(any(self.same_bits or change.is_wrong for change in self.changes), self.unproved)

    @property
    def ok(self) -> bool:
        return self.exit_status == 0


def _is_new_fault(result: Result) -> bool:
    return is_fault(result.verdict) and not is_known(result)


def _cpu_library(path: Path, build: str | None) -> Path:
    if not path.is_dir():
        if not is_ggml(path):
            raise ParityError(f"{path} is no libggml-cpu. Name one, or a folder with a build of llama.cpp.")
        return path
    builds = find_subject(path).builds
    if (name := build or (next(iter(builds)) if len(builds) == 1 else "")) not in builds:
        raise ParityError(f"Say which build of {path} to compare: --build takes one of {', '.join(builds)}.")
    return builds[name].cpu_library


def _run(request: Request, progress: Progress, known_right: frozenset[str] = frozenset()) -> Checked:
    with Checker(request, progress) as checker:
        checker.known_right = known_right
        report = run_check(checker)
    if not report.checked:
        why = next((build.why_skipped for build in report.builds if build.why_skipped), "it runs no op that matches -k")
        raise ParityError(f"Nothing was checked in {request.llama or request.lib[0]}: {why}.")
    return Checked(report, {kernel: digests for (kernel, _), digests in checker.digests.items()})


def _right_digests(base: Checked) -> frozenset[str]:
    """A node to which the changed build gives the base's bits needs no second judgement."""
    passed = (result.kernel for result in base.report.checked if result.is_pass)
    return frozenset(digest for kernel in passed for digest in base.digests.get(kernel, {}).values())


def _change(name: str, results: list[Result | None], before: Digests, after: Digests) -> Change | None:
    """How a kernel differs between the two builds, from its result and its digests in each. None if it does not."""
    # A conviction ends a kernel's runs, so those that one build never reached say nothing.
    # An unknown op's runs are named after their inputs, and only equal inputs must give equal bits.
    is_cut_short = any(result and (_is_new_fault(result) or result.is_unknown_op) for result in results)
    runs = [run for run in before | after if not is_cut_short or (run in before and run in after)]
    changed = tuple(run for run in runs if before.get(run) != after.get(run))
    was, now = (result.verdict if result else None for result in results)
    lost = tuple(run for run in runs if run not in after)
    return Change(name, was, now, changed, len(runs), results[1], lost) if changed or was != now else None


def _new_exports(base: Path, changed: Path) -> tuple[str, ...]:
    old = exported_functions(base)
    return tuple(name for names in unchecked_exports(changed).values() for name in names if name not in old)


def compare_builds(
    base: Path,
    changed: Path,
    request: Request,
    build: str | None = None,
    same_bits: bool = False,
    progress: Progress = no_progress,
) -> Comparison:
    """Checks `base` and `changed`, and compares their outputs. Each is a libggml-cpu or a folder with a llama.cpp.
    `request` has the other options of both checks."""
    if request.backend and build:
        raise ParityError("--build chooses among CPU libraries, so leave it out with --backend.")
    if build and not (base.is_dir() or changed.is_dir()):
        raise ParityError("--build chooses among the libraries of a folder, so leave it out where both are files.")
    request = replace(request, effort=request.effort or os.environ.get(EFFORT_VARIABLE) or "quick")
    requests = [
        replace(request, llama=path) if request.backend else replace(request, lib=[_cpu_library(path, build)])
        for path in (base, changed)
    ]
    old, before = of_base = cached_check(requests[0], lambda: _run(requests[0], part_of(progress, 0, 2, "base: ")))
    run_changed = partial(_run, progress=part_of(progress, 1, 2, "changed: "), known_right=_right_digests(of_base))
    if request.backend:
        (new, after), lines = run_changed(requests[1]), DEVICE_LINES
    else:
        with ChangeCoverage(Path(requests[0].lib[0]), Path(requests[1].lib[0])) as coverage:
            new, after = run_changed(replace(requests[1], line_watches=coverage.watches))
            lines = coverage.result()
    was: Mapping[str, Result] = {result.kernel: result for result in old.checked}
    now: Mapping[str, Result] = {result.kernel: result for result in new.checked}
    found = {
        name: _change(name, [was.get(name), now.get(name)], before.get(name, {}), after.get(name, {}))
        for name in {**now, **was}
    }
    for name in [name for name, change in found.items() if not change and now[name].is_unknown_op]:
        if before[name].keys().isdisjoint(after[name]):  # nothing was compared, so it is not known to be unchanged
            del found[name]
    changes = tuple(sorted(filter(None, found.values()), key=lambda change: not change.is_wrong))
    unchanged = tuple(name for name, change in found.items() if not change)
    wrong = tuple(name for name in unchanged if _is_new_fault(now[name]))
    added = () if request.backend else _new_exports(*(Path(side.lib[0]) for side in requests))
    return Comparison(
        str(base),
        str(changed),
        changes,
        unchanged,
        wrong,
        new.not_checked,
        same_bits,
        added,
        faults=tuple(result for result in new.checked if is_fault(result.verdict)),
        no_longer_failing=new.no_longer_failing,
        changed_lines=lines,
        scope=new.builds[0].scope,
    )
