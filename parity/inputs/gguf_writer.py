"""Writes a GGUF file, whole or not at all, without holding its tensors in memory.

`gguf.GGUFWriter` does not serve: it has no empty arrays, and its table of types lacks the newest.
"""

import re
import shutil
import struct
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUF_MAGIC, GGUF_VERSION, GGUFValueType, Keys
from numpy.typing import NDArray

from parity.errors import ParityError
from parity.files import whole_or_nothing
from parity.formats import Format, by_name
from parity.inputs.gguf_header import ARRAY_HEAD, LENGTH, SCALARS, TENSOR_TAIL, WORD, Header
from parity.inputs.gguf_reader import read_gguf
from parity.overwrite import OutputKind, starts_with

MetadataValue = str | int | float | bool | list[Any]
PLAIN_TYPES = {"f2": "F16", "f4": "F32", "f8": "F64", "i1": "I8", "i2": "I16", "i4": "I32", "i8": "I64"}


class GgufOutput:
    """A context manager. Tensors keep the order of `add`; metadata may be filled until exit, in any order."""

    def __init__(self, path: Path, architecture: str, last_check: Callable[[], object] = lambda: None) -> None:
        """`last_check` runs just before the finished file takes its place, and may refuse that by raising."""
        self.path, self._last_check = path, last_check
        self.metadata: dict[str, MetadataValue] = {}
        self._architecture = architecture
        self._entries: dict[str, bytes] = {}  # each tensor's part of the header
        self._size = 0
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
        if name in self._entries:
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
        self._spool.write(padding := _padding(array.nbytes))
        sizes = struct.pack(f"<I{len(shape)}Q", len(shape), *reversed(shape))
        self._entries[name] = _text(name) + sizes + TENSOR_TAIL.pack(format.id, self._size)
        self._size += array.nbytes + len(padding)

    def _header(self) -> bytes:
        keys: dict[str, MetadataValue] = {Keys.General.ARCHITECTURE: self._architecture}
        keys |= sorted(self.metadata.items())
        parts = [struct.pack("<IIQQ", GGUF_MAGIC, GGUF_VERSION, len(self._entries), len(keys))]
        for key, value in keys.items():
            kind = _value_type([value])
            parts += [_text(key), WORD.pack(kind), _encoded([value], kind)]
        header = b"".join([*parts, *self._entries.values()])
        return header + _padding(len(header))

    @contextmanager
    def _write(self) -> Iterator[None]:
        # The header comes first but is known last, so tensors wait in a nameless file. It is on the
        # target's disk, because the system's temporary folder is often memory.
        with (
            whole_or_nothing(self.path) as temporary,
            tempfile.TemporaryFile(dir=temporary.parent if temporary.is_file() else None) as self._spool,
        ):
            yield
            if Keys.General.ALIGNMENT in self.metadata:
                raise ValueError(f"{Keys.General.ALIGNMENT} cannot be set: tensors are already laid out")
            self._spool.seek(0)
            with temporary.open("wb") as file:
                file.write(self._header())
                shutil.copyfileobj(self._spool, file)
            self._last_check()


def gguf_kind(name: str, architecture: str) -> OutputKind:
    """The files that a `GgufOutput` of this architecture writes. The architecture is their first key.

    All their other keys are parity's own, so a file that has more was annotated by its user, and is theirs.
    """
    first_key = _text(Keys.General.ARCHITECTURE) + WORD.pack(GGUFValueType.STRING) + _text(architecture)
    has_architecture = starts_with(b"GGUF.{20}" + re.escape(first_key))
    return OutputKind(name, lambda path: has_architecture(path) and not _is_annotated(path))


def _is_annotated(path: Path) -> bool:
    """Whether one of our files has a key that is not ours, or bytes after its last tensor."""
    try:
        file = read_gguf(path)
    except ParityError:  # ours, and damaged
        return False
    _architecture, *keys = file.metadata
    header = Header(path)
    our_size = header.data_offset + sum(header.padded(tensor.data.nbytes) for tensor in file.tensors.values())
    return path.stat().st_size > our_size or not all(key.startswith("parity.") for key in keys)


def _padding(size: int) -> bytes:
    return bytes(-size % GGUF_DEFAULT_ALIGNMENT)


def _text(text: str) -> bytes:
    """Text that came from bytes which are not UTF-8 gets them back."""
    raw = text.encode(errors="surrogateescape")
    return LENGTH.pack(len(raw)) + raw


def _encoded(values: list[Any], kind: GGUFValueType) -> bytes:
    if kind in SCALARS:
        return np.array(values, SCALARS[kind]).tobytes()
    if kind == GGUFValueType.STRING:
        return b"".join(map(_text, values))
    typed = ((items, _value_type(items)) for items in values)
    return b"".join(ARRAY_HEAD.pack(inner, len(items)) + _encoded(items, inner) for items, inner in typed)


def _value_type(values: list[Any]) -> GGUFValueType:
    """The one type that holds all these values. Numbers keep 64 bits."""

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
