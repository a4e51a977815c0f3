"""Ops that rotate or mirror a tensor's values, or add to a window of it. And SLEEP, which must leave them alone."""

from collections.abc import Iterator

import numpy as np

from parity.arrays import Array
from parity.nodes.moves import SET, set_window
from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Shape, Source
from parity.numeric.bounded import Bounded


def roll(x: Array, shift0: int, shift1: int, shift2: int, shift3: int) -> Array:
    return np.roll(x, (shift3, shift2, shift1, shift0), axis=(0, 1, 2, 3))


def _rolls(shape: Shape) -> Iterator[Sample]:
    """Each axis in each direction. A shift must be shorter than its axis, and on an axis of 2 both ways are alike."""
    longer = (shape[0] + 2, shape[1] + 2, shape[2] + 3, shape[3] + 5)
    yield Sample(longer, shift0=5, shift1=-3, shift2=2, shift3=-1)
    yield Sample(Source(longer, is_dense=True), shift0=-4, shift1=2, shift2=-1, shift3=2)
    yield Sample(Source(longer, is_dense=True), shift0=0, shift1=1, shift2=0, shift3=0)


ROLL = NodeOp("ROLL", roll, {f"shift{dim}": int for dim in range(4)}, _rolls, moves_data=True)


def pad_reflect_1d(x: Array, before: int, after: int) -> Array:
    return x[..., np.pad(np.arange(x.shape[3]), (before, after), mode="reflect")]


def _reflections(shape: Shape) -> Iterator[Sample]:
    x = Source((*shape[:3], shape[3] + 3), is_dense=True)
    for before, after in ((3, 2), (0, shape[3] + 2), (shape[3] + 2, 0)):
        yield Sample(x, before=before, after=after)


PAD_REFLECT_1D = NodeOp("PAD_REFLECT_1D", pad_reflect_1d, {"before": int, "after": int}, _reflections, moves_data=True)


def acc(whole: Bounded, part: Bounded, nb1: int, nb2: int, nb3: int, offset: int) -> Bounded:
    """As SET, but the second source is added to the window."""
    zeros = np.zeros(whole.shape, np.float32)
    return whole + Bounded.exact(set_window(zeros, part.value.astype(np.float32), nb1, nb2, nb3, offset))


def _windows(shape: Shape) -> Iterator[Sample]:
    """A window at the far corner, and then one that takes every other row from the start."""
    whole = Source((shape[0] + 1, shape[1] + 1, 2 * shape[2], shape[3] + 1), is_dense=True)
    nb3, nb2, nb1, nb0 = np.empty(whole.shape, np.float32).strides
    yield Sample(whole, shape, nb1=nb1, nb2=nb2, nb3=nb3, offset=nb3 + nb2 + shape[2] * nb1 + nb0)
    yield Sample(whole, Source(shape, is_dense=True), nb1=2 * nb1, nb2=nb2, nb3=nb3, offset=0)


ACC = NodeOp("ACC", acc, SET.params, _windows)
SLEEP = NodeOp(
    "SLEEP",
    lambda x: x,
    params={"microseconds": int},
    samples=lambda shape: [Sample(Source(shape, is_dense=True), microseconds=10)],
    writes_into=0,
)
