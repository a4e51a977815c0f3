"""The audit with the roles reversed: the original's arrays are true, so where a span misses them, llama.cpp errs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from parity.formats import F32
from parity.inputs.gguf_reader import GgufFile
from parity.jobs.audit.array_rows import Saved, SavedSequence
from parity.jobs.audit.coverage import Coverage
from parity.jobs.audit.engine import EngineJudge
from parity.jobs.audit.placed_arrays import PlacedArrays
from parity.jobs.audit.placing import placeable_nodes, width_of
from parity.jobs.audit.precision import FLOAT32, Arithmetic
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.results import Judged
from parity.jobs.audit.run import why_unchecked
from parity.jobs.audit.spans import Graph, weights_of
from parity.jobs.audit.steps import cut_into_steps
from parity.jobs.audit.tokens import TINY, lengths
from parity.numeric.precision import Precision
from parity.trace.graph import Node
from parity.trace.graph_only import take_graph
from parity.trace.libllama import Installation
from parity.trace.memory import Memory

ERF_FORMS = {"GELU": "GELU_ERF", "GEGLU": "GEGLU_ERF"}


class _OnlyFloat32(Arithmetic):
    """The original has no narrow cache, whose allowance would hide small faults."""

    def allows(self, precision: Precision) -> bool:
        return precision == FLOAT32


@dataclass(frozen=True)
class Compared:
    judged: list[Judged]
    gaps: list[str]
    departure: Judged | None  # the first wrong array
    span: tuple[Node, ...]  # the nodes that lead to it from the arrays before it

    @property
    def weights(self) -> list[str]:
        """The tensors that the departure's span reads."""
        return list(dict.fromkeys(weight.storage.name for node in self.span for weight in weights_of(node)))


class ModelGraph:
    """llama.cpp's graph of a model for some tokens."""

    def __init__(
        self,
        files: Installation,
        model: GgufFile,
        tokens: Sequence[int],
        logit_rows: int,
        with_erf_gelu: bool,
        stride: int,
    ) -> None:
        """With `with_erf_gelu`, tanh GELU is taken for the erf form, so that the limits can stay tight."""
        steps = take_graph(files, model, cut_into_steps(tokens, logit_rows)).steps
        self.first_nodes = steps[0].nodes
        self.has_tanh_gelu = any(node.op in ERF_FORMS for node in steps[0].nodes)
        for positions in {node.source(1).storage for step in steps for node in step.nodes if node.op == "ROPE"}:
            if positions.data is not None:
                positions.data.view(np.int32)[:] *= stride
        if with_erf_gelu:
            steps = tuple(replace(step, nodes=tuple(map(_in_erf_form, step.nodes))) for step in steps)
        self._model, self._tokens, self._graph = model, tuple(tokens), Graph(steps)

    def paired_by_value(self, arrays: Sequence[Saved]) -> "Paired":
        return self._paired(arrays, None)

    def paired_in_order(self, arrays: Sequence[Saved]) -> "Paired":
        """`arrays` are each layer's output, and then the model's. However wrong they are, each gets its node."""
        graph, (*layers, output) = self._graph, arrays
        nodes, known = placeable_nodes(graph, 0), {}
        for layer, array in enumerate(layers):
            fitting = [node for node in nodes if width_of(graph, node) == array.shape[-1]]
            named = [node for node in fitting if node.name == f"l_out-{layer}"]
            if not named and array is layers[-1]:  # an encoder's last node is renamed
                named = [node for node in fitting if node.name == "result_embd"]
            for node in (named or [node for node in fitting if node.layer == layer])[-1:]:
                known[node] = array.name
        result = next(node for node in reversed(nodes) if graph.traced(node) in graph.results)
        return self._paired(arrays, known | {result: output.name})

    def _paired(self, arrays: Sequence[Saved], known: dict[Node, str] | None) -> "Paired":
        sequence = SavedSequence(None, list(arrays), self._tokens)
        return Paired(
            self._model, self._graph, PlacedArrays(self._graph, partial(Memory, self._model), sequence, known)
        )


@dataclass(frozen=True)
class Paired:
    """A graph, with the original's arrays as the values of some of its nodes."""

    model: GgufFile
    graph: Graph
    placed: PlacedArrays

    def judge(self, after_each: Callable[[str], object], searches: int = 0) -> Compared:
        """Each of the `searches` tries every known fault on one wrong array, which is slow."""
        graph, placed = self.graph, self.placed
        judge = EngineJudge(self.model, graph, placed, _OnlyFloat32(FLOAT32.name, F32), searches)
        judged = judge.judge_all(after_each)
        coverage = Coverage(graph, judge.checked, placed.matches, is_traced=False)
        gaps = [*why_unchecked(judged), *list(coverage.gaps())[:1]]
        for node, each in zip(placed.targets, judged, strict=True):
            if each.verdict == "wrong":
                return Compared(judged, gaps, each, graph.span([node], placed.matches).nodes)
        return Compared(judged, gaps, None, ())

    def error_at(self, departure: Judged) -> float:
        """The worst token's error in the departure's array, up to its step. It costs one run of its span."""
        graph, placed = self.graph, self.placed
        nodes = [node for node in placed.targets if placed.matches[node].key == departure.array]
        if not (nodes := [node for node in nodes if graph.step_of[node] <= departure.step]):
            return np.inf
        recomputer, errors = Recomputer(partial(Memory, self.model), placed.values), []
        with np.errstate(all="ignore"):
            for node, values in recomputer.in_float32(graph.span(nodes, placed.matches), nodes).items():
                shape = -1, width_of(graph, node)
                got, want = (rows.reshape(shape).astype(np.float64) for rows in (values, placed.values(node)))
                errors.append(np.max(lengths(got - want) / np.maximum(lengths(want), TINY)))
        return float(np.nan_to_num(np.max(errors), nan=np.inf))


def _in_erf_form(node: Node) -> Node:
    return replace(node, op=ERF_FORMS[node.op]) if node.op in ERF_FORMS else node
