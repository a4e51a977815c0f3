"""Audits a trace's own nodes, or an engine's arrays through the trace's graph."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from parity.errors import ParityError
from parity.inputs.gguf_reader import GgufFile
from parity.jobs.audit.coverage import Coverage
from parity.jobs.audit.engine import EngineJudge
from parity.jobs.audit.matching import EngineArrays, pair_with_graph
from parity.jobs.audit.precision import Arithmetic, arithmetic_named
from parity.jobs.audit.recorded import RecordedJudge
from parity.jobs.audit.results import Audit, Judged, UnusedArray
from parity.jobs.audit.spans import Graph
from parity.jobs.traced_model import open_traced
from parity.progress import Progress, no_progress
from parity.trace.file import Trace
from parity.trace.memory import Memory
from parity.trace.nonfinite import first_nonfinite
from parity.trace.record import BACKEND
from parity.trace.user_arrays import holds_arrays, open_arrays
from parity.trace.walk import walk
from parity.words import counted


@dataclass(frozen=True)
class _Findings:
    nodes: Sequence[Judged]
    covered: int
    gaps: Sequence[str]  # sentences that say why there can be no pass
    missing: Sequence[str] = ()
    unused: Sequence[UnusedArray] = ()


def judge_trace(
    trace: Trace, model: GgufFile, after_each: Callable[[str], object], only: Container[tuple[int, str]] | None = None
) -> Iterator[Judged]:
    """`only` holds steps and labels."""
    memory = Memory(model)
    judge = RecordedJudge(memory, on_device=BACKEND in trace.fingerprint.environment)
    for index, step in enumerate(trace.steps):
        nodes = [node for node in step.nodes if not node.is_view]
        for node, _ in walk(nodes, [memory]):
            if only is None or (index, node.label) in only:
                yield judge.judge(index, len(step.tokens), node)
                after_each(node.label)


def audit_run(
    trace_path: Path,
    arrays_path: Path | None,
    model_name: str | Path | None,
    progress: Progress = no_progress,
    *,
    arithmetic: str | None = None,
    sequence: int | None = None,
) -> Audit:
    if holds_arrays(trace_path):
        raise ParityError(f"{trace_path} is not a trace. Name the trace first, and then the arrays.")
    if arrays_path and not holds_arrays(arrays_path):
        what = "is no folder, .npy, .npz, .safetensors or .pt file" if arrays_path.exists() else "does not exist"
        raise ParityError(f"{arrays_path} {what}. A second trace needs no first: audit it alone.")
    if not arrays_path and (arithmetic is not None or sequence is not None):
        raise ParityError("--arithmetic and --sequence are for an engine's arrays. Name those after the trace.")
    stated = arithmetic_named(arithmetic)
    progress(0, 0, "reading")
    trace, model = open_traced(trace_path, model_name)
    total = sum(not node.is_view for step in trace.steps for node in step.nodes)
    if arrays_path:
        found = _audit_arrays(trace, model, arrays_path, stated, sequence, progress)
    else:
        done = count(1)
        found = _audit_trace(trace, model, lambda label: progress(next(done), total, label))
    nodes = found.nodes
    return Audit(
        trace=str(trace.path),
        traced=str(trace.fingerprint),
        model=str(model.path),
        arrays=str(arrays_path) if arrays_path else None,
        first_wrong=next((node.at_fault() for node in nodes if node.verdict == "wrong"), None),
        checked=len({(node.step, node.label) for node in nodes if node.verdict != "unchecked"}),
        covered=found.covered,
        total=total,
        arithmetics=dict(Counter(node.arithmetic for node in nodes if node.verdict == "right").most_common()),
        unused=tuple(found.unused),
        nodes=tuple(nodes),
        too_little=" ".join(dict.fromkeys(found.gaps)) or None,
        missing=tuple(found.missing),
        filtered=trace.filtered,
    )


def _why_unchecked(nodes: Sequence[Judged]) -> Iterator[str]:
    by_reason: dict[str, list[Judged]] = {}
    for node in nodes:
        if node.verdict == "unchecked":
            by_reason.setdefault(node.facts[0], []).append(node)
    for why, (first, *others) in by_reason.items():
        more = f" and {counted(len(others), 'other tensor')}" if others else ""
        yield f"No verdict on {first.label} in step {first.step}{more}: {why}."


def _audit_trace(trace: Trace, model: GgufFile, after_each: Callable[[str], object]) -> _Findings:
    nodes = list(judge_trace(trace, model, after_each))
    if found := first_nonfinite(trace):
        facts = (f"its result has {found.detail}",)
        if found.node is None:
            nodes.append(Judged(found.step, None, trace.steps[found.step].output_kind, "", "wrong", facts=facts))
        else:
            computed = [node for step in trace.steps for node in step.nodes if not node.is_view]
            place = computed.index(found.node)
            if nodes[place].verdict != "wrong":
                nodes[place] = replace(nodes[place], verdict="wrong", error=None, facts=facts)
    return _Findings(nodes, sum(node.verdict != "unchecked" for node in nodes), list(_why_unchecked(nodes)))


def _audit_arrays(
    trace: Trace, model: GgufFile, path: Path, stated: Arithmetic | None, chosen: int | None, progress: Progress
) -> _Findings:
    graph = Graph(trace)
    pairing = pair_with_graph(open_arrays(path), trace, graph)
    batch = {sequence: EngineArrays(pairing, sequence, graph) for sequence in pairing.sequences(chosen)}
    total, done = 2 * sum(len(arrays.targets) for arrays in batch.values()), count(1)
    findings = []
    for sequence, arrays in batch.items():
        judge = EngineJudge(model, graph, arrays, stated)
        judged = judge.judge_all(lambda label: progress(next(done), total, label))
        nodes = [replace(node, sequence=sequence) for node in judged]
        coverage = Coverage(graph, judge.checked, arrays.matches)
        gaps = [*arrays.gaps(), *_why_unchecked(nodes), *coverage.gaps()]
        missing = [f"{graph.step_of[node]}/{node.label}" for node in coverage.to_save()]
        findings.append(_Findings(nodes, len(coverage.checked), gaps, missing, arrays.unused))
    return _of_batch(findings)


def _of_batch(findings: Sequence[_Findings]) -> _Findings:
    """A sequence that is wrong from its first tensor, beside one that is not, most likely had another prompt."""
    traced = [found for found in findings if not found.nodes or found.nodes[0].verdict != "wrong"] or findings
    gaps = [gap for found in traced for gap in found.gaps]
    for found in findings:
        if found not in traced:
            gaps.append(
                f"Sequence {found.nodes[0].sequence} of the batch ran other tokens than the trace, or is wrong from "
                f"{found.nodes[0].label} on. Trace each prompt, and name its place in the batch with --sequence."
            )
    return replace(traced[0], nodes=[node for found in traced for node in found.nodes], gaps=gaps)
