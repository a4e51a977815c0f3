"""The main job: every kernel, in every build, on every case."""

import os
import shlex
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from parity.errors import ParityError, nearest
from parity.inputs.case import PART, Case, Op
from parity.inputs.model import open_model
from parity.inputs.real import fixture
from parity.inputs.suite import Suite, tensors_for
from parity.judge.case_judge import CaseJudge
from parity.judge.explain import explain
from parity.judge.probes import Probe, probes_for, probes_of
from parity.judge.result import VERDICTS, BuildStatus, Coverage, Report, Result, TypeCoverage, Verdict
from parity.judge.tally import Tally
from parity.native.invoke import NativeSubject
from parity.native.library import DEFAULT_TIMEOUT, Build, Library
from parity.native.manifest import Kernel
from parity.native.subject import Outcome, Subject
from parity.reference.names import Fingerprint, Reference, parse_reference
from parity.reference.oracle import Oracle, open_oracle, require_served
from parity.reference.record import Progress, no_progress
from parity.selection import Selection, comma_list
from parity.targets import Targets, find_targets

Runs = list[tuple[Probe | None, Outcome]]


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options of `parity check`, by the same names; `select` is -k."""

    model: str | Path | None = None
    kernels: str | Path | None = None
    lib: Sequence[str | Path] = ()
    isa: Sequence[str] = ()
    against: Sequence[str] = ()
    llama: str | Path | None = None
    dumps: str | Path | None = None
    select: str = ""
    seed: int = 0
    all_rows: bool = False
    require: Sequence[str] = ()
    accept: Sequence[str] = ()
    timeout: float = DEFAULT_TIMEOUT
    reproducers: str | Path | None = None

    @classmethod
    def of(cls, **options: Any) -> Self:
        """Takes a comma list, or one library, wherever a sequence is wanted."""
        known = [option.name for option in fields(cls)]
        for name, value in options.items():
            if name not in known:
                raise ParityError(f"Unknown option {name!r}. {nearest(name, known)}")
            if name == "lib":
                options[name] = [value] if isinstance(value, str | Path) else value or ()
            elif name in ("isa", "against", "require", "accept"):
                options[name] = comma_list([value] if isinstance(value, str) else value)
        return cls(**options)

    def command(self, kernel: str, build: str, case: str | None) -> str:
        """The command that repeats one failure."""
        words = ["parity", "check", *([str(self.model)] if self.model else [])]
        valued = {
            "--kernels": self.kernels,
            "--against": ",".join(self.against),
            "--llama": self.llama,
            "--dumps": self.dumps,
            "--seed": self.seed,
        }
        for option, value in (*valued.items(), *(("--lib", library) for library in self.lib)):
            words += [option, str(value)] if value else []
        names = [kernel, *(case or "").removesuffix(PART).replace("(", " ").replace(")", " ").split()]
        return shlex.join([*words, *["--all-rows"] * self.all_rows, "--isa", build, "-k", " and ".join(names)])


def accepted_verdicts(names: Sequence[str]) -> tuple[Verdict, ...]:
    for name in names:
        if name not in VERDICTS:
            raise ParityError(f"--accept: there is no verdict {name!r}. {nearest(name, VERDICTS)}")
    return tuple(verdict for verdict in VERDICTS if verdict in names)


def _path(value: str | Path | None) -> Path | None:
    return Path(value) if value else None


def _run_case(case: Case, probes: list[Probe], tallies: list[Tally]) -> list[Runs]:
    """The kernels of one build, which share a worker."""
    everything = []
    for tally in tallies:
        runs: Runs = [(None, tally.subject.run(case))]
        for probe in probes_for(tally.subject, probes):
            if runs[-1][1].fault:
                break
            runs.append((probe, tally.subject.run(probe.case, probe.layout)))
        everything.append(runs)
    return everything


class Checker:
    """Holds the workers and the reference for as many checks as are wanted."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.selection = Selection(request.select)
        self.accept = accepted_verdicts(request.accept)
        self.suite = Suite(open_model(request.model) if request.model else None, request.seed, request.all_rows)
        self._stack = ExitStack()
        self._threads = self._stack.enter_context(ThreadPoolExecutor((os.cpu_count() or 1) + 1))
        self._libraries: dict[str, Library] = {}
        self._judge: CaseJudge | None = None
        self._rows_checked: Counter[str] = Counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()

    @cached_property
    def targets(self) -> Targets:
        return find_targets(_path(self.request.kernels), self.request.lib)

    @cached_property
    def kernels(self) -> list[Kernel]:
        """Those that -k may select a case of."""
        further = " ".join([self.suite.tensor_names, *self.targets.labels])
        return [it for it in self.targets.kernels if self.selection.may_take(it.name, str(it.op), further=further)]

    @cached_property
    def oracle(self) -> Oracle:
        oracle = open_oracle(_path(self.request.llama), _path(self.request.dumps), self.suite)
        return self._stack.enter_context(closing(oracle))

    def library(self, build: Build) -> Library:
        if build.label not in self._libraries:
            library = Library(build, self.targets.manifest.init, self.request.timeout)
            self._libraries[build.label] = self._stack.enter_context(closing(library))
        return self._libraries[build.label]

    def against(self, kernel: Kernel) -> list[Reference]:
        return [parse_reference(name) for name in self.request.against or kernel.against]

    def subject(self, kernel: Kernel, build: Build) -> Subject | Result:
        """The kernel ready to run, or the result that says why it cannot."""
        skipped = Result(kernel.name, build.label, None, "skipped", str(kernel.op))
        if build.path is None:
            return replace(skipped, cause="cannot-run-here", detail=build.why_skipped, fix=build.install_line)
        library = self.library(build)
        if absent := [symbol for symbol in kernel.symbols if not library.address(symbol)]:
            return replace(skipped, cause="symbol-absent", detail=f"this build does not export {', '.join(absent)}")
        return NativeSubject(kernel, library)

    def check_subjects(
        self, op: Op, subjects: Sequence[Subject], strict: bool, cases: Sequence[Case] = ()
    ) -> list[Result]:
        """Kernels of one op, on `cases` or else on all of the suite's that -k selects."""
        references = self.oracle.references(op)
        tallies = [Tally(it, references, self.oracle.allowed(op, self.against(it.kernel)), strict) for it in subjects]
        rows_checked = 0
        for case in cases or self.suite.cases(op):
            by_build: dict[str, list[Tally]] = {}
            for tally in tallies:
                subject = tally.subject
                names = subject.kernel.name, subject.build, str(op), case.name
                if not tally.crashed and subject.takes(case) and self.selection.takes(*names):
                    by_build.setdefault(subject.build, []).append(tally)
            if by_build:
                self._judge_case(case, list(by_build.values()))
                rows_checked += 0 if case.row_numbers is None else case.rows
        self._rows_checked[op.format.name] = max(self._rows_checked[op.format.name], rows_checked)
        return [self._result(tally) for tally in tallies if tally.cases]

    def _judge_case(self, case: Case, groups: list[list[Tally]]) -> None:
        if self._judge is None or self._judge.case is not case:  # the cells of a matrix come case by case
            self._judge = CaseJudge(case, self.oracle)
        judge, run = self._judge, partial(_run_case, case, probes_of(case))
        # A Python callable must stay in its caller's thread.
        for group, runs_by_tally in zip(
            groups, (map if len(groups) == 1 else self._threads.map)(run, groups), strict=True
        ):
            for tally, ((_, whole), *probed) in zip(group, runs_by_tally, strict=True):
                tally.add(judge, whole)
                for probe, outcome in probed:
                    assert probe
                    assert whole.output is not None
                    tally.add_probe(judge, probe, outcome, whole.output)

    def _result(self, tally: Tally) -> Result:
        result, finding = tally.result(), tally.deciding()
        if not finding:
            return result
        result = explain(result, tally, self.oracle, _path(self.request.reproducers))
        if not isinstance(tally.subject, NativeSubject):
            return result
        # Another order may pass any one case by matching some build, so that failure needs them all.
        case = finding.case.name if finding.verdict in ("wrong", "crashed") else None
        return replace(result, again=self.request.command(result.kernel, result.build, case))

    def run(self, progress: Progress = no_progress) -> Report:
        targets = self.targets
        require = targets.known(self.request.require, "--require")
        kernels = self.kernels
        self.require_usable(kernels, targets.kernels)
        progress(0, 0, "building")
        builds = targets.builds(self.request.isa)
        statuses = tuple(self._threads.map(self._status, builds))
        ops, results = list(dict.fromkeys(kernel.op for kernel in kernels)), []
        for done, op in enumerate(ops):
            progress(done, len(ops), str(op))
            cells = [self.subject(kernel, build) for kernel in kernels if kernel.op == op for build in builds]
            results += [
                cell
                for cell in cells
                if isinstance(cell, Result) and self.selection.takes(cell.kernel, cell.build, cell.op)
            ]
            results += self.check_subjects(op, [it for it in cells if isinstance(it, Subject)], targets.manifest.strict)
        places = {name: place for place, name in enumerate([*(it.name for it in kernels), *targets.labels])}
        results.sort(key=lambda result: (places[result.kernel], places[result.build]))
        return self.report(results, statuses, targets.kernels, require)

    def require_usable(self, kernels: Sequence[Kernel], listed: Sequence[Kernel]) -> None:
        """`kernels` are those that -k leaves of the `listed`."""
        for reference in {reference for kernel in kernels for reference in self.against(kernel)}:
            require_served(self.oracle, reference, [it.op for it in kernels if reference in self.against(it)])
        model = self.suite.model
        if model and not any(tensors_for(kernel.op, model) for kernel in listed):
            types = ", ".join(sorted({tensor.format.name for tensor in model.tensors.values()})) or "no tensors"
            raise ParityError(f"No kernel takes a tensor of {model.path}, which has {types}. Leave the model out.")

    def _status(self, build: Build) -> BuildStatus:
        namer = self.targets.manifest.name
        name = self.library(build).text_from(namer) if build.path and namer else ""
        return BuildStatus(build.label, build.ran, name, build.why_skipped, build.packages)

    def report(
        self,
        results: Sequence[Result],
        builds: Sequence[BuildStatus],
        kernels: Sequence[Kernel],
        require: Sequence[str] = (),
    ) -> Report:
        named = dict.fromkeys(parse_reference(result.reference).build for result in results if result.reference)
        fingerprints: dict[str, Fingerprint] = {build: self.oracle.fingerprint(build) for build in named}
        coverage = self._coverage(kernels) if kernels else None
        return Report(
            tuple(results), tuple(builds), fingerprints, coverage, tuple(require), self.accept, self.request.seed
        )

    def _coverage(self, kernels: Sequence[Kernel]) -> Coverage:
        model, types = self.suite.model or fixture("model"), []
        for fmt in dict.fromkeys(tensor.format for tensor in model.tensors.values()):
            tensors = [tensor for tensor in model.tensors.values() if tensor.format is fmt and tensor.elements]
            sections = dict.fromkeys(
                it.op.section for it in kernels if it.op.format is fmt and tensors_for(it.op, model)
            )
            weights, rows = sum(it.elements for it in tensors), sum(it.rows for it in tensors)
            types.append(
                TypeCoverage(fmt.name, len(tensors), weights, rows, self._rows_checked[fmt.name], tuple(sections))
            )
        return Coverage(
            str(model.path) if self.suite.model else "the fixture model",
            tuple(sorted((it for it in types if it.tensors), key=lambda it: -it.weights)),
            tuple(f"{tensor.name}: {tensor.reason}" for tensor in model.left_out),
        )
