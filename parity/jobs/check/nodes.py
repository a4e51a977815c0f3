"""Checks ggml backends on one op's samples, in every layout. Each sample is a graph of one node."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from parity.generated.plan import GENERATED
from parity.jobs.check.checker import Checker
from parity.jobs.check.loop import tally_cases
from parity.jobs.check.node_judge import NodeJudge
from parity.jobs.check.node_tally import NodeTally
from parity.judge.result import Result
from parity.nodes.op import NodeOp
from parity.ops import OPS
from parity.ops.base import PATHS, InLlama
from parity.samples.pinned import Pinned, pinned
from parity.samples.trials import Inputs, Trial, inputs_of, trials_of
from parity.subjects.backend import Backend
from parity.verdicts import is_fault


def check_nodes(checker: Checker, op: NodeOp, backends: Sequence[Backend]) -> list[Result]:
    """The op's result on each backend for which -k selects some of its nodes."""
    record = pinned(op.name)
    known_right = checker.known_right | record.all_digests

    def is_selected(inputs: Inputs, backend: Backend) -> bool:
        return checker.selection.takes(*names_of(op.name), inputs.types, backend.build.label, GENERATED)

    is_quick = checker.graph_effort == "quick"
    known = checker.known_failures
    known_cases = None if known is None else {entry.case for entry in known if entry.kernel == op.name}
    tallies = tally_nodes(op, backends, record, is_quick, checker.request.seed, known_right, is_selected, known_cases)
    results = []
    for backend, tally in tallies.items():
        result, build = tally.result(), backend.build.label
        checker.digests[op.name, build] = tally.digests
        for why, count in tally.left_out.items():
            if tally.digests:
                checker.leave_out(build, f"some layouts or types, since {why}", f"{op.name} ({count})")
            else:
                checker.leave_out(build, why, op.name)
        if is_fault(result.verdict):
            result = replace(result, again=checker.request.command(op.name, build, None))
        results.append(result)
    return results


def tally_nodes(
    op: NodeOp,
    backends: Sequence[Backend],
    record: Pinned,
    is_quick: bool,
    seed: int = 0,
    known_right: Collection[str] = (),
    is_selected: Callable[[Inputs, Backend], bool] = lambda inputs, backend: True,
    known_cases: Collection[str] | None = None,
) -> dict[Backend, NodeTally]:
    """Runs the op's nodes, apart from the layouts that `record` leaves out."""

    def runs(inputs: Inputs) -> dict[Backend, Iterator[Trial]]:
        takers = (backend for backend in backends if is_selected(inputs, backend))
        return {backend: trials_of(inputs, _buffers_of(backend), is_quick) for backend in takers}

    def add(_: Backend, tally: NodeTally, judge: NodeJudge, trials: Iterable[Trial]) -> bool:
        return tally.add(judge, trials)

    cases = ((NodeJudge(inputs, seed, known_right), runs(inputs)) for inputs in inputs_of(op))
    return tally_cases(cases, lambda backend: NodeTally(backend, op, record, seed, known_cases), add, Counter())


@cache
def names_of(ggml_op: str) -> tuple[str, ...]:
    """What -k matches for an op: ggml's name, and those of the C kernels' ops that compute it, such as matmul."""
    return ggml_op, *(name for name, op in OPS.items() if ggml_op in InLlama.of(op.variants()[0]).nodes)


def _buffers_of(backend: Backend) -> list[str]:
    """Its extra buffer types for weights. Those of the CPU must be among the paths that parity knows."""
    if backend.is_cpu:
        return [buffer for buffer in backend.extra_buffers if buffer in PATHS]
    return list(backend.packed_buffers)
