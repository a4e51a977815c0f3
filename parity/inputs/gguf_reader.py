"""Reads one GGUF file: its metadata, and its tensors as views of a memory map."""

import math
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from gguf.gguf_reader import READER_SUPPORTED_VERSIONS
from numpy.typing import NDArray

from parity.errors import ParityError
from parity.formats import Format, by_id
from parity.inputs.gguf_header import Header, Metadata, TensorEntry
from parity.inputs.gguf_types import unreadable_types

MAX_ELEMENTS = 2**59  # at 8 bytes each, a size that NumPy can still index


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    format: Format
    shape: tuple[int, ...]  # NumPy order: the last is K
    data: NDArray[np.uint8] = field(repr=False)  # [rows, row_bytes], read-only

    @property
    def k(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class LeftOut:
    """A tensor that is in the file, but whose type cannot be read."""

    name: str
    reason: str


@dataclass(frozen=True, eq=False)
class GgufFile:
    path: Path
    metadata: Mapping[str, Any] = field(repr=False)
    tensors: Mapping[str, Tensor] = field(repr=False)  # in the file's order
    left_out: tuple[LeftOut, ...]


def read_gguf(path: Path) -> GgufFile:
    """Open exactly this file. `open_model` also finds the other shards of a model."""
    try:
        _check_kind(path)
        header = Header(path)
        return GgufFile(path, Metadata(header), *_map_tensors(header))
    except OSError as error:
        raise ParityError(f"cannot read {path}: {error.strerror or error}; check the path") from error
    except ValueError as error:
        raise ParityError(f"{path}: {error}; download or make the file again") from error


def _check_kind(path: Path) -> None:
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        raise ParityError(f"{path} is a folder; name a GGUF file")
    if not stat.S_ISREG(mode):
        raise ParityError(f"{path} is a pipe or device, which cannot be memory-mapped; save it to a file")
    with path.open("rb") as file:
        start = file.read(256)
    if not start:
        raise ParityError(f"{path} is empty; download or make the file again")
    if not b"GGUF".startswith(start[:4]):
        raise ParityError(f"{path} is {_other_kind(start)}")
    version = int.from_bytes(start[4:8], "little")
    if len(start) < 8 or version in READER_SUPPORTED_VERSIONS:
        return
    if version and not version & 0xFFFF:
        raise ParityError(f"{path} has big-endian byte order; convert a copy with `gguf-convert-endian FILE little`")
    fix = "convert the model again with a current llama.cpp" if version < 2 else "try a newer parity"
    raise ParityError(f"{path} is GGUF version {version}, and only versions 2 and 3 are read; {fix}")


def _other_kind(start: bytes) -> str:
    convert = "convert the model with llama.cpp's convert_hf_to_gguf.py"
    if start.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the model; fetch the model with `git lfs pull`"
    if b"<!doctype html" in start.lower() or b"<html" in start.lower():
        return "an HTML page, not the model; download the raw file (on Hugging Face, /resolve/, not /blob/)"
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return "in the GGML format that came before GGUF; use llama.cpp's convert_llama_ggml_to_gguf.py"
    if start[4:10] == b'\0\0\0\0{"':
        return f"a safetensors file, not GGUF; {convert}"
    if start.startswith(b"PK\3\4"):
        return f"a zip archive or PyTorch checkpoint, not GGUF; unpack it, or {convert}"
    if start.startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh")):
        return "compressed, not GGUF; unpack it first"
    return f"not a GGUF file: it starts with {start[:4]!r}, not b'GGUF'; name a GGUF file"


def _map_tensors(header: Header) -> tuple[dict[str, Tensor], tuple[LeftOut, ...]]:
    for entry in header.entries:
        if math.prod(max(size, 1) for size in entry.shape) > MAX_ELEMENTS:
            raise ValueError(f"tensor {entry.name!r} has the impossible shape {entry.shape}")
    section, reasons = header.data[header.data_offset :], unreadable_types(header)
    formats = {entry.name: None if entry.type_id in reasons else by_id(entry.type_id) for entry in header.entries}
    layouts = {entry.name: _rows_and_row_bytes(entry, formats[entry.name]) for entry in header.entries}
    _check_placement(header, {name: math.prod(layout) for name, layout in layouts.items()})
    tensors, left_out = {}, []
    for name, shape, type_id, offset in header.entries:
        if format := formats[name]:
            data = section[offset : offset + math.prod(layouts[name])].reshape(layouts[name])
            tensors[name] = Tensor(name, format, shape, data)
        else:
            left_out.append(LeftOut(name, reasons[type_id]))
    return tensors, tuple(left_out)


def _rows_and_row_bytes(entry: TensorEntry, format: Format | None) -> tuple[int, int]:
    if format is None:
        return min(math.prod(entry.shape), 1), 1  # all that is known: unless empty, it has a first byte
    k = entry.shape[-1] if entry.shape else 1
    if k % format.block_size:
        raise ValueError(
            f"tensor {entry.name!r} has rows of {k} values, "
            f"which is not a multiple of {format.name}'s block of {format.block_size}"
        )
    return math.prod(entry.shape[:-1]), k // format.block_size * format.block_bytes


def _check_placement(header: Header, sizes: Mapping[str, int]) -> None:
    """Refuse tensors that are misaligned, overlap or pass the end of the file."""
    alignment, start = header.alignment, header.data_offset
    end, previous, first_cut = 0, None, None
    for offset, name in sorted((entry.offset, entry.name) for entry in header.entries if sizes[entry.name]):
        if offset % alignment:
            raise ValueError(f"tensor {name!r} has offset {offset:,}, off the alignment of {alignment}")
        if offset < end:
            raise ValueError(f"tensor {previous!r} runs {end - offset:,} bytes into tensor {name!r}")
        end, previous = offset + sizes[name], name
        if first_cut is None and start + end > header.data.size:
            first_cut = name
    if first_cut is not None:
        whole = start + header.padded(end)
        raise ValueError(
            f"truncated by {whole - header.data.size:,} bytes: it has {header.data.size:,} of "
            f"{whole:,}, and tensor {first_cut!r} is the first that does not fit"
        )
