"""Ops that give the places of a row's values in order. parity/ops says which answers are right at a tie."""

from collections.abc import Iterator

from parity.formats import I32
from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Shape

ROUTING, VOCABULARY = (1, 1, 512, 128), (1, 1, 2, 32003)

ARGSORT = NodeOp(
    "ARGSORT",
    None,
    params={"descending": int},
    samples=lambda shape: [Sample(shape, shape=shape, format=I32, descending=order) for order in (0, 1)],
    real_sizes=[Sample(rows, shape=rows, format=I32, descending=1) for rows in (ROUTING, VOCABULARY)],
)


def _tops(shape: Shape) -> Iterator[Sample]:
    yield Sample(shape, shape=(*shape[:3], min(shape[3], 4)), format=I32)


TOP_K = NodeOp(
    "TOP_K",
    None,
    samples=_tops,
    builder=lambda ggml, x, shape: ggml.top_k(x, shape[3]),
    real_sizes=[Sample(rows, shape=(*rows[:3], 40), format=I32) for rows in (ROUTING, VOCABULARY)],
)
