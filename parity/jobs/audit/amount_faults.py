"""Faults of an engine that have an amount to fit, such as a stray factor or a soft cap."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from parity.arrays import Array
from parity.faults.rewrite import Rewrite
from parity.jobs.audit.fault_kinds import AmountFault
from parity.jobs.audit.input_faults import with_empty_cells
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.results import WIRING
from parity.jobs.audit.spans import Graph, Span
from parity.jobs.audit.wiring_faults import finished_tensors, plain_name
from parity.ops.activation import Activation, with_constants
from parity.ops.base import Op
from parity.trace.graph import Node
from parity.trace.node_faults import NodeCall

USUAL_CAP = 30.0  # Gemma 2's, on its logits
USUAL_CACHE_CELLS = 256.0


def amount_faults(graph: Graph, recomputer: Recomputer, span: Span) -> Iterator[list[AmountFault]]:
    """A list for each kind of fault."""
    tensors = finished_tensors(graph, span)

    def scaled(name: str, factor: float) -> Rewrite:
        detail = f"multiplies {name} by {factor:g}"
        return Rewrite("node", WIRING, detail, lambda call: recomputer.result_of(call) * factor)

    def capped_result(name: str, cap: float) -> Rewrite:
        detail = f"applies a soft cap of {cap:g} to {name}"
        return Rewrite("node", WIRING, detail, lambda call: _capped(recomputer.result_of(call), cap))

    yield [AmountFault(partial(scaled, plain_name(node)), 1.0, (node,)) for node in tensors]
    results = [node for node in tensors if graph.traced(node) in graph.results]
    yield [AmountFault(partial(capped_result, plain_name(node)), USUAL_CAP, (node,)) for node in results]
    if softmaxes := tuple(node for node in span.nodes if node.op == "SOFT_MAX" and any(node.sources[1:2])):
        yield [
            AmountFault(_capped_scores, USUAL_CAP, softmaxes),
            AmountFault(partial(_whole_cache, graph), USUAL_CACHE_CELLS + len(graph.sequence), softmaxes),
        ]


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


def _whole_cache(graph: Graph, cells: float) -> Rewrite:
    def apply(call: NodeCall) -> NodeCall:
        return with_empty_cells(call, cells - 1 - np.array(graph.positions(call.node)))

    return Rewrite("node", "mask", f"attends to all {cells:g} cells of the cache, the empty ones too", apply)
