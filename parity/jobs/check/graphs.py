"""The part of a check that runs ggml's graphs: on the CPU libraries under test, or on the device of --backend."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain, product
from pathlib import Path

from parity.errors import ParityError
from parity.generated.plan import GENERATED
from parity.jobs.backend import GraphChecker, open_backend
from parity.jobs.check.checker import Checker
from parity.jobs.check.models import check_models
from parity.jobs.check.nodes import NodeCheck, trials_of
from parity.jobs.check.summary import make_report
from parity.jobs.check.validation import graph_names, require_selected
from parity.judge.result import BuildStatus, NotChecked, Report, Result
from parity.nodes import NODE_OPS
from parity.nodes.op import NodeOp
from parity.ops import all_ops, op_named
from parity.ops.base import PATHS
from parity.subjects.backend import Backend
from parity.subjects.ggml_files import unchecked_exports
from parity.subjects.kernel import Kernel
from parity.subjects.library import Build
from parity.verdicts import is_fault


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
    by_type = [result for result in results if result.needs_bits]
    ran = {op_named(result.op) for result in by_type if result.verdict != "skipped"}
    declined, kinds = {op_named(result.op) for result in by_type} - ran, {op.name for op in ran}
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
    effort = checker.effort.name if checker.is_effort_named else "quick"
    graphs, results = GraphChecker(backends, checker, effort), []
    for backend in backends:
        if backend.is_cpu:
            unknown = sorted(backend.extra_buffers.keys() - PATHS.keys())
            graphs.leave_out(backend.build.label, "buffer types that parity does not know", *unknown)
    in_layouts = [
        (op, backend)
        for op, backend in product(NODE_OPS.values(), backends)
        if checker.selection.takes(op.name, backend.build.label, GENERATED)
    ]
    total = len(graphs.ops) + len(in_layouts)
    for done, op in enumerate(graphs.ops):
        checker.progress(done, total, f"{op}: graphs")
        results += graphs.check(op)
    for done, (node_op, backend) in enumerate(in_layouts, len(graphs.ops)):
        checker.progress(done, total, f"{node_op.name}: layouts")
        results.append(_check_layouts(checker, graphs, node_op, backend, is_quick=effort == "quick"))
    for backend in backends:
        checker.progress(total, total, "whole graphs")
        of_models, gaps = check_models(checker, backend)
        results += of_models
        for gap in gaps:
            graphs.leave_out(gap.build, gap.why, *gap.names)
    return results, graphs


def _check_layouts(checker: Checker, graphs: GraphChecker, op: NodeOp, backend: Backend, is_quick: bool) -> Result:
    check, build = NodeCheck(backend, op, checker.request.seed), backend.build.label
    result = check.run(trials_of(op, is_quick))
    checker.digests[op.name, build] = check.digests
    for why, trials in check.declined.items():
        graphs.leave_out(build, f"some layouts or types, since {why}", f"{op.name} ({len(trials)})")
    return replace(result, again=checker.request.command(op.name, build, None)) if is_fault(result.verdict) else result
