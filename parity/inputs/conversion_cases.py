"""The fixed cases of dequantizers and quantizers. A case whose inputs change needs a new name."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity.arrays import Array, Bytes, Floats, as_bytes
from parity.formats import Activation, Coded, Format, Plain
from parity.formats.plain import BF16, F32
from parity.inputs.case import Case, Op
from parity.inputs.matmul_cases import SUM_OVERFLOW, extreme_weights
from parity.inputs.noise import Noise, unit_length
from parity.inputs.real import real_activations, real_importance, real_weights

EVERY_HALF = np.arange(1 << 16).astype(np.uint16)
NOT_FINITE = "scales that are Inf or NaN are outside the input domain"


def _lengths(fmt: Format) -> dict[str, int]:
    counts = (1, 3, 9) if fmt.block_size > 1 else (1, 7, 101)
    return {f"blocks-{count}": count * fmt.block_size for count in counts}


def _with_scales(fmt: Format, field: str, scales: Array, blocks_in_row: int) -> Bytes:
    pool = fmt.blocks(Noise(f"{fmt} sweep").weights(fmt, 1, 61 * fmt.block_size))
    blocks = np.resize(pool, len(scales))
    blocks[field] = scales
    if isinstance(fmt, Coded) and fmt.min_field:
        blocks[fmt.min_field] = np.roll(scales, 1001)
    return as_bytes(blocks.reshape(-1, blocks_in_row))


def dequantize_cases(op: Op) -> Iterator[Case]:
    fmt, noise = op.format, Noise(str(op))
    if isinstance(fmt, Activation) and not fmt.dot_type:
        yield Case(op, "real", fmt.quantize(real_activations(8, 1536)))
    else:
        yield Case(op, "real", real_weights(fmt))
    for name, k in _lengths(fmt).items():
        yield Case(op, name, noise.weights(fmt, 3, k), probed=name != "blocks-1")
    yield Case(op, "long", noise.weights(fmt, 1, 28672 + unit_length(fmt)))
    if isinstance(fmt, Coded):
        yield Case(op, "extremes", extreme_weights(fmt, 1))
    if fmt.block_size == 1:
        yield Case(op, "every-value", as_bytes(EVERY_HALF.reshape(16, -1)))
    elif fmt.has_field("e"):
        yield Case(op, "every-scale", _with_scales(fmt, "e", np.arange(256), 16))
    elif fmt.has_field("d"):
        halves = EVERY_HALF.view(np.float16)
        finite = halves[np.isfinite(halves)]
        if fmt.block_size > 32:  # every subnormal scale, and some of each binade: all would be 65 MB of output
            finite = np.concatenate([halves[:1024], finite[1024::59][:1023], halves[0x7BFF:0x7C00]])
        yield Case(op, "scales", _with_scales(fmt, "d", finite, 32))
        if isinstance(fmt, Coded):
            others = halves[~np.isfinite(halves)][:: fmt.block_size // 32]
            yield Case(op, "scales-not-finite", _with_scales(fmt, "d", others, 32), advisory=NOT_FINITE)


def _rounding_borders(fmt: Plain) -> Floats:
    """Every finite value of a 16-bit type, the tie above it, and the floats on either side of that tie."""
    values = fmt.dequantize(as_bytes(EVERY_HALF))
    bits = np.sort(values[np.isfinite(values)].view(np.uint32).reshape(2, -1), axis=1)
    exact = bits.view(np.float32).astype(np.float64)
    above = np.concatenate([exact[:, 1:], 2 * exact[:, -1:] - exact[:, -2:-1]], axis=1)
    ties = ((exact + above) / 2).astype(np.float32).view(np.uint32)
    return np.concatenate([bits, ties - 1, ties, ties + 1]).view(np.float32).reshape(-1, 256)


def quantize_cases(op: Op) -> Iterator[Case]:
    fmt, noise, unit = op.format, Noise(str(op)), unit_length(op.format)

    def case(name: str, values: Array, probed: bool = False) -> Case:
        importance = real_importance(fmt, values.shape[1])
        return Case(op, name, np.asarray(values, np.float32), importance=importance, probed=probed)

    for_activations = isinstance(fmt, Activation | Plain)
    yield case("real", real_activations(8, 1536) if for_activations else F32.dequantize(real_weights(F32)[:4]))
    for name, k in _lengths(fmt).items():
        yield case(name, noise.floats(3, k), probed=name != "blocks-1")
    yield case("long", noise.floats(1, (28672 if for_activations else 8192) + unit))
    yield case("ties", noise.ties(16, 256, unit))
    yield case("bf16-valued", BF16.dequantize(BF16.encode(noise.floats(8, 1024))))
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
