"""One build's way through a trace, from the tokens to the logits."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from parity.arrays import Bytes, Floats
from parity.inputs.gguf_reader import GgufFile
from parity.jobs.replay.node_runner import Crashed, NodeRunner
from parity.jobs.replay.results import Chain, ChangedToken, Gap, LayerError, Place
from parity.ops.base import NoKernel
from parity.trace.distance import measure
from parity.trace.file import Trace
from parity.trace.graph import Node, Step, decode
from parity.trace.lowering import is_copy
from parity.trace.memory import Memory


def _holds_logits(node: Node, step: Step) -> bool:
    assert node.data is not None
    return node.data.ravel()[-step.logits.nbytes :].tobytes() == step.logits.tobytes()


def _error(step: int, layer: int | None, label: str, got: Floats, want: Floats) -> LayerError:
    if not (count := measure(want, got).differing):
        return LayerError(step, layer, label, want.size, 0, 0.0, 0.0)
    with np.errstate(all="ignore"):
        errors = np.where(got == want, 0, np.abs(got.astype(np.float64) - want))
        sizes = errors.max(), np.sqrt(np.sum(errors**2) / np.sum(want.astype(np.float64) ** 2))
    largest, relative = (float(size) if np.isfinite(size) else None for size in sizes)
    return LayerError(step, layer, label, want.size, count, largest, relative)


class Walk:
    def __init__(
        self, build: str, trace: Trace, model: GgufFile, runner: NodeRunner, after_node: Callable[[], object]
    ) -> None:
        self._build, self._trace, self._runner, self._after_node = build, trace, runner, after_node
        self._recorded = Memory(model)
        self._chained: Memory | None = None  # from the first node that differs
        self._layers: list[LayerError] = []
        self._gaps: dict[str, Gap] = {}
        self._changed: ChangedToken | None = None
        self._broken = "the trace is filtered, so its nodes can only be replayed alone" if trace.filtered else None
        self._nodes = 0

    def run(self) -> Chain:
        for index, step in enumerate(self._trace.steps):
            self._step(index, step)
        return Chain(
            build=self._build,
            logits_exact=not self._broken and not any(it.differing for it in self._layers if it.layer is None),
            nodes=self._nodes,
            guilty=tuple(self._runner.guilty),
            layers=tuple(self._layers),
            first_changed_token=self._changed,
            unsupplied=tuple(self._gaps.values()),
            broken=self._broken,
        )

    def _step(self, index: int, step: Step) -> None:
        nodes = [node for node in step.nodes if not node.is_view]
        layer_ends = {node.layer: node for node in nodes}
        head = next((node for node in reversed(nodes) if _holds_logits(node, step)), None)
        for node in nodes:
            assert node.data is not None
            data = self._output(Place(index, node.label, node.op, node.layer), node)
            if not self._trace.filtered:
                if node is head:
                    self._add_logits(index, step, data.ravel().view(np.float32)[-step.logits.size :])
                elif node.layer is not None and node is layer_ends[node.layer]:
                    values = decode(data, node.output.format)
                    self._layers.append(_error(index, node.layer, node.label, values, node.values()))
                if self._chained is None and data.tobytes() != node.data.tobytes():
                    self._chained = self._recorded.copy()
            self._recorded.write(node, node.data)
            if self._chained:
                self._chained.write(node, data)
            self._after_node()
        if head is None:
            self._broken = self._broken or f"no node of step {index} holds the logits"
        for memory in filter(None, (self._recorded, self._chained)):
            memory.end_step()

    def _add_logits(self, index: int, step: Step, logits: Floats) -> None:
        self._layers.append(_error(index, None, "logits", logits, step.logits))
        if self._changed is None and (token := int(np.argmax(logits))) != step.chosen:
            self._changed = ChangedToken(index, token, step.chosen)

    def _output(self, place: Place, node: Node) -> Bytes:
        """In the chain. Where no kernel gives one, the chain goes on from llama.cpp's."""
        assert node.data is not None
        if not node.data.size:
            return node.data
        if is_copy(node):
            return (self._chained or self._recorded).read(node.source(0)).reshape(node.data.shape)
        try:
            data = self._runner.run(place, node, self._recorded, self._chained)
            self._nodes += 1
            return data
        except NoKernel as why:
            op = f"{node.op} {why}".strip()
            gap = self._gaps.get(op, Gap(op, 0, place))
            self._gaps[op] = replace(gap, nodes=gap.nodes + 1)
            self._broken = self._broken or f"no kernel runs {op}"
        except Crashed as kernel:
            self._broken = self._broken or f"{kernel} crashed at {place}"
        return node.data
