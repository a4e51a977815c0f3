"""A whole model's benchmark for the terminal and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from rich.text import Text

from parity.jobs.bench.whole_model import Agreement, ModelBenchmark, ModelTiming, PeerTiming
from parity.report.terminal import cell, columns
from parity.words import counted


@dataclass(frozen=True)
class _Measure:
    unit: str
    ours: float
    theirs: float
    peer: str


def _described(peer: PeerTiming) -> str:
    """Its name, and the settings that are off."""
    off = [name for name, is_on in (("flash attention", peer.flash_attention), ("repacking", peer.repack)) if not is_on]
    return f"{peer.name} without {' or '.join(off)}" if off else peer.name


def _measures(timing: ModelTiming) -> dict[str, _Measure]:
    ours, prompt, decode = timing.ours, timing.fastest_on_the_prompt, timing.fastest_in_decoding
    return {
        "prompt": _Measure("prompt, tokens/s", ours.prompt_rate, prompt.side.prompt_rate, _described(prompt)),
        "decode": _Measure("decoding, tokens/s", ours.decode_rate, decode.side.decode_rate, _described(decode)),
        "memory": _Measure(
            "peak memory, MB", ours.peak_bytes / 1e6, timing.llama.peak_bytes / 1e6, timing.agreement.build
        ),
    }


def model_bench_json(benchmark: ModelBenchmark) -> dict[str, Any]:
    document = asdict(benchmark)
    for timing, entry in zip(benchmark.timings, document["timings"], strict=True):
        entry["ratios"] = {name: measure.ours / measure.theirs for name, measure in _measures(timing).items()}
    return document


def _agreement(agreement: Agreement, threads: int) -> str:
    side = f"{agreement.build} on {threads} {'threads' if threads > 1 else 'thread'}"
    if not agreement.differing:
        return f"all {agreement.logits:,} are bit-identical to those of {side}"
    how_many = f"{agreement.differing:,} of {agreement.logits:,}"
    return f"{how_many} differ from those of {side}, by {agreement.largest_difference:.2g} at most"


def _notes(benchmark: ModelBenchmark) -> Iterator[str]:
    if benchmark.reference:
        yield f"logits  {_agreement(benchmark.reference, 1)}"
    else:
        yield "logits  not checked against x64, which this llama.cpp lacks"
    if not benchmark.is_repeatable:
        yield "        ours are not the same in every run"
    for timing in benchmark.timings:
        yield f"        {_agreement(timing.agreement, timing.threads)}"
    if benchmark.left_to_llama:
        yield f"left    to llama.cpp: {', '.join(benchmark.left_to_llama)}"
    work = f"a prompt of {benchmark.prompt_tokens:,} tokens, then {benchmark.steps:,} one at a time"
    if benchmark.context:
        work = f"after {benchmark.context:,} tokens of context, {work}"
    yield f"method  {work}; medians of {counted(benchmark.rounds, 'run')}; load {max(benchmark.load):.1f}"
    if benchmark.is_batch_invariant:
        yield "        ours ran in the batch-invariant mode, and x64 read the whole sequence for its last logits"
    yield "FAIL: our logits are not x64's" if benchmark.failed else ""


def render_model_bench(benchmark: ModelBenchmark) -> Text:
    headings = ("", "threads", f"our {benchmark.isa}", "peer", "ratio", "that peer")
    rows = [[cell(heading, "bold") for heading in headings]]
    for name in ("prompt", "decode", "memory"):
        for timing in benchmark.timings:
            measure = _measures(timing)[name]
            figures = f"{measure.ours:,.1f}", f"{measure.theirs:,.1f}", f"{measure.ours / measure.theirs:.2f}"
            rows.append([cell(text) for text in (measure.unit, str(timing.threads), *figures, measure.peer)])
    notes = (cell(note) for note in _notes(benchmark) if note)
    return Text("\n").join([cell(benchmark.model), *columns(rows, to_the_right=range(1, 5)), Text(), *notes])
