"""Our kernels on NumPy arrays, in the caller's process. The header gives the C types, and the manifest the roles."""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
from cffi import FFI
from gguf import ReaderTensor
from numpy.typing import ArrayLike, DTypeLike

from parity.arrays import Array, Bytes, Floats
from parity.errors import ParityError, nearest
from parity.formats import F16, F32, Format, TypeName, by_name
from parity.locate import KERNELS
from parity.native.compile import kernel_library
from parity.native.targets import ASK_FOR_TILES, isas
from parity.ops import OPS
from parity.ops.base import CSignature, Op
from parity.ops.rope import ROPE_MODES
from parity.subjects.kernel import Kernel
from parity.subjects.manifest import our_manifest
from parity.subjects.signature import Call
from parity.words import listed

Blocks = ArrayLike | ReaderTensor
PREPROCESSOR_LINES = re.compile(r"^#ifdef __cplusplus.*?^#endif|^#[^\n]*", re.MULTILINE | re.DOTALL)
DECLARATION = re.compile(r"^PARITY_FN\(([^,]+), (\w+),\s+([^;]+)\);", re.MULTILINE)
CACHE_LINE = 64


def plain_header() -> str:
    """The header with each function as an ordinary prototype, under its name without the prefix."""
    return DECLARATION.sub(r"\1 \2\3;", (KERNELS / "parity_kernels.h").read_text())


@cache
def _ffi() -> FFI:
    ffi = FFI()
    ffi.cdef(PREPROCESSOR_LINES.sub("", plain_header()) + "long syscall(long, ...);")
    return ffi


def _gate(name: str, value: ArrayLike, dtype: DTypeLike, shape: tuple[int, ...] | None = None, unit: int = 1) -> Array:
    """Every array passes here before C sees it. A strided or misaligned one is copied, but none is converted."""
    array = np.asarray(value)
    if array.dtype != dtype:
        raise ParityError(f"{name} must be {np.dtype(dtype)}, not {array.dtype}.")
    if shape is not None and array.shape != shape:
        raise ParityError(f"{name} must have the shape {shape}, not {array.shape}.")
    if not array.ndim:
        raise ParityError(f"{name} must be an array, not one number.")
    if array.shape[-1] % unit:
        raise ParityError(f"A row of {name} must be whole blocks of {unit}, but its length is {array.shape[-1]}.")
    return np.require(array, requirements=["C_CONTIGUOUS", "ALIGNED"])


def _blocks(name: str, data: Blocks, type: TypeName | None) -> tuple[Bytes, Format]:
    """An array or a GGUF tensor as bytes, with its format. `name` is the argument's, for error messages."""
    if isinstance(data, ReaderTensor):
        if type is not None and by_name(type) is not by_name(data.tensor_type):
            raise ParityError(f"The tensor {data.name!r} is {data.tensor_type.name}, not {by_name(type)}.")
        return _blocks(name, data.data, data.tensor_type)
    array = np.asarray(data)
    floats: Format | None = {"<f4": F32, "<f2": F16}.get(array.dtype.str)
    fmt = floats if type is None else by_name(type)
    if fmt is None:
        raise ParityError(f'{name} is {array.dtype}, so say what it holds, as in type="Q4_0".')
    if fmt is floats:
        return _gate(name, array, array.dtype).view(np.uint8), fmt
    return _gate(f"{name} ({fmt})", array, np.uint8, unit=fmt.block_bytes), fmt


def _matrix(name: str, data: Blocks, type: TypeName | None) -> tuple[Bytes, Format]:
    array, fmt = _blocks(name, data, type)
    if array.ndim != 2:
        raise ParityError(f"{name} must have two axes, rows and bytes, not the shape {array.shape}.")
    return array, fmt


def _workspace(size: int) -> Bytes:
    memory = np.empty(size + CACHE_LINE, np.uint8)
    return memory[-memory.__array_interface__["data"][0] % CACHE_LINE :][:size]


@dataclass(frozen=True, eq=False)
class Packed:
    """Weights in the layout of one build. `Kernels.pack` makes them."""

    isa: str
    type: str
    rows: int
    k: int
    data: Bytes = field(repr=False)


class Kernels:
    """Each method returns a new array with llama.cpp's `x64` bits. Rows lie along the last axis."""

    def __init__(self, isa: str) -> None:
        self.isa, self.path = isa, kernel_library(isa)
        self._library: Any = _ffi().dlopen(str(self.path))
        self.name = os.fsdecode(_ffi().string(self._call(Call("gemm_batch_int8_impl_name", ()))))
        self._kernels = {
            (f"{kernel.op.name} packed" if kernel.pack else kernel.op.name, kernel.op.format.name): kernel
            for kernel in reversed(our_manifest().kernels)  # of several, the first
            if not kernel.name.endswith("_ref")
        }

    def __repr__(self) -> str:
        return f"<parity kernels: {self.name}>"

    def _kernel(self, section: str, fmt: Format = F32) -> Kernel:
        if (section, fmt.name) not in self._kernels:
            types = ", ".join(name for other, name in reversed(self._kernels) if other == section)
            raise ParityError(f"There is no {section} kernel for {fmt}, only for {types}.")
        return self._kernels[section, fmt.name]

    def _call(self, call: Call | None, **values: Any) -> Any:
        assert call
        ffi, function = _ffi(), getattr(self._library, call.symbol)
        arguments = [
            ffi.cast(c_type, 0 if value is None else ffi.from_buffer(value)) if c_type.kind == "pointer" else value
            for parameter, c_type in zip(call.parameters, ffi.typeof(function).args, strict=True)
            for value in [values[str(parameter.value)]]
        ]
        try:
            return function(*arguments)
        except OverflowError as error:
            raise ParityError(f"A size is too large for {call.symbol}: {error}.") from None

    def quantize(self, x: ArrayLike, type: TypeName) -> Bytes:
        """float32 [..., k] -> uint8 [..., bytes]"""
        fmt = by_name(type)
        kernel, x = self._kernel("quantize", fmt), _gate("x", x, np.float32, unit=fmt.block_size)
        out = np.empty((*x.shape[:-1], fmt.row_bytes(x.shape[-1])), np.uint8)
        self._call(kernel.call, x=x, out=out, k=x.size)
        return out

    def dequantize(self, data: Blocks, type: TypeName | None = None) -> Floats:
        """uint8 [..., bytes] -> float32 [..., k]"""
        data, fmt = _blocks("data", data, type)
        if fmt is F32:
            return data.view(np.float32).copy()
        out = np.empty((*data.shape[:-1], fmt.row_length(data)), np.float32)
        self._call(self._kernel("dequantize", fmt).call, x=data, out=out, k=out.size)
        return out

    def pack(self, w: Blocks, type: TypeName | None = None) -> Packed:
        """Rearranges quantized weights once, so that each `matmul` with them is faster."""
        w, fmt = _matrix("w", w, type)
        kernel, sizes = self._kernel("matmul packed", fmt), {"rows": len(w), "k": fmt.row_length(w)}
        packed = _workspace(self._call(kernel.packed_size, **sizes))
        self._call(kernel.pack, w=w, packed=packed, **sizes)
        return Packed(self.isa, fmt.name, len(w), sizes["k"], packed)

    def matmul(
        self, w: Blocks | Packed, x: ArrayLike, type: TypeName | None = None, *, bias: ArrayLike | None = None
    ) -> Floats:
        """x @ w.T + bias. x is float32 [..., k], or uint8 [..., bytes] in the activation type that goes with w."""
        if isinstance(w, Packed):
            if w.isa != self.isa or (type is not None and by_name(type).name != w.type):
                raise ParityError(f"w holds {w.type} weights, packed for the {w.isa} build. Pack it again.")
            kernel, rows, k = self._kernel("matmul packed", by_name(w.type)), w.rows, w.k
            w = _gate("w", w.data, np.uint8, (self._call(kernel.packed_size, rows=rows, k=k),))
        else:
            w, fmt = _matrix("w", w, type)
            kernel, rows, k = self._kernel("matmul", fmt), len(w), fmt.row_length(w)
        assert kernel.x
        x = np.asarray(x)
        is_floats = x.dtype != np.uint8
        x = _gate("x", x, np.float32 if is_floats else np.uint8)
        length, units = (k, "floats") if is_floats else (kernel.x.row_bytes(k), f"bytes of {kernel.x}")
        if x.shape[-1] != length:
            raise ParityError(f"w has rows of {k} weights, so a row of x must be {length} {units}, not {x.shape[-1]}.")
        x = self.quantize(x, kernel.x.name) if is_floats and kernel.x is not F32 else x
        bias = None if bias is None else _gate("bias", bias, np.float32, (rows,))
        out = np.empty((*x.shape[:-1], rows), np.float32)
        sizes = {"tokens": math.prod(x.shape[:-1]), "rows": rows, "k": k, "row_begin": 0, "row_end": rows}
        sizes |= {"x_stride": kernel.x.row_bytes(k), "w_stride": kernel.op.format.row_bytes(k)}
        scratch = _workspace(self._call(kernel.scratch, **sizes)) if kernel.scratch else None
        self._call(kernel.call, w=w, x=x, bias=bias, out=out, scratch=scratch, **sizes)
        return out

    def get_rows(self, table: Blocks, indices: ArrayLike, type: TypeName | None = None) -> Floats:
        """table[indices], dequantized."""
        table, fmt = _matrix("table", table, type)
        chosen = np.asarray(indices)
        if chosen.size and (chosen.dtype.kind not in "iu" or chosen.min() < 0 or chosen.max() >= len(table)):
            raise ParityError(f"indices must be integers from 0 to {len(table) - 1}.")
        return self.dequantize(table[chosen.astype(np.intp)], fmt.name)

    def __getattr__(self, name: str) -> Callable[..., Floats]:
        """An op that maps float rows, such as `silu` or `rms_norm`: its operands in order, then its settings."""
        if name not in OPS or CSignature.of(OPS[name]).format_key:
            raise AttributeError(f"Kernels has no {name!r}")
        return partial(self._map_rows, OPS[name]())

    def _map_rows(self, op: Op, *operands: Any, **keywords: Any) -> Floats:
        given = dict(zip((operand.role for operand in op.operands), operands, strict=False)) | keywords
        known = {*op.settings, *(operand.role for operand in op.operands)}
        if len(operands) > len(op.operands) or not known >= given.keys():
            raise TypeError(f"{op.name} takes {listed(sorted(known))}")
        x, arrays = _gate("x", given.get("x", ()), np.float32), {}
        for operand in op.operands:
            if given.get(operand.role) is not None or not operand.optional:
                shape = x.shape if "rows" in operand.axes else x.shape[-1:]
                arrays[operand.role] = _gate(operand.role, given.get(operand.role, ()), np.float32, shape)
        call, out = self._kernel(op.name).call, np.empty_like(x)
        values = dict.fromkeys(known) | op.resolve(given, x.shape[-1]) | {"k": x.shape[-1]}
        values["rows"] = math.prod(x.shape[:-1])
        # Never as one long row: llama.cpp takes another exp for the last few elements of each.
        for row in [()] if "rows" in call.roles else np.ndindex(x.shape[:-1]):
            parts = {role: array[row] if array.shape == x.shape else array for role, array in arrays.items()}
            self._call(call, **(values | parts), out=out[row])
        return out

    def rope(
        self,
        x: ArrayLike,
        positions: ArrayLike,
        factors: ArrayLike | None = None,
        *,
        dims: int | None = None,
        mode: str | int = "normal",
        freq_base: float = 10000.0,
        freq_scale: float = 1.0,
        attn_factor: float = 1.0,
    ) -> Floats:
        """Rotates the first `dims` elements of each head of x [tokens, heads, k]. `positions` is int32 [tokens]."""
        x = _gate("x", x, np.float32)
        if x.ndim != 3:
            raise ParityError(f"x must have three axes, tokens, heads and k, not the shape {x.shape}.")
        tokens, heads, k = x.shape
        dims, number = k if dims is None else dims, ROPE_MODES.get(str(mode).lower(), mode)
        if dims % 2 or not 0 <= dims <= k:
            raise ParityError(f"dims must be even and from 0 to {k}, not {dims}.")
        if number not in ROPE_MODES.values():
            raise ParityError(f"There is no mode {mode!r}. {nearest(str(mode), ROPE_MODES)}")
        positions, out = _gate("positions", positions, np.int32, (tokens,)), np.empty_like(x)
        factors = None if factors is None else _gate("factors", factors, np.float32, (dims // 2,))
        sizes = {"tokens": tokens, "heads": heads, "k": k, "dims": dims, "mode": number}
        scales = {"freq_base": freq_base, "freq_scale": freq_scale, "attn_factor": attn_factor}
        self._call(self._kernel("rope").call, x=x, positions=positions, factors=factors, out=out, **sizes, **scales)
        return out


def _tiles_granted() -> bool:
    libc: Any = _ffi().dlopen(None)
    number, *arguments = ASK_FOR_TILES
    return not libc.syscall(number, *(_ffi().cast("long", argument) for argument in arguments))


@cache
def load_kernels(isa: str | None = None) -> Kernels:
    """The best build that this CPU runs natively, or the one named. It is compiled on first use."""
    usable = [name for name, isa in isas().items() if isa.is_native and (not isa.needs_tiles or _tiles_granted())]
    if isa is not None and isa not in isas():
        raise ParityError(f"There is no build {isa!r}. {nearest(isa, usable)}")
    if isa is not None and isa not in usable:
        raise ParityError(f"This machine cannot run the {isa} build natively. Choose from: {', '.join(usable)}.")
    return Kernels(isa or usable[-1])
