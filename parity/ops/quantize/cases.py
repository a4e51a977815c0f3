"""The fixed cases of quantizers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from parity.arrays import Array, Floats, as_bytes
from parity.formats import BF16, F32, Activation, Plain
from parity.inputs.noise import Noise, unit_length
from parity.inputs.real import real_activations, real_importance, real_weights
from parity.numeric.precision import rounded_to
from parity.ops.base import Case, Op
from parity.ops.blocks.op import EVERY_HALF, SUM_OVERFLOW, short_lengths


def _rounding_borders(fmt: Plain) -> Floats:
    """Every finite value of a 16-bit type, the tie above it, and the floats on either side of that tie."""
    values = fmt.dequantize(as_bytes(EVERY_HALF))
    bits = np.sort(values[np.isfinite(values)].view(np.uint32).reshape(2, -1), axis=1)
    exact = bits.view(np.float32).astype(np.float64)
    above = np.concatenate([exact[:, 1:], 2 * exact[:, -1:] - exact[:, -2:-1]], axis=1)
    ties = ((exact + above) / 2).astype(np.float32).view(np.uint32)
    return np.concatenate([bits, ties - 1, ties, ties + 1]).view(np.float32).reshape(-1, 256)


def quantize_case(op: Op, name: str, values: Array, probed: bool = False) -> Case:
    case = op.case(name, x=np.asarray(values, np.float32))
    return replace(case.having(importance=real_importance(op.format, values.shape[1])), probed=probed)


def quantize_cases(op: Op, noise: Noise) -> Iterator[Case]:
    fmt, unit, case = op.format, unit_length(op.format), partial(quantize_case, op)
    for_activations = isinstance(fmt, Activation | Plain)
    yield case("real", real_activations(8, 1536) if for_activations else F32.dequantize(real_weights(F32)[:4]))
    for name, k in short_lengths(fmt).items():
        yield case(name, noise.floats(3, k), probed=name != "blocks-1")
    yield case("long", noise.floats(1, (28672 if for_activations else 8192) + unit))
    yield case("ties", noise.ties(16, 256, unit))
    yield case("bf16-valued", rounded_to(BF16, noise.floats(8, 1024)))
    sizes = np.array([0, 1e-30, 1e-8, 4e-6, 1e-4, 7e-3, 100, 1500], np.float32)
    yield case("tiny-and-large", noise.floats(8, unit) * sizes[:, None])
    peaks = noise.floats(4, unit) / 2
    peaks[:, 3], peaks[:, -2] = (1, -1, 1, -1), (-1, 1, 1, -1)
    yield case("equal-peaks", peaks)
    if isinstance(fmt, Plain):
        yield case("rounding-borders", _rounding_borders(fmt))
        yield case("not-finite", np.resize([np.inf, -np.inf, np.nan, 3e38, -1e-45], (1, 40)))
    if fmt.has_field("s"):
        yield replace(case("sum-overflow", np.full((1, unit), 2048)), note=SUM_OVERFLOW)
    if isinstance(fmt, Activation):
        outside = noise.floats(4, unit)
        outside[0] *= np.float32(1e-38)
        outside[1:, 5] = np.inf, -np.inf, np.nan
        yield replace(case("outside-domain", outside), undefined=True)
