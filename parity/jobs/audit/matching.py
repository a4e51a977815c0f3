"""Pairs an engine's arrays with a trace's nodes, and cuts those of a whole sequence into steps."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

import numpy as np

from parity.arrays import Array, Floats, as_bytes
from parity.errors import ParityError
from parity.formats import F32
from parity.jobs.audit.results import Judged, UnusedArray
from parity.jobs.audit.spans import Graph
from parity.trace.distance import same_layout
from parity.trace.file import Trace
from parity.trace.graph import Node, Storage, window
from parity.trace.user_arrays import LOGITS, NOT_READ, open_arrays

NO_SUCH_NODE = "no node of the trace has this name"
SHOWN_MISFITS = 4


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
        refusals, used = dict.fromkeys(self._arrays, NO_SUCH_NODE), set()
        self._names: dict[str, None] = {}
        self._has_layers = any(node.layer is not None for node in graph.order)
        for index, (step, nodes) in enumerate(zip(trace.steps, graph.steps, strict=True)):
            names: dict[str, tuple[Node | None, Node | None]] = {
                name: (named, node) for name, named, node in _names(nodes)
            }
            heads = (it for it in reversed(nodes) if not it.is_view and it.output.shape[-1] == step.logits.size)
            names.setdefault(LOGITS, (head := next(heads, None), head))
            self._names |= dict.fromkeys(name for name, (named, _) in names.items() if named)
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
        self._lost = [it for it in self.unused if it.name not in used]  # a node's second copy is no loss
        if not self.matches:
            raise ParityError(f"Nothing in {path} fits a node of {trace.path}. {self._advice() or 'It is empty.'}")

    def _advice(self) -> str:
        texts = []
        for it in self._lost[:SHOWN_MISFITS]:
            step, slash, name = it.name.rpartition("/")
            close = get_close_matches(name, self._names, n=1) if it.why == NO_SUCH_NODE else []
            start = step + slash if step.isdigit() else ""
            if close and start + close[0] != it.name:
                texts.append(f"For {it.name!r}, did you mean {start + close[0]!r}?")
            else:
                texts.append(f"Of {it.name!r}: {it.why}.")
        if any(it.why == NO_SUCH_NODE for it in self._lost):
            texts.append("A layer's output is named like 'l_out-0', and like '1/l_out-0' in step 1.")
        return " ".join(texts)

    def too_little(self, nodes: Sequence[Judged]) -> str | None:
        """Why a pass would say nothing of the engine, if so."""
        lost, taken = len(self._lost), len({it.key for it in self.matches.values()})
        if lost > taken:
            return f"{lost:,} of the {lost + taken:,} arrays were not used. {self._advice()}"
        if self._has_layers and all(it.layer is None or it.verdict == "unchecked" for it in nodes):
            return f"No checked tensor lies in a layer. {self._advice() or 'Save the l_out of each layer too.'}"
        return None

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
