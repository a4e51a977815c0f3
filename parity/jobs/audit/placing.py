"""Finds the node that each array holds, by its values.

The graph's first step is computed layer by layer. An array with nearly a node's values is that node, and replaces it as
a source, so neither rounding nor a fault piles up. Nothing here asks which side is right.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from statistics import median

import numpy as np

from parity.arrays import Array, Doubles, Floats
from parity.formats import F32
from parity.jobs.audit.array_rows import Saved
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.rope_orders import other_order, rotated_nodes
from parity.jobs.audit.spans import Graph
from parity.jobs.audit.tokens import TINY
from parity.ops.base import NoKernel
from parity.trace.graph import Node
from parity.trace.memory import Memory
from parity.trace.omitted import OMITTED

# A distance is the median token's error, as a share of its length.
NEAR = 0.2  # the outputs of two neighbouring layers are seldom nearer than 0.1, and the nearest array wins
USUAL_DISTANCES = 1e-3, 0.05  # the bounds of what counts as usual; sound 8-bit layers have 0.025
USUAL_RATIO = 5  # an array is unusual at this many times the median distance of those before it
SAME = 0.01  # two arrays this near hold one tensor, perhaps in two types
SAMPLED_TOKENS = 8


@dataclass(frozen=True)
class Placement:
    array: Saved  # [rows, width]
    distance: float
    order: Array | None = None  # the array's columns in llama.cpp's order, if it has the other order of Q and K

    def rows(self, rows: slice) -> Floats:
        values = np.asarray(self.array.load()[rows], np.float32)
        return np.ascontiguousarray(values if self.order is None else values[:, self.order])


Guess = Mapping[Node, Placement]  # arrays that may be these nodes


def has_row_for_each_token(graph: Graph, node: Node) -> bool:
    """Whether the node is a float tensor whose outermost axis counts its step's tokens."""
    tensor, tokens = node.output, graph.tokens(node)
    outermost = next((size for size in tensor.shape[:3] if size != 1), 1)
    is_float = tensor.storage.kind == "node" and tensor.format is F32 and node.op not in (OMITTED, "SET_ROWS")
    return is_float and 0 not in tensor.shape and (tokens == 1 or outermost == tokens)


def width_of(graph: Graph, node: Node) -> int:
    return int(np.prod(node.output.shape)) // (graph.tokens(node) if has_row_for_each_token(graph, node) else 1)


def placeable_nodes(graph: Graph, step: int) -> list[Node]:
    """The nodes of a step that an array may hold, in order. Where it can, each has all the step's tokens."""
    nodes = [graph.for_all_tokens.get(node, node) for node in graph.steps[step] if not node.is_view]
    return [node for node in nodes if has_row_for_each_token(graph, node) or graph.traced(node) in graph.results]


def distances(samples: Doubles, rows: Doubles) -> Doubles:
    """From [arrays, tokens, width] and [tokens, width], each array's distance from the rows."""
    apart = samples - rows
    shares = np.sqrt(np.einsum("atk,atk->at", apart, apart) / np.maximum(np.einsum("tk,tk->t", rows, rows), TINY))
    return np.asarray(np.median(np.nan_to_num(shares, nan=np.inf), axis=1))


class Placer:
    """One pass over the first step, which places the arrays that are near a node."""

    def __init__(self, graph: Graph, new_memory: Callable[[], Memory], arrays: Sequence[Saved]) -> None:
        """`arrays` are [rows, width], in the order of saving. Those of one name are ways to read one array."""
        self.graph, self.arrays = graph, arrays
        self.nodes = placeable_nodes(graph, 0)
        # A block has the nodes of one layer, or those before or after all the layers.
        self.blocks = [list(nodes) for _, nodes in groupby(self.nodes, key=lambda node: node.layer)]
        self.result = next((node for node in self.nodes if graph.traced(node) in graph.results), None)
        self._tokens = graph.tokens(self.nodes[0])
        self.sampled = np.unique(np.linspace(0, self._tokens - 1, SAMPLED_TOKENS).round().astype(int))
        self.samples = {array: self._sample(array.load()) for array in arrays}
        self._new_memory = new_memory
        self.start()

    def start(self, after_wrong: Callable[[Node], None] = lambda _: None) -> None:
        """Begins a pass. `after_wrong` is told of each node whose array shows a fault."""
        self._after_wrong = after_wrong
        self._orders = {node: other_order(rope) for node, rope in rotated_nodes(self.graph, self.nodes)}
        self.known: dict[Node, Floats] = {}  # the values of the placed nodes, and ours of the finished layers' outputs
        self._recomputer = Recomputer(self._new_memory, lambda node: self.known[node])
        self._refused: set[str] = set()
        self.unusual: list[Node] = []
        self.placed: dict[Node, Placement] = {}
        self._nearest_placed: dict[Saved, tuple[float, str]] = {}  # for each array, the distance and the name

    @property
    def is_usual_throughout(self) -> bool:
        return not self.unusual and (self.result in self.placed or not self.free_arrays())

    def copy_of(self, array: Saved) -> str | None:
        """The name of a placed array that has the same values."""
        distance, name = self._nearest_placed.get(array, (np.inf, ""))
        return name if distance < SAME else None

    def run(self, place_layer: Callable[[int], dict[Node, Floats]]) -> None:
        """`place_layer` takes the index of a block, and returns our values of its nodes that have no array."""
        with suppress(NoKernel):  # the audit says which node it cannot compute
            for index, block in enumerate(self.blocks):
                if self.free_arrays() and block[-1] in (values := place_layer(index)):
                    self.known.setdefault(block[-1], values[block[-1]])

    def block_after(self, index: int) -> list[Node]:
        return self.blocks[index + 1] if index + 1 < len(self.blocks) else []

    def _sample(self, rows: Array) -> Doubles:
        rows = rows[self.sampled] if len(rows) >= self._tokens else rows[-1:]
        return np.asarray(rows, np.float32)

    def sample_of(self, node: Node, values: Floats) -> Doubles:
        return self._sample(values.reshape(-1, width_of(self.graph, node)))

    def free_arrays(self, like: Node | None = None, with_refused: bool = False) -> list[Saved]:
        """The arrays that have no node yet and are no copies; of those, the ones with a node's shape."""
        taken = {placement.array.name for placement in self.placed.values()}
        if not with_refused:
            taken |= self._refused
        free = [array for array in self.arrays if array.name not in taken and not self.copy_of(array)]
        if like is None:
            return free
        shape = len(self.sampled) if has_row_for_each_token(self.graph, like) else 1, width_of(self.graph, like)
        return [array for array in free if self.samples[array].shape == shape]

    def compute(self, nodes: Iterable[Node], given: Collection[Node] | None = None) -> dict[Node, Floats]:
        if not (nodes := list(nodes)):
            return {}
        span = self.graph.span(nodes, self.known if given is None else given)
        return self._recomputer.in_float32(span, set(nodes))

    def nearest(self, values: Mapping[Node, Floats]) -> dict[Node, Placement]:
        """Gives each free array its nearest node, and each node the nearest of those arrays. Far ones are left out."""
        best: dict[str, tuple[Node, Placement]] = {}
        stacks: dict[tuple[int, ...], tuple[list[Saved], Doubles]] = {}
        for node, computed in values.items():
            rows = self.sample_of(node, computed)
            if rows.shape not in stacks:
                arrays = self.free_arrays(node, with_refused=True)
                stacks[rows.shape] = arrays, np.array([self.samples[array] for array in arrays])
            for placement in self._ways_to_place(node, rows, *stacks[rows.shape]):
                array = placement.array
                # An array that was refused for being only roughly an earlier node may still be just this one.
                furthest = USUAL_DISTANCES[0] if array.name in self._refused else NEAR
                to_beat = best[array.name][1].distance if array.name in best else furthest
                if placement.distance < min(to_beat, self._nearest_placed.get(array, (np.inf,))[0]):
                    best[array.name] = node, placement
        found = dict(sorted(best.values(), key=lambda pair: -pair[1].distance))
        return {node: found[node] for node in values if node in found}

    def _ways_to_place(self, node: Node, rows: Doubles, arrays: list[Saved], samples: Doubles) -> Iterator[Placement]:
        if not arrays:
            return
        yield from map(Placement, arrays, distances(samples, rows).tolist())
        if (order := self._orders.get(node)) is not None:
            for array, distance in zip(arrays, distances(samples, rows[:, order.argsort()]), strict=True):
                yield Placement(array, float(distance), order)

    def usual_distance(self) -> float | None:
        """The distance up to which an array is as near as the earlier ones. None before the first layer has one."""
        earlier = [
            placement.distance
            for node, placement in self.placed.items()
            if node.layer is not None and node not in self.unusual
        ]
        return float(np.clip(USUAL_RATIO * median(earlier), *USUAL_DISTANCES)) if earlier else None

    def place_near(self, index: int) -> dict[Node, Floats]:
        """Places the arrays that are near a node of this layer. Returns our values of the nodes that are left."""
        block, following = self.blocks[index], self.block_after(index)
        while True:
            values = self.compute(node for node in block if node not in self.placed)
            found, usual = self.nearest(values), self.usual_distance()
            if any(placement.distance > (usual or USUAL_DISTANCES[0]) for placement in found.values()):
                found = self._without_later_arrays(found, following)
            limit = usual or USUAL_DISTANCES[1]
            for node, placement in found.items():
                if placement.distance > limit:
                    later = {other: found[other] for other in found if self.graph.order[other] > self.graph.order[node]}
                    self._place_unusual(node, placement, later, limit)
                    break  # the rest must be computed from it
                self.place(node, placement)
            else:
                return values

    def _without_later_arrays(self, found: dict[Node, Placement], following: list[Node]) -> dict[Node, Placement]:
        """Leaves out the arrays that are nearer to a node of the next layer."""
        later = {each.array.name: each.distance for each in self.nearest(self.compute(following)).values()}
        return {node: each for node, each in found.items() if each.distance <= later.get(each.array.name, np.inf)}

    def _place_unusual(self, node: Node, placement: Placement, later: dict[Node, Placement], usual: float) -> None:
        """Places an array that is further off than usual, unless the `later` ones are better off without it."""
        sound = [other for other, each in later.items() if each.distance <= usual]
        for other, distance in self.distances_with({node: placement}, {other: later[other] for other in sound}).items():
            if distance > max(2 * later[other].distance, USUAL_DISTANCES[0]):
                self._refused.add(placement.array.name)
                return
        self.place_wrong(node, placement)

    def place_wrong(self, node: Node, placement: Placement) -> None:
        """Places an array that shows a fault."""
        # An engine with Q or K in the checkpoint's order may be wrong in just that, which reordering them would hide.
        for other in [other for other in self._orders if other.layer == node.layer and other is not node]:
            del self._orders[other]
            if other in self.placed and self.placed[other].order is not None:
                del self.placed[other], self.known[other]
        self.place(node, placement)
        self.unusual.append(node)
        self._after_wrong(node)

    def place(self, node: Node, placement: Placement) -> None:
        for other in [other for other, each in self.placed.items() if each.array.name == placement.array.name]:
            del self.placed[other], self.known[other]  # the array moves
        self.placed[node], self.known[node] = placement, self._values(node, placement)
        sample = self.samples[placement.array]
        if alike := self.free_arrays(node):
            apart = distances(np.array([self.samples[array] for array in alike]), sample)
            for array, distance in zip(alike, apart, strict=True):
                found = float(distance), placement.array.name
                self._nearest_placed[array] = min(found, self._nearest_placed.get(array, found))

    def _values(self, node: Node, placement: Placement) -> Floats:
        rows = slice(self._tokens) if has_row_for_each_token(self.graph, node) else slice(-1, None)
        return placement.rows(rows).reshape(node.output.shape)

    def values_with(self, guess: Guess, targets: Iterable[Node], given: Collection[Node]) -> dict[Node, Floats]:
        """Our values of the targets, if the guess were right."""
        before = self.known
        self.known = before | {node: self._values(node, placement) for node, placement in guess.items()}
        try:
            return self.compute(targets, {*given, *guess})
        finally:
            self.known = before

    def distances_with(
        self, guess: Guess, targets: Mapping[Node, Placement], given: Collection[Node] | None = None
    ) -> dict[Node, float]:
        """How far the targets' arrays would be, if the guess were right."""
        apart = {}
        for target, values in self.values_with(guess, targets, self.known if given is None else given).items():
            got = self.sample_of(target, self._values(target, targets[target]))
            apart[target] = float(distances(got[None], self.sample_of(target, values))[0])
        return apart
