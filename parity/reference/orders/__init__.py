"""NumPy restatements of the float orders in which llama.cpp's builds sum a quantized matmul."""

from parity.errors import ParityError, nearest
from parity.formats import Activation, Format
from parity.formats.activations import Q8_K, Rounding
from parity.reference.orders.builds import BUILDS, Build
from parity.reference.orders.order import ByBatchSize, ByPosition, DotOrder, Mins, Order
from parity.reference.orders.sums import Sum

__all__ = [
    "BUILDS",
    "ByBatchSize",
    "ByPosition",
    "DotOrder",
    "Mins",
    "Order",
    "Sum",
    "matmul_order",
    "quantizer_rounding",
    "repack_rows",
]


def _build(name: str) -> Build:
    if name not in BUILDS:
        raise ParityError(f"No orders are known for the llama.cpp build {name!r}. {nearest(name, BUILDS)}")
    return BUILDS[name]


def matmul_order(build: str, path: str, weights: Format) -> Order | None:
    """None for a build, path or type with no proved order, and where the build does not repack the type."""
    if build not in BUILDS:
        return None
    orders, name = BUILDS[build], weights.name
    match path:
        case "vec_dot":
            return orders.vec_dot.get(name)
        case "batch":
            return orders.batch(name)
        case "repack" if name in orders.repack:
            return orders.repack[name].order
    return None


def repack_rows(build: str, weights: Format) -> int:
    """The multiple of rows that the build needs to repack this type; 1 where it has no `repack` order."""
    repacked = _build(build).repack.get(weights.name)
    return repacked.rows if repacked else 1


def quantizer_rounding(build: str, fmt: Activation) -> Rounding:
    """How the build's `from_float` rounds."""
    return _build(build).q8_k_rounding if fmt is Q8_K else _build(build).q8_0_rounding
