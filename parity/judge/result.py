"""What a check found. The terminal, JSON, HTML and pytest messages are views of these."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from parity.native.targets import Ran
from parity.ops.base import parse_reference
from parity.reference.llama import Fingerprint
from parity.reference.oracle import Source
from parity.subjects.kernel import Kernel
from parity.subjects.library import Build
from parity.subjects.manifest import CommentedOut
from parity.verdicts import Verdict, is_fault
from parity.words import some_of

OTHER_LIBM = "libm-differs"
UNKNOWN_OP = "unknown-op"
WHOLE_MODEL = "model"  # the `op` of a result for whole graphs, and how its name begins


def exit_status_of(has_fault: bool, unproved: Sequence[str]) -> int:
    """The rule of every command. `unproved` says what was asked about and could not be checked."""
    if has_fault:
        return 1
    return 2 if unproved else 0


@dataclass(frozen=True)
class Mismatch:
    """The first value that differs, in the case that decided the verdict."""

    case: str
    position: str
    got: str  # hex, then the value
    want: str
    ulp: int | None = None
    map: tuple[str, ...] = ()  # the output, scaled down: `x` where a value differs, `.` elsewhere
    error_share: float | None = None  # the case's largest error, as a multiple of the error that the bound allows
    wrong_values: int = 0  # how many values, of all the cases that ran, rounding cannot explain


@dataclass(frozen=True)
class Result:
    """One kernel in one build, with the worst verdict of its cases."""

    kernel: str
    build: str
    ran: Ran | None
    verdict: Verdict
    op: str = ""
    reference: str | None = None  # the closest one allowed
    source: Source | None = None
    matches: tuple[str, ...] = ()
    cause: str | None = None
    detail: str = ""
    values: int = 0
    differing: int = 0
    cases: int = 0
    max_ulp: int | None = None
    ulp_histogram: tuple[int, ...] = ()  # entry i counts distances of 2^(i-1) to 2^i - 1; entry 0 is +0 against -0
    first: Mismatch | None = None
    fix: str | None = None
    smallest: str | None = None  # the shrunk input
    reproducer: str | None = None  # the C file that shows it
    again: str | None = None
    warnings: tuple[str, ...] = ()
    scalar: bool = False  # the manifest says that this build has no vector code for it
    failed_cases: dict[str, Verdict] = field(default_factory=dict, hash=False)  # first, the one that `detail` is about
    known_cases: tuple[str, ...] = ()  # those of them that --known-failures lists
    needs_bits: bool = True  # false for ggml's nodes, for which `rounding` is a pass
    effort: str | None = None  # that of its generated cases; none if it got none
    generated: int = 0  # how many of them ran
    largest: dict[str, int] = field(default_factory=dict, hash=False)  # their greatest size on each axis, and `outputs`

    @property
    def is_unknown_op(self) -> bool:
        """Whether this is an op of a model's graph for which parity has no formula, such as one that a fork adds."""
        return self.cause == UNKNOWN_OP

    @property
    def is_pass(self) -> bool:
        """Whether it passes without --accept."""
        return self.verdict == "exact" or (self.verdict == "rounding" and not self.needs_bits)


def new_cases(result: Result) -> list[str]:
    return [case for case in result.failed_cases if case not in result.known_cases]


def is_known(result: Result) -> bool:
    """Whether the kernel fails, and only on cases that --known-failures lists."""
    return bool(result.known_cases) and not new_cases(result)


def _equal_builds(result: Result) -> list[str]:
    """The llama.cpp builds whose bits the kernel has, on the path that it was compared with."""
    if is_fault(result.verdict):  # its `matches` are of the cases that came before the fault
        return []
    paths = {"chunk"}  # a build's quantizers of weights have only this path
    if result.reference:
        path = parse_reference(result.reference).path
        paths.add("vec_dot" if path == "chunk" else path)
    return [match.build for match in map(parse_reference, result.matches) if match.path in paths]


def cannot_run(kernel: Kernel, build: Build) -> Result:
    skipped = Result(kernel.name, build.label, None, "skipped", str(kernel.op))
    return replace(skipped, cause="cannot-run-here", detail=build.why_skipped, fix=build.install_line)


def excused(result: Result) -> Result:
    """The result for one of our own kernels, as skipped if the cause is another libm. They call libm as llama.cpp does,
    so on musl, say, they have nothing to equal."""
    return replace(result, verdict="skipped") if result.cause == OTHER_LIBM else result


@dataclass(frozen=True)
class SourceLines:
    file: str
    function: str
    lines: tuple[tuple[int, int], ...]  # the first and the last of each run


@dataclass(frozen=True)
class Scope:
    """How much of a ggml build a check judged."""

    ops_checked: int
    ops: int  # all that the build has

    def __str__(self) -> str:
        return f"{self.ops_checked} of {self.ops} ops"


@dataclass(frozen=True)
class BuildStatus:
    label: str
    ran: Ran | None
    name: str = ""  # what it calls itself
    why_skipped: str = ""
    packages: tuple[str, ...] = ()
    never_ran: tuple[SourceLines, ...] | None = None  # none where that cannot be known
    lacks_every_kernel: bool = False  # its library exports no function of the manifest
    scope: Scope | None = None  # for a build of ggml


@dataclass(frozen=True)
class NotChecked:
    """What a ggml build has, and the check left out for one reason."""

    build: str
    why: str
    names: tuple[str, ...]


@dataclass(frozen=True)
class TypeCoverage:
    type: str
    tensors: int
    weights: int
    rows: int
    rows_checked: int
    sections: tuple[str, ...]  # in which the library has a kernel for it


@dataclass(frozen=True)
class Coverage:
    model: str
    types: tuple[TypeCoverage, ...]
    left_out: tuple[str, ...] = ()


@dataclass(frozen=True)
class Report:
    results: tuple[Result, ...]
    builds: tuple[BuildStatus, ...]
    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)  # by the build that a reference names
    coverage: Coverage | None = None
    require: tuple[str, ...] = ()
    accept: tuple[Verdict, ...] = ()
    seed: int = 0
    effort: str | None = None
    not_checked: tuple[NotChecked, ...] = field(default=(), kw_only=True)
    commented_out: tuple[CommentedOut, ...] = field(default=(), kw_only=True)
    no_longer_failing: tuple[str, ...] = field(default=(), kw_only=True)  # entries of --known-failures

    @property
    def checked(self) -> list[Result]:
        return [result for result in self.results if result.verdict != "skipped"]

    @property
    def failures(self) -> list[Result]:
        return [
            result
            for result in self.checked
            if not (result.is_pass or is_known(result) or result.verdict in self.accept)
        ]

    @property
    def missing_builds(self) -> list[str]:
        return [label for label in self.require if all(result.build != label for result in self.checked)]

    @property
    def unproved(self) -> list[str]:
        """What was asked about and could not be checked, each with the way to supply it."""
        reasons = []
        why_skipped = {build.label: build.why_skipped for build in self.builds}
        for label in self.missing_builds:
            why = why_skipped.get(label) or "--isa or -k left it nothing to check"
            reasons.append(f"{label} is required, but did not run: {why}.")
        if empty := [build.label for build in self.builds if build.lacks_every_kernel]:
            reasons.append(
                f"The library of {some_of(empty)} exports none of the kernels. "
                "Correct its path, or name the other builds with --isa."
            )
        if unknown := [result.kernel for result in self.failures if result.is_unknown_op]:
            reasons.append(
                f"parity has no formula for {some_of(unknown)}. Give --accept unchecked if it is enough that "
                "the routes through the model agree."
            )
        unreferenced = (result for result in self.failures if not result.is_unknown_op)
        if unchecked := [result.kernel for result in unreferenced if result.verdict == "unchecked"]:
            reasons.append(
                f"There was no reference for the bits of {some_of(unchecked)}. "
                "Give --llama, or --accept unchecked if the float64 bound is enough."
            )
        if stopped := [result for result in self.results if is_unexcused_skip(self, result)]:
            reasons.append(
                f"Not run: {some_of(f'{result.kernel} in {result.build}' for result in stopped)} "
                f"({stopped[0].detail}). Leave them out with -k, or give --accept skipped."
            )
        if not self.checked:
            reasons.append(f"Nothing was checked: {_why_nothing_ran(self)}.")
        return reasons

    @property
    def exit_status(self) -> int:
        return exit_status_of(any(result.verdict != "unchecked" for result in self.failures), self.unproved)

    @property
    def ok(self) -> bool:
        return self.exit_status == 0

    def fitting_builds(self, label: str) -> list[str]:
        """The llama.cpp builds that every kernel of one of the library's builds equals."""
        each = [_equal_builds(result) for result in self.checked if result.build == label and result.needs_bits]
        return [build for build in dict.fromkeys(each[0]) if all(build in builds for builds in each)] if each else []


def is_unexcused_skip(report: Report, result: Result) -> bool:
    """Whether a kernel was skipped because parity cannot call it, or this CPU cannot and its build is required."""
    if result.verdict != "skipped" or not result.ran or "skipped" in report.accept:
        return False
    return result.cause == "cannot-call" or (result.cause == "cannot-run-here" and result.build in report.require)


def _why_nothing_ran(report: Report) -> str:
    if not any(build.ran for build in report.builds):
        return "every build was skipped"
    if report.results:
        return "every kernel was skipped, or declined by the backend"
    return "no kernel and case match -k"
