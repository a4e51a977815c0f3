"""The part of a check that runs ggml's graphs: on the CPU libraries under test, or on the device of --backend."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path

from parity.errors import ParityError
from parity.jobs.backend import GraphChecker, open_backend
from parity.jobs.check.checker import Checker
from parity.jobs.check.summary import make_report
from parity.jobs.check.validation import graph_names, require_selected
from parity.judge.result import BuildStatus, NotChecked, Report, Result
from parity.ops import all_ops, op_named
from parity.ops.base import PATHS
from parity.subjects.backend import Backend
from parity.subjects.ggml_files import unchecked_exports
from parity.subjects.kernel import Kernel
from parity.subjects.library import Build


def check_backend(checker: Checker, name: str) -> Report:
    """The whole of `parity check --backend NAME`."""
    request = checker.request
    if not request.llama:
        raise ParityError("--backend needs --llama, the llama.cpp that has it.")
    if request.lib or request.kernels or request.isa:
        raise ParityError("--backend names what is checked, so leave out --lib, --kernels and --isa.")
    if unknown := set(request.require) - {name, "all"}:
        raise ParityError(f"--require: there is no build {min(unknown)!r}, only {name!r}.")
    backend = checker.cleanup.enter_context(closing(open_backend(name, Path(request.llama), request.timeout)))
    require_selected(checker, chain([name], graph_names([backend])), all_ops())
    results, graphs = _check_graphs(checker, [backend])
    status = BuildStatus(name, backend.build.ran, backend.description)
    ran = {op_named(result.op) for result in results if result.verdict != "skipped"}
    declined, kinds = {op_named(result.op) for result in results} - ran, {op.name for op in ran}
    # A type that -k left out is not one that the device lacks.
    kernels = [Kernel(str(op), op) for op in all_ops() if op.name in kinds and op not in declined]
    report = make_report(checker, results, [status], kernels, [name] if request.require else [])
    return replace(report, not_checked=tuple(graphs.not_checked))


def check_cpu_graphs(checker: Checker, builds: Sequence[Build]) -> tuple[list[Result], list[NotChecked]]:
    """The results of the graphs of ggml's CPU libraries, and what those libraries have that was not checked."""
    results, graphs = _check_graphs(checker, checker.cpu_backends)
    for build in builds:
        if build.path:
            for why, names in unchecked_exports(build.path).items():
                graphs.leave_out(build.label, why, *names)
    return results, graphs.not_checked


def _check_graphs(checker: Checker, backends: Sequence[Backend]) -> tuple[list[Result], GraphChecker]:
    """Check every op that -k selects. Graphs are many, so they get the quick effort unless one is named."""
    graphs, results = GraphChecker(backends, checker, checker.effort.name if checker.is_effort_named else "quick"), []
    for backend in backends:
        if backend.is_cpu:
            unknown = sorted(backend.extra_buffers.keys() - PATHS.keys())
            graphs.leave_out(backend.build.label, "buffer types that parity does not know", *unknown)
    for done, op in enumerate(graphs.ops):
        checker.progress(done, len(graphs.ops), f"{op}: graphs")
        results += graphs.check(op)
    return results, graphs
