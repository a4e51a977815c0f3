"""The faults that an engine can have around its ops: in its tokens, its weights, its wiring and its state."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from parity.inputs.gguf_reader import GgufFile
from parity.jobs.audit.amount_faults import amount_faults, constant_faults, mask_amounts
from parity.jobs.audit.attention_faults import attention_faults, fused_projection_faults
from parity.jobs.audit.cache_faults import CacheFaults
from parity.jobs.audit.exp_faults import exp_faults
from parity.jobs.audit.fault_kinds import AmountFault, Candidate
from parity.jobs.audit.formula_faults import formula_faults
from parity.jobs.audit.input_faults import (
    mask_faults,
    pooling_faults,
    position_faults,
    stale_token_faults,
    token_faults,
)
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.rope_faults import rope_faults, table_roundings
from parity.jobs.audit.spans import Graph, Span
from parity.jobs.audit.tokens import Comparison
from parity.jobs.audit.weight_faults import rare_weight_faults, weight_faults
from parity.jobs.audit.wiring_faults import WiringFaults
from parity.ops.base import Op
from parity.trace.graph import Node

MAX_SINGLE_STEPS = 8  # after an engine's prompt, that a search allows for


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

    def of_structure(self, span: Span, found: Comparison) -> list[list[Candidate]]:
        """A list for each kind of fault in how the engine joins its ops, starting with the kind that has the fewest."""
        graph, ends = self._graph, self._step_ends(span, found)
        from_the_start = list(position_faults(span, 0))
        in_attention = list(fused_projection_faults(self._recomputer, span))
        for end in ends:
            from_the_start += mask_faults(graph, span, 0, end)
            in_attention += attention_faults(graph, span, end)
        formulas = [*rope_faults(graph, self._recomputer, span), *table_roundings(span), *formula_faults(span)]
        return sorted([from_the_start, in_attention, formulas, *self._wiring.faults(span)], key=len)

    def rare(self, span: Span) -> Iterator[Iterable[Candidate]]:
        """Large families, for when no other fault explains a tensor."""
        yield self._cache.faults(span, 0)
        yield self._wiring.short_loops(span)
        yield rare_weight_faults(self._model, span)

    def with_amounts(self, span: Span, ops: Mapping[Node, Op], found: Comparison) -> Iterator[list[AmountFault]]:
        yield list(constant_faults(ops))
        yield from amount_faults(self._graph, self._recomputer, span)
        yield list(exp_faults(span))
        *likely, ours = self._step_ends(span, found)
        # If the engine's later steps are wrong too, nothing shows where its first one ends.
        guessed = range(ours - 1, max(ours - 1 - MAX_SINGLE_STEPS, 1), -1) if found.is_off[[0, -1]].all() else ()
        for end in (ours, *likely, *guessed):
            yield list(mask_amounts(self._graph, span, end))

    def of_state(self, span: Span, found: Comparison) -> Iterator[list[Candidate]]:
        """A list for each position at which the fault may start, since its first tokens can be within their limits."""
        first_wrong, end = self.first_position(span) + int(found.is_off.argmax()), self._step_ends(span, found)[-1]
        starts = (first_wrong, min(self._graph.step_starts[1], first_wrong), first_wrong - 1, first_wrong - 2)
        for start in dict.fromkeys(start for start in starts if start > 0):
            yield [
                *stale_token_faults(self._graph, span, start),
                *position_faults(span, start),
                *mask_faults(self._graph, span, start, end),
                *self._cache.faults(span, start),
            ]

    def _step_ends(self, span: Span, found: Comparison) -> list[int]:
        """Where the engine's own step may end, which its arrays do not tell: the likeliest first, and ours last.

        An engine may run its prompt at once and then single tokens, with a fault that only the first kind of step
        shows. A wrong causal mask spares the step's last token too.
        """
        positions = self._graph.positions(span.target)
        if len(found.is_off) != len(positions) or found.fits:
            return [positions.stop]
        last_wrong = positions[int(found.is_off.nonzero()[0][-1])]
        ends = last_wrong + 2, last_wrong + 1
        return list(dict.fromkeys([*(end for end in ends if end < positions.stop), positions.stop]))
