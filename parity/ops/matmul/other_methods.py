"""Sound ways to multiply that llama.cpp does not have: other encodings of the activations, and narrower operands."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from parity.arrays import Array, Bytes, Floats, as_bytes
from parity.formats import BF16, F16, F32, Q8_0, Activation, Coded, Rounding
from parity.formats.activations import REFERENCE, to_codes
from parity.numeric.bounded import ULP
from parity.numeric.precision import rounded_to
from parity.ops.base import Bound, Case
from parity.ops.matmul.bound import bound_of, weights_of

OTHER_FORMAT = "activation-format"
WIDTHS = (32, 256, 16, 64, 128)  # of the groups that share a scale
NEAR_TIE = 2.0**-12  # in codes


@dataclass(frozen=True)
class Method:
    bound: Bound
    cause: str | None = None  # None for llama.cpp's way
    how: str = ""
    may_fill_bound: bool = False  # its codes are not restated, so a kernel may lie anywhere within the bound


def distinct(arrays: Iterable[Array]) -> list[Array]:
    return list({array.tobytes(): array for array in arrays}.values())


def _groups(case: Case, widths: Iterable[int | None]) -> Iterator[tuple[str, Floats]]:
    """The floats as [tokens, groups, width]. None stands for the whole row."""
    for width in widths:
        if case.k % (width or 1) == 0:
            yield f"every {width or 'row'}", case["x_float"].reshape(case.tokens, -1, width or case.k)


def _as_floats(case: Case, values: Array, slack: Array | None = None) -> Bound:
    x = as_bytes(values.astype(np.float32).reshape(case.tokens, -1))
    return bound_of(case, F32, x, x_slack=None if slack is None else slack.reshape(case.tokens, -1))


def float_scaled(case: Case, widths: Iterable[int | None], roundings: Iterable[Rounding]) -> Iterator[Method]:
    for name, groups in _groups(case, widths):
        peak = np.abs(groups).max(axis=-1)
        for x in distinct(
            to_codes(groups, peak, rounding) * (peak / np.float32(127))[..., None] for rounding in roundings
        ):
            yield Method(_as_floats(case, x), OTHER_FORMAT, f"uses 8-bit codes with a float32 scale for {name}")


def either_way_at_ties(case: Case) -> Iterator[Method]:
    """Any formula for the scaling gives these codes, but for a value that lies halfway between two."""
    for (name, groups), stored in product(_groups(case, (*WIDTHS, None)), (np.float32, np.float16)):
        step = np.abs(groups).max(axis=-1, keepdims=True).astype(np.float64) / 127
        codes = groups * np.where(step > 0, 1 / step, 0)
        bound = _as_floats(case, np.rint(codes) * step.astype(stored), step * (np.abs(codes % 1 - 0.5) < NEAR_TIE))
        yield Method(bound, OTHER_FORMAT, f"uses 8-bit codes with a {stored.__name__} scale for {name}")


def under_stored_scale(case: Case) -> Iterator[Method]:
    for _, groups in _groups(case, [Q8_0.block_size]):
        d = Q8_0.read_d(Q8_0.blocks(Q8_0.quantize(case["x_float"])))
        x = Q8_0.from_codes(to_codes(groups, d * np.float32(127), REFERENCE), d)
        how = "converts to Q8_0 with codes chosen under the rounded half-precision scale"
        yield Method(bound_of(case, Q8_0, x), OTHER_FORMAT, how)


def sixteen_bits(case: Case) -> Iterator[Method]:
    """The methods that quantize activations to 16-bit codes. Their error is so small that any scale which uses 14 bits
    or more is allowed for, and none is restated."""
    for name, groups in _groups(case, (32, 256, None)):
        slack = np.broadcast_to(np.abs(groups).max(axis=-1, keepdims=True) * 2.0**-15, groups.shape)
        how = f"uses 16-bit codes with a scale for {name}"
        yield Method(_as_floats(case, groups, slack), OTHER_FORMAT, how, may_fill_bound=True)


def asymmetric(case: Case) -> Iterator[Method]:
    """Codes from 0 to 255 between a group's least and greatest value, in each of the usual conventions."""
    for (name, groups), spans_zero, by_zero_point, stored in product(
        _groups(case, (*WIDTHS, None)), (False, True), (False, True), (np.float32, np.float16)
    ):
        x, ends = groups.astype(np.float64), 0 if spans_zero else np.inf
        low, high = x.min(axis=-1, keepdims=True, initial=ends), x.max(axis=-1, keepdims=True, initial=-ends)
        step = (high - low) / 255
        per_step = np.where(step > 0, 1 / step, 0)
        zero_point = -low * per_step
        whole_zero_point = np.rint(zero_point) if by_zero_point else zero_point
        exact_codes = x * per_step + whole_zero_point
        codes, kept_step = np.rint(exact_codes).clip(0, 255), step.astype(stored)
        by_point = np.where(step > 0, (codes - whole_zero_point) * kept_step, x)
        values = by_point if by_zero_point else low.astype(stored) + codes * kept_step
        # At a tie either code is right. A zero point at a tie moves only the clamp, at the group's two ends.
        at_tie = np.abs(exact_codes % 1 - 0.5) < NEAR_TIE
        at_tie |= by_zero_point & (np.abs(zero_point % 1 - 0.5) < NEAR_TIE) & (np.abs(exact_codes - 127.5) > 126.9)
        # The offset, which may be as large as the range, is taken off in float.
        slack = step * (at_tie + 255 * 8 * ULP * math.sqrt(case.k))
        yield Method(_as_floats(case, values, slack), OTHER_FORMAT, f"uses asymmetric 8-bit codes for {name}")


def _to_11_bits(values: Array) -> Array:
    fraction, exponent = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(fraction * 2**11), exponent - 11))


NARROWINGS: dict[str, Callable[[Array], Array]] = {
    "F16": lambda values: rounded_to(F16, values.astype(np.float32)).astype(np.float64),
    "BF16": lambda values: rounded_to(BF16, values.astype(np.float32)).astype(np.float64),
    "11 significant bits (TF32, or F16 under a scale)": _to_11_bits,
}


def narrow_operands(case: Case, x_values: Floats) -> Iterator[Method]:
    """The methods that round operands to a narrower float, as a GPU's matrix units do. The product of two 16-bit floats
    is exact in float32."""
    for name, narrowed in NARROWINGS.items():
        w_values = narrowed(weights_of(case).values)
        for which, x in (("both operands", narrowed(x_values)), ("the weights", x_values)):
            bound = bound_of(case, F32, as_bytes(x.astype(np.float32)), w_values=w_values)
            yield Method(bound, "narrow-operands", f"rounds {which} to {name} and sums in float32")


def offset_in_float(case: Case, x_format: Activation, x: Bytes) -> Iterator[Method]:
    """A code is made unsigned by adding 128, so the sum has that term once with each sign."""
    fmt, how = case.op.format, "adds an offset of 128 to the {} and takes it out in float"
    x_scales = np.repeat(np.abs(x_format.read_d(x_format.blocks(x))), x_format.block_size, axis=1)
    yield Method(bound_of(case, x_format, x, x_offset=256.0 * x_scales), "offset-in-float", how.format("activations"))
    if isinstance(fmt, Coded) and not fmt.zero_point and min(fmt.levels) < 0:
        parts = fmt.unpack(case["w"])
        steps = np.repeat(np.abs(parts.d[..., None] * parts.scales), fmt.block_size // fmt.groups, axis=-1)
        bound = bound_of(case, x_format, x, w_offset=256 * steps.reshape(case.rows, -1))
        yield Method(bound, "offset-in-float", how.format("weights"))
