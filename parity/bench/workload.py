"""The data that is timed, and what its output must be.

Every row is a copy of one of a few, so that all outputs of a large matrix can be verified from a small one.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from parity.arrays import Array
from parity.errors import ParityError
from parity.formats import Activation, Format
from parity.formats.activations import encode_activations
from parity.inputs.case import Case, Op
from parity.inputs.noise import Noise, matmul_case
from parity.inputs.real import real_weights
from parity.judge.bound import Bounds
from parity.native.manifest import Kernel
from parity.reference.names import Reference
from parity.reference.restated import follow, recipe_for

DISTINCT_ROWS = 13
MOST_ELEMENTS = 1 << 28  # in the weights, the activations or the output
COMPARED_AT_ONCE = 1 << 22


class Shape(NamedTuple):
    rows: int
    k: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.k}"


def parse_shape(text: str) -> Shape:
    found = re.fullmatch(r"\s*([1-9][0-9]{0,9})\s*x\s*([1-9][0-9]{0,9})\s*", text)
    if not found:
        raise ParityError(f"{text!r} is no shape. Write ROWSxK, like 8960x1536.")
    return Shape(int(found[1]), int(found[2]))


def check_size(shape: Shape, tokens: int) -> None:
    if max(shape.rows * shape.k, tokens * shape.k, tokens * shape.rows) > MOST_ELEMENTS:
        raise ParityError(f"{shape} at {tokens} tokens needs a matrix of over 2^28 elements. Choose a smaller one.")


@dataclass(frozen=True)
class Workload:
    op: Op
    shape: Shape
    tokens: int = 1

    @property
    def work(self) -> int:
        """Operations for a matmul, where a multiply-add is two; otherwise weights."""
        return self.shape.rows * self.shape.k * (2 * self.tokens if self.op.section == "matmul" else 1)

    @cached_property
    def picks(self) -> Array:
        """For each row, the distinct row that it copies."""
        return Noise("bench rows").integers(0, DISTINCT_ROWS - 1, self.shape.rows)

    @cached_property
    def distinct(self) -> Case:
        fmt, k, noise = self.op.format, self.shape.k, Noise(f"bench {self.op}")
        if self.op.section == "quantize":
            return Case(self.op, "bench", noise.activations(fmt, DISTINCT_ROWS, k), fixed=False)
        if fmt.dot_type:
            blocks = real_weights(fmt).reshape(-1, fmt.block_bytes)
            w = blocks[noise.integers(0, len(blocks) - 1, DISTINCT_ROWS, k // fmt.block_size)].reshape(
                DISTINCT_ROWS, -1
            )
        else:
            w = noise.weights(fmt, DISTINCT_ROWS, k)
        if self.op.section == "dequantize":
            return Case(self.op, "bench", w, fixed=False)
        return matmul_case(self.op, "bench", w, noise.activations(self.op.activations, self.tokens, k))

    @cached_property
    def case(self) -> Case:
        small = self.distinct
        return replace(small, x=small.x[self.picks]) if small.w is None else replace(small, w=small.w[self.picks])

    def verify(self, output: Array, x_format: Format | None = None, references: Sequence[Reference] = ()) -> str:
        """`exact`, `wrong`, or `bounded` for a matmul that is within the bound but equals none of `references`.
        `x_format` is the type in which the kernel took the activations."""
        small = self.distinct
        if small.w is None:
            return "exact" if self._is_converted(output) else "wrong"
        for reference in references:
            recipe = recipe_for(reference, small)
            if recipe and output.tobytes() == follow(recipe, small)[:, self.picks].tobytes():
                return "exact"
        formats = dict.fromkeys([self.op.activations, x_format or self.op.activations])
        return "bounded" if any(self._is_bounded(output, fmt) for fmt in formats) else "wrong"

    def _is_bounded(self, output: Array, x_format: Format) -> bool:
        assert self.distinct.x_float is not None
        bound = Bounds(self.distinct).given(x_format, encode_activations(x_format, self.distinct.x_float))
        with np.errstate(all="ignore"):
            return bool((np.abs(output - bound.exact[:, self.picks]) <= bound.allowed[:, self.picks]).all())

    def _is_converted(self, output: Array) -> bool:
        small, fmt = self.distinct, self.op.format
        expected = encode_activations(fmt, small.x) if self.op.section == "quantize" else fmt.dequantize(small.x)
        step = max(1, COMPARED_AT_ONCE // self.shape.k)
        parts = (slice(row, row + step) for row in range(0, len(output), step))
        return all(output[part].tobytes() == expected[self.picks[part]].tobytes() for part in parts)


def why_untimed(kernel: Kernel, shape: Shape) -> str | None:
    op = kernel.op
    if op.section == "quantize" and op.format.block_size > 1 and not isinstance(op.format, Activation):
        return "weights are quantized once, so only activation quantizers are timed"
    block = max(fmt.block_size for fmt in (op.format, *((kernel.x, op.activations) if kernel.x else ())))
    return f"{shape.k} is not a multiple of the block length, {block}" if shape.k % block else None
