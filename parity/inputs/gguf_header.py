"""The header of a GGUF file: `gguf.GGUFReader` with bounds checks, and arrays that are decoded on demand.

The stock reader builds NumPy arrays for every token of a vocabulary, trusts every count, and rejects
a whole file for one unknown tensor type. The methods below replace those steps.
"""

import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from gguf import GGUFReader, GGUFValueType, ReaderField
from numpy.typing import DTypeLike, NDArray

MAX_ENTRIES = 2**20  # of metadata keys, and of tensors
MAX_LIST_ITEMS = 2**23  # strings and inner arrays in the whole file: each takes a step to pass
MAX_NAME_BYTES = 2**16 - 1
MAX_NESTING = 8
MAX_DIMENSIONS = 8  # ggml has 4, but converters of video models write 5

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


class Header(GGUFReader):
    """Parses a little-endian file. Like its base, it raises ValueError for a malformed one."""

    def __init__(self, path: Path) -> None:
        self.entries: list[TensorEntry] = []
        self._reading = "the header"
        self._list_items = 0
        super().__init__(path)

    def _require(self, end: int, what: str = "") -> None:
        if end > self.data.size:
            raise ValueError(
                f"truncated or damaged: {self._reading}{what} needs at least "
                f"{end - self.data.size:,} bytes more than the file's {self.data.size:,}"
            )

    def _limit(self, count: int, most: int, unit: str) -> None:
        if count > most:
            raise ValueError(f"{self._reading} has {count:,} {unit}, and the limit is {most:,}")

    def _get(
        self,
        offset: int,
        dtype: DTypeLike,
        count: int = 1,
        override_order: Literal["I", "S", "<"] | None = None,
    ) -> NDArray[Any]:
        item = np.dtype(dtype).newbyteorder("<")
        self._require(offset + item.itemsize * int(count))
        return np.frombuffer(self.data, item, int(count), offset)

    def _begin(self, offset: int, kind: str, index: int) -> str:
        """Read the name that opens an entry, so that later errors can quote it."""
        self._reading = f"the name of {kind} {index}"
        _, raw = self._get_str(offset)
        self._limit(raw.size, MAX_NAME_BYTES, "bytes")
        try:
            name = raw.tobytes().decode()
        except UnicodeDecodeError:
            raise ValueError(f"{self._reading} is not UTF-8") from None
        self._reading = f"{kind} {name[:200]!r}"
        return name

    def _check_count(self, offset: int, count: int, least_bytes: int, unit: str) -> None:
        self._reading = "the header"
        self._require(offset + count * least_bytes, f", with {count:,} {unit},")
        self._limit(count, MAX_ENTRIES, unit)

    def _build_fields(self, offs: int, count: int) -> int:
        self._check_count(offs, int(count), LEAST_KEY_BYTES, "metadata keys")
        for index in range(count):
            if self._begin(offs, "metadata key", index) in self.fields:
                raise ValueError(f"{self._reading} appears twice")
            offs = super()._build_fields(offs, 1)
        return offs

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        kind = int(raw_type)
        size = self._skip(orig_offs, kind, 1, depth=0) - orig_offs
        if kind in SCALARS:
            return super()._get_field_parts(orig_offs, kind)
        return size, [self._get(orig_offs, np.uint8, size)], [0], [GGUFValueType(kind)]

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

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        self._check_count(offs, int(count), LEAST_TENSOR_BYTES, "tensors")
        names = set()
        for index in range(count):
            name = self._begin(offs, "tensor", index)
            if name in names:
                raise ValueError(f"{self._reading} appears twice")
            names.add(name)
            parts = self._get_tensor_info_field(offs).parts
            *_, dimensions, type_id, offset = parts
            self._limit(dimensions.size, MAX_DIMENSIONS, "dimensions")
            shape = tuple(dimensions[::-1].tolist())
            self.entries.append(TensorEntry(name, shape, type_id.item(), offset.item()))
            offs += sum(part.nbytes for part in parts)
        return offs, []  # the base gets no tensors to build: its table of types is incomplete


class Metadata(Mapping[str, Any]):
    """A header's keys. A value becomes a plain Python value when it is first asked for."""

    def __init__(self, header: Header) -> None:
        # The base reader lists the version and the two counts as its first fields.
        self._fields = dict(list(header.fields.items())[3:])
        self._values: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            field = self._fields[key]
            self._values[key] = _decode(field.parts[-1].tobytes(), 0, field.types[0], 1)[0][0]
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
