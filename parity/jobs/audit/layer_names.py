"""Arrays whose names differ only in a layer's number, such as `q_0` and `q_1`, hold the same tensor of each layer."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from parity.jobs.audit.array_rows import NUMBER, Saved
from parity.jobs.audit.spans import Role, role_of
from parity.trace.graph import Node

Series = tuple[str, str, tuple[int, ...]]  # what the names have before and after the number, and the arrays' shape
Slot = tuple[Role, int]  # a node's role, and how many nodes of its layer have that role before it
FIRST_NUMBERS = 0, 1  # that a series may give to layer 0


class LayerNames:
    def __init__(self, arrays: Sequence[Saved], nodes: Sequence[Node]) -> None:
        self._slots: dict[Node, Slot] = {}
        seen: Counter[tuple[int, Role]] = Counter()
        for node in nodes:
            if node.layer is not None:
                self._slots[node] = role_of(node), seen[node.layer, role_of(node)]
                seen[node.layer, role_of(node)] += 1
        self._nodes = {(node.layer, slot): node for node, slot in self._slots.items()}
        self._layers = len({layer for layer, _ in seen})
        readings = {array: _readings(array) for array in arrays}
        self._sizes = Counter(series for ways in readings.values() for series in ways)
        with_a_0 = {series for ways in readings.values() for series, number in ways.items() if number == 0}
        # A series with an array to spare gives the number 0 to the embedding.
        self._from_0 = {series for series in with_a_0 if self._sizes[series] <= self._layers}
        self._numbers: dict[Saved, tuple[Series, int]] = {}
        for array, ways in readings.items():
            # Of the numbers in a name such as `layers.3.w1`, the layer's is the one that makes the longest series.
            series = max(ways, key=lambda each: (self._sizes[each], each in with_a_0), default=None)
            if series and self._layers / 2 < self._sizes[series] <= self._layers + 1:
                self._numbers[array] = series, ways[series]

    def may_be_in(self, array: Saved, layer: int | None) -> bool:
        """False if the array's name has the number of another layer."""
        if array not in self._numbers or layer is None:
            return True
        series, number = self._numbers[array]
        return number == layer or (number == layer + 1 and series not in self._from_0)

    def infer(self, placed: Mapping[Saved, Node]) -> dict[Node, tuple[Saved, Saved]]:
        """For each node, the array that it has if a series is where most of its placed arrays are; and one of those."""
        votes: dict[Series, dict[tuple[Slot, int], list[Saved]]] = defaultdict(lambda: defaultdict(list))
        for array, node in placed.items():
            if array in self._numbers and node.layer is not None:
                series, number = self._numbers[array]
                votes[series][self._slots[node], number - node.layer].append(array)
        inferred = {}
        for array, (series, number) in self._numbers.items():
            if series not in votes:
                continue
            (slot, first_number), voters = max(votes[series].items(), key=lambda vote: len(vote[1]))
            is_agreed = 2 * len(voters) > sum(map(len, votes[series].values())) and first_number in FIRST_NUMBERS
            # The last of transformers' hidden states is the final norm's result, and not the last layer's.
            may_be_normed = number == self._layers and self._sizes[series] > self._layers
            if is_agreed and not may_be_normed and (found := self._nodes.get((number - first_number, slot))):
                inferred[found] = array, voters[0]
        return inferred


def _readings(array: Saved) -> dict[Series, int]:
    """For each number in the array's name, the series that it would be that number of."""
    name = array.name
    return {(name[: each.start()], name[each.end() :], array.shape): int(each[0]) for each in NUMBER.finditer(name)}
