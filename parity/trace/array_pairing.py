"""Pairs an engine's arrays with a trace's nodes by name, and cuts the arrays of a whole sequence into steps."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache
from pathlib import PurePosixPath

import numpy as np

from parity.arrays import Array
from parity.errors import ParityError
from parity.trace.distance import same_layout
from parity.trace.graph import Node, Step
from parity.trace.user_arrays import NOT_READ, UserArrays

SHOWN_NAMES = 4


@dataclass(frozen=True)
class Piece:
    """The part of an array that holds one node of one step."""

    key: str  # the array's name
    step: int
    node: Node  # which may be a view
    rows: range | None = None  # none for the whole array
    step_rows: range | None = None  # the rows of all the step's tokens, where the node has only the last one


def nodes_by_name(nodes: Sequence[Node]) -> dict[str, Node]:
    """A repeated name means its last node, and means a view only if nothing is computed under that name."""
    views = {node.name: node for node in nodes if node.is_view and node.output.storage.kind != "weight"}
    return views | {name: node for node in nodes if not node.is_view for name in (node.name, node.label)}


def _positions(steps: Sequence[Step]) -> list[range]:
    """Each step's tokens in the sequence. The steps after an encoder's are another sequence, and have none."""
    positions, start = [], 0
    for step in steps:
        positions.append(range(start, start + len(step.tokens)))
        start += len(step.tokens)
        if step.output_kind == "embeddings":
            break
    return positions


def _without_unit_axes(array: Array) -> Array:
    while array.ndim > 2 and len(array) == 1:
        array = array[0]
    return array


class Pairing:
    """`names` has each step's nodes by name. Names match in either case."""

    def __init__(self, arrays: UserArrays, steps: Sequence[Step], names: Sequence[Mapping[str, Node]]) -> None:
        self.arrays = arrays
        self.pieces: list[Piece] = []
        self.misfits: list[Piece] = []  # named after a node, but of another shape
        self.unknown: list[str] = []  # named after no node
        self.batch_sizes: dict[str, int] = {}  # of the arrays whose first axis counts several sequences
        self._steps, self._positions, self._names = steps, _positions(steps), names
        self._lower_case = [{name.lower(): node for name, node in step.items()} for step in names]
        self._load = lru_cache(8)(lambda key: arrays[key]())
        for key in arrays:
            self._pair(key)

    def _nodes_named(self, key: str) -> Iterator[tuple[int, Node, range | None]]:
        """The step and node of each part, with its rows if the array is of the whole sequence."""
        folder, slash, name = key.partition("/")
        places: Iterable[tuple[int, range | None]] = enumerate(self._positions)
        if not slash:
            name = key
        elif folder.isdecimal() and int(folder) < len(self._steps):
            places = [(int(folder), None)]
        else:
            return
        for step, rows in places:
            if node := self._names[step].get(name) or self._lower_case[step].get(name.lower()):
                yield step, node, rows

    def _pair(self, key: str) -> None:
        named = list(self._nodes_named(key))
        if not named:
            self.unknown.append(key)
            return
        array = self._load(key)
        pieces = list(self._cut(key, array, named))
        batch = _without_unit_axes(array)
        if not pieces and batch.ndim > 2 and len(batch) > 1 and (pieces := list(self._cut(key, batch[0], named))):
            self.batch_sizes[key] = len(batch)
        self.pieces += pieces
        if not pieces:
            self.misfits.append(Piece(key, *named[0][:2]))

    def _cut(self, key: str, array: Array, named: list[tuple[int, Node, range | None]]) -> Iterator[Piece]:
        for step, node, rows in named:
            if (step == 0 or rows is None) and same_layout(array.shape, node.written_shape):
                yield Piece(key, step, node)
                return
            lines = _without_unit_axes(array)
            if rows is None and lines.ndim > 1 and len(lines) == len(self._steps[step].tokens):
                rows = range(len(lines))
            if rows is None or lines.ndim < 2 or len(lines) < rows.stop:
                return
            if same_layout((len(rows), *lines.shape[1:]), node.written_shape):
                yield Piece(key, step, node, rows)
            elif same_layout(lines.shape[1:], node.written_shape):
                # From its last layer on, llama.cpp keeps only a step's last token.
                yield Piece(key, step, node, rows[-1:], rows)

    def sequences(self, chosen: int | None) -> Sequence[int | None]:
        """The sequences of the batch to look at: all of them, or the chosen one. [None] if there is no batch."""
        sizes = {size: key for key, size in self.batch_sizes.items()}
        if len(sizes) > 1:
            (one, key), (other, other_key), *_ = sizes.items()
            raise ParityError(f"{key!r} has {one} sequences and {other_key!r} has {other}; save the arrays of one run")
        count = next(iter(sizes), 1)
        if chosen is not None and not 0 <= chosen < count:
            raise ParityError(f"--sequence is {chosen}, but the arrays have only sequences 0 to {count - 1}")
        if count == 1:
            return [None]
        return range(count) if chosen is None else [chosen]

    def values(self, key: str, rows: range | None, sequence: int | None) -> Array:
        array = self._load(key)
        if key in self.batch_sizes:
            array = _without_unit_axes(array)[sequence]
        return array if rows is None else _without_unit_axes(array)[rows.start : rows.stop]

    def rows_outside(self, key: str, used: Iterable[range | None], sequence: int | None) -> tuple[Array, bool]:
        """The numbers of an array's rows that are not in `used`, and whether all their values are finite."""
        array = _without_unit_axes(self.values(key, None, sequence))
        is_left = np.ones(len(array) if array.ndim else 0, bool)
        for rows in used:
            is_left[slice(None) if rows is None else slice(rows.start, rows.stop)] = False
        numbers = np.flatnonzero(is_left)
        return numbers, all(np.isfinite(array[number]).all() for number in numbers)

    @property
    def traced_tokens(self) -> int:
        return self._positions[-1].stop

    @property
    def unread_nodes(self) -> list[str]:
        """The files that are named after a node, but that we cannot read."""
        return [
            file for file in self.arrays.not_read if any(self._nodes_named(str(PurePosixPath(file).with_suffix(""))))
        ]

    def why_misfit(self, piece: Piece) -> str:
        wanted = [size for size in piece.node.written_shape if size > 1]
        return f"its shape {list(self._load(piece.key).shape)} does not fit the node's {wanted}"

    def naming_advice(self) -> str:
        """What is wrong with the first few arrays that were not paired."""
        texts = [f"Of {piece.key!r}: {self.why_misfit(piece)}." for piece in self.misfits]
        for key in self.unknown[:SHOWN_NAMES]:
            folder, slash, name = key.rpartition("/")
            close = get_close_matches(name, {name for step in self._names for name in step}, n=1)
            meant = (folder + slash if folder.isdecimal() else "") + close[0] if close else key
            texts.append(f"For {key!r}, did you mean {meant!r}?" if meant != key else f"No node is named {key!r}.")
        texts += [f"Of {file!r}: {NOT_READ}." for file in self.arrays.not_read]
        texts = texts[:SHOWN_NAMES]
        if self.unknown:
            texts.append("A layer's output is named like 'l_out-0', and like '1/l_out-0' in step 1.")
        return " ".join(texts) or "It is empty."
