"""The right result of a node that no C kernel's op takes: one with only a formula, or one on F16 or BF16."""

from dataclasses import replace

import numpy as np

from parity.arrays import Array, as_bytes
from parity.formats import BF16, F16, F32
from parity.jobs.audit.ideal import ideal
from parity.numeric.bounded import MANY_ROUNDINGS, Bounded
from parity.numeric.precision import F16_SMALLEST, ROUNDOFF
from parity.ops.base import NoKernel
from parity.samples.make import dense_tensor
from parity.trace.formulas import FLOAT_TYPES, encoded, evaluate, has_formula
from parity.trace.graph import Node, Tensor, decode
from parity.trace.lowering import cases_of, node_data
from parity.trace.memory import Memory


def expected_result(node: Node, memory: Memory, why_not_a_case: NoKernel) -> Bounded:
    """Raises NoKernel if it is unknown."""
    if has_formula(node):
        return evaluate(node, memory)
    sources = [source for source in node.sources if source]
    if node.output.format not in FLOAT_TYPES or any(source.format.block_size > 1 for source in sources):
        raise why_not_a_case
    try:
        return _in_float32(node, memory)
    except NoKernel:
        raise why_not_a_case from None


def _in_float32(node: Node, memory: Memory) -> Bounded:
    """ggml widens narrow operands, which are the first two sources, and rounds only the result."""

    def widened(source: Tensor | None) -> Tensor | None:
        if source is None or source.format not in (F16, BF16):
            return source
        wide = dense_tensor(source.name, source.shape, F32)
        return replace(wide, storage=replace(wide.storage, kind="input", data=as_bytes(memory.values(source)).ravel()))

    output = dense_tensor(node.name, node.output.shape, F32)
    blank = as_bytes(np.zeros(output.shape, np.float32))
    wide = replace(node, sources=(*map(widened, node.sources[:2]), *node.sources[2:]), output=output, data=blank)
    cases = cases_of(wide, memory, node.label)
    values, errors = [], []
    for case in cases:
        value, error = ideal(case)
        values.append(value.astype(np.float32).reshape(case.out_shape))
        errors.append(np.broadcast_to(0 if error is None else error, case.out_shape).astype(np.float32))
    value, error = (decode(node_data(wide, cases, parts), F32).astype(np.float64) for parts in (values, errors))
    return Bounded(value, error + np.abs(value) * 2.0**-24, np.zeros(()), MANY_ROUNDINGS)


def tolerances(node: Node, expected: Bounded) -> tuple[Array, Array, Array]:
    """The nearest values of the node's type, and how far from them rounding and the cheap methods may land."""
    format = node.output.format
    nearest = decode(encoded(node, expected.value), format)
    if expected.roundings <= (1 if format is F32 else 0):
        return nearest, np.zeros(nearest.shape), np.zeros(nearest.shape)
    stored = (np.abs(expected.value) + expected.error) * ROUNDOFF[format] + (F16_SMALLEST if format is F16 else 0)
    rounding = np.nan_to_num(expected.error + stored + np.abs(nearest - expected.value), posinf=0)
    return nearest, rounding, rounding + expected.coarse
