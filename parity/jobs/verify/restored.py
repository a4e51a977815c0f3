"""A copy of the GGUF file that has the checkpoint's own weights, in float32, so that quantization hides nothing.

It has two shards. The first has only the metadata, so another value of a key can be tried without copying the weights.
"""

import shutil
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUF_MAGIC, GGUF_VERSION, GGUFValueType, Keys

from parity.arrays import Array
from parity.errors import ParityError
from parity.formats import F32, Format
from parity.inputs.gguf_header import LENGTH, SCALARS, TENSOR_TAIL, WORD, Header
from parity.inputs.gguf_reader import GgufFile, Tensor
from parity.inputs.model import open_model

KeyValue = bool | int | float | str
KINDS = {bool: GGUFValueType.BOOL, int: GGUFValueType.UINT32, float: GGUFValueType.FLOAT32}


def restored_format(tensor: Tensor) -> Format:
    """Tables of integers stay as they are."""
    return tensor.format if tensor.format.name in ("I8", "I16", "I32", "I64") else F32


class RestoredModel:
    def __init__(self, model: GgufFile, folder: Path) -> None:
        self._model, self._folder = model, folder
        self._keys = {key: WORD.pack(kind) + raw for key, (kind, raw) in Header(model.path).values.items()}
        self._keys.pop(Keys.General.ALIGNMENT, None)

    def write(self, values: Iterable[Array]) -> None:
        """Takes the values of each of the model's tensors in turn."""
        entries, offset = [], 0
        for tensor in self._model.tensors.values():
            format = restored_format(tensor)
            sizes = struct.pack(f"<I{len(tensor.shape)}Q", len(tensor.shape), *reversed(tensor.shape))
            entries.append(_text(tensor.name) + sizes + TENSOR_TAIL.pack(format.id, offset))
            offset += _padded(tensor.elements * format.block_bytes)
        if offset > (free := shutil.disk_usage(self._folder).free):
            raise ParityError(
                f"The weights in float32 need {offset / 1e9:.1f} GB, and {self._folder.parent} has {free / 1e9:.1f}. "
                "Set TMPDIR to a folder with more room."
            )
        with self._shard(1).open("wb") as file:
            file.write(self._header(1, {}, entries))
            for array in values:
                file.write(np.ascontiguousarray(array).data)
                file.write(bytes(_padded(array.nbytes) - array.nbytes))
                del array  # before the next one is made

    def open(self, changes: Mapping[str, KeyValue | None] | None = None) -> GgufFile:
        """The model, with these keys changed, or taken out where the value is None. It is valid until the next call."""
        keys = dict(self._keys)
        for key, value in (changes or {}).items():
            keys.pop(key, None)
            if isinstance(value, str):
                keys[key] = WORD.pack(GGUFValueType.STRING) + _text(value)
            elif value is not None:
                keys[key] = _number(KINDS[type(value)], value)
        self._shard(0).unlink(missing_ok=True)  # earlier models still map it
        self._shard(0).write_bytes(self._header(0, keys, []))
        return open_model(self._shard(0))

    def _shard(self, number: int) -> Path:
        return self._folder / f"restored-{number + 1:05}-of-00002.gguf"

    def _header(self, shard: int, keys: dict[str, bytes], entries: list[bytes]) -> bytes:
        keys = keys | {
            Keys.Split.LLM_KV_SPLIT_NO: _number(GGUFValueType.UINT16, shard),
            Keys.Split.LLM_KV_SPLIT_COUNT: _number(GGUFValueType.UINT16, 2),
            Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT: _number(GGUFValueType.INT32, len(self._model.tensors)),
        }
        start = struct.pack("<IIQQ", GGUF_MAGIC, GGUF_VERSION, len(entries), len(keys))
        header = b"".join([start, *(_text(key) + value for key, value in keys.items()), *entries])
        return header.ljust(_padded(len(header)), b"\0")


def _padded(size: int) -> int:
    return size + -size % GGUF_DEFAULT_ALIGNMENT


def _text(text: str) -> bytes:
    return LENGTH.pack(len(text.encode())) + text.encode()


def _number(kind: GGUFValueType, value: float) -> bytes:
    return WORD.pack(kind) + np.array(value, SCALARS[kind]).tobytes()
