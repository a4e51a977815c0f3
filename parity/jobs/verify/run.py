"""Runs the six stages. One that cannot run leaves a gap, and the others go on."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import count, cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from parity.errors import ParityError
from parity.inputs.gguf_reader import GgufFile
from parity.inputs.model import open_model
from parity.inputs.noise import Noise
from parity.jobs.audit.engine_tokens import EMBEDDINGS
from parity.jobs.verify.checkpoint import Checkpoint
from parity.jobs.verify.corpus import PROSE
from parity.jobs.verify.end_result import end_result
from parity.jobs.verify.graph import GraphCheck, worst_by_layer
from parity.jobs.verify.in_llama import InLlama, LlamaRun
from parity.jobs.verify.keys import SHAPE_KEYS, flat_settings, mismatches, wrong_context_length
from parity.jobs.verify.metadata import check_metadata
from parity.jobs.verify.names import layer_of
from parity.jobs.verify.original import Original, stated_pooling
from parity.jobs.verify.probes import MOST_POSITIONS, length_needed, probes, shortest_length
from parity.jobs.verify.restored import RestoredModel
from parity.jobs.verify.results import (
    EndResult,
    Finding,
    LayerError,
    StageOutcome,
    StageReport,
    StageVerdict,
    Verification,
)
from parity.jobs.verify.template import check_template
from parity.jobs.verify.tokenizer import Tokenizers, check_tokenizer
from parity.jobs.verify.weights import Weights, check_weights
from parity.progress import Progress, no_progress
from parity.words import counted, listed, some_of

STAGES = ("metadata", "tokenizer", "template", "weights", "graph", "result")
RESULT_TOKENS = 64
# How llama.cpp's loader names what is wrong with a file.
REFUSED_TENSOR = re.compile(r"tensor '([^']+)' (?:has wrong shape|not found).*|missing tensor '([^']+)'")
REFUSED_KEY = re.compile(r"key not found in model: (\S+)|key (\S+) has wrong .*")


def verify_model(
    model: str | Path,
    checkpoint: Checkpoint,
    llama: Path,
    texts: Sequence[str] = (),
    positions: int | None = None,
    progress: Progress = no_progress,
) -> Verification:
    """`texts` are the user's own, for the tokenizers. `positions` is how many tokens the graphs are compared on."""
    with TemporaryDirectory(prefix="parity-verify-") as folder:
        return _Verifier(open_model(model), checkpoint, InLlama.at(llama), Path(folder), progress).run(texts, positions)


class _Verifier:
    def __init__(
        self, model: GgufFile, checkpoint: Checkpoint, llama: InLlama, folder: Path, progress: Progress
    ) -> None:
        self._model, self._checkpoint, self._llama, self._folder = model, checkpoint, llama, folder
        self._progress, self._restored = progress, RestoredModel(model, folder)
        self._reports = {stage: StageReport() for stage in STAGES}
        self._weights: Weights | None = None

    def run(self, texts: Sequence[str], positions: int | None) -> Verification:
        model, checkpoint = self._model, self._checkpoint
        tokenizers = Tokenizers(self._llama, model, checkpoint)
        layers: list[LayerError] = []
        result: EndResult | None = None
        with self._stage("metadata") as report:
            vocabulary = self._llama.vocabulary(model.path)
            tokenizers.note_promoted(vocabulary.ends_generation)
            check_metadata(report, model, vocabulary, checkpoint)
        with self._stage("tokenizer") as report:
            check_tokenizer(report, tokenizers, texts)
        with self._stage("template") as report:
            check_template(report, tokenizers, are_alike=not self._reports["tokenizer"].findings)
        with self._stage("weights") as report:
            counter = self._counter("weights", len(model.tensors))
            self._weights = check_weights(report, model, checkpoint, self._restored, counter)
        with self._stage("graph") as report:
            layers = self._check_graph(report, positions)
        with self._stage("result") as report:
            result = self._end_result(report)
        self._add_wrong_keys()
        return self._summed_up(layers, result)

    @contextmanager
    def _stage(self, name: str) -> Iterator[StageReport]:
        self._progress(0, 0, name)
        try:
            yield self._reports[name]
        except ParityError as error:
            self._reports[name].gaps.append(str(error))

    def _counter(self, stage: str, total: int = 0) -> Callable[[str], object]:
        done = count(1)
        return lambda what: self._progress(next(done), total, f"{stage}: {what}")

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return flat_settings({**self._checkpoint.settings, "pooling_type": stated_pooling(self._checkpoint)})

    def _tokens(self, length: int) -> list[int]:
        """The checkpoint's tokens of some prose, or random ones if it has no tokenizer."""
        rows = min(self._model.tensors[EMBEDDINGS].rows, self._settings.get("vocab_size") or 2**31)
        try:
            tokens = [token for token in self._checkpoint.tokenizer.encode(PROSE) if token < rows]
        except ParityError:
            tokens = []
        tokens = tokens or ((Noise("verify").floats(RESULT_TOKENS) + 1) * (rows - 1) / 2).astype(int).tolist()
        return list(islice(cycle(tokens), min(length, self._settings.get("max_position_embeddings") or length)))

    @property
    def _result_tokens(self) -> list[int]:
        return self._tokens(max(RESULT_TOKENS, shortest_length(self._settings)))

    def _compared_weights(self) -> Weights:
        if self._weights is None or self._weights.is_another_model or EMBEDDINGS not in self._model.tensors:
            raise ParityError("The graph and the end result were not checked, since they need the original's weights.")
        return self._weights

    @cached_property
    def _file_run(self) -> LlamaRun | ParityError:
        self._compared_weights()
        try:
            return self._llama.run(self._model.path, self._result_tokens)
        except ParityError as error:
            return error

    def _run_of_file(self) -> LlamaRun:
        if isinstance(self._file_run, ParityError):
            raise self._file_run
        if self._file_run.kind == "encoder-decoder":
            raise ParityError("verify cannot compare the graph of an encoder-decoder model")
        return self._file_run

    @cached_property
    def _original(self) -> Original:
        return Original(self._checkpoint, self._model, self._run_of_file().kind == "embedding", self._folder)

    def _check_graph(self, report: StageReport, positions: int | None) -> list[LayerError]:
        weights = self._compared_weights()
        if isinstance(self._file_run, ParityError):
            self._explain_refusal(weights, str(self._file_run))
        original, needed = self._original, length_needed(self._model, self._settings)
        if not positions and needed > MOST_POSITIONS:
            report.gaps.append(
                f"The graph was not checked past its window. Give --positions {needed}, or fewer to accept that."
            )
            positions = shortest_length(self._settings)
        check = partial(GraphCheck, self._llama.files, self._model, self._restored, original, self._settings, weights)
        errors, ran, counter = list[LayerError](), [], self._counter("graph")
        for probe in probes(self._model, self._settings, positions or needed):
            if not report.findings and (probe.stride == 1 or original.can_spread_positions):
                errors += check(counter, probe.stride).run(report, self._tokens(probe.length))
                ran.append(str(probe))
        layers = worst_by_layer(errors)
        count = counted(sum(each.layer is not None for each in layers), "layer")
        report.summary = f"{count} and the output, on {listed(ran)}"
        if wrong := sum(each.is_wrong for each in layers):
            report.summary += f"; {wrong:,} of those {len(layers):,} outputs differ"
        if report.findings and (missing := self._checkpoint.missing_weights):
            report.gaps.append(
                f"transformers finds no {some_of(missing, 3)} in the checkpoint, and may be what is wrong."
            )
        return layers

    def _explain_refusal(self, weights: Weights, message: str) -> None:
        """A file that llama.cpp cannot run is at fault if a key of the checkpoint's repairs it, or if the loader names
        a tensor or a key. Otherwise that llama.cpp may only be too old."""
        start, graph = "llama.cpp cannot run the file", self._reports["graph"]
        for suspect in mismatches(self._model, self._settings):
            is_likely = suspect.key.name in SHAPE_KEYS or suspect.is_on_both_sides or suspect.name in message
            if suspect.want is not None and is_likely:
                try:
                    self._llama.run(self._restored.open({suspect.name: suspect.want}).path, self._tokens(1))
                except ParityError:
                    continue
                graph.findings.append(Finding("graph", f"{start}, because {suspect}", suspect.name))
                return
        if found := REFUSED_TENSOR.search(message):
            name = found[1] or found[2]
            original = f"; the checkpoint has it as {weights.dropped[name]}" if name in weights.dropped else ""
            finding = Finding("weights", f"{start}: {found[0]}{original}", None, name, layer_of(name))
            self._reports["weights"].findings.append(finding)
        elif found := REFUSED_KEY.search(message):
            graph.findings.append(Finding("graph", f"{start}: {found[0]}", found[1] or found[2]))

    def _end_result(self, report: StageReport) -> EndResult:
        got, tokens = self._run_of_file(), self._result_tokens
        _, want = self._original.run(tokens, None, len(tokens))
        restored = self._llama.run(self._restored.open().path, tokens)
        is_explained = any(self._reports[stage].findings or self._reports[stage].gaps for stage in ("weights", "graph"))
        return end_result(report, len(tokens), got.output, restored.output, want, got.kind == "decoder", is_explained)

    def _add_wrong_keys(self) -> None:
        """Keys whose effect the graph's tokens did not show, or that come after its first departure."""
        with self._stage("graph") as graph:
            named = {finding.key for each in self._reports.values() for finding in each.findings}
            dropped = [layer_of(name) for name in (self._weights or Weights()).dropped]
            does_agree = not graph.findings and not graph.gaps
            for each in mismatches(self._model, self._settings):
                has_lost_layers = each.key.name == "block_count" and each.got in dropped
                is_disproved = does_agree and each.key.always_shows
                is_wrong = has_lost_layers or (each.key.is_copied and not is_disproved)
                if is_wrong and each.is_on_both_sides and each.name not in named:
                    # Lost layers are the cause of whatever the graph has found.
                    place = 0 if has_lost_layers else len(graph.findings)
                    graph.findings.insert(place, Finding("graph", str(each), each.name))
            if wrong := wrong_context_length(self._model, self._settings):
                self._reports["metadata"].findings.append(Finding("metadata", str(wrong), wrong.name))

    def _summed_up(self, layers: list[LayerError], result: EndResult | None) -> Verification:
        reports, weights = self._reports, self._weights or Weights()
        findings = [finding for report in reports.values() for finding in report.findings]
        findings.sort(key=lambda finding: STAGES.index(finding.stage))
        if weights.suspects and reports["graph"].gaps and not reports["weights"].gaps:
            reports["weights"].gaps.append(
                f"Only the graph can tell if these are right: {some_of(weights.suspects, 3)}."
            )
        wrong = {finding.stage for finding in findings}
        return Verification(
            model=str(self._model.path),
            checkpoint=str(self._checkpoint.folder),
            llama=str(self._llama.files.llama),
            stages=tuple(
                StageOutcome(stage, _verdict(report, stage in wrong), report.summary)
                for stage, report in reports.items()
            ),
            findings=tuple(findings),
            approximate=tuple(finding for report in reports.values() for finding in report.approximate),
            unproved=tuple(dict.fromkeys(gap for report in reports.values() for gap in report.gaps)),
            tensors=tuple(weights.errors),
            layers=tuple(layers),
            result=result,
            is_another_model=weights.is_another_model,
        )


def _verdict(report: StageReport, is_at_fault: bool) -> StageVerdict:
    if is_at_fault or report.findings:
        return "wrong"
    if report.gaps:
        return "unchecked"
    return "approximate" if report.approximate else report.otherwise
