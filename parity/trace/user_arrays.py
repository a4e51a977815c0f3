"""Tensors that another engine wrote: a folder of .npy files, an .npz file or a safetensors file."""

import json
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from safetensors import SafetensorError, safe_open

from parity.arrays import Array
from parity.errors import ParityError
from parity.formats import BF16
from parity.formats.plain import F8_E4M3

LOGITS = "logits"
SAFETENSORS_TYPES = {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "fiu" for size in (1, 2, 4, 8) if (kind, size) != ("f", 1)
}
WIDENED_TYPES = {format.name: format for format in (BF16, F8_E4M3)}


def holds_arrays(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in (".safetensors", ".npz")


def open_arrays(path: Path) -> dict[str, Callable[[], Array]]:
    """For each name, a function that loads it. So only a few are in memory, and those of no node are never judged."""
    if path.is_dir():
        files = sorted([*path.glob("*.npy"), *path.glob("*/*.npy")])
        return {file.relative_to(path).as_posix()[:-4]: partial(_load_npy, file) for file in files}
    try:
        return _in_npz(path) if path.suffix.lower() == ".npz" else _in_safetensors(path)
    except (OSError, SafetensorError, BadZipFile) as error:
        raise ParityError(f"cannot read {path}: {error}; check the path, or write the file again") from error


def _real(array: Array, where: object) -> Array:
    if array.dtype.kind not in "fiu":
        raise ParityError(f"{where} holds {array.dtype}, not real numbers; save it as float32")
    return array


def _load_npy(file: Path) -> Array:
    try:
        return _real(np.lib.format.open_memmap(file, mode="r"), file)
    except (OSError, ValueError) as error:
        raise ParityError(f"cannot read {file}: {error}; write it again with numpy.save") from error


def _in_npz(path: Path) -> dict[str, Callable[[], Array]]:
    archive = ZipFile(path)

    def load(member: str) -> Array:
        try:
            with archive.open(member) as file:
                return _real(np.lib.format.read_array(file), f"{member} in {path}")
        except (OSError, ValueError, BadZipFile, zlib.error) as error:
            raise ParityError(f"cannot read {member} in {path}: {error}; write it again with numpy.savez") from error

    return {it[:-4]: partial(load, it) for it in sorted(archive.namelist()) if it.endswith(".npy")}


def _in_safetensors(path: Path) -> dict[str, Callable[[], Array]]:
    """The library checks the header. It gives NumPy no bfloat16, so the bytes are taken from a map of the file."""
    with safe_open(path, "numpy") as file:
        names = sorted(file.keys())
    data = np.memmap(path, np.uint8, "r")
    start = 8 + int(data[:8].view("<u8")[0])
    header = json.loads(data[8:start].tobytes())
    return {name: partial(_from_safetensors, path, name, header[name], data[start:]) for name in names}


def _from_safetensors(path: Path, name: str, tensor: dict[str, Any], data: Array) -> Array:
    kind, raw = tensor["dtype"], np.asarray(data[slice(*tensor["data_offsets"])])
    if kind in WIDENED_TYPES:
        return WIDENED_TYPES[kind].dequantize(raw).reshape(tensor["shape"])
    if kind not in SAFETENSORS_TYPES:
        raise ParityError(f"{name!r} in {path} has the type {kind}; save it as float32")
    return raw.view(SAFETENSORS_TYPES[kind]).reshape(tensor["shape"])
