"""What every part of a check shares: the request, its cases, the reference, and the workers that run the kernels."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Self

from parity.arrays import Array
from parity.generated.plan import Pools
from parity.generated.sizes import DEFAULT_EFFORT, effort_named
from parity.inputs.model import open_model
from parity.jobs.check.dispatch import Dispatcher
from parity.jobs.request import Request, accepted_verdicts
from parity.judge.case_judge import CaseJudge
from parity.judge.known_failures import read_known_failures
from parity.judge.result import WHOLE_MODEL, Result, cannot_run
from parity.native.line_coverage import LineCoverage
from parity.nodes import NODE_OPS
from parity.ops.base import Case, Op, Reference, parse_reference
from parity.ops.suite import Suite
from parity.progress import Progress, no_progress
from parity.reference.oracle import Oracle, open_oracle
from parity.routes.plans import TINY_ROUTES
from parity.runners.devices import open_backend
from parity.selection import Selection
from parity.subjects.backend import Backend
from parity.subjects.ggml_types import GgmlTypes
from parity.subjects.invocation import NativeSubject
from parity.subjects.kernel import Kernel
from parity.subjects.library import Build, Library
from parity.subjects.lineup import Lineup, find_lineup
from parity.subjects.subject import Subject

EFFORT_VARIABLE = "PARITY_EFFORT"
JUDGES_FOR_POOLS, JUDGES_FOR_FIXED_CASES = 32, 64  # as many as an op has of each, at the quick effort
# As words of -k, these name ggml's ops and the tiny models. No other op's cases need be made to look for them.
GRAPH_WORDS = frozenset(name.lower() for name in (*NODE_OPS, *TINY_ROUTES, WHOLE_MODEL))
Digests = dict[str, str]  # of a kernel's outputs, by what was run


def digest_of(case: Case, output: Array | None) -> str:
    """A short hash of an output, by which `parity compare` tells whether two builds agree."""
    return "crashed" if output is None else hashlib.sha256(case.canonical(output).tobytes()).hexdigest()[:16]


def optional_path(value: str | Path | None) -> Path | None:
    return Path(value) if value else None


class Checker:
    """Holds the workers and the reference for as many checks as are wanted. Each starts when it is first needed."""

    def __init__(self, request: Request, progress: Progress = no_progress, one_kernel_at_a_time: bool = False) -> None:
        """pytest sets `one_kernel_at_a_time`. The checker then starts no threads, and keeps the cases and their judges
        for the next kernel of the same op."""
        self.request, self.progress = request, progress
        self.selection = Selection(request.select)
        self.accept = accepted_verdicts(request.accept)
        self.suite = Suite(open_model(request.model) if request.model else None, request.seed, request.all_rows)
        named = request.effort or os.environ.get(EFFORT_VARIABLE)
        self.effort, self.is_effort_named = effort_named(named or DEFAULT_EFFORT), bool(named)
        self.known_failures = read_known_failures(Path(request.known_failures)) if request.known_failures else None
        if request.lists_failures and self.known_failures is None:
            self.known_failures = frozenset()  # unless it is None, the check goes on past a failure
        self.cleanup = ExitStack()
        self.dispatcher = self.cleanup.enter_context(closing(Dispatcher(has_threads=not one_kernel_at_a_time)))
        self.libraries: dict[str, Library] = {}  # by build
        kept_judges = JUDGES_FOR_POOLS if one_kernel_at_a_time else 1
        self.cases_of: Callable[[Op], Iterable[Case]] = self.suite.cases
        if one_kernel_at_a_time and not request.model:  # a model's cases may not all fit in memory
            self.cases_of = lru_cache(1)(lambda op: list(self.suite.cases(op)))
            kept_judges += JUDGES_FOR_FIXED_CASES
        self.judge_of = lru_cache(kept_judges)(lambda case: CaseJudge(case, self.oracle))
        self.pools_of = lru_cache(1)(lambda op: Pools(op, request.seed))
        self.faulty_builds: set[str] = set()  # whose worker has run a kernel that is wrong or that crashed
        self.rows_checked: Counter[str] = Counter()  # of the model's tensors, by type
        self.digests: dict[tuple[str, str], Digests] = defaultdict(dict)  # of ggml's outputs, by kernel and build
        self.left_out: dict[tuple[str, str], set[str]] = defaultdict(set)  # what was not checked, by build and reason
        self.known_right: frozenset[str] = frozenset()  # the digests of nodes that were judged in another build

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.dispatcher.stop()
        self.cleanup.close()
        self.judge_of.cache_clear()
        self.pools_of.cache_clear()

    def leave_out(self, build: str, why: str, *names: str) -> None:
        """Records for the report that these things were not checked in a build, and why."""
        if names:
            self.left_out[build, why].update(names)

    @property
    def graph_effort(self) -> str:
        """Graphs are many, so they get the quick effort unless one is named."""
        return self.effort.name if self.is_effort_named else "quick"

    @cached_property
    def lineup(self) -> Lineup:
        """The manifest and the libraries under test, which give the kernels and the builds to check."""
        return find_lineup(optional_path(self.request.kernels), self.request.lib)

    @cached_property
    def kernels(self) -> list[Kernel]:
        """The kernels of which -k may select a case."""
        further = " ".join([self.suite.tensor_names, *self.lineup.choices])
        may_take = partial(
            self.selection.may_take, further=further, elsewhere=GRAPH_WORDS if self.lineup.is_ggml else ()
        )
        return [kernel for kernel in self.lineup.kernels if may_take(kernel.name, str(kernel.op))]

    @cached_property
    def oracle(self) -> Oracle:
        llama = None if self.request.backend else self.request.llama  # where it holds the subject, it is no reference
        oracle = open_oracle(optional_path(llama), optional_path(self.request.dumps), self.suite)
        return self.cleanup.enter_context(closing(oracle))

    @cached_property
    def backends(self) -> list[Backend]:
        """The device of --backend. Or, where the libraries under test are ggml's own, each one that can run here."""
        request, backends = self.request, []
        if request.backend and request.llama:
            backends.append(open_backend(request.backend, Path(request.llama), request.timeout))
        elif self.lineup.is_ggml:
            builds = self.lineup.builds(request.isa)
            backends += (Backend(build.label, build.path, request.timeout) for build in builds if build.path)
        for backend in backends:
            backend.line_watches = request.line_watches
        return [self.cleanup.enter_context(closing(backend)) for backend in backends]

    def library(self, build: Build) -> Library:
        if build.label not in self.libraries:
            library = Library(build, self.lineup.manifest.init, self.request.timeout)
            library.line_watches = self.request.line_watches
            if build.ran == "native" and self.lineup.libraries and not self.lineup.is_ggml:
                library.lines = LineCoverage.of(library.path)
            self.libraries[build.label] = self.cleanup.enter_context(closing(library))
        return self.libraries[build.label]

    def against(self, kernel: Kernel) -> list[Reference]:
        """The references that --against or the manifest names for the kernel. With none, any reference will do."""
        named = [parse_reference(name) for name in self.request.against or kernel.against]
        if not (self.request.lib and self.lineup.is_ggml):
            return named
        # ggml's exported functions have only these paths. The check of its graphs covers the others.
        return [wanted if wanted.path in ("generic", "chunk") else Reference(wanted.build) for wanted in named]

    def subject(self, kernel: Kernel, build: Build) -> Subject | Result:
        """The kernel ready to run, or the result that says why it cannot."""
        if build.path is None:
            return cannot_run(kernel, build)
        library = self.library(build)
        if absent := [symbol for symbol in kernel.symbols if not library.address(symbol)]:
            detail = f"this build does not export {', '.join(absent)}"
            if kernel.call.symbol in absent:
                return replace(cannot_run(kernel, build), cause="symbol-absent", detail=detail)
            # The kernel is there, and only a function that its call needs is not.
            return replace(cannot_run(kernel, build), ran=build.ran, cause="cannot-call", detail=detail)
        if self.lineup.is_ggml and (why := GgmlTypes(library).mismatch(kernel)):
            return replace(cannot_run(kernel, build), detail=f"not checked: {why}")
        return NativeSubject(kernel, library)
