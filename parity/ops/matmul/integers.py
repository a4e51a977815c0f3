"""Faults in the integer part of a dot product: signs, saturation and overflow."""

from dataclasses import replace

import numpy as np

from parity.arrays import Array, first_place
from parity.formats import Activation, Coded
from parity.formats.base import magnitudes
from parity.ops.base import Case, Diagnosis, Inconclusive, close, require
from parity.ops.blocks import scales
from parity.ops.blocks.lab import BlockLab
from parity.ops.matmul.bound import bound_of

INT16 = np.iinfo(np.int16)


def starting_value(lab: BlockLab) -> Diagnosis | None:
    got = lab.output(lab.times_codes(lab.weights(4, 2 * lab.unit), np.zeros((2, 2 * lab.unit), np.int8)))
    if not (np.isfinite(got).all() and got.all() and np.ptp(got) == 0):
        return None
    return Diagnosis("sum-not-reset", f"starts its sum at {got[0, 0]:g}: that is what it gives for activations of 0")


def narrow_sums(lab: BlockLab) -> Diagnosis | None:
    """A diagnosis if the kernel sums in a 16-bit float. On values that every quantizer keeps, a few terms sum to within
    a 16-bit float's rounding, and without bias."""
    w = lab.with_scales(lab.weights(32, 2 * lab.unit), d=lab.noise.halves(32, 1, spread=0))
    case = lab.times(w, lab.noise.activations(lab.activations, 8, 2 * lab.unit, spread=0))
    got, bound = lab.output(case), bound_of(case)
    if bound.outside(got).mean() < 0.25 or lab.explains(case, got):
        return None
    error, size = got - bound.exact, np.linalg.norm(bound.exact)
    kept, bias = -np.log2(np.linalg.norm(error) / size), (error * bound.exact).sum() / (size * np.linalg.norm(error))
    # Rounding is spread over all outputs, where a misread value would leave a few far off.
    if not (6 < kept < 13 and abs(bias) < 0.5 and np.abs(error).max() < 8 * error.std()) or scales.precision(lab):
        return None
    if not close(lab.read(w[:4]), lab.format.exact_values(w[:4]), magnitudes(lab.format, w[:4]), 2.0**-6).all():
        return None  # a small weight is far off by itself
    like = "bfloat16" if kept < 9 else "half precision"
    return Diagnosis("half-precision", f"a sum of {case.k} products is good to only {kept:.0f} bits, as in {like}")


def single_products(lab: BlockLab) -> Diagnosis | None:
    """Every level of a weight, times one activation of either sign."""
    fmt = lab.format
    if not isinstance(fmt, Coded):
        raise Inconclusive
    levels = np.array(fmt.levels)
    shape = len(levels), lab.unit // fmt.block_size, fmt.block_size
    w = fmt.pack(np.broadcast_to(np.arange(len(levels))[:, None, None], shape))
    values = np.array([127, -127, 1, -1, *([-128] if lab.history.strict else [])] if lab.takes_codes else [127, -127])
    got = lab.output(lab.times_codes(w, values[:, None] * (np.arange(lab.unit) == 0)))
    want = np.outer(values, levels)
    if not (wrong := ~close(got, want)).any():
        return None
    token, row = np.argwhere(wrong)[0]
    example = f"a weight of {levels[row]} times an activation of {values[token]} gives {got[token, row]:g}"
    if close(got, np.outer(values % 256, levels)).all():
        return Diagnosis("unsigned-activations", f"reads negative activations as unsigned bytes: {example}")
    lowest = (values == -128)[:, None] | (levels == -128)
    if lowest[wrong].all() and close(got, -want)[wrong].all():
        return Diagnosis("sign-trick", f"cannot negate -128: {example}")
    return None


def _pair_saturation(lab: BlockLab, case: Case, codes: Array, got: Array) -> Diagnosis | None:
    """maddubs adds two neighbouring products and clips the sum to 16 bits. One operand must be unsigned."""
    fmt = lab.format
    if not isinstance(fmt, Coded):
        return None
    parts, bound = fmt.unpack(case["w"]), bound_of(case)
    q = parts.q.reshape(case.rows, -1).astype(np.int32)
    by_pair = np.repeat(parts.scales.reshape(case.rows, -1), fmt.block_size // fmt.groups // 2, axis=1)
    for made_unsigned, w, x in (("weights", q + 128, codes), ("activations", q, codes + 128)):
        pairs = (x[:, None] * w).reshape(case.tokens, case.rows, -1, 2).sum(axis=-1)
        lost = ((pairs - pairs.clip(INT16.min, INT16.max)) * by_pair).sum(axis=-1)
        if close(got, bound.exact - lost, bound.allowed, 1).all():
            return Diagnosis(
                "saturation",
                f"adds 128 to the {made_unsigned}, and a sum of two products saturates at 16 bits, as in maddubs",
            )
    return None


def integer_sums(lab: BlockLab) -> Diagnosis | None:
    """The input that failed, under scales of 1, so that the error is a whole number."""
    require(isinstance(x_format := lab.activations, Activation))
    token, row = first_place(lab.bad)
    part = lab.case.take(rows=slice(row, row + 16), tokens=slice(token, token + 8))
    codes = x_format.blocks(part.x)["qs"].reshape(part.tokens, -1).astype(np.int32)
    case = lab.times_codes(w := lab.with_scales(part["w"], d=1, dmin=1), codes)
    got = lab.output(case)
    if (bad := lab.judge(case, got).bad) is None:
        return None
    bound = bound_of(case)
    got_bad, exact = got[bad].astype(np.float64), bound.exact[bad]
    error, slack = got_bad - exact, 16 * bound.allowed[bad] / (case.k + 8)
    example = f"{got_bad[0]:,.0f} where {exact[0]:,.0f} is right"
    if found := _pair_saturation(lab, case, codes, got):
        return replace(found, detail=f"{found.detail}: {example}")
    if (np.abs(error - np.rint(error / 2**16) * 2**16) <= slack).all():
        return Diagnosis("overflow", f"a 16-bit sum overflows: every error is a multiple of 65,536, as in {example}")
    # A kernel that quantizes would scale small activations up again, so it keeps its peaks.
    blocks = np.abs(codes).reshape(part.tokens, -1, x_format.block_size)
    peaks = (np.arange(x_format.block_size) == blocks.argmax(axis=-1)[..., None]).reshape(codes.shape)
    if not lab.is_right(lab.times_codes(w, np.where(peaks & (not lab.takes_codes), codes, np.sign(codes)))):
        return None
    if (np.abs(error - np.rint(error / 2**8) * 2**8) <= slack).all() and (slack < 16).all():
        return Diagnosis("overflow", f"an 8-bit value overflows: every error is a multiple of 256, as in {example}")
    if (np.abs(got_bad) < np.abs(exact)).all() and (got_bad * exact > 0).all():
        return Diagnosis("saturation", f"is right for small activations, but large sums saturate: {example}")
    return None
