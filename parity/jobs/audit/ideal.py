"""An op's right output, from its own arithmetic."""

from parity.arrays import Array
from parity.ops.base import Case, InLlama, NoKernel


def ideal(case: Case, is_coarse: bool = False) -> tuple[Array, Array | None]:
    """The values, and how far rounding may move each."""
    arithmetic = case.op.arithmetic(case)
    if bounds := arithmetic.bounds:
        return bounds[0].exact, bounds[-1 if is_coarse else 0].allowed
    if (values := arithmetic.value) is None:
        raise NoKernel(f"as {case.op}, which has no single right result")
    return values, None


def ideal_values(case: Case) -> Array:
    values = InLlama.of(case.op).quick_values(case)
    return ideal(case)[0] if values is None else values
