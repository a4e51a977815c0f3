"""Ops that give one number for a whole tensor, or one place for a row."""

from collections.abc import Iterator

import numpy as np

from parity.arrays import Array
from parity.formats import I32, I64
from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Shape, Source, at_most, constant, integers, mixed, uniform
from parity.numeric.bounded import Bounded


def _terms(shape: Shape) -> Iterator[Sample]:
    """The bound grows with the square of the count, and one value that is left out must still show."""
    shape = at_most(shape, (3, 3, 5, 40))
    yield Sample(Source(shape, is_dense=True))
    yield Sample(shape).since_ggml(1)  # older versions have no code for a transposed source


SUM = NodeOp("SUM", lambda x: x.reshape(1, 1, 1, -1).sum(), samples=_terms)


def argmax(x: Bounded, answer: Array | None) -> Bounded:
    """Any of a row's largest values is right. The CPU takes the last, and GPUs do not."""
    rows = x.value[0, 0]
    places = rows.shape[1] - 1 - rows[:, ::-1].argmax(axis=1)
    if answer is not None:
        chosen, each_row = answer.ravel().clip(0, rows.shape[1] - 1).astype(int), np.arange(len(rows))
        places = np.where(rows[each_row, chosen] == rows[each_row, places], chosen, places)
    return Bounded.exact(places.reshape(1, 1, 1, -1))


def _scores(shape: Shape) -> Iterator[Sample]:
    """Then rows so short that each place wins somewhere, with negative values. Then ties, among masked values."""
    *_, rows, k = shape
    yield Sample((1, 1, rows, k), format=I32)
    yield Sample(Source((1, 1, k, 3), values=uniform(-9, -1), is_dense=True), format=I32)
    yield Sample(
        Source((1, 1, rows, k + 1), values=mixed(integers(0, 3), constant(-np.inf)), is_dense=True), format=I32
    )


ARGMAX = NodeOp(
    "ARGMAX",
    argmax,
    samples=_scores,
    real_sizes=(Sample((1, 1, 2, 151936), format=I32),),
)


def _labels(shape: Shape) -> Iterator[Sample]:
    """The CPU finds the right rows of a third axis only if it is as long as the second, and those of a fourth never."""
    _, planes, rows, k = shape
    for labels in ((1, 1, rows, k), (1, planes, planes, k)):
        source = Source(labels, I32, integers(-1, 1))
        yield Sample(source, source, format=I64)


COUNT_EQUAL = NodeOp(
    "COUNT_EQUAL", lambda x, y: Bounded.exact((x.value == y.value).sum(keepdims=True)), samples=_labels
)
