"""Puts a check's results together with what is known of its builds and references."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from parity.jobs.check.checker import Checker
from parity.jobs.check.coverage import coverage_of
from parity.judge.result import BuildStatus, NotChecked, Report, Result, SourceLines
from parity.ops.base import parse_reference
from parity.subjects.kernel import Kernel
from parity.subjects.library import Build


def build_status(checker: Checker, build: Build) -> BuildStatus:
    name_function = checker.lineup.manifest.name
    name = checker.library(build).text_from(name_function) if build.path and name_function else ""
    lacks = checker.lineup.lacks_every_kernel(build.label)
    return BuildStatus(build.label, build.ran, name, build.why_skipped, build.packages, lacks_every_kernel=lacks)


def with_lines_never_run(checker: Checker, status: BuildStatus) -> BuildStatus:
    """The status with the source lines that no case reached, if the build's debug information shows them."""
    library = checker.libraries.get(status.label)
    if library is None or library.lines is None or (functions := library.lines.never_ran()) is None:
        return status
    never_ran = tuple(
        SourceLines(found.file, found.function, tuple((run[0], run[-1]) for run in found.lines)) for found in functions
    )
    return replace(status, never_ran=never_ran)


def _readable_first(names: Iterable[str]) -> tuple[str, ...]:
    """Sorts the names, with C++'s mangled ones last, since a summary shows only the first few."""
    return tuple(sorted(names, key=lambda name: (name.startswith("_Z"), name)))


def make_report(
    checker: Checker,
    results: Sequence[Result],
    builds: Sequence[BuildStatus],
    kernels: Sequence[Kernel],
    require: Sequence[str] = (),
) -> Report:
    """The report of these results. It says how much of the model `kernels` cover, unless there are none."""
    references = dict.fromkeys(parse_reference(result.reference).build for result in results if result.reference)
    left_out = (NotChecked(build, why, _readable_first(names)) for (build, why), names in checker.left_out.items())
    return Report(
        results=tuple(results),
        builds=tuple(builds),
        fingerprints={build: checker.oracle.fingerprint(build) for build in references},
        coverage=coverage_of(checker.suite, kernels, checker.rows_checked) if kernels else None,
        require=tuple(require),
        accept=checker.accept,
        seed=checker.request.seed,
        effort=checker.effort.name,
        not_checked=tuple(sorted(left_out, key=lambda gap: (gap.build, gap.why))),
    )
