"""An engine's arrays for one sequence, as values of the nodes in the audit's graph."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from parity.arrays import Floats, as_bytes
from parity.errors import ParityError
from parity.formats import F32
from parity.jobs.audit.results import UnusedArray
from parity.jobs.audit.spans import Graph
from parity.trace.array_pairing import Pairing, Piece, nodes_by_name
from parity.trace.array_runs import mixed_runs_advice, stale_arrays, written_at
from parity.trace.file import Trace
from parity.trace.graph import Node, window
from parity.trace.omitted import OMITTED
from parity.trace.user_arrays import NOT_READ, UserArrays
from parity.words import ranges

NO_SUCH_NODE = "no node of the trace has this name"
SAME_NODE = "another array holds the same values"


@dataclass(frozen=True)
class Match:
    key: str
    named: Node  # the node itself, or a view of all of it
    rows: range | None  # of the array; none for all of it


class SavedTensors(ABC):
    """An engine's arrays for one sequence, as values of the graph's nodes."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.matches: dict[Node, Match] = {}

    @property
    def targets(self) -> list[Node]:
        """The nodes to judge, in order. One with only the last token gives way to its copy with all of them."""
        nodes = [node for node in self.matches if self._graph.for_all_tokens.get(node) not in self.matches]
        return sorted((node for node in nodes if node.op != OMITTED), key=self._graph.order.__getitem__)

    @abstractmethod
    def values(self, node: Node) -> Floats: ...

    @property
    @abstractmethod
    def unused(self) -> tuple[UnusedArray, ...]: ...

    @abstractmethod
    def gaps(self) -> Iterator[str]:
        """Why these arrays cannot make a pass, even if every tensor that was judged is right."""


def pair_with_graph(arrays: UserArrays, trace: Trace, graph: Graph) -> Pairing:
    names = [nodes_by_name(nodes) for nodes in graph.steps]
    for step, by_name in zip(trace.steps, names, strict=True):
        if step.output_node:
            by_name.setdefault(step.output_kind, by_name[step.output_node.label])
    return Pairing(arrays, trace.steps, names)


class NamedArrays(SavedTensors):
    """Arrays that are named after the nodes of a trace."""

    def __init__(self, pairing: Pairing, sequence: int | None, graph: Graph) -> None:
        super().__init__(graph)
        self._pairing, self._sequence = pairing, sequence
        self._stale = stale_arrays(pairing, graph.steps)
        self._misfits = {piece.key: pairing.why_misfit(piece) for piece in pairing.misfits}
        self._ignored: dict[str, str] = {}  # arrays that are no loss, and why
        self._rows_used: dict[str, list[range | None]] = defaultdict(list)
        for piece in pairing.misfits:
            if why := self._why_not_audited(piece.node):
                self._ignored[piece.key] = why
                del self._misfits[piece.key]
        # The latest first, so that it is the one that is judged where two arrays disagree.
        for piece in sorted(pairing.pieces, key=lambda piece: -written_at(pairing.arrays.files[piece.key])):
            if piece.key not in self._stale:
                self._add(piece)
        if not self.matches:
            reasons = (f"Of {array.name!r}: {array.why}." for array in self.unused if array.name in self._rejected)
            advice = pairing.naming_advice() if pairing.unknown else next(reasons, pairing.naming_advice())
            raise ParityError(f"Nothing among the arrays fits a node of the trace. {advice}")

    def _why_not_audited(self, named: Node) -> str | None:
        node = self._graph.computed_by(named)
        size = math.prod(named.output.shape)
        if node is None or node.output.storage.kind == "state" or size != math.prod(node.output.shape) or not size:
            return "it is a cache, or only a part of a node"
        if node.output.format is not F32:
            return f"its node is {node.output.type}, and only floats are taken"
        return None

    def _add(self, piece: Piece) -> None:
        if why := self._why_not_audited(piece.node):
            self._ignored[piece.key] = why
            return
        if (dtype := self._pairing.values(piece.key, piece.rows, self._sequence).dtype).kind != "f":
            self._misfits[piece.key] = f"it holds {dtype}, where the node has floats; convert it to float32"
            return
        self._match(Match(piece.key, piece.node, piece.rows))
        if piece.step_rows and (all_tokens := self._graph.for_all_tokens.get(piece.node)):
            self._match(Match(piece.key, all_tokens, piece.step_rows))

    def _match(self, match: Match) -> None:
        node = self._graph.computed_by(match.named)
        assert node is not None
        self._rows_used[match.key].append(match.rows)
        first = self.matches.setdefault(node, match)
        if first is match:
            return
        if np.array_equal(self._values(node, match), self._values(node, first), equal_nan=True):
            self._ignored[match.key] = SAME_NODE
        else:
            self._stale[match.key] = f"{first.key!r} has other values for the same node"

    def values(self, node: Node) -> Floats:
        return self._values(node, self.matches[node])

    def _values(self, node: Node, match: Match) -> Floats:
        array = self._pairing.values(match.key, match.rows, self._sequence)
        values = np.ascontiguousarray(array, np.float32).reshape(match.named.output.shape)
        if match.named is node:
            return values
        memory = np.zeros(node.output.storage.size, np.uint8)
        window(memory, match.named.output)[...] = as_bytes(values).reshape(*values.shape, -1)
        return np.ascontiguousarray(window(memory, node.output)).view(np.float32)[..., 0]

    @property
    def _rejected(self) -> dict[str, str]:
        """The arrays that were set aside for another reason than an unknown name, each with that reason."""
        return dict.fromkeys(self._pairing.arrays.not_read, NOT_READ) | self._ignored | self._misfits | self._stale

    @property
    def unused(self) -> tuple[UnusedArray, ...]:
        reasons = dict.fromkeys(self._pairing.unknown, NO_SUCH_NODE) | self._rejected
        taken = {match.key for match in self.matches.values()}
        return tuple(UnusedArray(key, why) for key, why in reasons.items() if key not in taken)

    def gaps(self) -> Iterator[str]:
        pairing, is_filtered = self._pairing, self._graph.is_filtered
        if self._stale:
            yield mixed_runs_advice(self._stale)
        yield from (f"{key!r} was not checked: {why}." for key, why in self._misfits.items())
        yield from (f"{file!r} was not checked: {NOT_READ}." for file in pairing.unread_nodes)
        # A filtered trace has no node for most of a complete capture, and the user asked only about what it kept.
        if not is_filtered and len(pairing.unknown) > len(self._rows_used):
            yield (
                f"{len(pairing.unknown):,} of the {len(pairing.arrays):,} arrays match no node. "
                + pairing.naming_advice()
            )
        for key, used in self._rows_used.items():
            rows, are_finite = pairing.rows_outside(key, used, self._sequence)
            traced = rows[rows < pairing.traced_tokens]
            if not are_finite:
                yield f"{key!r} has NaN or infinite values in {ranges('row', rows)}, which the trace does not compute."
            elif traced.size and not is_filtered:
                yield f"{key!r} was not checked in {ranges('row', traced)}. Save whole steps, or each step's last row."
