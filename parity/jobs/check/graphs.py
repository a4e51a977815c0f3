"""The part of a check that runs ggml's graphs: on the CPU libraries under test, or on the device of --backend."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from parity.errors import ParityError
from parity.jobs.check.checker import Checker
from parity.jobs.check.models import check_models, selected_models
from parity.jobs.check.nodes import check_nodes
from parity.jobs.check.paths import PathCheck, path_ops
from parity.jobs.check.tasks import Task
from parity.jobs.check.validation import graph_names, require_selected
from parity.judge.result import BuildStatus, Result, Scope
from parity.nodes import NODE_OPS
from parity.ops import all_ops, op_named
from parity.ops.base import PATHS, Reference, parse_reference
from parity.reference.oracle import require_served
from parity.runners.ggml_ops import computing_ops
from parity.subjects.backend import Backend
from parity.subjects.ggml_files import unchecked_exports
from parity.subjects.kernel import Kernel


def require_device(checker: Checker, name: str) -> Backend:
    """The device of --backend. Raises ParityError if the other options do not suit it."""
    request = checker.request
    if not request.llama:
        raise ParityError("--backend needs --llama, the llama.cpp that has it.")
    if request.lib or request.kernels or request.isa:
        raise ParityError("--backend names what is checked, so leave out --lib, --kernels and --isa.")
    if unknown := set(request.require) - {name, "all"}:
        raise ParityError(f"--require: there is no build {min(unknown)!r}, only {name!r}.")
    require_selected(checker, chain([name], graph_names(checker.backends)), all_ops())
    return checker.backends[0]


def graph_tasks(checker: Checker) -> Iterator[Task]:
    """The cases of the C kernels' ops on each path, the nodes of ggml's ops in each layout, and whole models."""
    if not checker.backends:
        return
    if ops := path_ops(checker):
        for reference in map(parse_reference, checker.request.against):
            require_served(checker.oracle, Reference(reference.build), ops)
    for op in ops:
        yield Task(f"{op}: paths", PathCheck(checker, op).run)
    for node_op in NODE_OPS.values():
        yield Task(f"{node_op.name}: layouts", partial(check_nodes, checker, node_op, checker.backends))
    for backend in checker.backends:
        names = selected_models(checker, backend)
        for half in filter(None, (names[::2], names[1::2])):  # so that two processes can share them
            yield Task("whole graphs", partial(check_models, checker, backend, half))


def with_scope(checker: Checker, status: BuildStatus, results: Sequence[Result]) -> BuildStatus:
    """The status of a ggml build with the count of its ops that were judged. What parity does not know of it is left
    out by name."""
    backend = next((backend for backend in checker.backends if backend.build.label == status.label), None)
    if backend is None:
        return status
    ops = computing_ops(backend)
    checker.leave_out(status.label, "ops that parity does not know", *ops - NODE_OPS.keys())
    if backend.is_cpu:
        checker.leave_out(status.label, "buffer types that parity does not know", *backend.extra_buffers.keys() - PATHS)
    if not checker.request.backend:
        for why, names in unchecked_exports(backend.path).items():
            checker.leave_out(status.label, why, *names)
    judged = {result.kernel for result in results if result.build == status.label and result.verdict != "skipped"}
    return replace(status, scope=Scope(len(ops & judged), len(ops)))


def device_kernels(results: Sequence[Result]) -> list[Kernel]:
    """What a device has, as kernels, for the report's account of the model's tensors."""
    by_type = [result for result in results if result.needs_bits]
    ran = {op_named(result.op) for result in by_type if result.verdict != "skipped"}
    declined, kinds = {op_named(result.op) for result in by_type} - ran, {op.name for op in ran}
    # A type that -k left out is not one that the device lacks.
    return [Kernel(str(op), op) for op in all_ops() if op.name in kinds and op not in declined]
