"""Faults of an engine that have an amount to fit, such as a stray factor or a soft cap."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from parity.arrays import Array
from parity.faults.rewrite import Rewrite
from parity.jobs.audit.attention_faults import softmaxes_in
from parity.jobs.audit.fault_kinds import AmountFault, Candidate, SavedFault
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.results import WIRING
from parity.jobs.audit.spans import Graph, Span
from parity.jobs.audit.wiring_faults import finished_tensors, plain_name
from parity.ops.activation import Activation, with_constants
from parity.ops.base import Op
from parity.trace.graph import Node
from parity.trace.node_faults import NodeCall

RESIDUAL_SUMS = "ffn_inp", "l_out"
USUAL_CAP = 30.0  # Gemma 2's, on its logits
USUAL_SCORE_CAPS = USUAL_CAP, 50.0  # Grok's and Gemma 2's
USUAL_CACHE_CELLS = 256.0
USUAL_MASK_PENALTY = 5.0
# How much lower a masked key scores: the later tokens of the step, and the empty cells.
WHOLE_CACHE = {
    "attends to all {} cells of the cache, the empty ones too": (np.inf, 0.0),
    "has no mask, and attends to all {} cells of the cache": (0.0, 0.0),
    "adds a mask of ones and zeros to the scores, and so attends to all {} cells of the cache": (1.0, 1.0),
}


def amount_faults(graph: Graph, recomputer: Recomputer, span: Span) -> Iterator[list[AmountFault]]:
    """A list for each kind of fault."""
    tensors = finished_tensors(graph, span)
    inputs = [node for node in span.given if graph.step_of[node] == graph.step_of[span.target]]
    # A change to another layer's output is one to the residual here, since a norm undoes it for the other reader.
    inputs = [node for node in inputs if node.layer in (None, span.target.layer)]

    def changed(node: Node, words: str, change: Callable[[Array, float], Array], amount: float) -> Rewrite:
        detail = words.format(name=plain_name(node), amount=f"{amount:g}")
        if node in inputs:
            return SavedFault("node", WIRING, f"{detail} after saving it", lambda values: change(values, amount))
        return Rewrite("node", WIRING, detail, lambda call: change(recomputer.result_of(call), amount))

    def fault(node: Node, words: str, change: Callable[[Array, float], Array], guess: float) -> AmountFault:
        alike = tuple(other for other in (*span.given, *span.nodes) if other.label == node.label)  # in every step
        return AmountFault(partial(changed, node, words, change), guess, alike)

    yield [fault(node, "multiplies {name} by {amount}", np.multiply, 1.0) for node in (*tensors, *inputs)]
    results = [node for node in tensors if graph.traced(node) in graph.results]
    yield [fault(node, "applies a soft cap of {amount} to {name}", _capped, USUAL_CAP) for node in results]
    sums = [node for node in tensors if node.op == "ADD" and node.name.startswith(RESIDUAL_SUMS)]
    yield [AmountFault(partial(_scaled_residual, node), 1.0, (node,)) for node in sums]
    if softmaxes := softmaxes_in(span):
        yield [AmountFault(_capped_scores, USUAL_CAP, softmaxes)]
    values = recomputer.in_float32(span, set(tensors)) | {node: recomputer.recorded(node) for node in inputs}
    peaks = {node: float(np.abs(values[node]).max()) for node in (*tensors, *inputs)}
    yield [fault(node, "clamps {name} to ±{amount}", _clamped, peak / 2) for node, peak in peaks.items()]


def usual_score_caps(span: Span) -> Iterator[Candidate]:
    if softmaxes := softmaxes_in(span):
        yield from ((_capped_scores(cap), softmaxes) for cap in USUAL_SCORE_CAPS)


def mask_amounts(graph: Graph, span: Span, step_end: int) -> Iterator[AmountFault]:
    """Masks that hide too little, in an engine whose own step ends at the position `step_end`."""
    if softmaxes := softmaxes_in(span):
        for way in WHOLE_CACHE:
            cells = USUAL_CACHE_CELLS + len(graph.sequence)
            yield AmountFault(partial(_whole_cache, graph, way, step_end), cells, softmaxes)
        yield AmountFault(partial(_finite_mask, step_end), USUAL_MASK_PENALTY, softmaxes)


def _clamped(values: Array, limit: float) -> Array:
    return np.clip(values, -limit, limit)


def _scaled_residual(node: Node, factor: float) -> Rewrite:
    """llama.cpp adds the residual to a branch's result, so it is the second source."""

    def apply(call: NodeCall) -> NodeCall:
        return call.having(src1=call["src1"] * np.float32(factor))

    return Rewrite("node", WIRING, f"multiplies the residual by {factor:g} in {plain_name(node)}", apply)


def constant_faults(ops: Mapping[Node, Op]) -> Iterator[AmountFault]:
    """A mistyped constant of an activation, such as GELU's 0.044715."""

    def mistyped(op: Activation, name: str, value: float) -> Rewrite:
        detail = f"has {value:g} for {name}, which is {op.constants[name]:g}"
        return Rewrite("formula", "wrong-formula", detail, lambda case: with_constants(op, case, {name: value}))

    for node, op in ops.items():
        if isinstance(op, Activation):
            yield from (
                AmountFault(partial(mistyped, op, name), right, (node,)) for name, right in op.constants.items()
            )


def _capped(values: Array, cap: float) -> Array:
    return np.asarray(cap * np.tanh(values / cap), np.float32)


def _capped_scores(cap: float) -> Rewrite:
    def apply(call: NodeCall) -> NodeCall:
        return call.having(src0=_capped(call["src0"], cap / call.node.float_param(0)))

    return Rewrite("node", "wrong-formula", f"applies a soft cap of {cap:g} to the scores", apply)


def _whole_cache(graph: Graph, way: str, step_end: int, cells: float) -> Rewrite:
    """The empty cells all score 0, so llama.cpp's last cell, which is nearly always empty too, stands for them."""
    of_later_tokens, of_empty_cells = WHOLE_CACHE[way]

    def apply(call: NodeCall) -> NodeCall:
        filled = np.array(graph.positions(call.node)) + 1
        if of_later_tokens < np.inf:
            filled = np.maximum(filled, step_end)
        mask = _with_later_keys(call["src1"], step_end, of_later_tokens)
        mask[0, 0, : len(filled), -1] = np.log(np.maximum(cells - filled, 0)) - of_empty_cells
        return call.having(src1=mask)

    return Rewrite("node", "mask", way.format(f"{cells:g}"), apply)


def _finite_mask(step_end: int, penalty: float) -> Rewrite:
    def apply(call: NodeCall) -> NodeCall:
        return call.having(src1=_with_later_keys(call["src1"], step_end, penalty))

    return Rewrite("node", "mask", f"has a mask of -{penalty:g} in place of minus infinity", apply)


def _with_later_keys(mask: Array, step_end: int, penalty: float) -> Array:
    mask = mask.copy()
    mask[..., :step_end] = np.maximum(mask[..., :step_end], -penalty)
    return mask
