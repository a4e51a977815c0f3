"""Audits a trace's own nodes, or an engine's arrays through the trace's graph."""

from collections import Counter
from collections.abc import Callable, Container, Iterator
from itertools import count
from pathlib import Path

from parity.errors import ParityError
from parity.inputs.gguf_reader import GgufFile
from parity.jobs.audit.engine import EngineJudge
from parity.jobs.audit.matching import EngineArrays
from parity.jobs.audit.recorded import RecordedJudge
from parity.jobs.audit.results import Audit, Judged, UnusedArray
from parity.jobs.audit.spans import Graph
from parity.jobs.traced_model import open_traced
from parity.progress import Progress, no_progress
from parity.trace.file import Trace
from parity.trace.memory import Memory
from parity.trace.user_arrays import holds_arrays


def judge_trace(
    trace: Trace, model: GgufFile, after_each: Callable[[str], object], only: Container[tuple[int, str]] | None = None
) -> Iterator[Judged]:
    """`only` holds steps and labels."""
    memory = Memory(model)
    judge = RecordedJudge(memory)
    for index, step in enumerate(trace.steps):
        nodes = [node for node in step.nodes if not node.is_view]
        last_uses = {it.storage: node for node in nodes for it in (*node.sources, node.output) if it}
        for node in nodes:
            assert node.data is not None
            if only is None or (index, node.label) in only:
                yield judge.judge(index, len(step.tokens), node)
                after_each(node.label)
            memory.write(node, node.data)
            used = (it.storage for it in (*node.sources, node.output) if it)
            memory.forget(it for it in used if it.kind != "state" and last_uses[it] is node)


def audit_run(
    trace_path: Path, arrays_path: Path | None, model_name: str | Path | None, progress: Progress = no_progress
) -> Audit:
    if holds_arrays(trace_path):
        raise ParityError(f"{trace_path} is not a trace. Name the trace first, and then the arrays.")
    if arrays_path and not holds_arrays(arrays_path):
        what = "is no folder, .npy, .npz or .safetensors file" if arrays_path.exists() else "does not exist"
        raise ParityError(f"{arrays_path} {what}. A second trace needs no first: audit it alone.")
    progress(0, 0, "reading")
    trace, model = open_traced(trace_path, model_name)
    total, done = sum(not node.is_view for step in trace.steps for node in step.nodes), count(1)
    unused: tuple[UnusedArray, ...] = ()
    too_little = None
    if arrays_path:
        graph = Graph(trace)
        arrays = EngineArrays(arrays_path, trace, graph)
        judge = EngineJudge(trace, model, graph, arrays)
        nodes = judge.judge_all(lambda label: progress(next(done), 2 * len(arrays.matches), label))
        covered, unused = len(judge.covered), arrays.unused
        too_little = arrays.too_little(nodes)
    else:
        nodes = list(judge_trace(trace, model, lambda label: progress(next(done), total, label)))
        covered = sum(node.verdict != "unchecked" for node in nodes)
    return Audit(
        trace=str(trace.path),
        traced=str(trace.fingerprint),
        model=str(model.path),
        arrays=str(arrays_path) if arrays_path else None,
        first_wrong=next((node.at_fault() for node in nodes if node.verdict == "wrong"), None),
        checked=sum(node.verdict != "unchecked" for node in nodes),
        covered=covered,
        total=total,
        arithmetics=dict(Counter(node.arithmetic for node in nodes if node.verdict == "right").most_common()),
        unused=unused,
        nodes=tuple(nodes),
        too_little=too_little,
    )
