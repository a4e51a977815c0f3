"""out[token, row] = w[row] . x[token] + bias[row]"""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from parity.arrays import Array, Bytes, as_bytes
from parity.formats import (
    BF16,
    F16,
    F32,
    FORMATS,
    Activation,
    Format,
    Plain,
    Rounding,
    activations_of,
    encode_activations,
)
from parity.inputs.gguf_reader import Tensor
from parity.inputs.noise import Noise, unit_length
from parity.inputs.real import real_activations
from parity.ops.add import Add
from parity.ops.base import (
    BATCHED_PATHS,
    Arithmetic,
    Case,
    CaseMaker,
    CSignature,
    Diagnosis,
    Inconclusive,
    KnownFaults,
    Number,
    Reference,
    Rewrite,
    Sizes,
)
from parity.ops.base.floats import start_middle_and_tail
from parity.ops.base.ggml import PRECISION_HINTS, Ggml, GgmlFunction, Graph, TracedNode
from parity.ops.base.in_llama import Restatement
from parity.ops.base.op import Op
from parity.ops.base.roles import Operand
from parity.ops.blocks import lengths, scales
from parity.ops.blocks.experiments import BLOCK_SIZE, DECODING, TABLES, TAILS, constant_factor_of_random
from parity.ops.blocks.op import (
    WEIGHT_FORMATS,
    BlockOp,
    BlockOpDiagnostics,
    BlockOpInLlama,
    BlockOpSignature,
    other_block_sizes,
)
from parity.ops.blocks.weights import every_code, pool_weights
from parity.ops.matmul import batches, integers, quantizing
from parity.ops.matmul.arithmetic import MatmulArithmetic
from parity.ops.matmul.cases import matmul_case, matmul_cases
from parity.ops.matmul.lab import MatmulLab
from parity.ops.matmul.lost_inputs import lost_inputs
from parity.ops.matmul.order_causes import diagnose_order
from parity.ops.matmul.orders.builds import TWO_ROW_TYPES, is_miscompiled, matmul_order, repack_rows
from parity.ops.matmul.orders.order import Order
from parity.ops.matmul.orders.portable import portable_order
from parity.ops.matmul.orders.unquantized import unquantized_order
from parity.ops.quantize import Quantize, quantizer_rounding, zero_outside

GGML_DOT_ARGUMENTS = "k, out, 0, w, 0, x, 0, 1"
TWO_ROW_ARGUMENTS = "k, out, out_stride, w, w_stride, x, x_stride, 2"
MASSIVE_ACTIVATION = 1e5  # an activation of the size that models trained in BF16 reach
# Tokens and rows: each small batch, and row counts around each tile width.
SHAPES = (
    *((1, 1), (2, 3), (3, 7), (4, 9), (5, 15), (6, 17), (7, 2), (8, 23), (9, 25), (1, 31)),
    *((2, 33), (3, 47), (1, 49), (4, 63), (5, 65), (15, 5), (16, 16), (17, 4), (32, 6)),
)


@dataclass(frozen=True)
class InOrder:
    order: Order
    rounding: Rounding | None = None  # set where the build's own quantizer decides the activations

    def __call__(self, case: Case) -> Array:
        fmt = case.op.format
        x = encode_activations(activations_of(fmt), case["x_float"], self.rounding) if self.rounding else case.x
        output = self.order(fmt, case["w"], x)
        return output + case["bias"] if "bias" in case else output


class Matmul(BlockOp):
    name = "matmul"
    axes = ("tokens", "rows")
    operands = (
        Operand("w", ("rows", "k"), None),
        Operand("x", ("tokens", "k")),  # in the type that llama.cpp multiplies these weights with
        Operand("bias", ("rows",), optional=True, neutral=0, null=True),
        Operand("x_float", ("tokens", "k"), optional=True, passed=False),  # what x was quantized from
    )
    out = Operand("out", axes)
    formats = WEIGHT_FORMATS

    @property
    def activations(self) -> Format:
        return activations_of(self.format)

    def format_of(self, operand: Operand, x_format: Format | None = None) -> Format:
        return x_format or self.activations if operand.role == "x" else super().format_of(operand)

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        return MatmulArithmetic(case, x_format)


class MatmulSignature(BlockOpSignature, of=Matmul):
    op: Matmul
    along_k = "summed"
    format_key = "w"
    x_formats = tuple(fmt for fmt in FORMATS.values() if isinstance(fmt, Activation) or fmt in (F32, F16, BF16))
    without_out = "returns"
    packs = "w"

    def refusal(self, case: Case, x_format: Format | None) -> str | None:
        if x_format in (None, self.op.activations):
            return "takes activations that are already quantized" if case.floats_only else None
        if "x_float" not in case or (x_format and case.k % x_format.block_size):
            return f"takes {x_format}, whose blocks do not fill a row of {case.k}"
        return None

    def passed(self, case: Case, x_format: Format | None) -> Mapping[str, Array]:
        if x_format is None or x_format is self.op.activations:
            return case.operands
        return {**case.operands, "x": encode_activations(x_format, case["x_float"])}

    def preparation(self, case: Case, x_format: Format | None = None) -> Case | None:
        target = x_format or self.op.activations
        return None if target is F32 else Quantize(target).case(case.name, x=case["x_float"])


class MatmulCases(CaseMaker, of=Matmul):
    op: Matmul
    largest: ClassVar = {"tokens": 2048, "rows": 262_144, "k": 65_536}
    pool_lines: ClassVar = {"tokens": 5, "rows": 7}
    # Projections of Llama 3 8B, and then of 70B.
    model_shapes = (
        *((1, 4096, 4096), (5, 4096, 4096), (33, 1024, 4096), (1, 14336, 4096), (1, 4096, 14336), (130, 261, 4352)),
        *((1, 8192, 8192), (1, 28672, 8192), (1, 8192, 28672)),
    )
    device_shapes = ((1, 64, 1024), (4, 64, 512), (12, 64, 512), (130, 144, 256))
    cost = 1

    def cases(self, noise: Noise) -> Iterator[Case]:
        return matmul_cases(self.op)

    def random(self, noise: Noise, sizes: Mapping[str, int]) -> Case:
        w = noise.weights(self.op.format, sizes["rows"], sizes["k"])
        return matmul_case(self.op, "random", w, noise.activations(self.op.activations, sizes["tokens"], sizes["k"]))

    def pool(self, noise: Noise, sizes: Sizes, optional: Collection[str], given: Mapping[str, Number]) -> Case:
        k = sizes["k"]
        w, unit = pool_weights(self.op.format, noise, k), self.op.activations.block_size
        x = noise.activations(self.op.activations, self.pool_lines["tokens"], k, spread=0)
        for token, place in enumerate(start_middle_and_tail(noise, k, unit)):
            x[token, place.start : place.start + unit] *= 16
            x[token + 1, place] = 0
        if self.op.format is BF16:
            x[0, k // 2] = MASSIVE_ACTIVATION
        # The last token has the signs of the last row. No terms cancel there, so a lost block shows at any K.
        x[-1] = np.abs(x[-1]) * np.where(self.op.format.dequantize(w[-1:])[0] < 0, -1, 1)
        return matmul_case(self.op, "", w, x).having(bias=noise.floats(len(w)) * 64 if optional else None)

    def sweeps(self, noise: Noise) -> Iterator[Case]:
        w = every_code(self.op.format, noise)
        yield matmul_case(
            self.op, "", w, noise.activations(self.op.activations, 3, self.op.format.row_length(w), spread=0)
        )

    def takes_tensor(self, tensor: Tensor) -> bool:
        is_norm_or_bias = len(tensor.shape) <= 1 and isinstance(tensor.format, Plain)
        return tensor.format is self.op.format and not is_norm_or_bias

    def tensor_case(self, name: str, rows: Bytes, tokens: int) -> Case:
        return matmul_case(self.op, name, rows, real_activations(tokens, self.op.format.row_length(rows)))

    def probes(self, case: Case) -> Iterator[dict[str, slice] | Case]:
        for tokens, rows in SHAPES:
            if tokens <= case.tokens and rows <= case.rows:
                # The last ones, so that each also changes its place in the batch.
                yield {"tokens": slice(case.tokens - tokens, None), "rows": slice(case.rows - rows, None)}
        # Other values at the same addresses, one call after another, show a cache that is keyed by a pointer.
        yield from (dict.fromkeys(self.op.axes, line) for line in (slice(1), slice(1, 2)))
        if self.op.format is F16 and "bias" not in case:
            # Among ordinary weights, subnormal ones are too small for a flush to show.
            part = case.take(rows=slice(4), tokens=slice(2), k=slice(32))
            yield part.having(w=as_bytes(part["w"].view("<u2") & 0x83FF))

    def k_step(self, case: Case, x_format: Format | None) -> int:
        unit = unit_length(self.op.format)
        return math.lcm(1 if case.k % unit else unit, (x_format or self.op.activations).block_size)

    def with_only(self, case: Case, kept: range) -> Case:
        fmt, blocks = self.op.activations, self.op.activations.blocks(case.x)
        if isinstance(fmt, Activation):
            codes = zero_outside(blocks["qs"].reshape(case.tokens, -1), kept)
            x = fmt.from_codes(codes.reshape(blocks["qs"].shape), blocks["d"])
        else:
            x = as_bytes(zero_outside(blocks, kept))
        return case.having(x=x, x_float=zero_outside(case["x_float"], kept) if "x_float" in case else None)


class MatmulInLlama(BlockOpInLlama, of=Matmul):
    op: Matmul
    paths = ("vec_dot", "batch", "repack", "two_rows", "generic")
    nodes = ("MUL_MAT",)
    family = "Matmul"
    rate_unit = "GOPS"

    def restatement(self, reference: Reference, case: Case) -> Restatement | None:
        if is_miscompiled(reference.build, self.op.format, case.k):
            return None
        if order := matmul_order(*reference, self.op.format) or portable_order(*reference, self.op.format):
            return InOrder(
                order, quantizer_rounding(reference.build, self.op.activations) if case.floats_only else None
            )
        order = unquantized_order(reference.build, reference.path, self.op.format, case.k)
        return InOrder(order) if order else None

    def runs_on(self, reference: Reference, case: Case) -> bool:
        if reference.path in BATCHED_PATHS and "x_float" not in case:
            return False
        return reference.path != "repack" or case.rows % repack_rows(reference.build, self.op.format) == 0

    def ggml_functions(self, path: str) -> Iterator[GgmlFunction]:
        if path in BATCHED_PATHS:
            return
        dot = f"ggml_vec_dot_{self.op.format}_{self.op.activations}"
        if path == "two_rows":
            if self.op.format.name in TWO_ROW_TYPES:
                tile = tuple((axis, 2) for axis in self.op.axes)
                yield GgmlFunction(
                    dot, TWO_ROW_ARGUMENTS, self.op.activations, tile=tile, needs="ggml_cpu_has_matmul_int8"
                )
            return
        suffix = "_generic" if path == "generic" else ""
        yield GgmlFunction(dot + suffix, GGML_DOT_ARGUMENTS, self.op.activations)
        if self.op.format in CSignature.of(self.op).x_formats:  # versions before the pin multiply F16 by F16
            yield GgmlFunction(f"ggml_vec_dot_{self.op.format}{suffix}", GGML_DOT_ARGUMENTS, self.op.format)

    def ggml_graph(self, case: Case) -> Graph:
        return Graph("ggml_mul_mat", "w", "x_float")

    def through(self, ggml: Ggml, path: str, case: Case) -> Array | None:
        unbiased = case.having(bias=None)
        if path in BATCHED_PATHS:
            output = ggml.compute(path, unbiased) if "x_float" in case else None
        elif case.floats_only and (floats := CSignature.of(self.op).preparation(case)):
            output = ggml.call(path, replace(unbiased.having(x=ggml.call("vec_dot", floats)), floats_only=False))
        else:
            output = ggml.call(path, unbiased)
        if output is None or "bias" not in case:
            return output
        return ggml.compute("vec_dot", Add().case(case.name, x=output, y=np.tile(case["bias"], (case.tokens, 1))))

    def of_node(self, node: TracedNode) -> list[Case]:
        """One case for each matrix of weights, with all the heads that share it as its tokens. `x` is still floats."""
        op, w, x = Matmul(node.format(0) or F32), node.blocks(0), node.numbers(1)
        node.refuse(node.int_param(1), "as a Hadamard transform")
        node.ignore(params=PRECISION_HINTS)
        node.refuse(op.format not in self.op.formats, f"on {op.format}")
        x = x.reshape(len(x), w.shape[1], -1, x.shape[-1])
        return [
            op.case("", w=w[i * len(w) // len(x), j], x=as_bytes(x[i, j]), x_float=x[i, j])
            for i, j in np.ndindex(x.shape[:2])
        ]


class MatmulFaults(KnownFaults, of=Matmul):
    def faults(self, case: Case) -> Iterator[Rewrite]:
        return lost_inputs(case.k)


class MatmulDiagnostics(BlockOpDiagnostics, of=Matmul):
    lab = MatmulLab
    overrun_experiments = BLOCK_SIZE
    experiments: ClassVar = {
        **TABLES,
        "the bias": batches.bias,
        "the size of the batch": batches.shape,
        **TAILS,
        **BLOCK_SIZE,
        "a sum that does not start at 0": integers.starting_value,
        "a fault between blocks": partial(lengths.several_blocks, miscounts=batches.block_counts),
        "its own quantizer": quantizing.wrong_quantizer,
        "a constant factor": constant_factor_of_random,
        "the precision of its sums": integers.narrow_sums,
        **DECODING,
        "signs": integers.single_products,
        "saturation and overflow": integers.integer_sums,
        "subnormal and huge scales": scales.extreme_scales,
    }

    def explain_sound(self, lab: MatmulLab) -> Diagnosis | None:
        if lab.finding.cause == "batch-dependent":
            return batches.batch_dependence(lab)
        return None if lab.finding.cause else diagnose_order(lab)

    def amend(self, lab: MatmulLab, found: Diagnosis) -> Diagnosis:
        for addition in (quantizing.with_methods, quantizing.with_error):
            with suppress(Inconclusive):
                found = addition(lab, found)
        return found

    def other_types(self, x_format: Format | None) -> Iterator[tuple[str, Op, Format | None]]:
        yield from (
            (f'x = "{other}"', self.op, other) for other in CSignature.of(self.op).x_formats if other is not x_format
        )
        for op in other_block_sizes(self.op):
            yield f'w = "{op.format}"', op, x_format
            if isinstance(x_format, Activation) and x_format is not (usual := activations_of(op.format)):
                yield f'w = "{op.format}" and x = "{usual}"', op, usual
