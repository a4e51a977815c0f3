"""Has llama.cpp quantize weights, in a worker."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from parity.arrays import Bytes, Floats
from parity.errors import ParityError
from parity.files import whole_or_nothing
from parity.formats import FORMATS, by_name
from parity.native.process import Send
from parity.trace.libllama import Installation, Libllama
from parity.trace.record import in_worker

WEIGHT_TYPES = tuple(name for name, format in FORMATS.items() if format.dot_type)
LONGEST_SECONDS = 3600


def quantize_model(
    files: Installation, source: Path, output: Path, mix: str, overrides: Mapping[str, str] | None = None
) -> None:
    """What `llama-quantize --tensor-type PATTERN=TYPE source output MIX` does."""
    with whole_or_nothing(output) as temporary:
        list(in_worker(LONGEST_SECONDS, _quantize_model, files, source, temporary, mix, overrides or {}))


def quantize_rows(
    files: Installation, rows: Floats, importance: Floats, types: Sequence[str] = WEIGHT_TYPES
) -> dict[str, Bytes]:
    """The rows in each type. `importance` is given only to the types that require it."""
    return dict(in_worker(LONGEST_SECONDS, _quantize_rows, files, rows, importance, types))


def _quantize_model(
    _: Send, files: Installation, source: Path, output: Path, mix: str, overrides: Mapping[str, str]
) -> None:
    llama = Libllama(files)
    ffi, lib = llama.ffi, llama.lib
    patterns = [(ffi.new("char[]", name.encode()), FORMATS[kind].id) for name, kind in overrides.items()]
    table = ffi.new("struct llama_model_tensor_override[]", [*patterns, (ffi.NULL, 0)])
    params = ffi.new("llama_model_quantize_params *", lib.llama_model_quantize_default_params())
    params.ftype = getattr(lib, f"LLAMA_FTYPE_MOSTLY_{mix}")
    params.tt_overrides = table
    if lib.llama_model_quantize(os.fsencode(source), os.fsencode(output), params):
        raise ParityError(f"llama.cpp could not quantize the model as {mix}; check for a full disk")


def _quantize_rows(send: Send, files: Installation, rows: Floats, importance: Floats, types: Sequence[str]) -> None:
    llama = Libllama(files)
    ffi, ggml = llama.ffi, llama.base
    count, k = rows.shape
    for format in map(by_name, types):
        if not hasattr(ggml, f"GGML_TYPE_{format.name}"):
            raise ParityError(f"this llama.cpp has no type {format.name}; use the one from `make reference`")
        blocks = np.zeros((count, format.row_bytes(k)), np.uint8)
        required = ggml.ggml_quantize_requires_imatrix(format.id)
        matrix = ffi.from_buffer("float[]", importance.data) if required else ffi.NULL
        source = ffi.from_buffer("float[]", rows.data)
        ggml.ggml_quantize_chunk(format.id, source, ffi.from_buffer(blocks.data), 0, count, k, matrix)
        send((format.name, blocks))
