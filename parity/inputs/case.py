"""One input to one operation."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from parity.arrays import Array, Bytes, Floats, as_bytes
from parity.formats import FORMATS, Format, Plain, by_name
from parity.inputs.decoder_ops import DECODER_OPS

PART = " (part)"
IQ4_NL_LEAST_PEAK = 1e-15  # below it, llama.cpp packs uninitialized memory as the codes
CANONICAL_NAN = np.uint32(0x7FC00000)


@dataclass(frozen=True)
class Op:
    section: str  # as in a manifest: matmul, dequantize, quantize, or one of DECODER_OPS
    format: Format  # of the weights, or of what is (de)quantized

    def __str__(self) -> str:
        return f"{self.section} {self.format}"

    @property
    def activations(self) -> Format:
        assert self.format.dot_type
        return by_name(self.format.dot_type)


def all_ops() -> list[Op]:
    """Everything that llama.cpp has a function for."""
    weights = [fmt for fmt in FORMATS.values() if fmt.dot_type]
    packed = [fmt for fmt in weights if fmt.name != "F32"]
    return [
        *(Op("matmul", fmt) for fmt in weights),
        *(Op("dequantize", fmt) for fmt in (*packed, FORMATS["Q8_K"])),
        *(Op("quantize", fmt) for fmt in (*packed, FORMATS["Q8_1"], FORMATS["Q8_K"])),
        *(Op(section, FORMATS[name]) for section, op in DECODER_OPS.items() for name in op.types or ["F32"]),
    ]


@dataclass(frozen=True, eq=False)
class Case:
    """
    matmul       w [rows, bytes], x [tokens, bytes]  ->  float32 [tokens, rows]
    dequantize   x [rows, bytes]                     ->  float32 [rows, k]
    quantize     x float32 [rows, k]                 ->  uint8 [rows, bytes]
    """

    op: Op
    name: str
    x: Array
    w: Bytes | None = None
    bias: Floats | None = None
    importance: Floats | None = None  # for the quantizers that cannot work without
    x_float: Floats | None = None  # what x was quantized from, if there is such a thing
    floats_only: bool = False  # llama.cpp's quantizers disagree on x_float, so x is only one of its encodings
    advisory: str | None = None  # why a difference here is a warning and no verdict
    undefined: bool = False  # llama.cpp's result is undefined; a kernel must only not crash
    note: str | None = None
    probed: bool = False  # also run in parts and in other places in memory
    fixed: bool = True  # in the list that dumps record; otherwise from a user's model, or cut from another case
    row_numbers: Array | None = None  # where the rows lie in their tensor

    @property
    def key(self) -> str:
        return f"{self.op}/{'fixed' if self.fixed else 'model'}/{self.name}"

    @property
    def rows(self) -> int:
        return len(self.x if self.w is None else self.w)

    @property
    def tokens(self) -> int:
        return 1 if self.w is None else len(self.x)

    @property
    def k(self) -> int:
        if self.op.section == "quantize":
            return int(self.x.shape[1])
        return self.op.format.row_length(self.x if self.w is None else self.w)

    @property
    def out_shape(self) -> tuple[int, int]:
        if self.op.section == "matmul":
            return self.tokens, self.rows
        return self.rows, self.op.format.row_bytes(self.k) if self.op.section == "quantize" else self.k

    @property
    def out_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8 if self.op.section == "quantize" else np.float32)

    @property
    def libm(self) -> tuple[str, ...]:
        """The functions of the host's libm on which llama.cpp's result may depend."""
        return ()

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for array in (self.x, self.w, self.bias, self.importance, self.x_float):
            digest.update(b"-" if array is None else repr(array.shape).encode())
            digest.update(b"" if array is None else as_bytes(array).data)
        return digest.hexdigest()[:32]

    def canonical(self, output: Array) -> Array:
        """The output with what is not compared made uniform: NaN payloads, and what llama.cpp leaves unset."""
        fmt = self.op.format
        if self.op.section != "quantize":
            nan = np.isnan(output)
            return np.where(nan, CANONICAL_NAN, output.view(np.uint32)).view(np.float32) if nan.any() else output
        blocks = fmt.blocks(output.copy())
        if fmt.has_field("bsums"):
            blocks["bsums"][blocks["d"] == 0] = 0
        elif fmt.name == "IQ4_NL":
            blocks["qs"][np.abs(self.x).reshape(*blocks.shape, -1).max(axis=-1) < IQ4_NL_LEAST_PEAK] = 0
        elif isinstance(fmt, Plain):
            blocks[np.isnan(fmt.dequantize(output))] = fmt.blocks(fmt.encode(np.full(1, np.nan, np.float32)))
        return as_bytes(blocks)

    def cut(self, rows: slice = slice(None), tokens: slice = slice(None), k: slice = slice(None)) -> Self:
        """A part of the case. `k` counts elements, and must keep to whole blocks."""

        def part(array: Array | None, *index: slice) -> Array | None:
            return None if array is None else array[index]

        def span(array: Array) -> slice:
            begin, end, _ = k.indices(self.k)
            return slice(begin * array.shape[1] // self.k, end * array.shape[1] // self.k)

        return replace(
            self,
            name=self.name.removesuffix(PART) + PART,
            x=self.x[rows if self.w is None else tokens, span(self.x)],
            w=None if self.w is None else self.w[rows, span(self.w)],
            bias=part(self.bias, rows),
            importance=part(self.importance, k),
            x_float=part(self.x_float, tokens, k),
            row_numbers=(np.arange(self.rows) if self.row_numbers is None else self.row_numbers)[rows],
            probed=False,
            fixed=False,
        )
