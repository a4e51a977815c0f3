"""The numbers behind the page's charts. Positions run from 0 to 1; the templates draw them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from parity.jobs.replay.results import LayerError
from parity.ops import op_named
from parity.ops.base import axis_noun
from parity.report.documents import BenchResult

FEWEST_BARS, MOST_LABELS, MOST_DECADES = 8, 9, 6
# Equal values and those that are not finite have no place on a log scale, so each has a line beyond it.
SCALE_START, SCALE_END = 0.16, 0.86


@dataclass(frozen=True)
class Tick:
    place: float
    label: str


@dataclass(frozen=True)
class Bar:
    label: str  # under the axis; empty where labels would crowd
    distances: str
    count: int
    height: float


@dataclass(frozen=True)
class Line:
    step: int
    points: list[tuple[float, float, LayerError]]
    is_first: bool  # the first step that differs


@dataclass(frozen=True)
class LayerChart:
    layers: list[Tick]
    errors: list[Tick]
    lines: list[Line]


@dataclass(frozen=True)
class BenchPanel:
    """One section on one shape: a row for each kernel, a column for each batch size, on one scale."""

    title: str
    unit: str
    has_tokens: bool
    tokens: list[int]
    rows: dict[str, dict[int, BenchResult]]
    fastest: float


def map_axes(op_text: str) -> tuple[str, str]:
    """What runs down a map of mismatches, and what across."""
    op = op_named(op_text)
    *down, across = op.out.axes
    return " x ".join(down).replace("_", " "), "bytes" if op.writes_blocks else f"{axis_noun(across)}s"


def map_runs(lines: Sequence[str]) -> list[tuple[int, int, int]]:
    """Each run of differing cells, as x, y and length."""
    return [(run.start(), y, len(run[0])) for y, line in enumerate(lines) for run in re.finditer("x+", line)]


def _short(power: int) -> str:
    return f"{1 << power % 10}{'kMG'[power // 10 - 1] if 10 <= power < 40 else ''}"


def ulp_bars(histogram: Sequence[int]) -> list[Bar]:
    """Counts are on a log scale, or the few far values would not show beside the many near ones."""
    counts = [*histogram, *[0] * (FEWEST_BARS - len(histogram))]
    top, every = math.log(max(*counts, 1) * 2), math.ceil(len(counts) / MOST_LABELS)
    bars = []
    for index, count in enumerate(counts):
        low, high = (1 << index) // 2, (1 << index) - 1
        distances = {0: "+0 against -0", 1: "1 ulp"}.get(index, f"{low:,} to {high:,} ulp")
        label = _short(index - 1) if index else "±0"
        label = "" if (index - 1) % every else label
        bars.append(Bar(label, distances, count, math.log(count * 2) / top if count > 0 else 0))
    return bars


def _is_drawable(error: float | None) -> bool:
    return error is not None and 0 < error < math.inf


def layer_chart(errors: Sequence[LayerError]) -> LayerChart:
    layers = sorted({it.layer for it in errors}, key=lambda layer: math.inf if layer is None else layer)
    x = {layer: (index + 0.5) / len(layers) for index, layer in enumerate(layers)}
    logs = [math.log10(it.relative_error or 0) for it in errors if _is_drawable(it.relative_error)]
    low = math.floor(min(logs, default=0))
    high = max(math.ceil(max(logs, default=0)), low + 1)

    def on_scale(log: float) -> float:
        return SCALE_START + (SCALE_END - SCALE_START) * (log - low) / (high - low)

    def y(error: float | None) -> float:
        return on_scale(math.log10(error or 0)) if _is_drawable(error) else int(error != 0)

    decades = range(low, high + 1, math.ceil((high - low) / MOST_DECADES)) if logs else ()
    error_ticks = [Tick(0, "0"), *(Tick(on_scale(power), f"1e{power}") for power in decades)]
    error_ticks += [Tick(1, "not finite")] if any(y(it.relative_error) == 1 for it in errors) else []
    every = math.ceil(len(layers) / (2 * MOST_LABELS))
    named = [it for index, it in enumerate(layers) if it is None or (not index % every and index + every < len(layers))]
    steps: dict[int, list[tuple[float, float, LayerError]]] = {}
    for it in errors:
        steps.setdefault(it.step, []).append((x[it.layer], y(it.relative_error), it))
    first = next((it.step for it in errors if it.differing), min(steps, default=0))
    return LayerChart(
        [Tick(x[layer], "logits" if layer is None else str(layer)) for layer in named],
        error_ticks,
        sorted((Line(step, points, step == first) for step, points in steps.items()), key=lambda it: it.is_first),
    )


def bench_panels(results: Sequence[BenchResult]) -> list[BenchPanel]:
    groups: dict[tuple[str, int, int], list[BenchResult]] = {}
    for it in results:
        groups.setdefault((it.section, it.rows, it.k), []).append(it)
    sections = list(dict.fromkeys(it.section for it in results))
    panels = []
    for (section, rows, k), members in sorted(groups.items(), key=lambda group: sections.index(group[0][0])):
        by_kernel: dict[str, dict[int, BenchResult]] = {}
        for it in members:
            by_kernel.setdefault(it.kernel, {})[it.tokens] = it
        fastest = max((side.rate for it in members for side in (it.ours, it.peer) if side), default=0) or 1
        tokens = sorted({it.tokens for it in members})
        title, has_tokens = f"{section}, {rows}x{k}", "tokens" in op_named(section).axes
        panels.append(BenchPanel(title, members[0].unit, has_tokens, tokens, by_kernel, fastest))
    return panels
