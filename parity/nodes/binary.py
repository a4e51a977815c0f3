"""Arithmetic on two tensors, of which the second is repeated to the shape of the first."""

import operator
from collections.abc import Callable, Iterator

from parity.nodes.op import NodeOp
from parity.nodes.sample import PROMPT, Sample, Shape, Source, uniform
from parity.numeric.bounded import Bounded, repeated

NONZERO = uniform(0.5, 3)


def _samples(shape: Shape) -> Iterator[Sample]:
    """The second source whole, then as one line of each axis, then repeated twice along every axis."""
    yield Sample(shape, Source(shape, values=NONZERO))
    for axis in range(4):
        yield Sample(shape, Source((*shape[:axis], 1, *shape[axis + 1 :]), values=NONZERO))
    yield Sample(tuple(2 * size for size in shape), Source(shape, values=NONZERO))


def _broadcasting(name: str, combine: Callable[[Bounded, Bounded], Bounded]) -> NodeOp:
    def formula(x: Bounded, y: Bounded) -> Bounded:
        return combine(x, repeated(y, x.shape))

    return NodeOp(
        name, formula, samples=_samples, real_sizes=[Sample(PROMPT, Source((1, 1, 1, PROMPT[3]), values=NONZERO))]
    )


ADD = _broadcasting("ADD", operator.add)
SUB = _broadcasting("SUB", operator.sub)
MUL = _broadcasting("MUL", operator.mul)
DIV = _broadcasting("DIV", operator.truediv)
