"""The header of a GGUF file, with bounds checks, and with values that are decoded on demand.

`gguf.GGUFReader` does not serve: it builds NumPy arrays for every token of a vocabulary, trusts every count, and
rejects a whole file for one unknown tensor type.
"""

import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFReader, GGUFValueType, Keys

MAX_ENTRIES = 2**20  # of metadata keys, and of tensors
MAX_LIST_ITEMS = 2**23  # strings and inner arrays in the whole file: each takes a step to pass
MAX_NAME_BYTES = 2**16 - 1
MAX_NESTING = 8
MAX_DIMENSIONS = 8  # ggml has 4, but converters of video models write 5

START = struct.Struct("<8xQQ")  # after the magic and the version: tensors, metadata keys
WORD = struct.Struct("<I")
TENSOR_TAIL = struct.Struct("<IQ")  # type, offset
LENGTH = struct.Struct("<Q")
ARRAY_HEAD = struct.Struct("<IQ")  # item type, item count
SCALARS: dict[int, np.dtype[Any]] = {
    kind: np.dtype(scalar).newbyteorder("<") for kind, scalar in GGUFReader.gguf_scalar_to_np.items()
}
LEAST_BYTES = {kind: dtype.itemsize for kind, dtype in SCALARS.items()} | {
    GGUFValueType.STRING: LENGTH.size,
    GGUFValueType.ARRAY: ARRAY_HEAD.size,
}
LEAST_KEY_BYTES = 13  # name length, type, a one-byte value
LEAST_TENSOR_BYTES = 24  # name length, dimension count, type, offset


class TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # NumPy order
    type_id: int
    offset: int  # from the start of the data section


class Value(NamedTuple):
    kind: int
    raw: memoryview


class Header:
    """Parses a little-endian file of version 2 or 3. Raises ValueError for a malformed one."""

    def __init__(self, path: Path) -> None:
        self.data = np.asarray(np.memmap(path, np.uint8, "r"))
        self._reading, self._offset, self._list_items = "the header", 0, 0
        tensors, keys = self._next(START)
        self.values = {name: self._value() for name in self._names(keys, LEAST_KEY_BYTES, "metadata key")}
        self.entries = [self._entry(name) for name in self._names(tensors, LEAST_TENSOR_BYTES, "tensor")]
        self.alignment = self._alignment()
        self.data_offset = self.padded(self._offset)

    def padded(self, size: int) -> int:
        return size + -size % self.alignment

    def _require(self, end: int, what: str = "") -> None:
        if end > self.data.size:
            raise ValueError(
                f"truncated or damaged: {self._reading}{what} needs at least "
                f"{end - self.data.size:,} bytes more than the file's {self.data.size:,}"
            )

    def _limit(self, count: int, most: int, unit: str) -> None:
        if count > most:
            raise ValueError(f"{self._reading} has {count:,} {unit}, and the limit is {most:,}")

    def _take(self, size: int) -> memoryview:
        start, self._offset = self._offset, self._offset + size
        self._require(self._offset)
        return self.data.data[start : self._offset]

    def _next(self, layout: struct.Struct) -> tuple[int, ...]:
        return layout.unpack(self._take(layout.size))

    def _names(self, count: int, least_bytes: int, kind: str) -> Iterator[str]:
        """The name that opens each entry, which later errors quote. The caller reads the rest of the entry."""
        self._reading, seen = "the header", set()
        self._require(self._offset + count * least_bytes, f", with {count:,} {kind}s,")
        self._limit(count, MAX_ENTRIES, f"{kind}s")
        for index in range(count):
            self._reading = f"the name of {kind} {index}"
            raw = self._take(*self._next(LENGTH))
            self._limit(len(raw), MAX_NAME_BYTES, "bytes")
            try:
                name = str(raw, "utf-8")
            except UnicodeDecodeError:
                raise ValueError(f"{self._reading} is not UTF-8") from None
            self._reading = f"{kind} {name[:200]!r}"
            if name in seen:
                raise ValueError(f"{self._reading} appears twice")
            seen.add(name)
            yield name

    def _value(self) -> Value:
        (kind,) = self._next(WORD)
        return Value(kind, self._take(self._skip(self._offset, kind, 1, depth=0) - self._offset))

    def _entry(self, name: str) -> TensorEntry:
        (dimensions,) = self._next(WORD)
        self._limit(dimensions, MAX_DIMENSIONS, "dimensions")
        shape = self._next(struct.Struct(f"<{dimensions}Q"))[::-1]
        return TensorEntry(name, shape, *self._next(TENSOR_TAIL))

    def _alignment(self) -> int:
        if (value := self.values.get(Keys.General.ALIGNMENT)) is None:
            return GGUF_DEFAULT_ALIGNMENT
        if value.kind != GGUFValueType.UINT32 or (alignment := int.from_bytes(value.raw, "little")).bit_count() != 1:
            raise ValueError(f"{Keys.General.ALIGNMENT}: must be a non-zero power of two, as a uint32")
        return alignment

    def _skip(self, offset: int, kind: int, count: int, depth: int) -> int:
        """Check `count` values of one type without decoding them, and return where they end."""
        if kind not in LEAST_BYTES:
            raise ValueError(f"{self._reading} has the unknown value type {kind}")
        least_end = offset + count * LEAST_BYTES[kind]
        self._require(least_end, f", with {count:,} items," if depth else "")
        if kind in SCALARS:
            return least_end
        self._list_items += count
        self._limit(self._list_items, MAX_LIST_ITEMS, "strings and arrays, counting earlier keys")
        if kind == GGUFValueType.STRING:
            return self._skip_strings(offset, count)
        self._limit(depth + 1, MAX_NESTING, "levels of nesting")
        for _ in range(count):
            self._require(offset + ARRAY_HEAD.size)
            item_kind, items = ARRAY_HEAD.unpack_from(self.data.data, offset)
            offset = self._skip(offset + ARRAY_HEAD.size, item_kind, items, depth + 1)
        return offset

    def _skip_strings(self, offset: int, count: int) -> int:
        # Opening a model spends nearly all its time in this loop, so the bounds check is struct's own.
        buffer, length_at = self.data.data, LENGTH.unpack_from
        try:
            for _ in range(count):
                offset += 8 + length_at(buffer, offset)[0]
        except (struct.error, OverflowError):
            offset += 8
        self._require(offset)
        return offset


class Metadata(Mapping[str, Any]):
    """A header's keys. A value becomes a plain Python value when it is first asked for."""

    def __init__(self, header: Header) -> None:
        self._fields = header.values
        self._values: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            kind, raw = self._fields[key]
            self._values[key] = _decode(raw.tobytes(), 0, kind, 1)[0][0]
        return self._values[key]

    def __contains__(self, key: object) -> bool:
        return key in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)


def _decode(raw: bytes, offset: int, kind: int, count: int) -> tuple[list[Any], int]:
    """Decode `count` values that `Header` has checked, and return them with their end."""
    if kind in SCALARS:
        numbers = np.frombuffer(raw, SCALARS[kind], count, offset)
        return numbers.tolist(), offset + numbers.nbytes
    values: list[Any] = []
    for _ in range(count):
        if kind == GGUFValueType.STRING:
            start = offset + LENGTH.size
            offset = start + LENGTH.unpack_from(raw, offset)[0]
            values.append(raw[start:offset].decode(errors="backslashreplace"))
        else:
            items, offset = _decode(raw, offset + ARRAY_HEAD.size, *ARRAY_HEAD.unpack_from(raw, offset))
            values.append(items)
    return values, offset
