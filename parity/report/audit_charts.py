"""The layout of an audit's grid and chart. Each shows a node once, by the step in which it did worst."""

import math
import re
from dataclasses import dataclass

from parity.jobs.audit.results import Audit, Judged

LEFT, WIDTH, TOP, HEIGHT = 40, 1040, 16, 220
LEAST, MOST = -8, 1  # powers of ten
MOST_LABELS = 16


def share_of_limit(node: Judged) -> float:
    return min(node.error / node.allowed, 1) if node.error and node.allowed else 0


def _worst_of_steps(audit: Audit) -> list[Judged]:
    """A wrong node is shown by its first step, so that the first of all is among them."""
    by_place: dict[tuple[int | None, str, str], list[Judged]] = {}
    for node in audit.nodes:
        by_place.setdefault((node.layer, node.label, node.op), []).append(node)
    wrong = ([node for node in steps if node.verdict == "wrong"] for steps in by_place.values())
    return [
        bad[0] if bad else max(steps, key=share_of_limit) for bad, steps in zip(wrong, by_place.values(), strict=True)
    ]


@dataclass(frozen=True)
class Grid:
    layers: list[int | None]
    rows: dict[tuple[str, str], dict[int | None, Judged]]  # by the name without its layer, and the op


def grid(audit: Audit) -> Grid:
    rows: dict[tuple[str, str], dict[int | None, Judged]] = {}
    for node in _worst_of_steps(audit):
        name = re.sub(r"^node_\d+", "node", re.sub(rf"(-|_l){node.layer}\b", "", node.label))
        # Unnamed nodes of one op in one layer each get a row.
        keys = ((name + "'" * primes, node.op) for primes in range(len(audit.nodes)))
        rows.setdefault(next(key for key in keys if node.layer not in rows.get(key, ())), {})[node.layer] = node
    return Grid(
        sorted({node.layer for node in audit.nodes}, key=lambda layer: math.inf if layer is None else layer), rows
    )


@dataclass(frozen=True)
class Point:
    node: Judged
    x: float
    error: float
    limit: float


def height_of(error: float | None) -> float:
    power = MOST if error is None else math.log10(min(max(error, 10.0**LEAST), 10.0**MOST))
    return round(TOP + HEIGHT * (MOST - power) / (MOST - LEAST), 1)


def points(audit: Audit) -> list[Point]:
    nodes = [node for node in _worst_of_steps(audit) if node.verdict != "unchecked"]
    return [
        Point(node, round(LEFT + WIDTH * (index + 0.5) / len(nodes), 1), height_of(node.error), height_of(node.allowed))
        for index, node in enumerate(nodes)
    ]


def error_ticks() -> dict[str, float]:
    return {f"1e{power}" if power else "1": height_of(10.0**power) for power in range(LEAST, MOST, 2)}


def layer_ticks(shown: list[Point]) -> list[tuple[int, float]]:
    starts = sorted({point.node.layer: point.x for point in reversed(shown) if point.node.layer is not None}.items())
    return starts[:: max(1, -(-len(starts) // MOST_LABELS))]
