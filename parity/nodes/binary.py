"""Arithmetic on two tensors, of which the second is repeated to the shape of the first."""

import operator
from collections.abc import Callable, Iterator

import numpy as np

from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Shape, Source, uniform
from parity.numeric.bounded import Bounded


def _samples(shape: Shape) -> Iterator[Sample]:
    """The second source whole, then as one line of each axis, then repeated twice along every axis."""
    nonzero = uniform(0.5, 3)
    yield Sample(shape, Source(shape, values=nonzero))
    for axis in range(4):
        yield Sample(shape, Source((*shape[:axis], 1, *shape[axis + 1 :]), values=nonzero))
    yield Sample(tuple(2 * size for size in shape), Source(shape, values=nonzero))


def _broadcasting(name: str, combine: Callable[[Bounded, Bounded], Bounded]) -> NodeOp:
    def formula(x: Bounded, y: Bounded) -> Bounded:
        repeats = [whole // part for whole, part in zip(x.shape, y.shape, strict=True)]
        return combine(x, y.rearranged(lambda array: np.tile(array, repeats)))

    return NodeOp(name, formula, samples=_samples)


ADD = _broadcasting("ADD", operator.add)
SUB = _broadcasting("SUB", operator.sub)
MUL = _broadcasting("MUL", operator.mul)
DIV = _broadcasting("DIV", operator.truediv)
