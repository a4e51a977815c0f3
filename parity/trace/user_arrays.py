"""Reads the tensors that another engine wrote: an .npy, .npz, .safetensors, .pt or raw file, or a folder of them."""

import json
import pickle
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from safetensors import SafetensorError, safe_open

from parity.arrays import Array, as_bytes
from parity.errors import ParityError
from parity.formats import BF16
from parity.formats.plain import F8_E4M3

SAFETENSORS_TYPES = {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "fiu" for size in (1, 2, 4, 8) if (kind, size) != ("f", 1)
}
WIDENED_TYPES = {format.name: format for format in (BF16, F8_E4M3)}
ORDER_KEY = "parity.order"  # in a safetensors file, which keeps no order itself: its names, one on each line
NOT_READ = "it was not read: only arrays in .npy, .npz, .safetensors, .pt, and raw .f32 and .i32 files are"
Loaders = dict[str, Callable[[], Array]]


class UserArrays(Loaders):
    """For each array's name, a function that loads it, so that only a few are in memory at a time."""

    def __init__(self) -> None:
        super().__init__()
        self.files: dict[str, Path] = {}  # by the array's name
        self.not_read: list[str] = []  # files that hold no array that we can read

    def add_file(self, file: Path, prefix: str = "") -> None:
        read = READERS.get(file.suffix.lower())
        try:
            loaders = read(file) if read and file.is_file() else {}
        except (OSError, SafetensorError, BadZipFile) as error:
            raise ParityError(f"cannot read {file}: {error}; check the path, or write the file again") from error
        if not loaders:
            self.not_read.append(prefix + file.name)
        for name, load in loaders.items():
            if (other := self.files.setdefault(prefix + name, file)) != file:
                raise ParityError(f"{other} and {file} both hold {name!r}; give each step a folder, named 0, 1, ...")
            self[prefix + name] = load


def holds_arrays(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in READERS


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


def _real(array: Array, where: object) -> Array:
    # .npy has no name for bfloat16, so NumPy saves that of ml_dtypes and JAX as two opaque bytes.
    if array.dtype == np.dtype("V2"):
        return BF16.dequantize(as_bytes(array.ravel())).reshape(array.shape)
    if array.dtype.kind not in "fiu":
        raise ParityError(f"{where} holds {array.dtype}, not real numbers; save it as float32")
    return array


def _in_npy(path: Path) -> Loaders:
    def load() -> Array:
        try:
            return _real(np.lib.format.open_memmap(path, mode="r"), path)
        except (OSError, ValueError) as error:
            raise ParityError(f"cannot read {path}: {error}; write it again with numpy.save") from error

    return {path.stem: load}


def _in_raw_file(dtype: str, path: Path) -> Loaders:
    """Values with no header, which a few lines of any language can write."""

    def load() -> Array:
        if (size := path.stat().st_size) % np.dtype(dtype).itemsize or not size:
            raise ParityError(
                f"{path} has {size:,} bytes, which are not whole {np.dtype(dtype)} values; write it again"
            )
        return np.memmap(path, dtype, "r")

    return {path.stem: load}


def _in_npz(path: Path) -> Loaders:
    archive = ZipFile(path)

    def load(member: str) -> Array:
        try:
            with archive.open(member) as file:
                return _real(np.lib.format.read_array(file), f"{member} in {path}")
        except (OSError, ValueError, BadZipFile, zlib.error) as error:
            raise ParityError(f"cannot read {member} in {path}: {error}; write it again with numpy.savez") from error

    members = [member for member in archive.namelist() if member.lower().endswith(".npy")]
    return {member[: -len(".npy")]: partial(load, member) for member in members}


def _in_safetensors(path: Path) -> Loaders:
    """The library checks the header. It gives NumPy no bfloat16, so the bytes are taken from a map of the file."""
    with safe_open(path, "numpy") as file:
        order = {name: place for place, name in enumerate((file.metadata() or {}).get(ORDER_KEY, "").split("\n"))}
        names = sorted(file.keys(), key=lambda name: (order.get(name, len(order)), name))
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


def _in_torch_file(path: Path) -> Loaders:
    """One tensor is named after its file. A dictionary names its own, and may hold a dictionary for each step."""
    if not find_spec("torch"):
        raise ParityError(f"reading {path} needs PyTorch; install it, or save the tensors with safetensors")
    torch = import_module("torch")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)  # which runs no code from the file
    except (RuntimeError, EOFError, KeyError, pickle.UnpicklingError) as error:
        raise ParityError(f"cannot read {path}; save a tensor, or a dictionary of tensors, with torch.save") from error

    def tensors_in(value: object, keys: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        if isinstance(value, Mapping):
            for key, item in value.items():
                yield from tensors_in(item, (*keys, str(key)))
        elif isinstance(value, torch.Tensor):
            yield "/".join(keys) or path.stem, value

    def load(tensor: Any) -> Array:
        if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
            tensor = tensor.float()  # NumPy lacks bfloat16 and the 8-bit floats
        return _real(tensor.numpy(force=True), path)

    return {name: partial(load, tensor) for name, tensor in tensors_in(content, ())}


READERS: dict[str, Callable[[Path], Loaders]] = {
    ".npy": _in_npy,
    ".f32": partial(_in_raw_file, "<f4"),
    ".i32": partial(_in_raw_file, "<i4"),
    ".npz": _in_npz,
    ".safetensors": _in_safetensors,
    ".pt": _in_torch_file,
    ".pth": _in_torch_file,
}
