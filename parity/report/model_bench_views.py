"""A whole model's benchmark for the terminal and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from rich.text import Text

from parity.jobs.bench.whole_model import Agreement, ModelBenchmark, ModelTiming
from parity.report.terminal import cell, columns


def _measures(timing: ModelTiming) -> dict[str, tuple[float, float]]:
    return {
        "prompt": (timing.llama.prompt_rate, timing.ours.prompt_rate),
        "decode": (timing.llama.decode_rate, timing.ours.decode_rate),
        "memory": (timing.llama.peak_bytes / 1e6, timing.ours.peak_bytes / 1e6),
    }


def model_bench_json(benchmark: ModelBenchmark) -> dict[str, Any]:
    document = asdict(benchmark)
    for timing, entry in zip(benchmark.timings, document["timings"], strict=True):
        entry["ratios"] = {name: ours / theirs for name, (theirs, ours) in _measures(timing).items()}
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
    yield f"method  {work}; medians of {benchmark.rounds} rounds by the wall clock; load {max(benchmark.load):.1f}"
    yield "FAIL: our logits are not x64's" if benchmark.failed else ""


def render_model_bench(benchmark: ModelBenchmark) -> Text:
    units = {"prompt": "prompt, tokens/s", "decode": "decoding, tokens/s", "memory": "peak memory, MB"}
    headings = ("", "threads", benchmark.timings[0].agreement.build, f"with our {benchmark.isa}", "ratio")
    rows = [[cell(heading, "bold") for heading in headings]]
    for name, unit in units.items():
        for timing in benchmark.timings:
            theirs, ours = _measures(timing)[name]
            texts = unit, str(timing.threads), f"{theirs:,.1f}", f"{ours:,.1f}", f"{ours / theirs:.2f}"
            rows.append([cell(text) for text in texts])
    notes = (cell(note) for note in _notes(benchmark) if note)
    return Text("\n").join([cell(benchmark.model), *columns(rows, to_the_right=range(1, 5)), Text(), *notes])
