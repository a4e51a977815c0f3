"""Blocks to floats. Each value is a few exact products and one rounding, so there is one right answer."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import ClassVar

import numpy as np

from parity.arrays import Array, Bytes, as_bytes, first_place
from parity.formats import Q8_K, Coded, Format
from parity.inputs.gguf_reader import Tensor
from parity.inputs.noise import Noise, unit_length
from parity.inputs.real import real_activations, real_weights
from parity.ops.base import (
    Arithmetic,
    Case,
    CaseMaker,
    Diagnosis,
    Estimate,
    GgmlFunction,
    Lab,
    Number,
    Reference,
    Sizes,
    require,
)
from parity.ops.base.in_llama import Restatement
from parity.ops.base.op import Op
from parity.ops.base.roles import Operand
from parity.ops.blocks import lengths
from parity.ops.blocks.experiments import BLOCK_SIZE, READING, TABLES, TAILS, constant_factor_of_random
from parity.ops.blocks.op import (
    EVERY_HALF,
    HALF_NAMES,
    PACKED_FORMATS,
    BlockOp,
    BlockOpDiagnostics,
    BlockOpInLlama,
    BlockOpSignature,
    extreme_weights,
    other_block_sizes,
    short_lengths,
)
from parity.ops.blocks.weights import every_code, pool_weights

SCALES_NOT_FINITE = "scales that are Inf or NaN are outside the input domain"


def _with_scales(fmt: Format, field: str, scales: Array, blocks_in_row: int) -> Bytes:
    pool = fmt.blocks(Noise(f"{fmt} sweep").weights(fmt, 1, 61 * fmt.block_size))
    blocks = np.resize(pool, len(scales))
    blocks[field] = scales
    if isinstance(fmt, Coded) and fmt.min_field:
        blocks[fmt.min_field] = np.roll(scales, 1001)
    return as_bytes(blocks.reshape(-1, blocks_in_row))


def _by_its_format(case: Case) -> Array:
    return case.op.format.dequantize(case.x)


def _wrong_among_rows(lab: Lab) -> Diagnosis | None:
    require(lab.history.sees_batch)
    row, _ = first_place(lab.bad)
    if not lab.is_right(lab.case.take(rows=slice(row, row + 1))):
        return None
    return Diagnosis("wrong-in-batch", f"is right for one row a call, but row {row} of {lab.case.rows} is wrong")


class Dequantize(BlockOp):
    name = "dequantize"
    operands = (Operand("x", format=None),)
    formats = (*PACKED_FORMATS, Q8_K)

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        return Estimate(_by_its_format(case))


class DequantizeSignature(BlockOpSignature, of=Dequantize):
    along_k = "apart"


class DequantizeCases(CaseMaker, of=Dequantize):
    cost = 4

    def cases(self, noise: Noise) -> Iterator[Case]:
        fmt = self.op.format
        yield self.op.case("real", x=real_weights(fmt) if fmt.dot_type else Q8_K.quantize(real_activations(8, 1536)))
        for name, k in short_lengths(fmt).items():
            yield replace(self.op.case(name, x=noise.weights(fmt, 3, k)), probed=name != "blocks-1")
        yield self.op.case("long", x=noise.weights(fmt, 1, 28672 + unit_length(fmt)))
        if isinstance(fmt, Coded):
            yield self.op.case("extremes", x=extreme_weights(fmt, 1))
        if fmt.block_size == 1:
            yield self.op.case("every-value", x=as_bytes(EVERY_HALF.reshape(16, -1)))
        elif fmt.has_field("e"):
            yield self.op.case("every-scale", x=_with_scales(fmt, "e", np.arange(256), 16))
        elif fmt.has_field("d"):
            halves = EVERY_HALF.view(np.float16)
            finite = halves[np.isfinite(halves)]
            if fmt.block_size > 32:  # every subnormal scale, and some of each binade: all would be 65 MB of output
                finite = np.concatenate([halves[:1024], finite[1024::59][:1023], halves[0x7BFF:0x7C00]])
            yield self.op.case("scales", x=_with_scales(fmt, "d", finite, 32))
            if isinstance(fmt, Coded):
                others = _with_scales(fmt, "d", halves[~np.isfinite(halves)][:: fmt.block_size // 32], 32)
                yield replace(self.op.case("scales-not-finite", x=others), advisory=SCALES_NOT_FINITE)

    def random(self, noise: Noise, sizes: Mapping[str, int]) -> Case:
        return self.op.case("random", x=noise.weights(self.op.format, sizes["rows"], sizes["k"]))

    def pool(self, noise: Noise, sizes: Sizes, optional: Collection[str], given: Mapping[str, Number]) -> Case:
        return self.op.case("", x=pool_weights(self.op.format, noise, sizes["k"]))

    def sweeps(self, noise: Noise) -> Iterator[Case]:
        yield self.op.case("", x=every_code(self.op.format, noise))

    def takes_tensor(self, tensor: Tensor) -> bool:
        return tensor.format is self.op.format


class DequantizeInLlama(BlockOpInLlama, of=Dequantize):
    family = "Dequantizers"
    rate_unit = "G weights/s"

    def restatement(self, reference: Reference, case: Case) -> Restatement:
        return _by_its_format

    def ggml_functions(self, path: str) -> Iterator[GgmlFunction]:
        half = HALF_NAMES.get(self.op.format.name)
        yield GgmlFunction(f"ggml_cpu_{half}_to_fp32" if half else f"dequantize_row_{self.op.format}")


class DequantizeDiagnostics(BlockOpDiagnostics, of=Dequantize):
    overrun_experiments = BLOCK_SIZE
    experiments: ClassVar = {
        **TABLES,
        "the size of the batch": _wrong_among_rows,
        **TAILS,
        **BLOCK_SIZE,
        "a fault between blocks": lengths.several_blocks,
        "a constant factor": constant_factor_of_random,
        **READING,
    }

    def explain_sound(self, lab: Lab) -> None:
        return None

    def other_types(self, x_format: Format | None) -> Iterator[tuple[str, Op, Format | None]]:
        return ((f'type = "{other.format}"', other, None) for other in other_block_sizes(self.op))
