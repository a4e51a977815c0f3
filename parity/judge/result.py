"""What a check found. The terminal, JSON, HTML and pytest messages are views of these."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import get_args

from parity.native.targets import Ran
from parity.ops.base import Verdict
from parity.reference.llama import Fingerprint
from parity.reference.oracle import Source
from parity.subjects.kernel import Kernel
from parity.subjects.library import Build

VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
OTHER_LIBM = "libm-differs"


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=VERDICTS.index)


@dataclass(frozen=True)
class Mismatch:
    """The first value that differs, in the case that decided the verdict."""

    case: str
    position: str
    got: str  # hex, then the value
    want: str
    ulp: int | None = None
    map: tuple[str, ...] = ()  # the output, scaled down: `x` where a value differs, `.` elsewhere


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
    effort: str | None = None  # that of its generated cases; none if it got none
    generated: int = 0  # how many of them ran
    largest: dict[str, int] = field(default_factory=dict, hash=False)  # their greatest size on each axis, and `outputs`


def cannot_run(kernel: Kernel, build: Build) -> Result:
    skipped = Result(kernel.name, build.label, None, "skipped", str(kernel.op))
    return replace(skipped, cause="cannot-run-here", detail=build.why_skipped, fix=build.install_line)


def excused(result: Result) -> Result:
    """For our own kernels. They call libm as llama.cpp does, so on musl, say, they have nothing to equal."""
    return replace(result, verdict="skipped") if result.cause == OTHER_LIBM else result


@dataclass(frozen=True)
class SourceLines:
    file: str
    function: str
    lines: tuple[tuple[int, int], ...]  # the first and the last of each run


@dataclass(frozen=True)
class BuildStatus:
    label: str
    ran: Ran | None
    name: str = ""  # what it calls itself
    why_skipped: str = ""
    packages: tuple[str, ...] = ()
    never_ran: tuple[SourceLines, ...] | None = None  # none where that cannot be known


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

    @property
    def checked(self) -> list[Result]:
        return [result for result in self.results if result.verdict != "skipped"]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.checked if result.verdict not in ("exact", *self.accept)]

    @property
    def missing_builds(self) -> list[str]:
        return [label for label in self.require if all(result.build != label for result in self.checked)]

    @property
    def exit_status(self) -> int:
        if self.failures or self.missing_builds:
            return 1
        return 0 if self.checked else 2

    @property
    def ok(self) -> bool:
        return self.exit_status == 0

    def fitting_builds(self, label: str) -> list[str]:
        """The llama.cpp builds that every kernel of one of the library's builds equals."""
        each = [
            [name.partition("/")[0] for name in result.matches if name.partition("/")[2] in (path, "chunk")]
            for result in self.checked
            if result.build == label
            for path in [(result.reference or "").partition("/")[2].replace("chunk", "vec_dot")]
        ]
        return [build for build in dict.fromkeys(each[0]) if all(build in builds for builds in each)] if each else []
