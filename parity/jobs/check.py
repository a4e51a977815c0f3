"""The main job: every kernel, in every build, on every case."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import chain, count, product
from pathlib import Path
from typing import Self

from parity.arrays import Array
from parity.diagnose.explain import explain
from parity.diagnose.reproducer import check_reproducers
from parity.errors import ParityError
from parity.generated.judge import add_generated
from parity.generated.plan import GENERATED, Draw, Pools, Signature, plan
from parity.generated.run import run_generated
from parity.generated.sizes import DEFAULT_EFFORT, EFFORTS, Effort, effort_named
from parity.inputs.model import open_model
from parity.inputs.noise import Noise
from parity.jobs.backend import Digests, GraphChecker, digest_of, open_backend
from parity.jobs.coverage import coverage_of
from parity.jobs.dispatch import Dispatcher
from parity.jobs.request import Request, accepted_verdicts
from parity.judge.case_judge import CaseJudge
from parity.judge.result import BuildStatus, NotChecked, Report, Result, SourceLines, cannot_run, excused
from parity.judge.tally import Tally
from parity.native.line_coverage import LineCoverage
from parity.native.process import Worker
from parity.native.targets import Runtime, all_rows
from parity.ops import all_ops, op_named
from parity.ops.base import PATHS, Case, CaseMaker, InLlama, Op, Reference, parse_reference
from parity.ops.fusions import FUSED
from parity.ops.suite import Suite, tensors_for
from parity.progress import Progress, no_progress
from parity.reference.llama import Fingerprint
from parity.reference.oracle import Oracle, open_oracle, require_served
from parity.selection import Selection
from parity.subjects.backend import Backend
from parity.subjects.ggml_files import unchecked_exports
from parity.subjects.invocation import NativeSubject
from parity.subjects.kernel import Kernel
from parity.subjects.library import Build, Library
from parity.subjects.lineup import Lineup, find_lineup
from parity.subjects.narrow import wide
from parity.subjects.subject import Subject
from parity.verdicts import is_fault

OPS_FOR_A_PROCESS, MOST_SHARES = 16, 4
JUDGES_FOR_POOLS, JUDGES_FOR_FIXED_CASES = 32, 64  # as many as an op has of each, at the quick effort
NO_LIMIT_SECONDS = 1 << 24  # each call of a kernel has a limit of its own
BY_HISTORY = ("stateful", "not-repeatable", "write-after-return")


def _path(value: str | Path | None) -> Path | None:
    return Path(value) if value else None


def _graph_names(backends: Sequence[Backend]) -> Iterator[str]:
    """What -k can match of a check of ggml's graphs, beside the ops and their cases."""
    yield FUSED
    yield from (f"{op}/{path}" for op in all_ops() for path in InLlama.of(op).paths)
    yield from (subject.kernel.name for op in all_ops() for backend in backends for subject in backend.subjects(op))


class Checker:
    """Holds the workers and the reference for as many checks as are wanted."""

    def __init__(self, request: Request, by_cell: bool = False) -> None:
        """`by_cell` is for one subject at a time. It needs no thread, and the next can use its cases and judges."""
        self.request = request
        self.selection = Selection(request.select)
        self.accept = accepted_verdicts(request.accept)
        self.suite = Suite(open_model(request.model) if request.model else None, request.seed, request.all_rows)
        named = request.effort or os.environ.get("PARITY_EFFORT")
        self.effort, self._is_effort_named = effort_named(named or DEFAULT_EFFORT), bool(named)
        self._progress: Progress = no_progress
        self._convicted: set[str] = set()  # the builds that have such a kernel
        self._stack = ExitStack()
        self._dispatcher = self._stack.enter_context(closing(Dispatcher(has_threads=not by_cell)))
        self._libraries: dict[str, Library] = {}
        kept_judges = JUDGES_FOR_POOLS if by_cell else 1
        self._cases_of: Callable[[Op], Iterable[Case]] = self.suite.cases
        if by_cell and not request.model:  # a model's cases may not all fit in memory
            self._cases_of = lru_cache(1)(lambda op: list(self.suite.cases(op)))
            kept_judges += JUDGES_FOR_FIXED_CASES
        self._judge_of = lru_cache(kept_judges)(lambda case: CaseJudge(case, self.oracle))
        self._pools_of = lru_cache(1)(lambda op: Pools(op, request.seed))
        self._rows_checked: Counter[str] = Counter()
        self.digests: dict[tuple[str, str], Digests] = defaultdict(dict)  # of ggml's outputs, by kernel and build

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._dispatcher.stop()
        self._stack.close()
        self._judge_of.cache_clear()
        self._pools_of.cache_clear()

    @cached_property
    def lineup(self) -> Lineup:
        return find_lineup(_path(self.request.kernels), self.request.lib)

    @cached_property
    def kernels(self) -> list[Kernel]:
        """Those that -k may select a case of."""
        further = " ".join([self.suite.tensor_names, *self.lineup.choices])
        return [it for it in self.lineup.kernels if self.selection.may_take(it.name, str(it.op), further=further)]

    @cached_property
    def oracle(self) -> Oracle:
        llama = None if self.request.backend else self.request.llama  # where it holds the subject, it is no reference
        oracle = open_oracle(_path(llama), _path(self.request.dumps), self.suite)
        return self._stack.enter_context(closing(oracle))

    @cached_property
    def _cpu_backends(self) -> list[Backend]:
        """Of a ggml's CPU libraries, those that can run here."""
        builds = self.lineup.builds(self.request.isa)
        backends = (Backend(build.label, build.path, self.request.timeout) for build in builds if build.path)
        return [self._stack.enter_context(closing(backend)) for backend in backends]

    def library(self, build: Build) -> Library:
        if build.label not in self._libraries:
            library = Library(build, self.lineup.manifest.init, self.request.timeout)
            library.lines = LineCoverage.of(library.path) if build.ran == "native" and self.lineup.libraries else None
            self._libraries[build.label] = self._stack.enter_context(closing(library))
        return self._libraries[build.label]

    def against(self, kernel: Kernel) -> list[Reference]:
        named = [parse_reference(name) for name in self.request.against or kernel.against]
        if not (self.request.lib and self.lineup.is_ggml):
            return named
        # Its graphs answer for the other paths.
        return [it if it.path in ("generic", "chunk") else Reference(it.build) for it in named]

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
        return NativeSubject(kernel, library)

    def check_subjects(
        self, op: Op, subjects: Sequence[Subject], strict: bool, cases: Sequence[Case] = (), generates: bool = True
    ) -> list[Result]:
        """Kernels of one op, on `cases` or else on all of the suite's that -k selects, and then on generated ones."""
        tallies: dict[Subject, Tally] = {}
        rows_checked = 0
        chosen = ((case, [it for it in subjects if self._takes(it, case)]) for case in cases or self._cases_of(op))
        for case, all_runs in self._dispatcher.run((case, takers) for case, takers in chosen if takers):
            judge = self._judge_of(case)
            for runs in all_runs:
                if runs.subject not in tallies:
                    tallies[runs.subject] = self._new_tally(runs.subject, strict)
                tallies[runs.subject].add(judge, runs.whole)
                self._note_digest(runs.subject, case, runs.whole.output)
                for probe, outcome in runs.probed:
                    assert runs.whole.output is not None
                    tallies[runs.subject].add_probe(judge, probe, outcome, runs.whole.output)
            rows_checked += case.rows if all_runs and case.row_numbers is not None else 0
        self._rows_checked[op.format.name] = max(self._rows_checked[op.format.name], rows_checked)
        wanted = [it for it in subjects if generates and self._is_selected(it, GENERATED)]
        pools = self._pools_of(op)
        for subject in (it for it in wanted if it not in tallies):
            # Generated cases have no recorded bits, so one case that has them says which reference the kernel follows.
            tallies[subject] = self._new_tally(subject, strict)
            if first_case := next(filter(subject.takes, self.suite.cases(op)), None):
                tallies[subject].add(CaseJudge(first_case, self.oracle), subject.run(first_case))
        failed = self._generate(pools, [tallies[it] for it in wanted if not tallies[it].is_over])
        results = {subject: self._result(it, pools, failed.get(it)) for subject, it in tallies.items()}
        return [self._alone(subject, result, results, strict, cases) for subject, result in results.items()]

    def _note_digest(self, subject: Subject, case: Case, output: Array | None) -> None:
        if self.request.lib and self.lineup.is_ggml and not case.undefined:
            self.digests[subject.kernel.name, subject.build][case.name] = digest_of(case, output)

    def _new_tally(self, subject: Subject, strict: bool) -> Tally:
        op = wide(subject.kernel.op)
        return Tally(subject, self.oracle.references(op), self.oracle.allowed(op, self.against(subject.kernel)), strict)

    def _effort_for(self, subject: Subject) -> Effort:
        """Our own kernels are many, so unless an effort is named, only the tiled ones of one build get the default."""
        if self._is_effort_named or not subject.in_worker or self.lineup.libraries:
            return self.effort
        return self.effort if subject.build == self._best_build and subject.kernel.pack else EFFORTS["quick"]

    @cached_property
    def _best_build(self) -> str | None:
        labels = self.lineup.known(self.request.isa, "--isa") or self.lineup.labels
        return next((label for label in reversed(labels) if all_rows()[label].is_native), None)

    def _generate(self, pools: Pools, tallies: Sequence[Tally]) -> dict[Tally, Draw]:
        op, plans, started = pools.op, {}, {}
        for tally in tallies:
            effort = self._effort_for(tally.subject)
            if (key := (Signature.of(tally.subject), effort)) not in plans:
                plans[key] = plan(op, *key, self.request.seed, self.suite.shapes(op))
            tally.effort, goes_on = effort.name, self._counter(tally.subject, len(plans[key]))
            task = partial(run_generated, tally.subject, pools, plans[key], goes_on)
            started[tally] = self._dispatcher.start(tally.subject, task)
        return add_generated({tally: future.result() for tally, future in started.items()}, self.oracle, self._judge_of)

    def _counter(self, subject: Subject, total: int) -> Callable[[], bool]:
        done = count()

        def goes_on() -> bool:
            self._progress(next(done), total, f"{subject.kernel.name}: generated cases")
            return self._dispatcher.goes_on

        return goes_on

    def _alone(
        self, subject: Subject, result: Result, beside: Mapping[Subject, Result], strict: bool, cases: Sequence[Case]
    ) -> Result:
        """A faulty kernel can harm the others in its process. One that fails only after earlier calls runs again."""
        others = (it for other, it in beside.items() if other is not subject and it.build == result.build)
        has_faulty_neighbour = any(is_fault(it.verdict) for it in others) or result.build in self._convicted
        if result.cause == "stateful" and has_faulty_neighbour and isinstance(subject, NativeSubject):
            subject.library.close()
            self._convicted.discard(result.build)
            (result,) = self.check_subjects(subject.kernel.op, [subject], strict, cases, generates=not cases)
        if has_faulty_neighbour or is_fault(result.verdict):
            self._convicted.add(result.build)
        return result

    def _is_selected(self, subject: Subject, case_name: str) -> bool:
        return self.selection.takes(subject.kernel.name, subject.build, str(subject.kernel.op), case_name)

    def _takes(self, subject: Subject, case: Case) -> bool:
        return subject.takes(case) and self._is_selected(subject, case.name)

    def _result(self, tally: Tally, pools: Pools, draw: Draw | None) -> Result:
        result, finding = tally.result("; point --llama at a llama.cpp that can run it"), tally.deciding()
        if tally.subject.in_worker and not self.lineup.libraries:
            result = excused(result)
        if not finding or result.verdict == "skipped":
            return result
        subject, kernel = tally.subject, tally.subject.kernel
        if isinstance(subject, NativeSubject) and kernel.sums_stretches and not finding.convicts:
            # The float order between its calls is not the kernel's, so no experiment may look at that.
            tally.subject = NativeSubject(replace(kernel, in_stretches=False), subject.library)
        result = explain(result, tally, self.oracle, _path(self.request.reproducers), (pools, draw) if draw else None)
        if not isinstance(tally.subject, NativeSubject):
            return result
        # Another order may pass any one case by matching some build, and state needs the calls before it.
        fails_alone = finding.convicts and not finding.case.generated and result.cause not in BY_HISTORY
        again = self.request.command(result.kernel, result.build, finding.case.name if fails_alone else None)
        return replace(result, again=again)

    def check_callable(self, subject: Subject, progress: Progress) -> Report:
        self._progress, kernel = progress, subject.kernel
        self._require_selected([kernel.name, subject.build], [kernel.op])
        self.require_usable([kernel], [kernel])
        results = self.check_subjects(kernel.op, [subject], strict=False)
        return self.report(results, [BuildStatus(subject.build, subject.ran)], [kernel])

    def run(self, progress: Progress = no_progress) -> Report:
        self._progress = progress
        if self.request.backend:
            return self._check_backend(self.request.backend)
        lineup = self.lineup
        require = lineup.known(self.request.require, "--require")
        kernels = self.kernels
        self.require_runnable()
        progress(0, 0, "building")
        builds = lineup.builds(self.request.isa)
        statuses = tuple(map(self.status, builds))
        ops, results = list(dict.fromkeys(kernel.op for kernel in kernels)), []
        # One interpreter cannot keep two cores busy. Lines that never ran are gathered in one, so only ours are shared.
        shares = (
            1 if lineup.libraries else min(len(os.sched_getaffinity(0)), len(ops) // OPS_FOR_A_PROCESS, MOST_SHARES)
        )
        others = [self._start_share(ops[share::shares]) for share in range(1, shares)]
        own = ops[:: max(shares, 1)]
        for done, op in enumerate(own):
            progress(done, len(own), str(op))
            results += self.check_op(op, builds)
        for their_results, rows_checked in map(next, others):
            results += their_results
            self._rows_checked |= rows_checked
        places = {name: place for place, name in enumerate([*(it.name for it in kernels), *lineup.choices])}
        results.sort(key=lambda result: (places[result.kernel], places[result.build]))
        gaps: list[NotChecked] = []
        if lineup.is_ggml:
            of_graphs, graphs = self._check_graphs(self._cpu_backends)
            for label, file in ((build.label, build.path) for build in builds if build.path):
                for why, names in unchecked_exports(file).items():
                    graphs.leave_out(label, why, *names)
            results, gaps = results + of_graphs, graphs.not_checked
        report = self.report(results, list(map(self._with_lines, statuses)), lineup.kernels, require)
        return replace(report, not_checked=tuple(gaps), commented_out=lineup.commented_out)

    def _check_backend(self, name: str) -> Report:
        request = self.request
        if not request.llama:
            raise ParityError("--backend needs --llama, the llama.cpp that has it.")
        if request.lib or request.kernels or request.isa:
            raise ParityError("--backend names what is checked, so leave out --lib, --kernels and --isa.")
        if unknown := set(request.require) - {name, "all"}:
            raise ParityError(f"--require: there is no build {min(unknown)!r}, only {name!r}.")
        backend = open_backend(name, Path(request.llama), request.timeout)
        self._stack.enter_context(closing(backend))
        self._require_selected(chain([name], _graph_names([backend])), all_ops())
        results, graphs = self._check_graphs([backend])
        status = BuildStatus(name, backend.build.ran, backend.description)
        ran = {op_named(it.op) for it in results if it.verdict != "skipped"}
        declined, kinds = {op_named(it.op) for it in results} - ran, {op.name for op in ran}
        # A type that -k left out is not one that the device lacks.
        kernels = [Kernel(str(op), op) for op in all_ops() if op.name in kinds and op not in declined]
        report = self.report(results, [status], kernels, [name] * bool(request.require))
        return replace(report, not_checked=tuple(graphs.not_checked))

    def _check_graphs(self, backends: Sequence[Backend]) -> tuple[list[Result], GraphChecker]:
        """They are many, so they get the quick effort unless one is named."""
        effort = self.effort.name if self._is_effort_named else "quick"
        graphs, results = GraphChecker(backends, self.request, self.suite, self.oracle, effort), []
        for backend in backends:
            others = sorted(backend.extra_buffers.keys() - PATHS.keys()) if backend.is_cpu else ()
            graphs.leave_out(backend.build.label, "buffer types that parity does not know", *others)
        for done, op in enumerate(graphs.ops):
            self._progress(done, len(graphs.ops), f"{op}: graphs")
            results += graphs.check(op)
        self._rows_checked |= graphs.rows_checked
        self.digests |= graphs.digests
        return results, graphs

    def check_op(self, op: Op, builds: Sequence[Build]) -> list[Result]:
        cells = [self.subject(kernel, build) for kernel in self.kernels if kernel.op == op for build in builds]
        checked = self.check_subjects(op, [it for it in cells if isinstance(it, Subject)], self.lineup.manifest.strict)
        return checked + [it for it in cells if isinstance(it, Result) and self._shows(it, checked)]

    def _start_share(self, ops: Sequence[Op]) -> Iterator[tuple[list[Result], Counter[str]]]:
        messages = Worker(Runtime()).stream(NO_LIMIT_SECONDS, self._check_share, self.request, set(map(str, ops)))
        self._stack.callback(messages.close)
        next(messages)
        return messages

    @classmethod
    def _check_share(cls, send: Callable[[object], None], request: Request, names: Collection[str]) -> None:
        send("started")
        with cls(request) as checker:
            builds = checker.lineup.builds(request.isa)
            ops = dict.fromkeys(kernel.op for kernel in checker.kernels if str(kernel.op) in names)
            send(([result for op in ops for result in checker.check_op(op, builds)], checker._rows_checked))

    def _shows(self, skipped: Result, checked: Sequence[Result]) -> bool:
        """A skipped cell has no cases for -k to match, so it also shows wherever another build of its kernel does."""
        names = skipped.kernel, skipped.build, skipped.op
        if skipped.cause == "cannot-call":  # it decides the exit status, so it must show just where -k asks for it
            cases = chain([GENERATED], self.suite.case_names([op_named(skipped.op)]))
            return any(self.selection.takes(*names, case) for case in cases)
        beside_another = any(it.kernel == skipped.kernel for it in checked)
        return self.selection.takes(*names) or (beside_another and self.selection.may_take(*names))

    def require_usable(self, kernels: Sequence[Kernel], listed: Sequence[Kernel]) -> None:
        """`kernels` are those that -k leaves of the `listed`."""
        wanted: dict[Reference, list[Op]] = {}
        for kernel in kernels:
            for reference in self.against(kernel):
                wanted.setdefault(reference, []).append(wide(kernel.op))
        # One kernel's path may be missing from a build that serves the others. That kernel is then unchecked.
        serving = {it.build for it, ops in wanted.items() if any(self.oracle.allowed(op, [it]) for op in ops)}
        for reference, ops in wanted.items():
            if reference in map(parse_reference, self.request.against) or reference.build not in serving:
                require_served(self.oracle, reference, ops)
        model = self.suite.model
        if model and not any(tensors_for(kernel.op, model) for kernel in listed):
            types = ", ".join(sorted({tensor.format.name for tensor in model.tensors.values()})) or "no tensors"
            raise ParityError(f"No kernel takes a tensor of {model.path}, which has {types}. Leave the model out.")

    def _require_selected(self, names: Iterable[str], ops: Iterable[Op]) -> None:
        """Each word of -k must be in one of `names`, or in the name of one of `ops` or of a case of theirs."""
        ops = list(dict.fromkeys(ops))
        # Types differ a little in their fixed cases, and one list of cases should serve a test of every type.
        sections = {op.name for op in ops}
        other_types = (op for op in all_ops() if op.name in sections and op not in ops)
        their_cases = (case.name for op in other_types for case in CaseMaker.of(op).cases(Noise(str(op))))
        cases = chain([GENERATED], self.suite.case_names(ops), their_cases)
        self.selection.require_matches(chain(map(str, ops), names, cases))

    def require_runnable(self) -> None:
        """Refuses a request that cannot be met, before any kernel runs."""
        lineup = self.lineup
        labels = lineup.known(self.request.isa, "--isa") or lineup.labels
        names = [*lineup.choices, *(kernel.name for kernel in lineup.kernels)]
        if lineup.is_ggml:
            self._require_selected(chain(names, _graph_names(self._cpu_backends)), all_ops())
        else:
            self._require_selected(names, (kernel.op for kernel in lineup.kernels))
        self.require_usable(self.kernels, lineup.kernels)
        if self.request.reproducers:
            check_reproducers(Path(self.request.reproducers), product((kernel.name for kernel in self.kernels), labels))

    def status(self, build: Build) -> BuildStatus:
        namer = self.lineup.manifest.name
        name = self.library(build).text_from(namer) if build.path and namer else ""
        lacks = self.lineup.lacks_every_kernel(build.label)
        return BuildStatus(build.label, build.ran, name, build.why_skipped, build.packages, lacks_every_kernel=lacks)

    def _with_lines(self, status: BuildStatus) -> BuildStatus:
        lines = self._libraries[status.label].lines if status.label in self._libraries else None
        if lines is None or (unrun := lines.never_ran()) is None:
            return status
        found = ((it.file, it.function, tuple((run[0], run[-1]) for run in it.lines)) for it in unrun)
        return replace(status, never_ran=tuple(SourceLines(*it) for it in found))

    def report(
        self,
        results: Sequence[Result],
        builds: Sequence[BuildStatus],
        kernels: Sequence[Kernel],
        require: Sequence[str] = (),
    ) -> Report:
        named = dict.fromkeys(parse_reference(result.reference).build for result in results if result.reference)
        fingerprints: dict[str, Fingerprint] = {build: self.oracle.fingerprint(build) for build in named}
        coverage = coverage_of(self.suite, kernels, self._rows_checked) if kernels else None
        options = tuple(require), self.accept, self.request.seed, self.effort.name
        return Report(tuple(results), tuple(builds), fingerprints, coverage, *options)
