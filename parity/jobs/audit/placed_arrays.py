"""An engine's arrays of any names, as values of the nodes in all the steps of the audit's graph."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from parity.arrays import Floats
from parity.jobs.audit.array_rows import Saved, SavedSequence, as_rows, fused_parts
from parity.jobs.audit.far_arrays import place_arrays
from parity.jobs.audit.matching import Match, SavedTensors
from parity.jobs.audit.placing import Placement, has_row_for_each_token, placeable_nodes, width_of
from parity.jobs.audit.results import COPY, UnusedArray
from parity.jobs.audit.spans import PRODUCT_NODES, Graph, weights_of
from parity.trace.array_runs import mixed_runs_advice, stale_files
from parity.trace.graph import Node, Storage
from parity.trace.memory import Memory

NO_SHAPE = "no node has its shape"
NO_VALUES = "no node has nearly its values"
TOO_FEW_ROWS = "it lacks the rows of some tokens"


class PlacedArrays(SavedTensors):
    def __init__(
        self,
        graph: Graph,
        new_memory: Callable[[], Memory],
        sequence: SavedSequence,
        known: Mapping[Node, str] | None = None,
    ) -> None:
        """`known` has the name of each array's node in the first step, if they need not be found by value."""
        super().__init__(graph)
        self._placements: dict[Node, Placement] = {}
        nodes = placeable_nodes(graph, 0)
        self._result = next(node for node in reversed(nodes) if graph.traced(node) in graph.results)
        widths = {width_of(graph, node) for node in nodes}
        # How many tokens the engine ran, which may be more or fewer than the graph has.
        rows = sequence.row_count(width_of(graph, nodes[0])) or 1
        self._tokens = rows if rows > 1 and rows >= graph.tokens(nodes[0]) else len(graph.sequence)
        fusions = _fusions(graph, nodes)
        readings = {
            array: list(as_rows(array, self._tokens, widths)) or list(fused_parts(array, self._tokens, fusions))
            for array in sequence.arrays
        }
        self._arrays = [reading for ways in readings.values() for reading in ways]
        self._unused = {array.name: NO_SHAPE for array, ways in readings.items() if not ways}
        self._like_result = [array for array in self._arrays if array.shape[1] == width_of(graph, self._result)]
        # Logits are known by their width alone, and need no run of the model.
        self._is_result_unique = sum(width_of(graph, node) == width_of(graph, self._result) for node in nodes) == 1 or (
            graph.output_kind == "logits" and width_of(graph, self._result) != width_of(graph, nodes[0])
        )
        self._place(new_memory, known or {})
        self._stale = self._find_stale()
        for node in [node for node, match in self.matches.items() if match.key in self._stale]:
            del self.matches[node]

    def _place(self, new_memory: Callable[[], Memory], known: Mapping[Node, str]) -> None:
        is_pooled = not has_row_for_each_token(self._graph, self._result) and self._graph.output_kind == "embeddings"
        whole = [
            array for array in self._arrays if array.shape[0] >= self._tokens or (is_pooled and array.shape[0] == 1)
        ]
        only_logits = self._is_result_unique and len(self._like_result) == 1 and whole in ([], self._like_result)
        placer = place_arrays(self._graph, new_memory, [] if only_logits or known else whole)
        placed = dict(placer.placed)
        for node, name in known.items():
            readings = (array for array in self._arrays if array.name == name)
            if array := next((each for each in readings if each.shape[1] == width_of(self._graph, node)), None):
                placed[node] = Placement(array, 0)
        taken = {placement.array.name for placement in placed.values()}
        if self._result not in placed and not known:
            left = [array for array in self._like_result if array.name not in taken and not placer.copy_of(array)]
            left = [array for array in left if self._is_result_unique or (is_pooled and array.shape[0] == 1)]
            if left:
                named = [array for array in left if self._graph.output_kind[:-1] in array.name.lower()]
                placed[self._result] = Placement((named or left)[-1], np.inf)
        by_label = {node.label: (node, placement) for node, placement in placed.items()}
        for step in range(len(self._graph.steps)):
            for node in placeable_nodes(self._graph, step):
                first, placement = by_label.get(node.label, (None, None))
                if first and placement and (first.op, first.layer) == (node.op, node.layer):
                    self._add(node, placement)
        used = {match.key for match in self.matches.values()}
        self._copies = {array.name for array in self._arrays if placer.copy_of(array)}
        for array in self._arrays:
            if array.name not in used:
                why = NO_VALUES if array in whole else TOO_FEW_ROWS
                self._unused[array.name] = COPY if array.name in self._copies else why

    def _add(self, node: Node, placement: Placement) -> None:
        """An array with fewer rows than tokens has the last ones, as logits often do."""
        first_position = max(self._tokens - placement.array.shape[0], 0)
        for held in dict.fromkeys((node, self._graph.traced(node))):
            positions = self._graph.positions(held)
            is_whole = np.prod(held.output.shape) == len(positions) * placement.array.shape[1]
            if is_whole and first_position <= positions.start < positions.stop <= self._tokens:
                rows = range(positions.start - first_position, positions.stop - first_position)
                self.matches[held], self._placements[held] = Match(placement.array.name, held, rows), placement

    def _find_stale(self) -> dict[str, str]:
        order, files = self._graph.order, {each.array.name: each.array.file for each in self._placements.values()}
        last_places = {each.array.file: (0, float(order[node])) for node, each in self._placements.items()}
        stale = stale_files(last_places)
        return {name: stale[file] for name, file in files.items() if file in stale}

    def values(self, node: Node) -> Floats:
        rows = self.matches[node].rows
        assert rows is not None
        return self._placements[node].rows(slice(rows.start, rows.stop)).reshape(node.output.shape)

    @property
    def unused(self) -> tuple[UnusedArray, ...]:
        return tuple(UnusedArray(name, why) for name, why in (self._unused | self._stale).items())

    def gaps(self) -> Iterator[str]:
        if self._stale:
            yield mixed_runs_advice(self._stale)
        for array in self._like_result if self._is_result_unique else ():
            if array.name in self._unused and array.name not in self._copies and not _are_probabilities(array):
                yield f"{array.name!r} has the width of the logits, but was not checked. Save only the final logits."
        for node, placement in self._placements.items():
            rows = placement.array.shape[0]
            is_partial = len(self._graph.positions(node)) < self._graph.tokens(node) and rows == self._tokens
            if is_partial and node not in self._graph.for_all_tokens:
                yield f"{placement.array.name!r} was checked only in the last row of each step. Save only its last row."


def _fusions(graph: Graph, nodes: list[Node]) -> set[tuple[int, ...]]:
    """The widths of the products that have one input, such as Q, K and V. An engine may compute them as one."""
    widths: dict[Storage, list[int]] = {}
    for node in nodes:
        if node.op in PRODUCT_NODES and weights_of(node):
            widths.setdefault(node.source(1).storage, []).append(width_of(graph, node))
    return {tuple(sorted(each, reverse=True)) for each in widths.values() if len(each) > 1}


def _are_probabilities(array: Saved) -> bool:
    last = np.asarray(array.load()[-1], np.float64)
    return bool((last >= 0).all() and abs(last.sum() - 1) < 0.05)
