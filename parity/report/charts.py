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
    """Lays out the relative error by layer on a log scale, with a line for each step. Coordinates run from 0 to 1."""
    layers = sorted({error.layer for error in errors}, key=lambda layer: math.inf if layer is None else layer)
    x = {layer: (index + 0.5) / len(layers) for index, layer in enumerate(layers)}
    logs = [math.log10(error.relative_error or 0) for error in errors if _is_drawable(error.relative_error)]
    low = math.floor(min(logs, default=0))
    high = max(math.ceil(max(logs, default=0)), low + 1)

    def on_scale(log: float) -> float:
        return SCALE_START + (SCALE_END - SCALE_START) * (log - low) / (high - low)

    def y(relative_error: float | None) -> float:
        if _is_drawable(relative_error):
            return on_scale(math.log10(relative_error or 0))
        return 0 if relative_error == 0 else 1

    decades = range(low, high + 1, math.ceil((high - low) / MOST_DECADES)) if logs else ()
    error_ticks = [Tick(0, "0"), *(Tick(on_scale(power), f"1e{power}") for power in decades)]
    error_ticks += [Tick(1, "not finite")] if any(y(error.relative_error) == 1 for error in errors) else []
    every = math.ceil(len(layers) / (2 * MOST_LABELS))
    named = [
        layer
        for index, layer in enumerate(layers)
        if layer is None or (not index % every and index + every < len(layers))
    ]
    steps: dict[int, list[tuple[float, float, LayerError]]] = {}
    for error in errors:
        steps.setdefault(error.step, []).append((x[error.layer], y(error.relative_error), error))
    first = next((error.step for error in errors if error.differing), min(steps, default=0))
    return LayerChart(
        [Tick(x[layer], "logits" if layer is None else str(layer)) for layer in named],
        error_ticks,
        sorted((Line(step, points, step == first) for step, points in steps.items()), key=lambda line: line.is_first),
    )


def bench_panels(results: Sequence[BenchResult]) -> list[BenchPanel]:
    groups: dict[tuple[str, int, int], list[BenchResult]] = {}
    for result in results:
        groups.setdefault((result.section, result.rows, result.k), []).append(result)
    sections = list(dict.fromkeys(result.section for result in results))
    panels = []
    for (section, rows, k), members in sorted(groups.items(), key=lambda group: sections.index(group[0][0])):
        by_kernel: dict[str, dict[int, BenchResult]] = {}
        for result in members:
            by_kernel.setdefault(result.kernel, {})[result.tokens] = result
        fastest = max((side.rate for result in members for side in (result.ours, result.peer) if side), default=0) or 1
        tokens = sorted({result.tokens for result in members})
        title, has_tokens = f"{section}, {rows}x{k}", "tokens" in op_named(section).axes
        panels.append(BenchPanel(title, members[0].unit, has_tokens, tokens, by_kernel, fastest))
    return panels
