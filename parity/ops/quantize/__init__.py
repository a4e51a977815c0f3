"""Floats to blocks."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from parity.arrays import Array, as_bytes
from parity.errors import ParityError, nearest
from parity.formats import BF16, F32, Q8_1, Q8_K, Activation, Format, Plain, Rounding, encode_activations
from parity.formats.activations import ARM, FUSED, REFERENCE, X86
from parity.inputs.noise import Noise
from parity.inputs.real import real_weights
from parity.ops.base import (
    RECORDED_BUILDS,
    Arithmetic,
    Case,
    CaseMaker,
    Diagnosis,
    GgmlFunction,
    InLlama,
    Lab,
    Number,
    Reference,
    Sizes,
)
from parity.ops.base.floats import start_middle_and_tail
from parity.ops.base.in_llama import Restatement
from parity.ops.base.references import ARM_BUILDS
from parity.ops.base.roles import Operand
from parity.ops.blocks.experiments import TAILS
from parity.ops.blocks.op import (
    HALF_NAMES,
    PACKED_FORMATS,
    BlockOp,
    BlockOpDiagnostics,
    BlockOpInLlama,
    BlockOpSignature,
)
from parity.ops.quantize.arithmetic import ByComparison, NearestCodes, searches
from parity.ops.quantize.cases import quantize_case, quantize_cases
from parity.ops.quantize.causes import diagnose_quantizer

# How each recorded build's `from_float` rounds to Q8_0 and Q8_1, and to Q8_K.
BUILD_ROUNDINGS = {
    **dict.fromkeys(RECORDED_BUILDS, (X86, X86)),
    **dict.fromkeys(("x64", "sse42"), (REFERENCE, X86)),
    **dict.fromkeys(ARM_BUILDS, (ARM, FUSED)),
}
GRID_TYPES = ("IQ1", "IQ2", "IQ3")


def quantizer_rounding(build: str, fmt: Format) -> Rounding:
    if build not in BUILD_ROUNDINGS:
        raise ParityError(f"No quantizer is known for the build {build!r}. {nearest(build, BUILD_ROUNDINGS)}")
    to_q8_0, to_q8_k = BUILD_ROUNDINGS[build]
    return to_q8_k if fmt is Q8_K else to_q8_0


@dataclass(frozen=True)
class _Encoding:
    rounding: Rounding | None = None

    def __call__(self, case: Case) -> Array:
        return encode_activations(case.op.format, case.x, self.rounding)


class Quantize(BlockOp):
    name = "quantize"
    operands = (Operand("x"), Operand("importance", ("k",), optional=True, null=True))
    out = Operand("out", format=None)
    writes_blocks = True
    formats = (*PACKED_FORMATS, Q8_1, Q8_K)

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        return NearestCodes(case) if isinstance(self.format, Activation) else ByComparison(case)

    def canonical(self, case: Case, output: Array) -> Array:
        """The output with fixed values in the bytes that llama.cpp leaves unset, and one pattern for NaN."""
        fmt, blocks = self.format, self.format.blocks(output.copy())
        if fmt.has_field("bsums"):
            blocks["bsums"][blocks["d"] == 0] = 0
        elif fmt.name == "IQ4_NL":  # below this peak, it packs uninitialized memory as the codes
            blocks["qs"][np.abs(case.x).reshape(*blocks.shape, -1).max(axis=-1) < 1e-15] = 0
        elif isinstance(fmt, Plain):
            blocks[np.isnan(fmt.dequantize(output))] = fmt.blocks(fmt.encode(np.full(1, np.nan, np.float32)))
        return as_bytes(blocks)


class QuantizeSignature(BlockOpSignature, of=Quantize):
    along_k = "apart"


class QuantizeCases(CaseMaker, of=Quantize):
    def cases(self, noise: Noise) -> Iterator[Case]:
        return quantize_cases(self.op, noise)

    def random(self, noise: Noise, sizes: Mapping[str, int]) -> Case:
        return quantize_case(self.op, "random", noise.floats(sizes["rows"], sizes["k"]))

    @property
    def cost(self) -> int:
        if InLlama.of(self.op).is_slow_to_set_up:
            return 4096
        return 256 if searches(self.op.format) else 8

    def pool(self, noise: Noise, sizes: Sizes, optional: Collection[str], given: Mapping[str, Number]) -> Case:
        k = sizes["k"]
        if not searches(self.op.format):
            x = super().pool(noise, sizes, (), given).x
            for row, place, middle in zip(
                (0, 1), start_middle_and_tail(noise, k, self.op.format.block_size)[1:], (-5, 5), strict=True
            ):
                x[row, place] = x[0, place] / 16 + middle  # blocks of one sign
            return quantize_case(self.op, "", x)
        # Blocks of real weights, on which llama.cpp's error is known.
        real = F32.dequantize(real_weights(F32)).reshape(-1, self.op.format.block_size)
        x = real[noise.integers(0, len(real) - 1, 7, k // self.op.format.block_size)].reshape(7, k)
        for row, place in enumerate(start_middle_and_tail(noise, k, self.op.format.block_size), 1):
            x[row, place] = 0
        return quantize_case(self.op, "", x)

    def with_only(self, case: Case, kept: range) -> Case | None:
        return case.having(x=zero_outside(case.x, kept)) if isinstance(self.op.format, Activation) else None


class QuantizeInLlama(BlockOpInLlama, of=Quantize):
    paths = ("vec_dot", "chunk")
    family = "Quantizers"
    rate_unit = "G values/s"

    @property
    def needs_reference(self) -> bool:
        return not isinstance(self.op.format, Activation)

    def restatement(self, reference: Reference, case: Case) -> Restatement | None:
        fmt = self.op.format
        if isinstance(fmt, Activation):
            return _Encoding(
                fmt.roundings[0] if reference.path == "chunk" else quantizer_rounding(reference.build, fmt)
            )
        flushes_subnormals = reference.build == "zen4" and fmt is BF16
        return _Encoding() if isinstance(fmt, Plain) and not flushes_subnormals else None

    def ggml_functions(self, path: str) -> Iterator[GgmlFunction]:
        half = HALF_NAMES.get(self.op.format.name)
        # Some forks export a grid type's quantizer, which aborts unless ggml_quantize_chunk has set it up.
        if path == "vec_dot" and not self.is_slow_to_set_up:
            yield GgmlFunction(f"ggml_cpu_fp32_to_{half}" if half else f"quantize_row_{self.op.format}")
        if self.op.format.dot_type:
            args = f"{self.op.format.id}, x, out, 0, rows, k, importance"
            yield GgmlFunction("ggml_quantize_chunk", args, is_kernel=False)

    def passing_paths(self, path: str) -> tuple[str, ...]:
        """Weights are quantized by llama-quantize, so its bytes pass too."""
        return *super().passing_paths(path), *(() if isinstance(self.op.format, Activation) else ("chunk",))

    @property
    def is_slow_to_set_up(self) -> bool:
        return self.op.format.name.startswith(GRID_TYPES)

    @property
    def why_untimed(self) -> str | None:
        is_for_weights = not isinstance(self.op.format, Activation | Plain)
        return "weights are quantized once, so only activation quantizers are timed" if is_for_weights else None


class QuantizeDiagnostics(BlockOpDiagnostics, of=Quantize):
    experiments: ClassVar = {**TAILS, "the usual ways to scale, round and pack": diagnose_quantizer}

    def explain_sound(self, lab: Lab) -> Diagnosis | None:
        return diagnose_quantizer(lab)


def zero_outside(values: Array, kept: range) -> Array:
    zeroed = np.zeros_like(values)
    zeroed[:, kept.start : kept.stop] = values[:, kept.start : kept.stop]
    return zeroed
