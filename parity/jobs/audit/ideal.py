"""An op's right output, from its own arithmetic."""

import numpy as np

from parity.arrays import POISON, Array
from parity.ops.base import Case, Estimate, NoKernel


def ideal(case: Case, is_coarse: bool = False) -> tuple[Array, Array | None]:
    """The values, and how far rounding may move each."""
    arithmetic = case.op.arithmetic(case)
    if bounds := arithmetic.bounds:
        return bounds[0].exact, bounds[-1 if is_coarse else 0].allowed
    if isinstance(arithmetic, Estimate):
        return arithmetic.exact, None
    dtype = case.op.out_dtype
    blank = np.full((*case.out_shape, dtype.itemsize), POISON, np.uint8).view(dtype)[..., 0]
    if (values := arithmetic.judge(blank).ideal) is None:
        raise NoKernel(f"as {case.op}, which has no single right result")
    return values, None
