"""What every GGUF type has: a size, named fields and values."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from parity.arrays import Array, Bytes, Doubles, Floats

Field = tuple[str, str] | tuple[str, str, int]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Format(ABC):
    name: str
    id: int
    block_size: int
    fields: tuple[Field, ...]
    dot_type: str | None = None  # the activation type that the pinned llama.cpp multiplies it with

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(list(self.fields))

    @property
    def block_bytes(self) -> int:
        return self.dtype.itemsize

    def row_bytes(self, k: int) -> int:
        return k // self.block_size * self.block_bytes

    def row_length(self, data: Bytes) -> int:
        return int(data.shape[-1]) // self.block_bytes * self.block_size

    def blocks(self, data: Bytes) -> Array:
        """[rows, row bytes] as records [rows, blocks]. A view, if `data` is contiguous."""
        return np.ascontiguousarray(data).view(self.dtype)

    def has_field(self, field: str) -> bool:
        return any(name == field for name, *_ in self.fields)

    @abstractmethod
    def dequantize(self, data: Bytes) -> Floats:
        """[rows, row bytes] -> [rows, k], rounded as llama.cpp rounds."""

    def exact_values(self, data: Bytes) -> Doubles:
        return self.dequantize(data).astype(np.float64)

    def values_and_magnitudes(self, data: Bytes) -> tuple[Doubles, Doubles]:
        """The exact weights, and for each the largest term that a sound kernel may form from it."""
        values = self.exact_values(data)
        return values, np.abs(values)


def offset_of(fmt: Format, field: str) -> int:
    """The byte of a block at which a field starts."""
    assert fmt.dtype.fields is not None
    return int(fmt.dtype.fields[field][1])


def field_at(fmt: Format, offset: int) -> str:
    """Names the field that holds one byte of a block, such as `d` or `qs[3]`."""
    name = next(name for name, *_ in reversed(fmt.fields) if offset_of(fmt, name) <= offset)
    field = fmt.dtype[name]
    return f"{name}[{(offset - offset_of(fmt, name)) // field.base.itemsize}]" if field.shape else name


def magnitudes(fmt: Format, data: Bytes) -> Doubles:
    """For each weight, the largest term that a sound kernel may form from it. The bound sums these."""
    return fmt.values_and_magnitudes(data)[1]
