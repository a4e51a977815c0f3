"""Finds the node that each array holds, by its values.

The graph's first step is computed layer by layer. An array with nearly a node's values is that node, and replaces it as
a source, so neither rounding nor a fault piles up. Nothing here asks which side is right.

An array that is far from every node may be wrong, or may be a tensor that llama.cpp does not have. It is placed only on
evidence: if it explains a later array, or if the result is wrong too and there is one such array for each layer.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import median

import numpy as np

from parity.arrays import Array, Doubles, Floats
from parity.formats import F32
from parity.jobs.audit.array_rows import Saved
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.rope_orders import other_order, rotated_nodes
from parity.jobs.audit.spans import Graph, role_of
from parity.jobs.audit.tokens import TINY
from parity.ops.base import NoKernel
from parity.trace.graph import Node
from parity.trace.memory import Memory
from parity.trace.omitted import OMITTED

# A distance is the median token's error, as a share of its length.
NEAR = 0.2  # the outputs of two neighbouring layers are seldom nearer than 0.1, and the nearest array wins
USUAL_DISTANCES = 1e-3, 0.05  # the bounds of what counts as usual; sound 8-bit layers have 0.025
USUAL_RATIO = 5  # an array is unusual at this many times the median distance of those before it
EXPLAINING_RATIO = 3  # an array explains another if it divides that one's distance by this
SAME = 0.01  # two arrays this near hold one tensor, perhaps in two types
SAMPLED_TOKENS = 8
MAX_TRIALS = 200  # runs of a layer or two, made only to place far arrays
MAX_NEIGHBOURS = 6  # in the order of saving, that are tried as an explanation
MAX_EXPLAINED_LAYERS = 3


@dataclass(frozen=True)
class Placement:
    array: Saved  # [rows, width]
    distance: float
    order: Array | None = None  # the array's columns in llama.cpp's order, if it has the other order of Q and K

    def rows(self, rows: slice) -> Floats:
        values = np.asarray(self.array.load()[rows], np.float32)
        return np.ascontiguousarray(values if self.order is None else values[:, self.order])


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


def place_arrays(graph: Graph, new_memory: Callable[[], Memory], arrays: Sequence[Saved]) -> "Placer":
    """`arrays` are [rows, width], in the order of saving. Those of one name are ways to read one array."""
    with np.errstate(all="ignore"):
        plain = Placer(graph, new_memory, arrays)
        plain.run()
        if plain.is_usual_throughout:
            return plain
        careful = Placer(graph, new_memory, arrays, after=plain)
        careful.run()
        return careful


def _distances(samples: Doubles, rows: Doubles) -> Doubles:
    """From [arrays, tokens, width] and [tokens, width], each array's distance from the rows."""
    apart = samples - rows
    shares = np.sqrt(np.einsum("atk,atk->at", apart, apart) / np.maximum(np.einsum("tk,tk->t", rows, rows), TINY))
    return np.asarray(np.median(np.nan_to_num(shares, nan=np.inf), axis=1))


class Placer:
    """One pass over the first step. A second pass, `after` one that met a fault, also places far arrays."""

    def __init__(
        self, graph: Graph, new_memory: Callable[[], Memory], arrays: Sequence[Saved], after: "Placer | None" = None
    ) -> None:
        self._graph, self._arrays, self._earlier_pass = graph, arrays, after
        self._nodes = placeable_nodes(graph, 0)
        self._blocks = [list(nodes) for _, nodes in groupby(self._nodes, key=lambda node: node.layer)]
        self._result = next((node for node in self._nodes if graph.traced(node) in graph.results), None)
        self._tokens = graph.tokens(self._nodes[0])
        self._sampled = np.unique(np.linspace(0, self._tokens - 1, SAMPLED_TOKENS).round().astype(int))
        self._samples: dict[Saved, Doubles] = (
            after._samples if after else {array: self._sample(array.load()) for array in arrays}
        )
        self._orders = {node: other_order(rope) for node, rope in rotated_nodes(graph, self._nodes)}
        self._known: dict[Node, Floats] = {}  # the values of the placed nodes, and ours of the finished layers' outputs
        self._recomputer = Recomputer(new_memory, self._known.__getitem__)
        self._trials_left = MAX_TRIALS
        self._explained_within = USUAL_DISTANCES[1]  # less, once a layer after a fault has shown the engine's rounding
        self._refused: set[str] = set()
        self._unusual: list[Node] = []
        self.placed: dict[Node, Placement] = {}
        self._nearest_placed: dict[Saved, tuple[float, str]] = {}  # for each array, the distance and the name

    @property
    def is_usual_throughout(self) -> bool:
        return not self._unusual and (self._result in self.placed or not self._free_arrays())

    def copy_of(self, array: Saved) -> str | None:
        """The name of a placed array that has the same values."""
        distance, name = self._nearest_placed.get(array, (np.inf, ""))
        return name if distance < SAME else None

    def run(self) -> None:
        for index, block in enumerate(self._blocks):
            if not self._free_arrays():
                return
            following = self._blocks[index + 1] if index + 1 < len(self._blocks) else []
            try:
                values = self._place_near(block, following)
                if self._earlier_pass and following and block[-1] not in self.placed and not self._is_cleared(block):
                    self._recover(index)
            except NoKernel:  # the audit says which node it cannot compute
                return
            if block[-1] in values:
                self._known.setdefault(block[-1], values[block[-1]])

    def _is_cleared(self, block: list[Node]) -> bool:
        """Whether the first pass met a usual array after this layer, and before any unusual one."""
        assert self._earlier_pass
        order, unusual = self._graph.order, self._earlier_pass._unusual
        end = min((order[node] for node in unusual), default=len(order))
        return any(order[block[-1]] < order[node] < end for node in self._earlier_pass.placed)

    def _sample(self, rows: Array) -> Doubles:
        rows = rows[self._sampled] if len(rows) >= self._tokens else rows[-1:]
        return np.asarray(rows, np.float32)

    def _sample_of(self, node: Node, values: Floats) -> Doubles:
        return self._sample(values.reshape(-1, width_of(self._graph, node)))

    def _free_arrays(self, like: Node | None = None) -> list[Saved]:
        """The arrays that have no node yet and are no copies; of those, the ones with a node's shape."""
        taken = self._refused | {placement.array.name for placement in self.placed.values()}
        free = [array for array in self._arrays if array.name not in taken and not self.copy_of(array)]
        if like is None:
            return free
        shape = len(self._sampled) if has_row_for_each_token(self._graph, like) else 1, width_of(self._graph, like)
        return [array for array in free if self._samples[array].shape == shape]

    def _compute(self, nodes: Iterable[Node], given: Collection[Node] | None = None) -> dict[Node, Floats]:
        if not (nodes := list(nodes)):
            return {}
        span = self._graph.span(nodes, self._known if given is None else given)
        return self._recomputer.in_float32(span, set(nodes))

    def _nearest(self, values: Mapping[Node, Floats]) -> dict[Node, Placement]:
        """Gives each free array its nearest node, and each node the nearest of those arrays. Far ones are left out."""
        best: dict[str, tuple[Node, Placement]] = {}
        stacks: dict[tuple[int, ...], tuple[list[Saved], Doubles]] = {}
        for node, computed in values.items():
            rows = self._sample_of(node, computed)
            if rows.shape not in stacks:
                arrays = self._free_arrays(node)
                stacks[rows.shape] = arrays, np.array([self._samples[array] for array in arrays])
            for placement in self._ways_to_place(node, rows, *stacks[rows.shape]):
                array = placement.array
                to_beat = best[array.name][1].distance if array.name in best else NEAR
                if placement.distance < min(to_beat, self._nearest_placed.get(array, (np.inf,))[0]):
                    best[array.name] = node, placement
        found = dict(sorted(best.values(), key=lambda pair: -pair[1].distance))
        return {node: found[node] for node in values if node in found}

    def _ways_to_place(self, node: Node, rows: Doubles, arrays: list[Saved], samples: Doubles) -> Iterator[Placement]:
        if not arrays:
            return
        yield from map(Placement, arrays, _distances(samples, rows).tolist())
        if (order := self._orders.get(node)) is not None:
            for array, distance in zip(arrays, _distances(samples, rows[:, order.argsort()]), strict=True):
                yield Placement(array, float(distance), order)

    def _usual_distance(self) -> float | None:
        """The distance up to which an array is as near as the earlier ones. None before the first layer has one."""
        earlier = [
            placement.distance
            for node, placement in self.placed.items()
            if node.layer is not None and node not in self._unusual
        ]
        return float(np.clip(USUAL_RATIO * median(earlier), *USUAL_DISTANCES)) if earlier else None

    def _place_near(self, block: list[Node], following: list[Node]) -> dict[Node, Floats]:
        """Places the arrays that are near a node of this layer. Returns our values of the nodes that are left."""
        while True:
            values = self._compute(node for node in block if node not in self.placed)
            found, usual = self._nearest(values), self._usual_distance()
            if any(placement.distance > (usual or USUAL_DISTANCES[0]) for placement in found.values()):
                found = self._without_later_arrays(found, following)
            limit = usual or USUAL_DISTANCES[1]
            for node, placement in found.items():
                if placement.distance > limit:
                    later = {
                        other: found[other] for other in found if self._graph.order[other] > self._graph.order[node]
                    }
                    self._place_unusual(node, placement, later, limit)
                    break  # the rest must be computed from it
                self._place(node, placement)
            else:
                return values

    def _without_later_arrays(self, found: dict[Node, Placement], following: list[Node]) -> dict[Node, Placement]:
        """Leaves out the arrays that are nearer to a node of the next layer."""
        later = {each.array.name: each.distance for each in self._nearest(self._compute(following)).values()}
        return {node: each for node, each in found.items() if each.distance <= later.get(each.array.name, np.inf)}

    def _place_unusual(self, node: Node, placement: Placement, later: dict[Node, Placement], usual: float) -> None:
        """Places an array that is further off than usual, unless the `later` ones are better off without it."""
        sound = [other for other, each in later.items() if each.distance <= usual]
        for other, distance in self._distances_with(node, placement, {other: later[other] for other in sound}).items():
            if distance > max(2 * later[other].distance, USUAL_DISTANCES[0]):
                self._refused.add(placement.array.name)
                return
        self._place_wrong(node, placement)

    def _place_wrong(self, node: Node, placement: Placement) -> None:
        """Places an array that shows a fault, and in a second pass the far arrays that it follows from."""
        # An engine with Q or K in the checkpoint's order may be wrong in just that, which reordering them would hide.
        for other in [other for other in self._orders if other.layer == node.layer and other is not node]:
            del self._orders[other]
            if other in self.placed and self.placed[other].order is not None:
                del self.placed[other], self._known[other]
        self._place(node, placement)
        self._unusual.append(node)
        while self._earlier_pass and (explaining := self._explain(node)):
            self._unusual.append(node := explaining)

    def _place(self, node: Node, placement: Placement) -> None:
        self.placed[node], self._known[node] = placement, self._values(node, placement)
        sample = self._samples[placement.array]
        if alike := self._free_arrays(node):
            distances = _distances(np.array([self._samples[array] for array in alike]), sample)
            for array, distance in zip(alike, distances, strict=True):
                found = float(distance), placement.array.name
                self._nearest_placed[array] = min(found, self._nearest_placed.get(array, found))

    def _values(self, node: Node, placement: Placement) -> Floats:
        rows = slice(self._tokens) if has_row_for_each_token(self._graph, node) else slice(-1, None)
        return placement.rows(rows).reshape(node.output.shape)

    def _with(
        self, node: Node, placement: Placement, targets: Iterable[Node], given: Collection[Node]
    ) -> dict[Node, Floats]:
        """Our values of the targets, if this array were that node."""
        before = self._known.get(node)
        self._known[node] = self._values(node, placement)
        values = self._compute(targets, {*given, node})
        del self._known[node]
        if before is not None:
            self._known[node] = before
        return values

    def _distances_with(
        self, node: Node, placement: Placement, targets: Mapping[Node, Placement], given: Collection[Node] | None = None
    ) -> dict[Node, float]:
        """How far the targets' arrays would be, if this array were that node."""
        distances = {}
        for target, values in self._with(node, placement, targets, self._known if given is None else given).items():
            got = self._sample_of(target, self._values(target, targets[target]))
            distances[target] = float(_distances(got[None], self._sample_of(target, values))[0])
        return distances

    def _explain(self, wrong: Node) -> Node | None:
        """Places a far array before an unusual one, if that one follows from it. Returns its node.

        The array placed last may move too: a layer's output that lacks the last term equals an earlier node.
        """
        placement, order = self.placed[wrong], self._graph.order
        earlier = sorted((node for node in self.placed if order[node] < order[wrong]), key=order.__getitem__)
        span = self._graph.span([wrong], earlier)
        if span.layers > MAX_EXPLAINED_LAYERS or placement.distance <= (self._usual_distance() or USUAL_DISTANCES[1]):
            return None
        taken = {each.array.name for each in self.placed.values()}
        place = self._arrays.index(placement.array)
        free = [array for array in self._arrays if array.name not in taken]
        neighbours = sorted(free, key=lambda array: abs(self._arrays.index(array) - place + 0.75))[:MAX_NEIGHBOURS]
        movable = {self.placed[node].array: node for node in earlier[-1:]}
        trials = []
        for node in span.nodes[:-1]:
            for array in (*neighbours, *movable):
                fits = node in self._nodes and self._samples[array].shape[1] == width_of(self._graph, node)
                if fits and len(self._samples[array]) == len(self._sampled) and self._trials_left > 0:
                    self._trials_left -= 1
                    (distance,) = self._distances_with(node, Placement(array, 0), {wrong: placement}, earlier).values()
                    if distance < self._explained_within and self._is_brought_near(placement.array, distance, array):
                        trials.append((distance, node, array))
        if not trials or not (least := min(trial[0] for trial in trials)) * EXPLAINING_RATIO < placement.distance:
            return None
        # A node and the norm after it explain the same, so of those the one with the nearer values is taken.
        tied = [(node, array) for distance, node, array in trials if distance <= 2 * least + USUAL_DISTANCES[0] / 10]
        ours = self._compute({node for node, _ in tied}, earlier)
        apart = [_distances(self._samples[array][None], self._sample_of(node, ours[node]))[0] for node, array in tied]
        node, array = tied[int(np.argmin(apart))]
        if array in movable:
            del self.placed[movable[array]], self._known[movable[array]]
        self.placed[wrong] = replace(placement, distance=least)
        self._place(node, Placement(array, float(min(apart))))
        return node

    def _is_brought_near(self, array: Saved, distance: float, source: Saved) -> bool:
        """Whether an array follows from another, given its distance from what the nodes between them make of that one.

        Huge wrong values pass through a layer nearly unchanged, so the nodes must be what brought it near.
        """
        before, after = self._samples[source], self._samples[array]
        apart = _distances(before[None], after)[0] if before.shape == after.shape else np.inf
        return bool(distance < min(USUAL_DISTANCES[1], apart / EXPLAINING_RATIO))

    def _recover(self, index: int) -> None:
        """Places a far array in a layer whose output has none, so that the next layer starts from the engine's own."""
        assert self._earlier_pass
        block, following, first_pass = self._blocks[index], self._blocks[index + 1], self._earlier_pass
        well_placed = {each.array for node, each in first_pass.placed.items() if node not in first_pass._unusual}
        arrays = [array for array in self._free_arrays(block[-1]) if array not in well_placed]
        arrays = [array for array in arrays if not first_pass.copy_of(array)] or arrays
        layers_left = sum(later[0].layer is not None for later in self._blocks[index:])
        if not arrays:
            return
        if found := self._leading_to(block[-1], following, arrays[: max(3, 2 * len(arrays) // max(layers_left, 1))]):
            self._place_wrong(block[-1], Placement(found, np.inf))
            self._place_near(block, following)
            return
        is_one_for_each = layers_left - 1 <= len(arrays) <= layers_left + 1
        if block[0].layer is None or first_pass._result in first_pass.placed or not is_one_for_each:
            return
        # The engine most likely saved in this layer what it saved in the one before.
        roles = {role_of(node) for node in self._blocks[index - 1] if node in self.placed and node.layer is not None}
        alike = [node for node in block if role_of(node) in roles and arrays[0] in self._free_arrays(node)]
        if (node := alike[-1] if alike else block[-1]) not in self.placed:
            self._place(node, Placement(arrays[0], np.inf))
            self._unusual.append(node)

    def _leading_to(self, node: Node, following: list[Node], arrays: Sequence[Saved]) -> Saved | None:
        """The array that, if it is this node, brings another array near to a node of the next layer."""
        found: dict[Saved, float] = {}
        for array in arrays[: max(self._trials_left, 0)]:
            self._trials_left -= 1
            for later in self._nearest(self._with(node, Placement(array, 0), following, self._known)).values():
                if self._is_brought_near(later.array, later.distance, array):
                    found[array] = min(later.distance, found.get(array, np.inf))
        if found:
            self._explained_within = float(np.clip(USUAL_RATIO * min(found.values()), *USUAL_DISTANCES))
        return min(found, key=found.__getitem__, default=None)
