"""The roundings of a narrow engine that do not average out over the tokens, and so could pass for a small fault."""

from collections.abc import Iterator

import numpy as np

from parity.arrays import Array
from parity.faults.rewrite import Rewrite
from parity.formats import F32
from parity.jobs.audit.fault_kinds import Candidate
from parity.jobs.audit.precision import rounded
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.spans import PRODUCT_NODES, Span, weights_of
from parity.numeric.precision import ROUNDOFF
from parity.trace.formulas import is_move
from parity.trace.graph import Node
from parity.trace.node_faults import NodeCall

MEAN_TRUNCATION = 0.72  # in units of the type's roundoff: 1 / (2 ln 2), for values that are spread over many powers


def narrow_small_weights(recomputer: Recomputer, span: Span) -> Candidate:
    """The engine keeps its norms' weights and its biases in the type of its results, as PyTorch does."""

    def has_small_weight(node: Node) -> bool:
        weights = weights_of(node)
        is_float = len(weights) == 1 and weights[0] in node.sources[1:2] and weights[0].format is F32
        return is_float and node.op not in PRODUCT_NODES

    def apply(call: NodeCall) -> NodeCall:
        return call.having(src1=rounded(recomputer.results, call["src1"]))

    return Rewrite("node", "", "", apply), tuple(filter(has_small_weight, span.nodes))


def truncations(recomputer: Recomputer, span: Span) -> Iterator[Candidate]:
    """The engine cuts its results off toward zero: after every node, or only where it stores a finished tensor."""

    def apply(call: NodeCall) -> Array:
        return recomputer.result_of(call) * np.float32(1 - MEAN_TRUNCATION * ROUNDOFF[recomputer.results])

    computing = tuple(node for node in span.nodes if node.output.format is F32 and not is_move(node))
    finished = tuple(node for node in computing if weights_of(node) or node is span.target)
    for nodes in dict.fromkeys((computing, finished)):
        yield Rewrite("node", "", "", apply), nodes
