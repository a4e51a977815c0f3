"""Places the arrays that are far from every node, in a second pass after one that met a fault.

Such an array may be wrong, or may be a tensor that llama.cpp does not have. So it is placed only on evidence: if a
later array follows from it, if its name is that of a placed array of another layer, or if the result is wrong too and
there is one such array for each layer.
"""

from collections.abc import Callable, Collection, Sequence
from copy import copy
from dataclasses import replace
from itertools import product

import numpy as np

from parity.arrays import Doubles, Floats
from parity.jobs.audit.array_rows import Saved
from parity.jobs.audit.layer_names import LayerNames
from parity.jobs.audit.placing import USUAL_DISTANCES, USUAL_RATIO, Guess, Placement, Placer, distances, width_of
from parity.jobs.audit.rope_orders import rotated_nodes
from parity.jobs.audit.spans import Graph, Span, reads_cache, role_of
from parity.trace.graph import Node
from parity.trace.memory import Memory

EXPLAINING_RATIO = 3  # an array explains another if it divides that one's distance by this
MAX_TRIALS = 500  # runs of a layer or two
MAX_NEIGHBOURS = 6  # in the order of saving, that are tried as an explanation
MAX_EXPLAINED_LAYERS = 3


def place_arrays(graph: Graph, new_memory: Callable[[], Memory], arrays: Sequence[Saved]) -> Placer:
    """Places the near arrays, and if that meets a fault, starts again and places the far ones too."""
    with np.errstate(all="ignore"):
        placer = Placer(graph, new_memory, arrays)
        placer.run(placer.place_near)
        if not placer.is_usual_throughout:
            _SecondPass(placer).run()
        return placer


def _tied(trials: Sequence[tuple[float, Node, Saved]]) -> list[tuple[Node, Saved]]:
    """Of the trials of an array as a node, those that bring a later array about as near as the best one does."""
    least = min(distance for distance, _, _ in trials)
    return [(node, array) for distance, node, array in trials if distance <= 2 * least + USUAL_DISTANCES[0] / 10]


def _brought_nearer(before: Sequence[Placement], after: Collection[Placement]) -> list[Placement]:
    """The arrays that a guess brings far nearer. None if it pushes away one that was near without it."""
    old, new = ({each.array: each.distance for each in placements} for placements in (before, after))
    for array, distance in old.items():
        if distance < USUAL_DISTANCES[1] and new.get(array, np.inf) > EXPLAINING_RATIO * distance + USUAL_DISTANCES[0]:
            return []
    return [each for each in after if each.distance * EXPLAINING_RATIO < old.get(each.array, np.inf)]


def _follows_from(source: Doubles, sample: Doubles, distance: float) -> bool:
    """Whether an array follows from another, given its distance from what the nodes between them make of that one.

    Huge wrong values pass through a layer nearly unchanged, so the nodes must be what brought it near.
    """
    apart = distances(source[None], sample)[0] if source.shape == sample.shape else np.inf
    return bool(distance < min(USUAL_DISTANCES[1], apart / EXPLAINING_RATIO))


class _SecondPass:
    def __init__(self, placer: Placer) -> None:
        self._placer, self._first_pass = placer, copy(placer)
        self._names = LayerNames(placer.arrays, placer.nodes)
        self._by_name: set[Node] = set()  # placed with no look at their values
        self._trials_left = MAX_TRIALS
        self._explained_within = USUAL_DISTANCES[1]  # less, once a layer after a fault has shown the engine's rounding

    def run(self) -> None:
        placer = self._placer
        placer.start(after_wrong=self._explain_backwards)
        placer.run(self._place_block)
        if placer.unusual:
            self._place_by_name([node for block in placer.blocks if not self._is_cleared(block) for node in block])

    def _place_block(self, index: int) -> dict[Node, Floats]:
        placer = self._placer
        block, following = placer.blocks[index], placer.block_after(index)
        # A norm hides a scaled embedding from the first arrays, so only the whole first layer clears it.
        is_doubted = not self._is_cleared(block if index else following or block)
        if is_doubted:
            self._place_far(block, following)
        values = placer.place_near(index)
        if is_doubted and following and block[-1] not in placer.placed:
            self._place_by_count(index)
        return values

    def _explain_backwards(self, wrong: Node) -> None:
        while explaining := self._explain(wrong):
            self._placer.unusual.append(wrong := explaining)

    def _is_cleared(self, block: list[Node]) -> bool:
        """Whether the first pass met a usual array after this layer, and before any unusual one."""
        order, unusual = self._placer.graph.order, self._first_pass.unusual
        end = min((order[node] for node in unusual), default=len(order))
        return any(order[block[-1]] < order[node] < end for node in self._first_pass.placed)

    def _place_far(self, block: list[Node], following: list[Node]) -> None:
        """Places the arrays of a layer that may have a fault, as far as their names or later arrays show the way."""
        placer = self._placer
        while True:
            limit = placer.usual_distance() or USUAL_DISTANCES[1]
            left = [node for node in block if node not in placer.placed]
            near = placer.nearest(placer.compute(left))
            usual = {node: placement for node, placement in near.items() if placement.distance <= limit}
            accounted = {each.array for each in (*usual.values(), *placer.placed.values())}
            named = self._named()
            if any(node in named and node not in usual and named[node].array not in accounted for node in left):
                self._place_by_name(block)
            elif not (found := self._leading_to(block, following, usual)):
                return
            else:
                for node, placement in usual.items():
                    if placer.graph.order[node] < placer.graph.order[found[0]] and placement.array != found[1].array:
                        placer.place(node, placement)
                placer.place_wrong(*found)

    def _named(self) -> dict[Node, Placement]:
        """Where the arrays belong by their names, going by those that were placed by their values."""
        by_value = {each.array: node for node, each in self._placer.placed.items() if node not in self._by_name}
        return {
            node: Placement(array, np.inf, self._placer.placed[by_value[like]].order)
            for node, (array, like) in self._names.infer(by_value).items()
        }

    def _place_by_name(self, nodes: Sequence[Node]) -> None:
        placer = self._placer
        named = self._named()
        for node in nodes:
            if node in named and (node not in placer.placed or placer.placed[node].array != named[node].array):
                placer.place(node, named[node])
                self._by_name.add(node)
                placer.unusual.append(node)

    def _leading_to(self, block: list[Node], following: list[Node], usual: Guess) -> tuple[Node, Placement] | None:
        """A node of the layer and a far array that, if it is this node, brings another array near to a later one."""
        placer = self._placer
        graph, trials = placer.graph, []
        finished = {*graph.savable(Span(tuple(block))), block[-1].label}
        # A norm's result with a wrong weight can be near the norm without its weight.
        explained = {placement.array for node, placement in usual.items() if node.label in finished}
        left = [node for node in (*block, *following) if node not in placer.placed]
        before = placer.nearest(placer.compute(left))
        cleared = {*placer.placed, *graph.span(usual, placer.known).nodes}
        for place, node in enumerate(block):
            if node.label not in finished or node in cleared or node.op == "ROPE":
                continue
            later = following if node is block[-1] else block[place + 1 :]
            later = [other for other in later if other not in placer.placed]
            # A layer's output that lacks a term equals an earlier node.
            arrays = [array for array in self._far_arrays(node) if array not in explained or node is block[-1]]
            for array in arrays[: max(self._trials_left, 0)] if later else ():
                self._trials_left -= 1
                after = placer.nearest(placer.values_with({node: Placement(array, 0)}, later, placer.known))
                were_near = [before[other] for other in later if other in before and before[other].array != array]
                for found in _brought_nearer(were_near, after.values()):
                    follows = _follows_from(placer.samples[array], placer.samples[found.array], found.distance)
                    if follows and self._names.may_be_in(found.array, later[0].layer):
                        trials.append((found.distance, node, array))
        if not trials:
            return None
        self._explained_within = float(np.clip(USUAL_RATIO * min(trial[0] for trial in trials), *USUAL_DISTANCES))
        tied = _tied(trials)
        return self._nearest_of([(node, array) for node, array in tied if array == tied[0][1]], placer.known)

    def _far_arrays(self, node: Node) -> list[Saved]:
        """The free arrays that are worth trying as this node: the next few in the order of saving."""
        placer = self._placer
        arrays = placer.free_arrays(node)
        layers_left = len({other.layer for other in placer.nodes[placer.nodes.index(node) :]} - {None})
        count = max(MAX_NEIGHBOURS, 2 * len(arrays) // max(layers_left, 1))
        return [array for array in arrays if self._names.may_be_in(array, node.layer)][:count]

    def _place_by_count(self, index: int) -> None:
        """Places the next far array in a layer whose output has none, if there is one such array for each layer."""
        placer = self._placer
        block, first_pass = placer.blocks[index], self._first_pass
        well_placed = {each.array for node, each in first_pass.placed.items() if node not in first_pass.unusual}
        arrays = [array for array in placer.free_arrays(block[-1]) if array not in well_placed]
        arrays = [array for array in arrays if not first_pass.copy_of(array)] or arrays
        layers_left = sum(later[0].layer is not None for later in placer.blocks[index:])
        is_one_for_each = bool(arrays) and layers_left - 1 <= len(arrays) <= layers_left + 1
        if block[0].layer is None or first_pass.result in first_pass.placed or not is_one_for_each:
            return
        if layers_left == 1 and placer.blocks[index - 1][-1] not in placer.unusual:
            return  # one array is as likely the final norm's result
        # The engine most likely saved in this layer what it saved in the one before.
        roles = {role_of(node) for node in placer.blocks[index - 1] if node in placer.placed and node.layer is not None}
        alike = [node for node in block if role_of(node) in roles and arrays[0] in placer.free_arrays(node)]
        if (node := alike[-1] if alike else block[-1]) not in placer.placed:
            placer.place(node, Placement(arrays[0], np.inf))
            placer.unusual.append(node)

    def _explain(self, wrong: Node) -> Node | None:
        """Places a far array before an unusual one, if that one follows from it. Returns its node.

        The array placed last may move too: a layer's output that lacks the last term equals an earlier node.
        """
        placer = self._placer
        placement, order = placer.placed[wrong], placer.graph.order
        earlier = sorted((node for node in placer.placed if order[node] < order[wrong]), key=order.__getitem__)
        span = placer.graph.span([wrong], earlier)
        if span.layers > MAX_EXPLAINED_LAYERS or placement.distance <= (placer.usual_distance() or USUAL_DISTANCES[1]):
            return None
        taken = {each.array.name for each in placer.placed.values()}
        place = placer.arrays.index(placement.array)
        free = [array for array in placer.arrays if array.name not in taken]
        free = [array for array in free if any(self._names.may_be_in(array, node.layer) for node in span.nodes)]
        neighbours = sorted(free, key=lambda array: abs(placer.arrays.index(array) - place + 0.75))[:MAX_NEIGHBOURS]
        movable = {placer.placed[node].array: node for node in earlier[-1:]}
        trials = []
        for node in span.nodes[:-1]:
            for array in (*neighbours, *movable):
                # Q or K from before rope is right as it is, even if the engine then leaves rope out.
                may_move = array not in movable or node.op != "ROPE"
                if may_move and self._has_shape_of(node, array) and self._trials_left > 0:
                    self._trials_left -= 1
                    guess = {node: Placement(array, 0)}
                    distance = placer.distances_with(guess, {wrong: placement}, earlier)[wrong]
                    follows = _follows_from(placer.samples[array], placer.samples[placement.array], distance)
                    if follows and distance < self._explained_within:
                        trials.append((distance, node, array))
        if not trials or not (least := min(trial[0] for trial in trials)) * EXPLAINING_RATIO < placement.distance:
            self._explain_attention(wrong, span, neighbours)
            return None
        node, found = self._nearest_of(_tied(trials), earlier)
        placer.placed[wrong] = replace(placement, distance=least)
        placer.place(node, found)
        return node

    def _explain_attention(self, wrong: Node, span: Span, arrays: Sequence[Saved]) -> None:
        """Places far arrays as two or all of Q, K and V, if attention's result follows from them together."""
        placer = self._placer
        first_read = next((placer.graph.order[node] for node in span.nodes if reads_cache(node)), 0)
        projections = [node for node in span.products if placer.graph.order[node] < first_read][-3:]
        ropes = [node for node in span.nodes if node.op == "ROPE"][-2:]
        turned = {node for node, _ in rotated_nodes(placer.graph, ropes)}
        placement, trials = placer.placed[wrong], []
        for nodes in ([*ropes, *(node for node in projections if node not in turned)], projections):
            choices = ([None, *(array for array in arrays if self._has_shape_of(node, array))] for node in nodes)
            for chosen in product(*choices):
                guess = {node: Placement(array, np.inf) for node, array in zip(nodes, chosen, strict=True) if array}
                if 1 < len(guess) == len({*chosen} - {None}) and self._trials_left > 0:
                    self._trials_left -= 1
                    trials.append((placer.distances_with(guess, {wrong: placement}, span.given)[wrong], guess))
        distance, guess = min(trials, key=lambda trial: trial[0], default=(np.inf, {}))
        if distance < min(self._explained_within, placement.distance / EXPLAINING_RATIO):
            for node, found in guess.items():
                placer.place(node, found)
                placer.unusual.append(node)

    def _has_shape_of(self, node: Node, array: Saved) -> bool:
        placer = self._placer
        shape = len(placer.sampled), width_of(placer.graph, node)
        return node in placer.nodes and placer.samples[array].shape == shape

    def _nearest_of(self, tied: Sequence[tuple[Node, Saved]], given: Collection[Node]) -> tuple[Node, Placement]:
        """A node and the norm after it explain the same, so of those the one with the nearer values is taken."""
        placer = self._placer
        ours = placer.compute({node for node, _ in tied}, given)
        apart = [distances(placer.samples[array][None], placer.sample_of(node, ours[node]))[0] for node, array in tied]
        node, array = tied[int(np.argmin(apart))]
        return node, Placement(array, float(min(apart)))
