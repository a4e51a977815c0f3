"""A reference's output for any case, computed by the NumPy order that the tests hold to its dumps."""

from collections.abc import Hashable
from typing import Any

from parity.arrays import Array
from parity.formats import Activation, Plain
from parity.inputs.case import Case
from parity.reference.names import Reference
from parity.reference.orders import BUILDS, Order, matmul_order, quantizer_rounding, repack_rows
from parity.reference.orders.unquantized import unquantized_order

# zen4 converts with an instruction that flushes subnormals.
NOT_RESTATED = {("zen4", "quantize BF16")}


def can_run(reference: Reference, case: Case) -> bool:
    if reference.path in ("batch", "repack") and case.x_float is None:
        return False
    return reference.path != "repack" or case.rows % repack_rows(reference.build, case.op.format) == 0


def recipe_for(reference: Reference, case: Case) -> Hashable | None:
    """Equal for references that compute the case alike; None where there is no proved order."""
    build, fmt = reference.build, case.op.format
    if build not in BUILDS or (build, str(case.op)) in NOT_RESTATED:
        return None
    if case.op.section == "matmul" and (order := matmul_order(build, reference.path, fmt)):
        assert isinstance(case.op.activations, Activation)
        return order, quantizer_rounding(build, case.op.activations) if case.floats_only else None
    if case.op.section == "matmul" and (order := unquantized_order(build, reference.path, fmt, case.k)):
        return order, None
    if case.op.section == "quantize" and isinstance(fmt, Activation):
        return fmt.roundings[0] if reference.path == "chunk" else quantizer_rounding(build, fmt)
    if case.op.section == "dequantize" or (case.op.section == "quantize" and isinstance(fmt, Plain)):
        return "the format's own"
    return None


def follow(recipe: Any, case: Case) -> Array:
    fmt = case.op.format
    if case.op.section == "dequantize":
        return case.canonical(fmt.dequantize(case.x))
    if case.op.section == "quantize":
        assert isinstance(fmt, Activation | Plain)
        return case.canonical(fmt.quantize(case.x, recipe) if isinstance(fmt, Activation) else fmt.encode(case.x))
    order: Order = recipe[0]
    x, activations = case.x, case.op.activations
    assert case.w is not None
    if case.floats_only and case.x_float is not None and isinstance(activations, Activation):
        x = activations.quantize(case.x_float, recipe[1])
    output = order(fmt, case.w, x)
    return case.canonical(output if case.bias is None else output + case.bias)
