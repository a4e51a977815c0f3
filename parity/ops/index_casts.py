"""Copies between F32 and I32, by which graphs do arithmetic on indices."""

import numpy as np

from parity.formats import F32, I32
from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Source, integers, magnitudes, mixed
from parity.numeric.bounded import Bounded
from parity.ops.base import Operand
from parity.ops.base.node_kernel import NodeKernel, NodeUse

# The definition of CPY only moves data. These say what it computes between the two types.
_TO_FLOATS = NodeOp(
    "CPY",
    lambda x: x,
    samples=lambda shape: [Sample(Source(shape, I32, mixed(integers(-9, 9), integers(-30_000, 30_000, step=65_537))))],
    builder=lambda ggml, x: ggml.cast(x, F32.id),
)
_TO_INTEGERS = NodeOp(
    "CPY",
    lambda x: Bounded.exact(np.trunc(x.value)),
    samples=lambda shape: [Sample(Source(shape, values=mixed(integers(-9, 9, step=0.5), magnitudes(-2, 30))))],
    builder=lambda ggml, x: ggml.cast(x, I32.id),
)


class ToFloats(NodeKernel):
    name, node = "int_to_float", NodeUse(_TO_FLOATS)
    operands = (Operand("x", format=I32),)


class ToIntegers(NodeKernel):
    name, node = "float_to_int", NodeUse(_TO_INTEGERS)
    out = Operand("out", format=I32)
