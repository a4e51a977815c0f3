"""The further sound ways in which GPUs and forks multiply matrices. No CPU kernel of the pin needs them."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from parity.arrays import Array, as_bytes
from parity.formats import BF16, F32, Q8_K
from parity.formats.codebook import Codebook
from parity.formats.plain import F8_E4M3
from parity.numeric.bounded import ULP
from parity.numeric.precision import F16_LARGEST, F16_LEAST_NORMAL, F16_ULP, f16_error, rounded_to
from parity.ops.base import Bound, Case
from parity.ops.base.floats import sum_of_chance_errors
from parity.ops.matmul.bound import bound_of, weights_of
from parity.ops.matmul.other_methods import NEAR_TIE, OTHER_FORMAT, Method

GROUP = 16  # the fewest weights that share a scale
STRETCH_LENGTH = 32  # terms between two points at which the partial sum is taken
TF32_BITS = np.uint32(0xFFFFE000)
# Hopper's FP8 matrix units add 32 products at a time, each cut to 14 bits of the largest (DeepSeek-V3's report, 3.5.2).
FP8_TERMS, FP8_CUT = 32, 2.0**-13


def device_methods(case: Case) -> Iterator[Method]:
    """The strictest first. The case must have its activations as floats."""
    if case.op.format.block_size > 1:
        for width, stored in product((32, 64), ("float16", "float32")):
            if case.k % width == 0:
                how = f"uses 8-bit codes with a scale for every {width}, and holds scales and block sums in F16"
                yield Method(_codes_with_half_scales(case, width, stored), OTHER_FORMAT, how)
        how = "uses 8-bit codes with a BF16 scale for every 32"
        yield Method(_codes_with_half_scales(case, 32, "bfloat16"), OTHER_FORMAT, how)
        if case.op.format.block_size == Q8_K.block_size:
            yield from _requantized_weights(case)
    else:
        yield Method(_cut_to_tf32(case), "narrow-operands", "cuts both operands to TF32 and sums in float32")
    yield Method(_half_sums(case), "half-precision", "multiplies and sums in F16")
    if case.op.format is F8_E4M3:
        yield Method(_fp8_activations(case), OTHER_FORMAT, "converts to F8_E4M3 with one scale for the whole batch")


def _grouped(rows: Array, width: int = GROUP) -> Array:
    return rows.reshape(len(rows), -1, width)


def _with_activations(case: Case, x: Array, slack: Array | None = None) -> Bound:
    return bound_of(case, F32, as_bytes(x.astype(np.float32)), x_slack=slack)


def _quantized(floats: Array, width: int, stored: str) -> tuple[Array, Array, Array, Array]:
    """For each value: its 8-bit code, the scale that chose it, the stored scale, and what a tie leaves open."""
    exact_scale = np.repeat(np.abs(_grouped(floats, width)).max(axis=-1) / 127, width, axis=-1)
    if stored == "bfloat16":  # so coarse a scale is rounded before it chooses the codes
        exact_scale = scale = rounded_to(BF16, exact_scale.astype(np.float32)).astype(np.float64)
    else:
        scale = exact_scale.astype(np.float32).astype(stored).astype(np.float64)
    scaled = floats * np.where(exact_scale > 0, 1 / exact_scale, 0)
    return np.rint(scaled), exact_scale, scale, scale * (np.abs(scaled % 1 - 0.5) < NEAR_TIE)


def _requantized_weights(case: Case) -> Iterator[Method]:
    """For a batch, ik_llama.cpp turns a block of 256 weights into 8-bit codes, and each then moves by up to half a
    step."""
    block = Q8_K.block_size
    half_steps = np.repeat(_grouped(np.abs(weights_of(case).values), block).max(axis=-1) / 126 / 2, block, axis=-1)
    for width, stored in ((32, "bfloat16"), (block, "float32")):
        codes, _, scale, tie_slack = _quantized(case.doubles("x_float"), width, stored)
        bound = _with_activations(case, x := codes * scale, tie_slack)
        allowed = bound.allowed + 4 * np.sqrt((x * x) @ (half_steps * half_steps).T)  # as in sum_of_chance_errors
        how = f"quantizes the weights again to 8 bits, and uses 8-bit codes with a {stored} scale for every {width}"
        yield Method(Bound(bound.exact, allowed, bound.applies), "narrow-operands", how)


def _codes_with_half_scales(case: Case, width: int, stored: str) -> Bound:
    """Integer dot products, as in CUDA's MMVQ and MMQ. A group of weights is `step * code - offset`, with codes from
    zero, so it adds `step * scale * sum(code * x_code) - offset * sum(x)`. Each float there may be held in F16."""
    floats = case.doubles("x_float")
    codes, exact_scale, scale, tie_slack = _quantized(floats, width, stored)
    x = codes * scale
    bound = _with_activations(case, x, tie_slack)

    # From here on, arrays are [groups, tokens, rows], or broadcast to that.
    def of_tokens(values: Array) -> Array:
        return values.T[:, :, None]

    def of_rows(values: Array) -> Array:
        return values.T[:, None, :]

    def scale_products() -> Array:
        d = np.abs(fmt.blocks(case["w"])["d"].astype(np.float64))
        return np.asarray(of_rows(np.repeat(d, fmt.block_size // GROUP, axis=-1)) * of_tokens(scale[:, ::GROUP]))

    fmt, weights = case.op.format, _grouped(weights_of(case).values)
    offset = of_rows(_grouped(weights_of(case).magnitudes).min(axis=-1))  # each magnitude includes it
    x_sum = _grouped(x).sum(axis=-1)
    offset_term = offset * of_tokens(np.abs(x_sum))
    code_term = np.abs(_grouped(x).swapaxes(0, 1) @ weights.transpose(1, 2, 0)) + offset_term
    # The weights' scale, and its product with the activations' scale or sum, are rounded.
    errors = 2 * F16_ULP * (code_term + offset_term)
    if fmt.has_field("m"):  # that product is so small that it may be subnormal
        scales = scale_products()
        errors += code_term * np.where(scales > 0, f16_error(scales) / scales, 0) + f16_error(offset_term)
    # The stored sum is that of the floats, or of the codes under the scale before it was rounded.
    drifts = [np.abs(_grouped(summed).sum(axis=-1) - x_sum) for summed in (floats, codes * exact_scale)]
    errors += offset * of_tokens(np.maximum(*drifts) + f16_error(x_sum) + _grouped(tie_slack).sum(axis=-1))
    sums_fit = np.abs(_grouped(floats, 32).sum(axis=-1)).max(axis=1) < F16_LARGEST
    allowed = bound.allowed + sum_of_chance_errors(errors, axis=0)
    if isinstance(fmt, Codebook) and fmt.has_field("d"):
        # The IQ2 and IQ3 kernels apply a group's scale by integer division, which drops up to 1 from the integer sum.
        allowed += scale_products().sum(axis=0)
    return Bound(bound.exact, allowed, bound.applies & sums_fit[:, None] & np.isfinite(allowed))


def _cut_to_tf32(case: Case) -> Bound:
    """A matrix unit that is handed float32 ignores the last 13 bits."""
    w, x = (
        (values.astype(np.float32).view(np.uint32) & TF32_BITS).view(np.float32)
        for values in (weights_of(case).values, case["x_float"])
    )
    return bound_of(case, F32, as_bytes(x), w_values=w.astype(np.float64))


def _fp8_activations(case: Case) -> Bound:
    """The bound for activations as CUDA hands them to cuBLASLt: the batch's largest becomes the largest F8_E4M3."""
    floats, levels = case.doubles("x_float"), F8_E4M3.magnitudes.astype(np.float64)
    scale = np.abs(floats).max() / levels[-1] or 1
    # The division is approximate, so a value next to a tie may go either way.
    low, high = (
        levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, np.abs(floats) / scale * nudge)] * scale
        for nudge in (1 - 2.0**-20, 1 + 2.0**-20)
    )
    bound = _with_activations(case, np.copysign(low, floats), high - low)
    size = high @ np.abs(weights_of(case).values).T
    # The cuts count as chance, but all lean one way as far as the terms agree in sign.
    cuts = FP8_CUT * (np.sqrt(FP8_TERMS) * size + FP8_TERMS * np.abs(bound.exact))
    return Bound(bound.exact, bound.allowed + cuts, bound.applies)


def _half_sums(case: Case) -> Bound:
    """Operands, products and the running sum are all in F16."""
    w, x = weights_of(case).values, case.doubles("x_float")
    exact, total = x @ w.T, np.abs(x) @ np.abs(w).T
    # The worst case of k roundings would allow anything, so they count as chance. Each is a share of a partial sum,
    # which is known at the ends of stretches. Only where the terms agree in sign can the roundings all lean one way.
    running, peak = np.zeros_like(exact), np.zeros_like(exact)
    for stretch in (slice(first, first + STRETCH_LENGTH) for first in range(0, case.k, STRETCH_LENGTH)):
        running += x[:, stretch] @ w[:, stretch].T
        peak = np.maximum(peak, np.abs(running))
    partial_sums = np.sqrt((x * x) @ (w * w).T) + peak
    agreement = np.abs(exact) / np.maximum(total, 1e-300)
    allowed = F16_ULP * ((2 * np.sqrt(case.k) + 8) * partial_sums + case.k / 2 * agreement**4 * np.abs(exact))
    # A device may flush subnormal operands, products and sums.
    tiny_x, tiny_w = (np.abs(values) * (np.abs(values) < F16_LEAST_NORMAL) for values in (x, w))
    allowed += tiny_x @ np.abs(w).T + np.abs(x) @ tiny_w.T + np.minimum(total, 2 * np.sqrt(case.k) * F16_LEAST_NORMAL)
    operands_fit = np.outer(np.abs(x).max(axis=1) < F16_LARGEST, np.abs(w).max(axis=1) < F16_LARGEST)
    sums_fit = np.minimum(total, 4 * partial_sums) < F16_LARGEST
    bias = case.doubles("bias", 0)  # it is added in float32
    return Bound(exact + bias, allowed + 2 * ULP * np.abs(bias), operands_fit & sums_fit)
