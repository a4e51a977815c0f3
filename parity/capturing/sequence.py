"""Gathers an engine's rows by position, however it batches its tokens, and deals them out to a trace's steps."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from parity.errors import ParityError
from parity.trace.file import Trace
from parity.trace.graph import Node, Step
from parity.trace.omitted import omitted_inputs


def _nodes_by_result(step: Step, names: Iterable[str]) -> dict[str, Node]:
    """A result is the last node of a name, or the last that reads a weight: llama.cpp leaves some of those unnamed."""
    found = {node.name: node for node in step.nodes if node.is_view}
    for node in (*omitted_inputs(step), *step.nodes):
        if not node.is_view:
            weights = [source.storage.name for source in node.sources if source and source.storage.kind == "weight"]
            found |= dict.fromkeys((node.name, *weights), node)

    def is_wanted(node: Node) -> bool:
        own_names = [node.name, node.label]
        if node is step.output_node:
            own_names.append(step.output_kind)
        return any(fnmatchcase(own, pattern) for pattern in names for own in own_names)

    return {result: node for result, node in found.items() if is_wanted(node)}


class TokenRows:
    def __init__(self, trace: Trace, names: list[str]) -> None:
        self.trace = trace
        self.traced_tokens = [token for step in trace.steps for token in step.tokens]
        self._nodes = [_nodes_by_result(step, names) for step in trace.steps]
        self._wanted = {result for nodes in self._nodes for result in nodes}
        self._tokens: list[int] = []
        self._rows: dict[str, dict[int, Any]] = defaultdict(dict)

    def begin(self, tokens: list[int], cached: int) -> None:
        """The engine is about to run `tokens`, after `cached` earlier ones."""
        if cached > len(self._tokens):
            raise ParityError(
                f"the cache holds {cached} tokens, of which {len(self._tokens)} were captured; "
                "run the prompt inside the `with` block too"
            )
        # An audit needs rows that were computed from each other, so a second pass replaces the first.
        if cached < len(self._tokens):
            for result, rows in self._rows.items():
                self._rows[result] = {position: row for position, row in rows.items() if position < cached}
        self._tokens[cached:] = tokens
        if (position := self._first_other_token()) is not None and position < len(self.trace.prompt):
            raise ParityError(f"{self._other_token(position)}; run the tokens that `capture` yields")

    def wants(self, result: str) -> bool:
        return result in self._wanted

    def add(self, result: str, rows: Any) -> None:
        """`rows` are those of the last tokens run: engines often compute only the last one's logits."""
        self._rows[result].update(enumerate(rows, len(self._tokens) - len(rows)))

    def by_label(self) -> Iterator[tuple[str, list[Any]]]:
        """STEP/LABEL and its rows, for each step whose tokens the engine ran."""
        shared = len(self._tokens)
        if (position := self._first_other_token()) is not None:
            shared = position
            warnings.warn(f"{self._other_token(position)}, so later steps are not saved", stacklevel=4)
        end = 0
        for index, (step, nodes) in enumerate(zip(self.trace.steps, self._nodes, strict=True)):
            end += len(step.tokens)
            if end > shared:
                return
            for result, node in nodes.items():
                if rows := self._rows_of(node, self._rows[result], end, len(step.tokens)):
                    yield f"{index}/{node.label}", rows

    def _rows_of(self, node: Node, rows: dict[int, Any], end: int, tokens: int) -> list[Any]:
        if end - 1 not in rows:
            return []
        size, width = math.prod(node.output.shape), len(rows[end - 1])
        if size not in (0, width, tokens * width):
            raise ParityError(
                f"{node.label} has the shape {list(node.output.shape)} in {self.trace.path}, but the model gives "
                f"{width} values for each token; trace the same model"
            )
        # Towards the logits llama.cpp keeps only the last token, but an audit judges all that the model computed.
        for positions in (range(end - tokens, end), range(end - size // width, end)):
            if size and all(position in rows for position in positions):
                return [rows[position] for position in positions]
        return []

    def _first_other_token(self) -> int | None:
        pairs = enumerate(zip(self._tokens, self.traced_tokens, strict=False))
        return next((position for position, (ran, traced) in pairs if ran != traced), None)

    def _other_token(self, position: int) -> str:
        return (
            f"at position {position} the model ran token {self._tokens[position]}, "
            f"and {self.trace.path} has {self.traced_tokens[position]}"
        )
