"""Writes a GGUF file, whole or not at all, without holding its tensors in memory."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, Self, cast

import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter, Keys, TensorInfo
from numpy.typing import NDArray

from parity.files import whole_or_nothing
from parity.formats import Format, by_name

MetadataValue = str | int | float | bool | list[Any]
PLAIN_TYPES = {"f2": "F16", "f4": "F32", "f8": "F64", "i1": "I8", "i2": "I16", "i4": "I32", "i8": "I64"}


class GgufOutput:
    """A context manager. Tensors keep the order of `add`; metadata may be filled until exit, in any order."""

    def __init__(self, path: Path, architecture: str) -> None:
        self.path = path
        self.metadata: dict[str, MetadataValue] = {}
        self._writer = _Writer(None, architecture)
        self._writing = self._write()

    def __enter__(self) -> Self:
        self._writing.__enter__()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._writing.__exit__(kind, error, traceback)

    def add(self, name: str, array: NDArray[Any], format: Format | None = None) -> None:
        """Add a float or signed integer array or, with `format`, its blocks as uint8 [..., row_bytes]."""
        tensors = self._writer.tensors[0]
        if name in tensors:
            raise ValueError(f"tensor {name!r} was already added")
        shape = array.shape
        if format is None:
            if array.dtype.str[1:] not in PLAIN_TYPES:
                raise ValueError(f"tensor {name!r}: GGUF has no {array.dtype}; use a signed type or a format")
            format = by_name(PLAIN_TYPES[array.dtype.str[1:]])
        else:
            blocks, rest = divmod(shape[-1] * array.itemsize, format.block_bytes)
            if rest:
                raise ValueError(f"tensor {name!r}: rows of shape {shape} are not whole {format.name} blocks")
            shape = (*shape[:-1], blocks * format.block_size)
        self._spool.write(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
        self._writer.write_padding(self._spool, array.nbytes)
        # Not add_tensor_info: gguf's table lacks the newest types and has the wrong size for Q8_1.
        tensors[name] = TensorInfo(shape, cast(GGMLQuantizationType, format.id), array.nbytes)

    @contextmanager
    def _write(self) -> Iterator[None]:
        # The header comes first but is known last, so tensors wait in a nameless file. It is on the
        # target's disk, because the system's temporary folder is often memory.
        with (
            whole_or_nothing(self.path) as temporary,
            tempfile.TemporaryFile(dir=temporary.parent if temporary.is_file() else None) as self._spool,
            closing(self._writer) as writer,
        ):
            yield
            if Keys.General.ALIGNMENT in self.metadata:
                raise ValueError(f"{Keys.General.ALIGNMENT} cannot be set: tensors are already laid out")
            for key, value in sorted(self.metadata.items()):
                writer.add_key_value(key, value, _value_type([value]))
            writer.write_header_to_file(temporary)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            assert writer.fout is not None
            file = writer.fout[0]
            writer.write_padding(file, file.tell())
            self._spool.seek(0)
            shutil.copyfileobj(self._spool, file)


class _Writer(GGUFWriter):
    """Adds empty arrays, 64-bit items, and text that came from bytes which are not UTF-8."""

    def _pack_val(
        self, val: Any, vtype: GGUFValueType, add_vtype: bool, sub_type: GGUFValueType | None = None
    ) -> bytes:
        if isinstance(val, str):
            val = val.encode(errors="surrogateescape")
        elif vtype == GGUFValueType.ARRAY:
            sub_type = _value_type(val)
            if not val:
                prefix = self._pack("I", vtype) if add_vtype else b""
                return prefix + self._pack("I", sub_type) + self._pack("Q", 0)
        return super()._pack_val(val, vtype, add_vtype, sub_type)


def _value_type(values: list[Any]) -> GGUFValueType:
    """The one type that holds all these values. gguf's own choice would cut numbers to 32 bits."""

    def all_are(*kinds: type) -> bool:
        return all(isinstance(value, kinds) for value in values)

    if all_are(str):
        return GGUFValueType.STRING
    if all_are(bool, np.bool_):
        return GGUFValueType.BOOL
    if all_are(int, np.integer):
        return GGUFValueType.INT64 if max(values) < 2**63 else GGUFValueType.UINT64
    if all_are(int, float, np.integer, np.floating):
        return GGUFValueType.FLOAT64
    if all_are(list, tuple):
        return GGUFValueType.ARRAY
    raise ValueError(f"GGUF metadata has no one type for {values[:5]!r}")
