"""The nodes that lie between a recorded tensor and the recorded ones that it comes from."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from parity.arrays import as_bytes
from parity.formats import F16, F32, I32, Format
from parity.jobs.audit.all_rows import for_all_tokens
from parity.ops import OPS
from parity.ops.base import CSignature, InLlama
from parity.trace.formulas import is_move
from parity.trace.graph import Node, Step, Storage, Tensor, decode, shape_only
from parity.trace.omitted import OMITTED, omitted_inputs

PRODUCT_NODES = frozenset(name for op in OPS.values() if CSignature.of(op).packs for name in InLlama.of(op).nodes)
MAX_SHORT_LAYERS = 2  # over more, the direction of a narrow arithmetic's error no longer shows
# What a filter leaves out can stand in for the engine's own tensor only if no arithmetic changes it. Of floats, that is
# the input of the first layer, whose name has no layer's or node's number.
NUMBERED = re.compile(r".*[-_]\d+\b.*|")
Role = tuple[str, str]  # an op, and a node's name without its digits
PARTS = {
    "embedding": re.compile(r"^(token_embd_norm|token_types|position_embd)"),
    "attention": re.compile(r"attn|attention"),
    "feed-forward": re.compile(r"ffn|channel_mix"),
    "recurrence": re.compile(r"ssm|time_mix|shortconv"),
    "final norm": re.compile(r"^output_norm"),
    "output head": re.compile(r"^(output|cls)"),
}


def reads_cache(node: Node) -> bool:
    return node.output.storage.kind != "state" and any(
        source and source.storage.kind == "state" for source in node.sources
    )


def role_of(node: Node) -> Role:
    """A key that is equal for the same node of every layer and step, such as `Qcur-0` and `Qcur-7`."""
    return node.op, "".join(character for character in node.name if not character.isdigit())


def weights_of(node: Node) -> list[Tensor]:
    return [source for source in node.sources if source and source.storage.kind == "weight"]


def reads_f16_weight(node: Node) -> bool:
    return any(weight.format is F16 for weight in weights_of(node))


@dataclass(frozen=True)
class Span:
    nodes: tuple[Node, ...]  # in order, with the target last
    given: tuple[Node, ...] = ()  # the recorded ones that they read

    @property
    def target(self) -> Node:
        return self.nodes[-1]

    @cached_property
    def last_uses(self) -> dict[Storage, Node]:
        return {source.storage: node for node in self.nodes for source in node.sources if source}

    @cached_property
    def cache_sums(self) -> set[Node]:
        """In each layer, the node that reads the cache last. It adds up the values, perhaps in their own type."""
        last_labels = {node.layer: node.label for node in self.nodes if reads_cache(node)}
        return {node for node in self.nodes if reads_cache(node) and last_labels[node.layer] == node.label}

    @cached_property
    def products(self) -> list[Node]:
        """The matrix products, other than attention's."""
        return [node for node in self.nodes if node.op in PRODUCT_NODES and not reads_cache(node) and not is_move(node)]

    @property
    def layers(self) -> int:
        """How many layers have a product in the span."""
        return len({node.layer for node in self.products} - {None})

    @property
    def is_long(self) -> bool:
        return self.layers > MAX_SHORT_LAYERS

    @property
    def has_choices(self) -> bool:
        """Whether a node chooses indices, as of experts."""
        return any(node.output.format is I32 for node in self.nodes)


class Graph:
    """A trace's computing nodes, with every cache widened to float32, since an engine's may have any type."""

    def __init__(self, steps: Sequence[Step], is_filtered: bool = False) -> None:
        self._wide: dict[Storage, Storage] = {}
        self._cache_copies: set[Storage] = set()  # as where attention transposes V
        self.cache_types: dict[Format, None] = {}
        self.is_filtered = is_filtered
        self.steps = [[*omitted_inputs(step), *map(self._widened, step.nodes)] for step in steps]
        self.for_all_tokens: dict[Node, Node] = {}  # for the nodes that have only a step's last token
        self.step_of: dict[Node, int] = {}
        self._computed_by: dict[Node, Node | None] = {}
        self._writers: dict[Storage, list[Node]] = {}
        for index, (step, nodes) in enumerate(zip(steps, self.steps, strict=True)):
            self.for_all_tokens |= for_all_tokens(nodes, len(step.tokens))
            for node in nodes:
                self._add(node, index)
                if node in self.for_all_tokens:
                    self._add(self.for_all_tokens[node], index)
        self.order = {node: place for place, node in enumerate(self.step_of)}
        self._originals = {copy: node for node, copy in self.for_all_tokens.items()}
        self._output_labels = [step.output_node and step.output_node.label for step in steps]
        self._tokens = [len(step.tokens) for step in steps]
        self.step_starts = [0, *accumulate(self._tokens)]
        self.sequence = [token for step in steps for token in step.tokens]
        self.output_kind = steps[-1].output_kind if steps else "logits"

    def _add(self, node: Node, step: int) -> None:
        writers = self._writers.setdefault(node.output.storage, [])
        if not node.is_view:
            self.step_of[node] = step
            writers.append(node)
        self._computed_by[node] = writers[-1] if writers else None

    def computed_by(self, node: Node) -> Node | None:
        """The node itself, or for a view, the node whose result it shows."""
        return self._computed_by[node]

    def traced(self, node: Node) -> Node:
        """The trace's own node, of which this may be a copy for all tokens."""
        return self._originals.get(node, node)

    def tokens(self, node: Node) -> int:
        """How many tokens the node's step has."""
        return self._tokens[self.step_of[node]]

    def positions(self, node: Node) -> range:
        """The positions in the sequence of the node's rows. One without an axis of tokens has the step's last."""
        step = self.step_of[node]
        positions = range(self.step_starts[step], self.step_starts[step + 1])
        has_all = len(positions) in node.output.shape[:3] and node not in self.for_all_tokens
        return positions if has_all else positions[-1:]

    def writer_of(self, node: Node, source: int) -> Node | None:
        """The node that last wrote this source. None for a weight or an input."""
        writers = self._writers.get(node.source(source).storage, ())
        return next((writer for writer in reversed(writers) if self.order[writer] < self.order[node]), None)

    def part_of(self, nodes: Iterable[Node]) -> str:
        """The part of the model that all these nodes lie in, such as "attention". Empty if they lie in several."""
        parts = {self._parts[self.traced(node)] for node in nodes}
        if parts == {"final norm", "output head"}:
            return "final norm or output head"
        return parts.pop() if len(parts) == 1 else ""

    @cached_property
    def _parts(self) -> dict[Node, str]:
        """A node lies in the part that its weight's name tells, or else in that of the node before it. A norm belongs
        to the weight that follows it."""
        parts: dict[Node, str] = {}
        part, norm = "", None
        for node in (node for nodes in self.steps for node in nodes if not node.is_view):
            names = [weight.storage.name for weight in weights_of(node)]
            part = next((name for name, pattern in PARTS.items() if any(map(pattern.search, names))), part)
            if node.op == "GET_ROWS" and node.layer is None and names:
                part = "embedding"
            elif node.name.startswith("result_"):
                part = "final norm" if node.name == "result_norm" else "output head"
            parts[node] = part
            if norm:
                parts[norm] = part
            norm = node if node.op.endswith("NORM") else None
        return parts

    @cached_property
    def results(self) -> frozenset[Node]:
        """What the run is for: each step's logits or embeddings, or else the kept tensors that no kept node reads."""
        nodes = [node for node in self.order if node not in self._originals]
        if not self.is_filtered and None not in self._output_labels:
            return frozenset(node for node in nodes if node.label == self._output_labels[self.step_of[node]])
        read = {earlier for node in nodes for earlier in self._read_by(node)}
        return frozenset(
            node
            for node in nodes
            if node not in read
            and node.output.storage.kind == "node"
            and node.output.format is F32
            and 0 not in node.output.shape
        )

    def missing_input(self, span: Span) -> str | None:
        """The name of a tensor that the span needs, that a filter left out, and that the engine did not save."""
        given = {node.output.storage for node in span.given}
        for node in span.nodes:
            for source in filter(None, node.sources):
                storage = source.storage
                if storage.kind == "omitted" and storage not in given and source.format is F32:
                    if node.layer != 0 or NUMBERED.fullmatch(storage.name):
                        return storage.name
                elif storage.kind == "state" and self.is_filtered and storage.data is not None:
                    return storage.name
        return None

    def _holds_cache(self, tensor: Tensor) -> bool:
        return tensor.storage.kind == "state" or tensor.storage in self._cache_copies

    def _widened(self, node: Node) -> Node:
        if not any(tensor and self._holds_cache(tensor) for tensor in (node.output, *node.sources)):
            return node
        if not node.is_view and is_move(node) and node.output.format is not F32 and self._holds_cache(node.source(0)):
            self._cache_copies.add(node.output.storage)
        sources, output = (
            tuple(source and self._in_float32(source) for source in node.sources),
            self._in_float32(node.output),
        )
        data = node.data if node.data is None or output is node.output else shape_only(node.written_shape, F32)
        return replace(node, sources=sources, output=output, data=data)

    def _in_float32(self, tensor: Tensor) -> Tensor:
        storage = tensor.storage
        if not self._holds_cache(tensor) or (fmt := tensor.format) is F32:
            return tensor

        def scaled(size: int) -> int:
            return size // fmt.block_bytes * fmt.block_size * F32.block_bytes

        if storage not in self._wide:
            data = None if storage.data is None else as_bytes(decode(storage.data, fmt))
            self._wide[storage] = replace(storage, size=scaled(storage.size), data=data)
        self.cache_types[fmt] = None
        *outer, last = map(scaled, tensor.strides)
        strides, wide = (*outer, last // fmt.block_size), self._wide[storage]
        return replace(tensor, type=F32.name, strides=strides, offset=scaled(tensor.offset), storage=wide)

    def _read_by(self, node: Node) -> Iterator[Node]:
        for storage in (source.storage for source in node.sources if source):
            writers = self._writers.get(storage, ())
            yield from (writer for writer in writers if self.order[writer] < self.order[node])

    def savable(self, span: Span) -> Iterator[str]:
        """The names in a span that an engine has a tensor for.

        That leaves out attention's inner steps, which depend on llama.cpp's cache; what a norm's weight or a bias is
        then applied to, which engines do in one go; and what has neither a name nor a weight.
        """
        step, is_attending = self.step_of[span.target], False
        # ggml names an unnamed view after its source, as in "Qcur-0 (reshaped)".
        views = {node.output.storage: node.name for node in self.steps[step] if node.is_view and "(" not in node.name}
        for node in span.nodes[:-1]:
            if self.step_of[node] != step:
                continue
            storage, weights = node.output.storage, weights_of(node)
            if is_attending or reads_cache(node):
                is_attending = node not in span.cache_sums
                if not is_attending and storage in views:  # flash attention's result is named only in a view
                    yield views[storage]
            elif storage.kind == "node" and node.output.format is F32:
                is_finished = not any(
                    math.prod(weight.shape[:3]) == 1 for weight in weights_of(span.last_uses.get(storage, node))
                )
                is_named = bool(weights) or not node.name.startswith("node_")
                if is_finished and is_named:
                    yield node.label

    def span(self, targets: Iterable[Node], recorded: Collection[Node]) -> Span:
        """The targets, and all that they depend on, back to the recorded nodes."""
        waiting = list(targets)
        computed, given = set(waiting), set()
        while waiting:
            for earlier in set(self._read_by(waiting.pop())) - computed:
                if earlier in recorded:
                    given.add(earlier)
                elif earlier.op != OMITTED:
                    computed.add(earlier)
                    waiting.append(earlier)
        in_order = self.order.__getitem__
        return Span(tuple(sorted(computed, key=in_order)), tuple(sorted(given, key=in_order)))
