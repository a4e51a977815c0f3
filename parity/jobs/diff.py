"""Finds the first node at which two runs differ."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from parity.arrays import Array, Bytes
from parity.errors import ParityError, nearest
from parity.formats import Format
from parity.trace.distance import Distance, measure
from parity.trace.file import Trace, open_trace
from parity.trace.graph import Node, Shape, Step, decode
from parity.trace.memory import Memory
from parity.trace.user_arrays import LOGITS, NOT_READ, holds_arrays, open_arrays

NUMPY_TYPES = ("F16", "F32", "I8", "I16", "I32", "I64")

SHOWN_FILES = 5


@dataclass(frozen=True)
class NodeDiff:
    step: int
    label: str
    op: str | None  # none for the step's logits
    layer: int | None
    shape: Shape
    distance: Distance


@dataclass(frozen=True)
class Side:
    path: str
    description: str
    unmatched: tuple[str, ...]  # as STEP/LABEL; these were not compared


@dataclass(frozen=True)
class TraceDiff:
    a: Side
    b: Side
    nodes: tuple[NodeDiff, ...]  # every one that was compared, in the order in which A ran them
    notes: tuple[str, ...]

    @property
    def differing(self) -> tuple[NodeDiff, ...]:
        return tuple(node for node in self.nodes if node.distance.differing)

    @property
    def first(self) -> NodeDiff | None:
        return next(iter(self.differing), None)


def diff_traces(a: Path, b: Path) -> TraceDiff:
    """Compare a trace with a trace, or with another engine's arrays. A trace is always side A."""
    if holds_arrays(a) and holds_arrays(b):
        raise ParityError(f"neither {a} nor {b} is a trace; record one with `parity trace`")
    if holds_arrays(a):
        a, b = b, a
    return _against_arrays(open_trace(a), b) if holds_arrays(b) else _against_trace(open_trace(a), open_trace(b))


def _against_trace(a: Trace, b: Trace) -> TraceDiff:
    if a.prompt != b.prompt or a.steps[0].tokens != b.steps[0].tokens:
        raise ParityError(
            f"{a.path} and {b.path} ran other tokens or batches; record both with one prompt and one --batch"
        )
    nodes, notes, matched = [], list(_setting_notes(a, b)), set()
    for index, (left, right) in enumerate(zip(a.steps, b.steps, strict=False)):
        if left.tokens != right.tokens:
            notes.append(
                f"step {index - 1} chose token {left.tokens[0]} in A and {right.tokens[0]} in B, "
                "so later steps are not compared"
            )
            break
        others = _by_role(right)
        for role, node in _by_role(left).items():
            if other := others.get(role):
                matched |= {node, other}
                nodes.append(_compare(index, node, _result(node), _result(other)))
        nodes.append(_compare(index, None, left.output, right.output))
    return TraceDiff(_side(a, matched), _side(b, matched), tuple(nodes), tuple(notes))


def _by_role(step: Step) -> dict[tuple[object, ...], Node]:
    """Keys that hold across releases: unnamed nodes are numbered by position, which shifts."""
    seen: Counter[tuple[object, ...]] = Counter()
    nodes: dict[tuple[object, ...], Node] = {}
    for node in step.nodes:
        if not node.is_view:
            role = (node.layer, re.sub(r"^(node|leaf)_\d+", "", node.name), node.op)
            seen[role] += 1
            nodes[(*role, seen[role])] = node
    return nodes


def _setting_notes(a: Trace, b: Trace) -> Iterator[str]:
    if changed := [name for name, weight in a.weights.items() if b.weights.get(name, weight) != weight]:
        yield f"the models differ in {len(changed)} of their weights, first in {changed[0]}"
    if changed := [name for name, hash in a.fingerprint.libm.items() if b.fingerprint.libm.get(name, hash) != hash]:
        yield f"the hosts' libm differ in {', '.join(changed)}"
    if (left := a.fingerprint.compiler) != (right := b.fingerprint.compiler):
        yield f"A was built by {left}, and B by {right}"
    if len(a.steps) != len(b.steps):
        yield f"A has {len(a.steps)} steps, and B has {len(b.steps)}"


def _against_arrays(trace: Trace, path: Path) -> TraceDiff:
    arrays, memory = open_arrays(path), Memory()
    nodes, matched, used = [], set(), set()

    def compare(index: int, node: Node | None, names: list[str], want: Array) -> None:
        keys = [f"{index}/{name}" for name in names] + (names if index == 0 else [])
        for key in filter(arrays.__contains__, keys):
            used.add(key)
            nodes.append(_compare(index, node, want, arrays[key]()))
            if node:
                matched.add(node)

    for index, step in enumerate(trace.steps):
        # A repeated name means its last node, and a view only where nothing computes under that name.
        views = [node for node in step.nodes if node.is_view and node.output.storage.kind != "weight"]
        named = {node.name: node for node in (*views, *(node for node in step.nodes if not node.is_view))}
        for node in step.nodes:
            names = [node.label] * (node.label != node.name) + [node.name] * (named.get(node.name) is node)
            if node.data is not None:
                memory.write(node, node.data)
                compare(index, node, names, _result(node))
            elif names:
                compare(index, node, names, _numbers(memory.read(node.output), node.output.format))
        compare(index, None, [LOGITS], step.output)
        memory.end_step()
    if not nodes:
        labels = [node.label for node in trace.steps[0].nodes if not node.is_view][:40]
        hint = f"It has {name!r}. {nearest(name, labels)}" if (name := next(iter(arrays), "")) else arrays.why_empty
        raise ParityError(f"Nothing in {path} is named after a node of {trace.path}. {hint}")
    notes = [f"{name}: {NOT_READ}" for name in arrays.not_read[:SHOWN_FILES]]
    notes += [f"nor were {more:,} more files"] if (more := len(arrays.not_read) - SHOWN_FILES) > 0 else []
    other = Side(str(path), f"{len(arrays)} arrays", tuple(name for name in arrays if name not in used))
    return TraceDiff(_side(trace, matched), other, tuple(nodes), tuple(notes))


def _result(node: Node) -> Array:
    assert node.data is not None
    return _numbers(node.data, node.output.format)


def _numbers(data: Bytes, format: Format) -> Array:
    return format.blocks(data)["value"] if format.name in NUMPY_TYPES else decode(data, format)


def _compare(step: int, node: Node | None, a: Array, b: Array) -> NodeDiff:
    while a.ndim > 1 and len(a) == 1:
        a = a[0]
    label, op, layer = (node.label, node.op, node.layer) if node else (LOGITS, None, None)
    return NodeDiff(step, label, op, layer, a.shape, measure(a, b))


def _side(trace: Trace, matched: set[Node]) -> Side:
    unmatched = (
        f"{index}/{node.label}"
        for index, step in enumerate(trace.steps)
        for node in step.nodes
        if not node.is_view and node not in matched
    )
    return Side(str(trace.path), str(trace.fingerprint), tuple(unmatched))
