"""A benchmark for the terminal and as JSON. Names from manifests are only ever plain text."""

import statistics
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from rich.text import Text

from parity.jobs.bench.results import Benchmark, BuildRun, Measurement
from parity.jobs.bench.stopwatch import Timing
from parity.ops import OPS
from parity.ops.base import InLlama
from parity.report.terminal import cell, columns, plain

HEADINGS = ("kernel", "shape", "tokens", "bits", "rate", "peer", "path", "ratio", "memory", "threads", "pack ms")
LEFT_ALIGNED = ("kernel", "bits", "path")


def timing_json(timing: Timing | None) -> dict[str, Any] | None:
    if timing is None:
        return None
    return {"rate": timing.rate, "median": timing.median, "spread": timing.spread, **asdict(timing)}


def _measurement_json(measurement: Measurement) -> dict[str, Any]:
    return {
        "kernel": measurement.kernel,
        "build": measurement.build,
        "section": measurement.op.name,
        "type": measurement.op.format.name,
        **measurement.shape._asdict(),
        "tokens": measurement.tokens,
        "verdict": measurement.verdict,
        "ok": measurement.ok,
        "detail": measurement.detail,
        "unit": InLlama.of(measurement.op).rate_unit,
        "quantizer": measurement.quantizer,
        "ratio": measurement.ratio,
        "memory_share": measurement.memory_share,
        "thread_speedup": measurement.thread_speedup,
        **{name: timing_json(getattr(measurement, name)) for name in ("ours", "peer", "memory", "threaded")},
        "peers": [timing_json(peer) for peer in measurement.peers],
    }


def _build_json(run: BuildRun) -> dict[str, Any]:
    limits = run.limits and {
        "isa": run.limits.isa,
        **{name: timing_json(getattr(run.limits, name)) for name in ("dot", "read", "fill")},
    }
    return {"build": run.build, "not_measured": run.not_measured, "peer": run.peer, "limits": limits}


def bench_json(benchmark: Benchmark) -> dict[str, Any]:
    return {
        "ok": not (benchmark.failed or benchmark.unproved),
        "cpu": benchmark.cpu,
        "cores": benchmark.cores,
        "load": benchmark.load,
        "rounds": benchmark.rounds,
        "builds": [_build_json(run) for run in benchmark.builds],
        "results": [_measurement_json(measurement) for run in benchmark.builds for measurement in run.measurements],
    }


def _rate(timing: Timing | None) -> str:
    return f"{timing.rate:.{1 if timing.rate >= 10 else 2}f} ±{timing.spread / 2:3.0%}" if timing else ""


def _cells(measurement: Measurement) -> list[str]:
    packs = [timing.pack_seconds if timing else None for timing in (measurement.ours, measurement.peer)]
    return [
        measurement.kernel,
        str(measurement.shape),
        str(measurement.tokens) if "tokens" in measurement.op.axes else "",
        measurement.verdict,
        _rate(measurement.ours),
        _rate(measurement.peer),
        measurement.peer.name.rpartition("/")[2] if measurement.peer else "",
        f"{measurement.ratio:.2f}x" if measurement.ratio else "",
        f"{measurement.memory_share:.0%}" if measurement.memory_share else "",
        f"{measurement.thread_speedup:.2f}x" if measurement.thread_speedup else "",
        " / ".join("-" if seconds is None else f"{1e3 * seconds:.1f}" for seconds in packs) if any(packs) else "",
    ]


def _table(measurements: list[Measurement]) -> Iterator[Text]:
    names = list(dict.fromkeys(measurement.kernel for measurement in measurements))
    ordered = sorted(measurements, key=lambda measurement: names.index(measurement.kernel))
    used = [column for column in zip(HEADINGS, *map(_cells, ordered), strict=True) if any(column[1:])]
    to_the_right = [at for at, column in enumerate(used) if column[0] not in LEFT_ALIGNED]
    heading, *lines = columns([list(map(cell, row)) for row in zip(*used, strict=True)], to_the_right)
    yield plain(heading.plain, "bold")
    for measurement, line in zip(ordered, lines, strict=True):
        yield plain(f"{line.plain}  {measurement.detail}".rstrip(), "" if measurement.ok else "red")


def _build_lines(run: BuildRun) -> Iterator[Text]:
    yield plain(f"\n{run.build} against {run.peer}", "bold")
    if limits := run.limits:
        yield Text(
            f"One core's limits with {limits.isa}: integer dots {limits.dot.rate:.0f} GOPS; beyond the caches, "
            f"read {limits.read.rate:.1f} GB/s and fill {limits.fill.rate:.1f} GB/s"
        )
    for section, op in OPS.items():
        if measurements := [measurement for measurement in run.measurements if measurement.op.name == section]:
            ratios = [measurement.ratio for measurement in measurements if measurement.ratio]
            mean = f": {statistics.geometric_mean(ratios):.2f}x the peer, geometric mean" if ratios else ""
            yield Text(f"\n{section}, in {InLlama.of(op).rate_unit}{mean}")
            yield from _table(measurements)


def render_bench(benchmark: Benchmark) -> Text:
    lines = [
        Text(f"{benchmark.cpu}, {benchmark.cores} cores, load {benchmark.load[0]:.1f} to {benchmark.load[1]:.1f}"),
        Text(f"Medians of {benchmark.rounds} alternating rounds in CPU time, ± half the interquartile range."),
        Text("memory: speed as a share of a plain read or fill of the same bytes. threads: speed-up over one."),
    ]
    for run in benchmark.builds:
        lines += [] if run.not_measured else _build_lines(run)
    if left_out := [run for run in benchmark.builds if run.not_measured]:
        lines += [Text(), *(plain(f"{run.build}: not measured; {run.not_measured}") for run in left_out)]
    return Text("\n").join(lines)
