"""The faults that an engine can have around its ops: in its tokens, its weights, its wiring and its state."""

from collections.abc import Collection, Iterator, Mapping

from parity.inputs.gguf_reader import GgufFile
from parity.jobs.audit.amount_faults import amount_faults, constant_faults
from parity.jobs.audit.attention_faults import attention_faults, fused_projection_faults
from parity.jobs.audit.cache_faults import CacheFaults
from parity.jobs.audit.fault_kinds import AmountFault, Candidate
from parity.jobs.audit.input_faults import mask_faults, pooling_faults, position_faults, token_faults
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.spans import Graph, Span
from parity.jobs.audit.weight_faults import weight_faults
from parity.jobs.audit.wiring_faults import WiringFaults
from parity.ops.base import Op
from parity.trace.graph import Node


class EngineFaults:
    def __init__(self, model: GgufFile, graph: Graph, recomputer: Recomputer, saved: Collection[Node]) -> None:
        self._model, self._graph, self._recomputer = model, graph, recomputer
        self._cache, self._wiring = CacheFaults(graph, recomputer, saved), WiringFaults(graph, recomputer, saved)

    def first_position(self, span: Span) -> int:
        return self._graph.positions(span.target).start

    def of_inputs(self, span: Span) -> Iterator[Candidate]:
        """So few that they are worth trying in a span of any length."""
        yield from token_faults(self._model, self._graph, span)
        yield from pooling_faults(self._graph, span)

    def of_weights(self, span: Span) -> list[list[Candidate]]:
        """A list for each kind of fault, starting with the kind that has the fewest."""
        by_kind: dict[str, list[Candidate]] = {}
        for fault, nodes in weight_faults(self._model, self._graph, span):
            by_kind.setdefault(fault.cause, []).append((fault, nodes))
        return sorted(by_kind.values(), key=len)

    def of_structure(self, span: Span) -> list[list[Candidate]]:
        """A list for each kind of fault in how the engine joins its ops, starting with the kind that has the fewest."""
        from_the_start = [*position_faults(span, 0), *mask_faults(self._graph, span, 0)]
        in_attention = [*attention_faults(span), *fused_projection_faults(self._recomputer, span)]
        return sorted([from_the_start, in_attention, *self._wiring.faults(span)], key=len)

    def with_amounts(self, span: Span, ops: Mapping[Node, Op]) -> Iterator[list[AmountFault]]:
        yield list(constant_faults(ops))
        yield from amount_faults(self._graph, self._recomputer, span)

    def of_state(self, span: Span, first_wrong: int) -> Iterator[list[Candidate]]:
        """A list for each position at which the fault may start, since its first tokens can be within their limits."""
        second_step = self._graph.step_starts[1]
        starts = (first_wrong, min(second_step, first_wrong), first_wrong - 1, first_wrong - 2)
        for start in dict.fromkeys(start for start in starts if start > 0):
            yield [
                *position_faults(span, start),
                *mask_faults(self._graph, span, start),
                *self._cache.faults(span, start),
            ]
