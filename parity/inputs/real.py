"""The real weights and activations among the fixtures."""

from functools import cache

import numpy as np

from parity.arrays import Bytes, Floats
from parity.formats import Format
from parity.inputs.gguf_reader import GgufFile, read_gguf
from parity.locate import FIXTURES

NEEDS_IMPORTANCE = ("IQ2_XXS", "IQ2_XS", "IQ1_S")


@cache
def fixture(name: str) -> GgufFile:
    return read_gguf(FIXTURES / f"{name}.gguf")


def real_weights(fmt: Format) -> Bytes:
    """16 rows of 1,536 weights, quantized by llama.cpp."""
    return fixture("slices").tensors[fmt.name].data


def real_importance(fmt: Format, k: int) -> Floats | None:
    if fmt.name not in NEEDS_IMPORTANCE:
        return None
    return np.resize(fixture("slices").tensors["importance"].data.view(np.float32), k)


def real_activations(tokens: int, k: int) -> Floats:
    """Rows that a layer received. For other lengths the longest rows are chained, keeping their blocks whole."""
    tensors = fixture("activations").tensors
    rows = tensors.get(str(k), tensors["1536"]).data.view(np.float32)
    chained = np.arange(tokens)[:, None] + np.arange(-(-k // rows.shape[1]))
    return np.ascontiguousarray(rows[chained % len(rows)].reshape(tokens, -1)[:, :k])
