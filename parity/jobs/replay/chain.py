"""One build's way through a trace, from the tokens to the logits."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from parity.arrays import Bytes, Floats
from parity.formats import I32
from parity.inputs.gguf_reader import GgufFile
from parity.jobs.replay.node_runner import Crashed, NodeRunner
from parity.jobs.replay.numpy_stand_in import NUMPY
from parity.jobs.replay.results import Chain, ChangedToken, Gap, LayerError, NodeCounts, Place
from parity.ops.base import NoKernel
from parity.trace.distance import measure
from parity.trace.file import Trace
from parity.trace.formulas import encoded, evaluate, is_move, moved
from parity.trace.graph import Node, Step, decode
from parity.trace.lowering import COPY_OPS, Unsupported
from parity.trace.memory import Memory
from parity.trace.walk import walk

# These only pick values of a mask, or count. Like a move, they leave a kernel nothing to round.
MADE_BY_FORMULA = ("TOP_K_MASK", "ARANGE")


def _without_a_kernel(node: Node, memory: Memory) -> Bytes:
    return moved(node, memory) if is_move(node) else encoded(node, evaluate(node, memory).value)


def _is_sort(node: Node) -> bool:
    return node.output.format is I32 and node.source(0).format is not I32 and node.op not in COPY_OPS


def _has_stray_indices(node: Node, data: Bytes, memory: Memory) -> bool:
    """Whether a node's integer output has values that it cannot rightly have, which later nodes would use as indices
    unchecked.

    A sort gives places in a row, a cast is safe within the range of llama.cpp's results, and other nodes pass integers
    on.
    """
    if node.output.format is not I32:
        return False
    source = node.source(0)
    got = data.view(np.int32)
    if source.format is I32:
        return not np.isin(got, memory.read(source).view(np.int32)).all()
    assert node.data is not None
    safe = np.array([0, source.shape[-1] - 1]) if _is_sort(node) else node.data.view(np.int32)
    return bool(got.min() < safe.min() or got.max() > safe.max())


def _error(step: int, layer: int | None, label: str, got: Floats, want: Floats) -> LayerError:
    if not (count := measure(want, got).differing):
        return LayerError(step, layer, label, want.size, 0, 0.0, 0.0)
    with np.errstate(all="ignore"):
        errors = np.where(got == want, 0, np.abs(got.astype(np.float64) - want))
        sizes = errors.max(), np.sqrt(np.sum(errors**2) / np.sum(want.astype(np.float64) ** 2))
    largest, relative = (float(size) if np.isfinite(size) else None for size in sizes)
    return LayerError(step, layer, label, want.size, count, largest, relative)


class ChainRun:
    """Feeds each kernel's result to the next node, and records how far the layers drift from llama.cpp's."""

    def __init__(
        self, build: str, trace: Trace, model: GgufFile, runner: NodeRunner, after_node: Callable[[], object]
    ) -> None:
        self._build, self._trace, self._runner, self._after_node = build, trace, runner, after_node
        self._recorded = Memory(model)
        self._memories = [self._recorded]  # the chain gets a second one at the first node that differs
        self._layers: list[LayerError] = []
        self._gaps: dict[str, Gap] = {}
        self._changed: ChangedToken | None = None
        self._first_tie: Place | None = None
        self._broken = "the trace is filtered, so its nodes can only be replayed alone" if trace.filtered else None
        self._moves = 0
        self._checked: Counter[str] = Counter()  # by build

    @property
    def _chained(self) -> Memory | None:
        """The memory of the kernels' own results. None for as long as they have all had llama.cpp's bits."""
        return self._memories[1] if len(self._memories) > 1 else None

    def run(self) -> Chain:
        for index, step in enumerate(self._trace.steps):
            self._step(index, step)
        return Chain(
            build=self._build,
            logits_exact=not self._broken and not any(error.differing for error in self._layers if error.layer is None),
            guilty=tuple(self._runner.guilty),
            layers=tuple(self._layers),
            first_changed_token=self._changed,
            unsupplied=tuple(self._gaps.values()),
            broken=self._broken,
            node_counts=self._node_counts(),
            first_tie=self._first_tie,
        )

    def _node_counts(self) -> NodeCounts:
        own, numpy, computed = self._checked[self._build], self._checked[NUMPY], self._checked.total()
        total = sum(not node.is_view for step in self._trace.steps for node in step.nodes)
        return NodeCounts(total, computed + self._moves, own, computed - own - numpy, numpy, self._moves)

    def _step(self, index: int, step: Step) -> None:
        nodes = [node for node in step.nodes if not node.is_view]
        # A write to the state may come after a layer's output.
        layer_ends = {node.layer: node for node in nodes if node.output.storage.kind != "state"}

        def results_of(node: Node) -> list[Bytes]:
            assert node.data is not None
            data = self._output(Place(index, node.label, node.op, node.layer), node)
            if not (self._chained or self._trace.filtered) and data.tobytes() != node.data.tobytes():
                self._memories.append(self._recorded.copy())
            return [node.data, data] if self._chained else [node.data]

        for node, (*_, data) in walk(nodes, self._memories, results_of):
            if not self._trace.filtered:
                if node is step.output_node:
                    self._add_output(index, step, step.output_in(data))
                elif node.layer is not None and node is layer_ends.get(node.layer):
                    values = decode(data, node.output.format)
                    self._layers.append(_error(index, node.layer, node.label, values, node.values()))
            self._after_node()
        if step.output_node is None:
            self._broken = self._broken or (
                f"no node of step {index} computes its {step.output_kind}; "
                "if the model returns embeddings, record the trace again with this parity"
            )

    def _add_output(self, index: int, step: Step, output: Floats) -> None:
        self._layers.append(_error(index, None, step.output_kind, output, step.output))
        if self._changed is None and step.chosen is not None and (token := int(np.argmax(output))) != step.chosen:
            self._changed = ChangedToken(index, token, step.chosen)

    def _output(self, place: Place, node: Node) -> Bytes:
        """The node's result in the chain. Where no kernel gives one, the chain goes on from llama.cpp's."""
        assert node.data is not None
        try:
            needs_no_kernel = is_move(node) or node.op in MADE_BY_FORMULA
            return self._move(node) if needs_no_kernel else self._compute(place, node)
        except NoKernel as why:
            op = f"{node.op} {why}".strip()
            gap = self._gaps.get(op, Gap(op, 0, place, isinstance(why, Unsupported)))
            self._gaps[op] = replace(gap, nodes=gap.nodes + 1)
            self._broken = self._broken or (f"{op} is unsupported" if gap.unsupported else f"no kernel runs {op}")
        except Crashed as kernel:
            self._broken = self._broken or f"{kernel} crashed at {place}"
        return node.data

    def _move(self, node: Node) -> Bytes:
        assert node.data is not None
        if not np.array_equal(_without_a_kernel(node, self._recorded), node.data):
            raise Unsupported("in this form")
        self._moves += 1
        return _without_a_kernel(node, self._chained) if self._chained else node.data

    def _compute(self, place: Place, node: Node) -> Bytes:
        assert node.data is not None
        run = self._runner.run(place, node, self._recorded, self._chained)
        self._checked[run.build] += run.compared
        if _has_stray_indices(node, run.data, self._chained or self._recorded):
            self._broken = self._broken or f"{place} got indices that are out of range"
            return node.data
        if _is_sort(node) and not (self._runner.guilty or np.array_equal(run.data, node.data)):
            self._first_tie = self._first_tie or place
        return run.data
