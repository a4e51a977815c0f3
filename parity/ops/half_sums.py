"""Matrix products as GPU backends compute them by default: operands, products and the running sum all in F16."""

from collections.abc import Iterator

import numpy as np

from parity.arrays import Array
from parity.ops.base import Bound, Case
from parity.ops.experts import MulMatId
from parity.ops.matmul import Matmul

HALF_ULP, LEAST_NORMAL, LARGEST = 2.0**-11, 2.0**-14, 65504
STRETCH = 32


def _of_product(case: Case) -> list[Array]:
    """The output, how far it may be off, and whether F16 can hold all that leads to it."""
    w, x = case.op.format.dequantize(case["w"]).astype(np.float64), case.doubles("x_float")
    exact, total = x @ w.T, np.abs(x) @ np.abs(w).T
    # The worst case of k roundings would allow anything, so they count as chance. Each is a share of a partial sum,
    # which is known at the ends of stretches. Only where the terms agree in sign can the roundings all lean one way.
    running, peak = np.zeros_like(exact), np.zeros_like(exact)
    for stretch in (slice(first, first + STRETCH) for first in range(0, case.k, STRETCH)):
        running += x[:, stretch] @ w[:, stretch].T
        peak = np.maximum(peak, np.abs(running))
    partial_sums = np.sqrt((x * x) @ (w * w).T) + peak
    agreement = np.abs(exact) / np.maximum(total, 1e-300)
    allowed = HALF_ULP * ((2 * np.sqrt(case.k) + 8) * partial_sums + case.k / 2 * agreement**4 * np.abs(exact))
    # A device may flush subnormal operands, products and sums.
    tiny_x, tiny_w = (np.abs(it) * (np.abs(it) < LEAST_NORMAL) for it in (x, w))
    allowed += tiny_x @ np.abs(w).T + np.abs(x) @ tiny_w.T + np.minimum(total, 2 * np.sqrt(case.k) * LEAST_NORMAL)
    operands_fit = np.outer(np.abs(x).max(axis=1) < LARGEST, np.abs(w).max(axis=1) < LARGEST)
    return [exact + case.doubles("bias", 0), allowed, operands_fit & (np.minimum(total, 4 * partial_sums) < LARGEST)]


def half_sum_bounds(case: Case) -> Iterator[Bound]:
    """None for another op."""
    if isinstance(case.op, Matmul | MulMatId) and "x_float" in case:
        products = case.op.equivalents(case) if isinstance(case.op, MulMatId) else [case]
        parts = zip(*map(_of_product, products), strict=True)
        exact, allowed, applies = (case.op.assembled(case, [it.astype(np.float32) for it in part]) for part in parts)
        yield Bound(exact, allowed, applies > 0)
