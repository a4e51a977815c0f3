"""Takes llama.cpp's graph for some tokens without computing it: the nodes and their inputs, but no results."""

from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from parity.arrays import Bytes, Floats
from parity.errors import ParityError
from parity.formats import F32
from parity.inputs.gguf_reader import GgufFile
from parity.native.process import Send
from parity.trace.file import labels_of
from parity.trace.graph import Fingerprint, Node, OutputKind, Step, Storage, StorageKind, shape_only
from parity.trace.libllama import Installation, Libllama, Model, known_api
from parity.trace.observer import Observer
from parity.trace.options import Options
from parity.trace.record import fingerprint_of, in_worker


@dataclass(frozen=True)
class ModelGraph:
    """Steps like those of a trace, but a node's `data` has only its shape, and a step's `output` is empty."""

    fingerprint: Fingerprint
    steps: tuple[Step, ...]


def tokenize(files: Installation, model: GgufFile, prompt: str) -> list[int]:
    """The token ids that llama.cpp's tools give the prompt."""
    with closing(in_worker(Options.timeout, _tokenize, files, model.path, prompt)) as run:
        return list(next(run))


def take_graph(files: Installation, model: GgufFile, batches: Sequence[Sequence[int]]) -> ModelGraph:
    """One step for each batch of tokens. An embedding model takes them all in one step."""
    with closing(in_worker(Options.timeout, _take_graph, files, model.path, set(model.tensors), batches)) as run:
        graph: ModelGraph = next(run)
    return replace(graph, steps=tuple(replace(step, nodes=tuple(map(_with_shape, step.nodes))) for step in graph.steps))


def _with_shape(node: Node) -> Node:
    return node if node.is_view else replace(node, data=shape_only(node.written_shape, node.output.format))


@known_api()
def _tokenize(send: Send, files: Installation, path: Path, prompt: str) -> None:
    send(Model(Libllama(files), path, Options()).tokens_of(prompt))


@known_api()
def _take_graph(
    send: Send, files: Installation, path: Path, weights: Collection[str], batches: Sequence[Sequence[int]]
) -> None:
    llama, options = Libllama(files), Options()
    model = Model(llama, path, options)
    tokens = model.tokens_of([token for batch in batches for token in batch])
    if model.kind == "encoder-decoder":
        raise ParityError("an encoder-decoder model has two sequences; record them with `parity trace`, and name that")
    kind: OutputKind = "embeddings" if model.kind == "embedding" else "logits"
    if kind == "embeddings":
        batches = [tokens]
    observer = _GraphObserver(llama, options, weights)
    context = model.new_context(len(tokens), max(map(len, batches)), observer.callback, kind == "embeddings")
    run_step = model.embed if kind == "embeddings" else model.decode
    steps = tuple(observer.step(batch, run_step(context, batch), kind) for batch in batches)
    # In one message, so that nodes which share a storage still do so on arrival.
    send(ModelGraph(fingerprint_of(llama, files, options), steps))


class SkippingObserver(Observer):
    """Has ggml skip each node, and sends it without a result."""

    _skipped_op = 0

    def _before(self, live: Any) -> None:
        super()._before(live)
        self._skipped_op, live.op = live.op, self._ggml.GGML_OP_NONE

    def _after(self, live: Any) -> None:
        live.op = self._skipped_op
        super()._after(live)

    def _written(self, live: Any, node: Node) -> Bytes:
        return np.zeros(0, np.uint8)


class _GraphObserver(SkippingObserver):
    """Keeps each node.

    In place of its result a node gets its number, at both ends, so the number that llama.cpp returns tells which node
    is the model's output.
    """

    def __init__(self, llama: Libllama, options: Options, weights: Collection[str]) -> None:
        self._nodes: list[Node] = []
        super().__init__(llama, self._keep, options, weights)

    def step(self, tokens: Sequence[int], output: Floats, kind: OutputKind) -> Step:
        """The step that has just run and returned `output`."""
        self.end_step()
        labels = labels_of([(node.name, node.op) for node in self._nodes])
        nodes = tuple(replace(node, label=label, data=None) for node, label in zip(self._nodes, labels, strict=True))
        self._nodes = []
        numbers = [int(end) - 1 for end in output[[-1, 0]] if 1 <= end <= len(nodes) and end % 1 == 0]
        if not numbers:
            raise ParityError(f"no node of llama.cpp's graph computes the {kind}; record a trace, and name that")
        return Step(tuple(tokens), nodes, output[:0], None, kind, nodes[max(numbers)].label)

    def _keep(self, message: object) -> None:
        if isinstance(message, Node):
            self._nodes.append(message)

    def _written(self, live: Any, node: Node) -> Bytes:
        storage = node.output.storage
        if storage.kind == "node" and node.output.type == F32.name and storage.size:
            self._bytes(live.view_src or live).view(np.float32)[[0, -1]] = len(self._nodes) + 1
        return super()._written(live, node)

    def _announce(self, root: Any, kind: StorageKind, data: Bytes | None) -> None:
        size = self._ggml.ggml_nbytes(root)
        self._known[root] = Storage(next(self._ids), kind, self._text(root.name), size, data)
