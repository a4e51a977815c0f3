"""Finds the first node at which two runs differ."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product
from pathlib import Path

from parity.arrays import Array, Bytes, as_bytes
from parity.errors import ParityError
from parity.formats import F32, Format
from parity.judge.result import exit_status_of
from parity.trace.array_pairing import Pairing, Piece, nodes_by_name
from parity.trace.array_runs import mixed_runs_advice, stale_arrays
from parity.trace.distance import Distance, measure
from parity.trace.file import Trace, open_trace
from parity.trace.graph import Node, Shape, Step, Storage, Tensor, decode
from parity.trace.memory import Memory
from parity.trace.user_arrays import NOT_READ, holds_arrays, open_arrays
from parity.trace.walk import walk
from parity.words import ranges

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
    sequence: int | None = None  # its place in the batch, if the arrays have several sequences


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
    unproved: tuple[str, ...] = ()  # why finding no difference would not show that there is none

    @property
    def differing(self) -> tuple[NodeDiff, ...]:
        return tuple(node for node in self.nodes if node.distance.differing)

    @property
    def first(self) -> NodeDiff | None:
        return next(iter(self.differing), None)

    @property
    def exit_status(self) -> int:
        return exit_status_of(self.first is not None, self.unproved)


def diff_traces(a: Path, b: Path, sequence: int | None = None) -> TraceDiff:
    """Compare a trace with a trace, or with another engine's arrays. A trace is always side A."""
    if holds_arrays(a) and holds_arrays(b):
        raise ParityError(f"neither {a} nor {b} is a trace; record one with `parity trace`")
    if holds_arrays(a):
        a, b = b, a
    if holds_arrays(b):
        return _against_arrays(open_trace(a), b, sequence)
    return _against_trace(open_trace(a), open_trace(b))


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
        nodes.append(replace(_compare(index, _output_as_node(left), left.output, right.output), op=None))
    sides = _side(a, matched), _side(b, matched)
    unproved = []
    if len(a.steps) != len(b.steps):
        unproved.append(f"A has {len(a.steps)} steps, and B has {len(b.steps)}. Record both with the same --steps.")
    elif min(len(side.unmatched) for side in sides) > len(matched) / 2:
        unproved.append("Most nodes of each trace have no counterpart in the other. Record both with the same filters.")
    return TraceDiff(*sides, tuple(nodes), tuple(notes), tuple(unproved))


def _by_role(step: Step) -> dict[tuple[object, ...], Node]:
    """The step's nodes, by keys that hold across releases. ggml numbers unnamed nodes by position, which shifts."""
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


def _against_arrays(trace: Trace, path: Path, chosen: int | None) -> TraceDiff:
    outputs = [_output_as_node(step) for step in trace.steps]
    steps = [(*step.nodes, output) for step, output in zip(trace.steps, outputs, strict=True)]
    pairing = Pairing(open_arrays(path), trace.steps, [nodes_by_name(nodes) for nodes in steps])
    stale = stale_arrays(pairing, steps)
    pieces: dict[Node, list[Piece]] = defaultdict(list)
    for piece in (*pairing.pieces, *pairing.misfits):
        if piece.key not in stale:
            pieces[piece.node].append(piece)
    if not pieces:
        raise ParityError(f"Nothing in {path} is named after a node of {trace.path}. {pairing.naming_advice()}")
    sequences, memory, nodes = pairing.sequences(chosen), Memory(), []
    for index, (step, output) in enumerate(zip(trace.steps, outputs, strict=True)):
        for node in chain((node for node, _ in walk(step.nodes, [memory])), [output]):
            for piece, sequence in product(pieces.get(node, ()), sequences):
                want = _numbers(memory.read(node.output) if node.data is None else node.data, node.output.format)
                found = _compare(index, node, want, pairing.values(piece.key, piece.rows, sequence))
                nodes.append(replace(found, op=None if node is output else node.op, sequence=sequence))
    arrays = pairing.arrays
    notes = [f"{name}: {NOT_READ}" for name in arrays.not_read[:SHOWN_FILES]]
    if (more := len(arrays.not_read) - SHOWN_FILES) > 0:
        notes.append(f"nor were {more:,} more files")
    other = Side(str(path), f"{len(arrays)} arrays", (*pairing.unknown, *stale))
    gaps = [mixed_runs_advice(stale)] if stale else _array_gaps(pairing, sequences, trace.filtered)
    return TraceDiff(_side(trace, set(pieces)), other, tuple(nodes), tuple(notes), tuple(gaps))


def _output_as_node(step: Step) -> Node:
    """The step's logits or embeddings, which even a filtered trace holds."""
    shape: Shape = (1, 1, 1, step.output.size)
    if step.output_node and math.prod(step.output_node.output.shape) == step.output.size:
        shape = step.output_node.output.shape
    output = Tensor(step.output_kind, F32.name, shape, (), Storage(-1, "node", step.output_kind, step.output.nbytes), 0)
    return Node(step.output_kind, "", (), None, (), output, as_bytes(step.output.reshape(shape)))


def _array_gaps(pairing: Pairing, sequences: Sequence[int | None], is_filtered: bool) -> Iterator[str]:
    """The reasons why a comparison with these arrays is incomplete.

    A filtered trace has no node for most of a complete capture, and the user asked only about what it kept.
    """
    if pairing.unknown and not is_filtered:
        yield f"No node matches {len(pairing.unknown):,} of the {len(pairing.arrays):,} arrays."
        yield pairing.naming_advice()
    yield from (f"{file!r} was not compared: {NOT_READ}." for file in pairing.unread_nodes)
    rows_used: dict[str, list[range | None]] = defaultdict(list)
    for piece in pairing.pieces:
        rows_used[piece.key].append(piece.rows)
    for (key, used), sequence in product(rows_used.items(), sequences):
        rows, are_finite = pairing.rows_outside(key, used, sequence)
        if not are_finite:
            yield f"{key!r} has NaN or infinite values in {ranges('row', rows)}, which the trace does not have."


def _result(node: Node) -> Array:
    assert node.data is not None
    return _numbers(node.data, node.output.format)


def _numbers(data: Bytes, format: Format) -> Array:
    return format.blocks(data)["value"] if format.name in NUMPY_TYPES else decode(data, format)


def _compare(step: int, node: Node, a: Array, b: Array) -> NodeDiff:
    while a.ndim > 1 and len(a) == 1:
        a = a[0]
    return NodeDiff(step, node.label, node.op, node.layer, a.shape, measure(a, b))


def _side(trace: Trace, matched: set[Node]) -> Side:
    unmatched = (
        f"{index}/{node.label}"
        for index, step in enumerate(trace.steps)
        for node in step.nodes
        if not node.is_view and node not in matched
    )
    return Side(str(trace.path), str(trace.fingerprint), tuple(unmatched))
