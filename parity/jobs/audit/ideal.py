"""An op's right output, from its own arithmetic."""

import numpy as np

from parity.arrays import Array
from parity.ops.base import Case, NoKernel
from parity.ops.soft_max.rows import SoftMax


def ideal(case: Case, is_coarse: bool = False) -> tuple[Array, Array | None]:
    """The values, and how far rounding may move each."""
    arithmetic = case.op.arithmetic(case)
    if bounds := arithmetic.bounds:
        return bounds[0].exact, bounds[-1 if is_coarse else 0].allowed
    if (values := arithmetic.value) is None:
        raise NoKernel(f"as {case.op}, which has no single right result")
    return values, None


def ideal_values(case: Case) -> Array:
    """The values alone. Attention's softmax is the largest tensor, and its bound would cost most of a long audit."""
    if type(case.op) is not SoftMax:
        return ideal(case)[0]
    values = np.multiply(case.x, case.settings["scale"], dtype=np.float64)
    if "mask" in case:
        values += case["mask"]
    values -= values.max(axis=-1, keepdims=True)
    np.exp(values, out=values)
    values /= values.sum(axis=-1, keepdims=True)
    return np.asarray(values.reshape(-1, case.k))
