"""Refuses a request that cannot be met, before any kernel runs."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, product
from pathlib import Path

from parity.diagnose.reproducer import check_reproducers
from parity.errors import ParityError
from parity.formats import FORMATS
from parity.generated.plan import GENERATED
from parity.inputs.noise import Noise
from parity.jobs.check.checker import Checker
from parity.jobs.check.models import OWN_MODEL, TINY_MODELS
from parity.nodes import NODE_OPS
from parity.ops import all_ops
from parity.ops.base import CaseMaker, InLlama, Op, Reference, parse_reference
from parity.ops.fusions import FUSED
from parity.ops.suite import tensors_for
from parity.reference.oracle import require_served
from parity.subjects.backend import Backend
from parity.subjects.kernel import Kernel
from parity.subjects.narrow import wide


def require_runnable(checker: Checker) -> None:
    """Raise ParityError unless -k, the references, the model and --reproducers all suit the libraries under test."""
    lineup, request = checker.lineup, checker.request
    labels = lineup.known(request.isa, "--isa") or lineup.labels
    names = [*lineup.choices, *(kernel.name for kernel in lineup.kernels)]
    if lineup.is_ggml:
        require_selected(checker, chain(names, graph_names(checker.backends)), all_ops())
    else:
        require_selected(checker, names, (kernel.op for kernel in lineup.kernels))
    require_references(checker, checker.kernels)
    require_model_is_used(checker, lineup.kernels)
    if request.reproducers:
        check_reproducers(Path(request.reproducers), product((kernel.name for kernel in checker.kernels), labels))


def graph_names(backends: Sequence[Backend]) -> Iterator[str]:
    """What -k can match in a check of ggml's graphs, beside the ops and their cases."""
    yield FUSED
    yield from (*TINY_MODELS, OWN_MODEL)
    yield from NODE_OPS
    yield from FORMATS
    yield from (f"{op}/{path}" for op in all_ops() for path in InLlama.of(op).paths)
    yield from (subject.kernel.name for op in all_ops() for backend in backends for subject in backend.subjects(op))


def require_selected(checker: Checker, names: Iterable[str], ops: Iterable[Op]) -> None:
    """Each word of -k must be in one of `names`, or in the name of one of `ops` or of a case of theirs."""
    ops = list(dict.fromkeys(ops))
    # Types differ a little in their fixed cases, and one list of cases should serve a test of every type.
    op_names = {op.name for op in ops}
    other_types = (op for op in all_ops() if op.name in op_names and op not in ops)
    their_cases = (case.name for op in other_types for case in CaseMaker.of(op).cases(Noise(str(op))))
    cases = chain([GENERATED], checker.suite.case_names(ops), their_cases)
    checker.selection.require_matches(chain(map(str, ops), names, cases))


def require_references(checker: Checker, kernels: Sequence[Kernel]) -> None:
    """Each reference that --against or the manifest names must have bits for some of the kernels."""
    oracle = checker.oracle
    wanted: dict[Reference, list[Op]] = {}
    for kernel in kernels:
        for reference in checker.against(kernel):
            wanted.setdefault(reference, []).append(wide(kernel.op))
    # One kernel's path may be missing from a build that serves the others. That kernel is then unchecked.
    serving = {named.build for named, ops in wanted.items() if any(oracle.allowed(op, [named]) for op in ops)}
    for reference, ops in wanted.items():
        if reference in map(parse_reference, checker.request.against) or reference.build not in serving:
            require_served(oracle, reference, ops)


def require_model_is_used(checker: Checker, kernels: Sequence[Kernel]) -> None:
    """If the request names a model, one of the kernels must take a tensor of it."""
    model = checker.suite.model
    if model and not any(tensors_for(kernel.op, model) for kernel in kernels):
        types = ", ".join(sorted({tensor.format.name for tensor in model.tensors.values()})) or "no tensors"
        raise ParityError(f"No kernel takes a tensor of {model.path}, which has {types}. Leave the model out.")
