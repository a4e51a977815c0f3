"""Audits a trace's own nodes, or an engine's arrays through llama.cpp's graph."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path

from parity.errors import ParityError
from parity.inputs.gguf_reader import GgufFile
from parity.inputs.model import open_model
from parity.jobs.audit.array_rows import saved_sequences
from parity.jobs.audit.coverage import Coverage
from parity.jobs.audit.engine import EngineJudge
from parity.jobs.audit.engine_tokens import EMBEDDINGS, token_difference, tokens_of
from parity.jobs.audit.flat_arrays import Sizes
from parity.jobs.audit.matching import NamedArrays, SavedTensors, pair_with_graph
from parity.jobs.audit.normalized import with_normalization
from parity.jobs.audit.placed_arrays import PlacedArrays
from parity.jobs.audit.precision import Arithmetic, arithmetic_named
from parity.jobs.audit.recorded import RecordedJudge
from parity.jobs.audit.results import Audit, Judged, LogitReport, UnusedArray
from parity.jobs.audit.spans import Graph
from parity.jobs.audit.steps import cut_into_steps, tokens_that_ran
from parity.jobs.traced_model import open_traced
from parity.progress import Progress, no_progress
from parity.trace.file import Trace
from parity.trace.graph import Fingerprint, Step
from parity.trace.graph_only import take_graph, tokenize
from parity.trace.libllama import locate
from parity.trace.memory import Memory
from parity.trace.nonfinite import first_nonfinite
from parity.trace.record import BACKEND
from parity.trace.user_arrays import UserArrays, holds_arrays, open_arrays
from parity.trace.walk import walk
from parity.words import counted


@dataclass(frozen=True)
class _Findings:
    nodes: Sequence[Judged]
    covered: int
    gaps: Sequence[str]  # sentences that say why there can be no pass
    missing: Sequence[str] = ()
    unused: Sequence[UnusedArray] = ()
    total: int = 0  # nodes in the graph
    logits: LogitReport | None = None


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
                judged = judge.judge(index, len(step.tokens), node)
                yield replace(judged, stage="op") if judged.verdict == "wrong" else judged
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
    """Audits a trace's own nodes or, if there are arrays, an engine that ran the trace's tokens."""
    if holds_arrays(trace_path):
        raise ParityError(f"{trace_path} is not a trace. Name the trace first, and then the arrays.")
    if arrays_path:
        _require_arrays(arrays_path)
    elif arithmetic is not None or sequence is not None:
        raise ParityError("--arithmetic and --sequence are for an engine's arrays. Name those after the trace.")
    stated = arithmetic_named(arithmetic)
    progress(0, 0, "reading")
    trace, model = open_traced(trace_path, model_name)
    if arrays_path:
        found = _audit_against_trace(
            trace, _Engine(model, stated, progress, is_traced=True), open_arrays(arrays_path), sequence
        )
    else:
        done, total = count(1), _count_nodes(trace.steps)
        found = _audit_trace(trace, model, lambda label: progress(next(done), total, label))
    return replace(
        _summed_up(found, trace.fingerprint, model, arrays_path), trace=str(trace.path), filtered=trace.filtered
    )


def audit_arrays(
    path: Path,
    model_name: str | Path,
    llama: Path,
    prompt: str | Sequence[int] | None = None,
    progress: Progress = no_progress,
    *,
    arithmetic: str | None = None,
    sequence: int | None = None,
) -> Audit:
    """Audits an engine's arrays of any names, on the graph that the llama.cpp in the folder `llama` builds.

    `prompt` is the text or the token ids that the engine should have started with.
    """
    _require_arrays(path)
    engine, files = _Engine(open_model(model_name), arithmetic_named(arithmetic), progress), locate(llama)
    model, vocabulary, width = engine.model, engine.sizes.vocabulary, engine.sizes.width
    progress(0, 0, "reading")
    expected = tokenize(files, model, prompt) if isinstance(prompt, str) else list(prompt or ())
    source = "llama.cpp's tokenizer" if isinstance(prompt, str) else "--tokens"
    sequences = saved_sequences(open_arrays(path), engine.sizes, sequence, len(expected))
    saved_tokens = [tokens_of(saved, model, expected) for saved in sequences]
    differences = [token_difference(model, tokens or expected, expected, source) for tokens in saved_tokens]
    findings = []
    for saved, own_tokens in zip(sequences, saved_tokens, strict=True):
        if not saved.arrays:
            raise ParityError(
                f"{path} has no array of floats. Save the engine's logits and each layer's output, in .npy, .npz, "
                ".safetensors or .pt files, or as raw float32 in files that end in .f32."
            )
        if not (known := own_tokens or expected):
            raise ParityError(
                "The engine's tokens are not known. Save them as an array named `tokens`, or save their embeddings, or "
                "give --prompt or --tokens."
            )
        tokens = tokens_that_ran(saved, known, width, vocabulary)
        taken = take_graph(files, model, cut_into_steps(tokens, saved.row_count(vocabulary)))
        graph = Graph([with_normalization(step, saved) for step in taken.steps])
        found = engine.judge(graph, PlacedArrays(graph, partial(Memory, model), saved), saved.number)
        gaps = list(found.gaps)
        if len(tokens) < len(known) - 1 or len(tokens) < len(expected):
            gaps.append(f"There are {len(known):,} tokens, but the arrays have only {len(tokens):,} rows.")
        if (rows := max(saved.row_count(width) or 0, saved.row_count(vocabulary) or 0)) > len(tokens):
            gaps.append(f"The arrays have {rows:,} rows, but {len(tokens):,} tokens are known. Save all as `tokens`.")
        findings.append(replace(found, gaps=gaps, total=_count_nodes(taken.steps)))
    found = _of_batch(findings) if None in saved_tokens else _together(findings)
    # Of a batch, only one sequence can have had the prompt.
    if all(differences):
        found = _with_wrong_tokens(found, differences[0])
    return replace(_summed_up(found, taken.fingerprint, model, path), tokens=tuple(saved_tokens[0] or expected))


def _require_arrays(path: Path) -> None:
    if not holds_arrays(path):
        what = "is no folder, .npy, .npz, .safetensors or .pt file" if path.exists() else "does not exist"
        raise ParityError(f"{path} {what}. A second trace needs no first: audit it alone.")


def _count_nodes(steps: Sequence[Step]) -> int:
    return sum(not node.is_view for step in steps for node in step.nodes)


def _summed_up(found: _Findings, fingerprint: Fingerprint, model: GgufFile, arrays: Path | None) -> Audit:
    nodes = found.nodes
    return Audit(
        trace=None,
        traced=str(fingerprint),
        model=str(model.path),
        arrays=str(arrays) if arrays else None,
        first_wrong=next((node.at_fault() for node in nodes if node.verdict == "wrong"), None),
        checked=len({(node.step, node.label) for node in nodes if node.verdict != "unchecked" and node.op}),
        covered=found.covered,
        total=found.total,
        arithmetics=dict(Counter(node.arithmetic for node in nodes if node.verdict == "right").most_common()),
        unused=tuple(found.unused),
        nodes=tuple(nodes),
        too_little=" ".join(dict.fromkeys(found.gaps)) or None,
        missing=tuple(found.missing),
        logits=found.logits,
    )


def why_unchecked(nodes: Sequence[Judged]) -> Iterator[str]:
    by_reason: dict[str, list[str]] = {}
    for node in nodes:
        if node.verdict == "unchecked":
            by_reason.setdefault(node.facts[0], []).append(node.array or node.label)
    for why, names in by_reason.items():
        first, *others = dict.fromkeys(names)
        more = f" and {counted(len(others), 'other tensor')}" if others else ""
        yield f"No verdict on {first}{more}: {why}."


def _audit_trace(trace: Trace, model: GgufFile, after_each: Callable[[str], object]) -> _Findings:
    nodes = list(judge_trace(trace, model, after_each))
    if found := first_nonfinite(trace):
        facts = (f"its result has {found.detail}",)
        if found.node is None:
            kind = trace.steps[found.step].output_kind
            nodes.append(Judged(found.step, None, kind, "", "wrong", facts=facts, stage="op"))
        else:
            computed = [node for step in trace.steps for node in step.nodes if not node.is_view]
            place = computed.index(found.node)
            if nodes[place].verdict != "wrong":
                nodes[place] = replace(nodes[place], verdict="wrong", error=None, facts=facts, stage="op")
    covered = sum(node.verdict != "unchecked" for node in nodes)
    return _Findings(nodes, covered, list(why_unchecked(nodes)), total=_count_nodes(trace.steps))


@dataclass(frozen=True)
class _Engine:
    """What all the sequences of one engine's audit share."""

    model: GgufFile
    stated: Arithmetic | None
    progress: Progress
    is_traced: bool = False

    @property
    def sizes(self) -> Sizes:
        table, metadata = self.model.tensors.get(EMBEDDINGS), self.model.metadata
        layers = metadata.get(f"{metadata.get('general.architecture')}.block_count", 0)
        others = frozenset(tensor.rows for tensor in self.model.tensors.values() if tensor.rows > 1)
        return Sizes(table.rows, table.k, layers, others) if table else Sizes(0, 0, layers)

    def judge(self, graph: Graph, arrays: SavedTensors, sequence: int | None) -> _Findings:
        judge, total, done = EngineJudge(self.model, graph, arrays, self.stated), 2 * len(arrays.targets), count(1)
        judged = judge.judge_all(lambda label: self.progress(next(done), total, label))
        nodes = [replace(node, sequence=sequence) for node in judged]
        coverage = Coverage(graph, judge.checked, arrays.matches, self.is_traced)
        gaps = [*arrays.gaps(), *why_unchecked(nodes), *coverage.gaps()]
        missing = [f"{graph.step_of[node]}/{node.label}" for node in coverage.to_save()]
        return _Findings(nodes, len(coverage.checked), gaps, missing, arrays.unused, logits=judge.logits)


def _audit_against_trace(trace: Trace, engine: _Engine, arrays: UserArrays, chosen: int | None) -> _Findings:
    """By the arrays' names if most are those of nodes, and otherwise by their values."""
    graph, traced = Graph(trace.steps, trace.filtered), [token for step in trace.steps for token in step.tokens]
    pairing = pair_with_graph(arrays, trace, graph)
    batch: dict[int | None, SavedTensors] = {}
    is_one_sequence = len({step.output_kind for step in trace.steps}) == 1
    is_by_value = "tokens" in arrays or 2 * len(pairing.unknown) >= len(arrays)
    if is_by_value and is_one_sequence and graph.results and not trace.filtered:
        sequences = saved_sequences(arrays, engine.sizes, chosen)
        batch = {saved.number: PlacedArrays(graph, partial(Memory, engine.model), saved) for saved in sequences}
    if not any(saved.matches for saved in batch.values()):
        batch = {sequence: NamedArrays(pairing, sequence, graph) for sequence in pairing.sequences(chosen)}
    found = _of_batch([engine.judge(graph, saved, sequence) for sequence, saved in batch.items()])
    found = replace(found, total=_count_nodes(trace.steps))
    if len(batch) == 1 and is_one_sequence and any(node.verdict == "wrong" for node in found.nodes):
        with suppress(ParityError):  # the arrays need not be in a form that shows the tokens
            ran = tokens_of(saved_sequences(arrays, engine.sizes, chosen)[0], engine.model, traced) or traced
            found = _with_wrong_tokens(found, token_difference(engine.model, ran, traced[: len(ran)], "the trace"))
    return found


def _with_wrong_tokens(found: _Findings, difference: Judged | None) -> _Findings:
    return replace(found, nodes=[difference, *found.nodes]) if difference else found


def _together(findings: Sequence[_Findings]) -> _Findings:
    nodes, gaps = (
        [node for found in findings for node in found.nodes],
        [gap for found in findings for gap in found.gaps],
    )
    return replace(findings[0], nodes=nodes, gaps=gaps)


def _of_batch(findings: Sequence[_Findings]) -> _Findings:
    """A sequence that is wrong from its first tensor, beside one that is not, most likely had another prompt."""
    traced = [found for found in findings if not found.nodes or found.nodes[0].verdict != "wrong"] or findings
    gaps = [
        f"Sequence {found.nodes[0].sequence} of the batch ran other tokens, or is wrong from {found.nodes[0].array} "
        "on. Save the batch's tokens as `tokens` and audit it without a trace, or name one sequence with --sequence."
        for found in findings
        if found not in traced
    ]
    found = _together(traced)
    return replace(found, gaps=[*found.gaps, *gaps])
