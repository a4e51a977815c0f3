"""Tensors that another engine wrote: an .npy, .npz or safetensors file, or a folder of such files."""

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
SUFFIXES = (".npy", ".npz", ".safetensors")
NOT_READ = "it was not read: only .npy, .npz and .safetensors files are"
Loaders = dict[str, Callable[[], Array]]


class UserArrays(Loaders):
    """For each name, a function that loads it. So only a few are in memory, and those of no node are never judged."""

    def __init__(self) -> None:
        super().__init__()
        self.not_read: list[str] = []  # files of other kinds
        self._homes: dict[str, Path] = {}

    def add_file(self, file: Path, prefix: str = "") -> None:
        if not (file.suffix.lower() in SUFFIXES and file.is_file()):
            self.not_read.append(prefix + file.name)
            return
        for name, load in _in_file(file).items():
            if (home := self._homes.setdefault(prefix + name, file)) != file:
                raise ParityError(f"{home} and {file} both hold {name!r}; give each step a folder, named 0, 1, ...")
            self[prefix + name] = load

    @property
    def why_empty(self) -> str:
        return f"Of {self.not_read[0]!r}: {NOT_READ}." if self.not_read else "It is empty."


def holds_arrays(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in SUFFIXES


def open_arrays(path: Path) -> UserArrays:
    arrays = UserArrays()
    if not path.exists():
        raise ParityError(f"cannot read {path}: it does not exist; check the path")
    if not path.is_dir():
        step = path.absolute().parent.name  # a file that is named alone keeps the step of its folder
        arrays.add_file(path, f"{step}/" if step.isdecimal() and path.suffix.lower() == ".npy" else "")
        return arrays
    for entry in _visible(path):
        for file in _visible(entry) if entry.is_dir() else [entry]:
            arrays.add_file(file, f"{entry.name}/" if entry.is_dir() else "")
    return arrays


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _in_file(path: Path) -> Loaders:
    if path.suffix.lower() == ".npy":
        return {path.stem: partial(_load_npy, path)}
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


def _in_npz(path: Path) -> Loaders:
    archive = ZipFile(path)

    def load(member: str) -> Array:
        try:
            with archive.open(member) as file:
                return _real(np.lib.format.read_array(file), f"{member} in {path}")
        except (OSError, ValueError, BadZipFile, zlib.error) as error:
            raise ParityError(f"cannot read {member} in {path}: {error}; write it again with numpy.savez") from error

    return {it[:-4]: partial(load, it) for it in sorted(archive.namelist()) if it.lower().endswith(".npy")}


def _in_safetensors(path: Path) -> Loaders:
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
