"""An op whose one type is that of its blocks, and for which ggml exports a function."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import ClassVar, Literal

import numpy as np

from parity.arrays import Bytes
from parity.formats import F32, FORMATS, Coded, Format, Plain
from parity.ops.base import Case, CSignature, Diagnostics, Experiments, Graph, InLlama, Op
from parity.ops.blocks.lab import BlockLab

WEIGHT_FORMATS = tuple(fmt for fmt in FORMATS.values() if fmt.dot_type)
PACKED_FORMATS = tuple(fmt for fmt in WEIGHT_FORMATS if fmt is not F32)
HALF_NAMES = {"F16": "fp16", "BF16": "bf16"}  # in the names of ggml's conversions
EVERY_HALF = np.arange(1 << 16).astype(np.uint16)
SUM_OVERFLOW = "32 activations of 2,048 overflow Q8_1's half-precision sum; llama.cpp gives Inf too"


class BlockOp(Op):
    def digest(self, case: Case) -> str:
        """A hash of the case's operands, as dump format 1 has it for these ops: by place, and not by role."""
        digest = hashlib.sha256()
        for array in map(case.operands.get, ("x", "w", "bias", "importance", "x_float")):
            digest.update(b"-" if array is None else repr(array.shape).encode() + array.tobytes())
        return digest.hexdigest()[:32]


class BlockOpSignature(CSignature, of=BlockOp):
    format_key = "type"
    without_out: ClassVar[Literal["returns"] | None] = None


class BlockOpInLlama(InLlama, of=BlockOp):
    def ggml_graph(self, case: Case) -> Graph | None:
        return None


class BlockOpDiagnostics(Diagnostics, of=BlockOp):
    lab = BlockLab
    read_backs: ClassVar[Experiments] = {}  # its experiments read back each weight
    overrun_experiments: ClassVar[Experiments] = {}


def short_lengths(fmt: Format) -> dict[str, int]:
    counts = (1, 3, 9) if fmt.block_size > 1 else (1, 7, 101)
    return {f"blocks-{count}": count * fmt.block_size for count in counts}


def extreme_weights(fmt: Coded, blocks: int) -> Bytes:
    """Eight rows: the lowest and highest level, under the lowest and highest group scale, with and without mins."""
    ends = product(*([np.argmax(levels), np.argmin(levels)] for levels in (fmt.levels, fmt.scale_levels)), (0, 255))
    codes, scales, mins = np.array(list(ends)).T[..., None, None]
    every_code = np.broadcast_to(codes, (8, blocks, fmt.block_size))
    return fmt.pack(every_code, dmin=-3.0 * (mins[:, 0] > 0), scale_codes=scales, mins=mins)


def other_block_sizes(op: Op) -> Iterator[Op]:
    """Types with blocks of the same size are left to the experiments on how a block is read."""
    for fmt in op.formats:
        if isinstance(fmt, Coded | Plain) and fmt.block_bytes != op.format.block_bytes:
            yield replace(op, format=fmt)
