"""Pairs an engine's arrays with a trace's nodes, and cuts those of a whole sequence into steps."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

import numpy as np

from parity.arrays import Array, Floats, as_bytes
from parity.errors import ParityError, nearest
from parity.formats import F32
from parity.jobs.audit.results import UnusedArray
from parity.jobs.audit.spans import Graph
from parity.trace.distance import same_layout
from parity.trace.file import Trace
from parity.trace.graph import Node, Storage, window
from parity.trace.user_arrays import LOGITS, NOT_READ, open_arrays


@dataclass(frozen=True)
class Match:
    key: str
    named: Node  # the node itself, or a view of all of it
    rows: slice | None  # of a whole sequence's


def _without_batch(array: Array) -> Array:
    while array.ndim > 2 and len(array) == 1:
        array = array[0]
    return array


def _names(nodes: list[Node]) -> Iterator[tuple[str, Node, Node | None]]:
    """Each name, its node, and the node that computes those values. A later one replaces an earlier one."""
    writers: dict[Storage, Node] = {}
    computing = []
    for node in nodes:
        if not node.is_view:
            writers[node.output.storage] = node
            computing.append(node)
        elif node.output.storage.kind == "node":
            yield node.name, node, writers.get(node.output.storage)
    yield from ((name, node, node) for node in computing for name in (node.name, node.label))


class EngineArrays:
    def __init__(self, path: Path, trace: Trace, graph: Graph) -> None:
        self._arrays = open_arrays(path)
        self._load: Callable[[str], Array] = lru_cache(8)(lambda key: self._arrays[key]())
        self._ends = list(accumulate(len(step.tokens) for step in trace.steps))
        self.matches: dict[Node, Match] = {}
        refusals, used = dict.fromkeys(self._arrays, "no node of the trace has this name"), set()
        for index, (step, nodes) in enumerate(zip(trace.steps, graph.steps, strict=True)):
            names: dict[str, tuple[Node | None, Node | None]] = {
                name: (named, node) for name, named, node in _names(nodes)
            }
            heads = (it for it in reversed(nodes) if not it.is_view and it.output.shape[-1] == step.logits.size)
            names.setdefault(LOGITS, (head := next(heads, None), head))
            for name, (named, node) in names.items():
                if named is None:
                    continue
                for key in (it for it in (name, f"{index}/{name}") if it in self._arrays):
                    found = self._match(key, named, node, index, is_one_step=key != name)
                    if isinstance(found, Match) and node:
                        self.matches[node] = found
                    elif isinstance(found, str) and (index == 0 or key != name):
                        refusals[key] = found
                    used |= {key} if isinstance(found, Match) else set()
        taken = {it.key for it in self.matches.values()}
        refusals |= dict.fromkeys(self._arrays.not_read, NOT_READ)
        refusals |= dict.fromkeys(used, "another array holds the same node")
        self.unused = tuple(UnusedArray(key, why) for key, why in refusals.items() if key not in taken)
        if not self.matches:
            labels = [node.label for node in graph.order][:40]
            first = next(iter(self.unused), None)
            hint = f"Of {first.name!r}: {first.why}. {nearest(first.name, labels)}" if first else "It is empty."
            raise ParityError(f"Nothing in {path} fits a node of {trace.path}. {hint}")

    def _match(self, key: str, named: Node, node: Node | None, step: int, is_one_step: bool) -> Match | str:
        shape, size = named.output.shape, math.prod(named.output.shape)
        if node is None or node.output.storage.kind != "node" or size != math.prod(node.output.shape) or not size:
            return "it is a cache, or only a part of a node"
        if node.output.format is not F32:
            return f"its node is {node.output.type}, and only floats are taken"
        array = self._load(key)
        if (step == 0 or is_one_step) and same_layout(array.shape, shape):
            return Match(key, named, None)
        array, start, end = _without_batch(array), ([0, *self._ends])[step], self._ends[step]
        if is_one_step:
            start, end = 0, end - start
        # From its last layer on, llama.cpp keeps only a step's last token.
        for rows in (slice(start, end), slice(end - 1, end)) if array.ndim > 1 else ():
            covers = len(array) == end if is_one_step else len(array) >= end
            if covers and same_layout(array[rows].shape, shape):
                return Match(key, named, rows)
        return f"its shape {list(array.shape)} does not fit the node's {[it for it in shape if it > 1]}"

    def values(self, node: Node) -> Floats:
        match = self.matches[node]
        array = self._load(match.key)
        array = array if match.rows is None else _without_batch(array)[match.rows]
        values = np.ascontiguousarray(array, np.float32).reshape(match.named.output.shape)
        if match.named is node:
            return values
        memory = np.zeros(node.output.storage.size, np.uint8)
        window(memory, match.named.output)[...] = as_bytes(values).reshape(*values.shape, -1)
        return np.ascontiguousarray(window(memory, node.output)).view(np.float32)[..., 0]
