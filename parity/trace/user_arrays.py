"""Tensors that another engine wrote: a folder of .npy files, or a safetensors file."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, deserialize

from parity.arrays import Array
from parity.errors import ParityError
from parity.formats import BF16
from parity.formats.plain import F8_E4M3

SAFETENSORS_TYPES = {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "fiu" for size in (1, 2, 4, 8) if (kind, size) != ("f", 1)
}
WIDENED_TYPES = {format.name: format for format in (BF16, F8_E4M3)}


def holds_arrays(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() == ".safetensors"


def open_arrays(path: Path) -> dict[str, Callable[[], Array]]:
    """For each name, a function that loads it, so that arrays which match no node are never judged."""
    if path.is_dir():
        files = sorted([*path.glob("*.npy"), *path.glob("*/*.npy")])
        return {file.relative_to(path).as_posix()[:-4]: partial(_load_npy, file) for file in files}
    try:
        tensors = deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
    except (OSError, SafetensorError) as error:
        raise ParityError(f"cannot read {path}: {error}; check the path, or write the file again") from error
    return {name: partial(_from_safetensors, path, name, tensor) for name, tensor in sorted(tensors)}


def _load_npy(file: Path) -> Array:
    try:
        array: Array = np.lib.format.open_memmap(file, mode="r")
    except (OSError, ValueError) as error:
        raise ParityError(f"cannot read {file}: {error}; write it again with numpy.save") from error
    if array.dtype.kind not in "fiu":
        raise ParityError(f"{file} holds {array.dtype}, not real numbers; save it as float32")
    return array


def _from_safetensors(path: Path, name: str, tensor: dict[str, Any]) -> Array:
    kind, raw = tensor["dtype"], np.frombuffer(tensor["data"], np.uint8)
    if kind in WIDENED_TYPES:
        return WIDENED_TYPES[kind].dequantize(raw).reshape(tensor["shape"])
    if kind not in SAFETENSORS_TYPES:
        raise ParityError(f"{name!r} in {path} has the type {kind}; save it as float32")
    return raw.view(SAFETENSORS_TYPES[kind]).reshape(tensor["shape"])
