"""Writes a GGUF without a tokenizer, whose random weights come out the same everywhere."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, TensorInfo, quantize

from parity.formats import by_name
from parity.inputs.gguf_reader import GgufFile
from parity.inputs.noise import Noise
from parity.inputs.real import real_weights

VOCABULARY = 96
QUANTIZED_BY_GGUF = ("F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4")


class ModelWriter:
    """Adds settings and tensors to a model. Shapes are in NumPy's order."""

    def __init__(self, writer: GGUFWriter, width: int, layers: int, seed: int) -> None:
        self.writer, self.width, self._noise = writer, width, Noise(f"tiny model {seed}")
        self.blocks = [f"blk.{layer}" for layer in range(layers)]  # how the names of each layer's tensors begin

    def set(self, settings: Mapping[str, Any]) -> None:
        """Adds GGUF keys, which are given without the architecture's name."""
        adders: dict[type, Callable[[str, Any], None]] = {
            bool: self.writer.add_bool,
            int: self.writer.add_uint32,
            float: self.writer.add_float32,
            str: self.writer.add_string,
            list: self.writer.add_array,
        }
        for key, value in settings.items():
            adders[type(value)](f"{self.writer.arch}.{key}", value)

    def floats(self, name: str, *shape: int, mean: float = 0.0, spread: float = 0.25) -> None:
        """Adds an F32 tensor whose values lie within `spread` of `mean`."""
        self.writer.add_tensor(name, np.float32(mean) + self._noise.floats(*shape) * np.float32(spread))

    def norm(self, name: str, *shape: int, bias: bool = False) -> None:
        """Adds a norm's weights, which are as wide as the model unless a shape is given."""
        self.floats(f"{name}.weight", *shape or [self.width], mean=1)
        if bias:
            self.floats(f"{name}.bias", *shape or [self.width])

    def matrix(self, name: str, *shape: int, kind: str = "Q8_0", bias: bool = False) -> None:
        """Adds weights of the type `kind`, whose products are about as large as their input. If the gguf package
        cannot quantize to that type, they are a real model's blocks, shuffled."""
        format = by_name(kind)
        if kind in QUANTIZED_BY_GGUF:
            values = self._noise.floats(*shape) * np.float32(math.sqrt(3 / shape[-1]))
            data = quantize(values, GGMLQuantizationType[kind])
        else:
            pool = real_weights(format).reshape(-1, format.block_bytes)
            picks = (self._noise.floats(math.prod(shape) // format.block_size) + 1) * (len(pool) / 2)
            data = pool[picks.astype(int) % len(pool)]
        # gguf's table lacks the newest types, so the tensor goes in as bytes and is then described.
        weight, tensors = f"{name}.weight", self.writer.tensors[0]
        self.writer.add_tensor(weight, data.view(np.int8).reshape(-1))
        tensors[weight] = TensorInfo(shape, format.id, data.nbytes, tensors[weight].tensor)  # type: ignore[arg-type]
        if bias:
            self.floats(f"{name}.bias", *shape[:-1])


@contextmanager
def new_model(
    path: Path, architecture: str, *, width: int = 128, layers: int = 2, seed: int = 0
) -> Iterator[ModelWriter]:
    """Gives an empty model to fill, and writes it when the block ends."""
    writer = GGUFWriter(path, architecture)
    writer.add_tokenizer_model("none")
    model = ModelWriter(writer, width, layers, seed)
    model.set({"block_count": layers, "embedding_length": width, "vocab_size": VOCABULARY})
    yield model
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_in_f16(model: GgufFile, path: Path) -> None:
    """Writes a copy of a tiny decoder whose quantized weights are F16."""
    architecture = model.metadata["general.architecture"]
    prefix = f"{architecture}."
    settings = {key.removeprefix(prefix): value for key, value in model.metadata.items() if key.startswith(prefix)}
    width, layers, _ = (settings.pop(key) for key in ("embedding_length", "block_count", "vocab_size"))
    with new_model(path, architecture, width=width, layers=layers) as copy:
        copy.set(settings)
        for name, tensor in model.tensors.items():
            values = tensor.format.dequantize(tensor.data).reshape(tensor.shape)
            copy.writer.add_tensor(name, values.astype(np.float16) if tensor.format.block_size > 1 else values)
