"""Writes a GGUF without a tokenizer, whose random weights come out the same everywhere."""

import math
from contextlib import contextmanager
from functools import cache

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, TensorInfo, quantize

from parity.formats import by_name
from parity.inputs.gguf_reader import read_gguf
from parity.inputs.noise import Noise
from parity.locate import FIXTURES

VOCABULARY = 96
QUANTIZED_BY_GGUF = ("F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4")


@cache
def real_blocks(kind):
    return read_gguf(FIXTURES / "slices.gguf").tensors[kind].data.reshape(-1, by_name(kind).block_bytes)


class ModelWriter:
    """Shapes are in NumPy's order. Settings are GGUF's keys, less the architecture's name."""

    def __init__(self, writer, width, layers, seed):
        self.writer, self.width, self.noise = writer, width, Noise(f"tiny model {seed}")
        self.blocks = [f"blk.{layer}" for layer in range(layers)]

    def set(self, settings):
        for key, value in settings.items():
            add = {
                bool: self.writer.add_bool,
                int: self.writer.add_uint32,
                float: self.writer.add_float32,
                str: self.writer.add_string,
                list: self.writer.add_array,
            }[type(value)]
            add(f"{self.writer.arch}.{key}", value)

    def floats(self, name, *shape, mean=0.0, spread=0.25):
        self.writer.add_tensor(name, np.float32(mean) + self.noise.floats(*shape) * np.float32(spread))

    def norm(self, name, *shape, bias=False):
        self.floats(f"{name}.weight", *shape or [self.width], mean=1)
        if bias:
            self.floats(f"{name}.bias", *shape or [self.width])

    def matrix(self, name, *shape, kind="Q8_0", bias=False):
        """It keeps the size of its input, unless gguf cannot make the type: then it is real blocks, shuffled."""
        format = by_name(kind)
        if kind in QUANTIZED_BY_GGUF:
            values = self.noise.floats(*shape) * np.float32(math.sqrt(3 / shape[-1]))
            data = quantize(values, GGMLQuantizationType[kind])
        else:
            pool = real_blocks(kind)
            picks = (self.noise.floats(math.prod(shape) // format.block_size) + 1) * (len(pool) / 2)
            data = pool[picks.astype(int) % len(pool)]
        # gguf's table lacks the newest types, so the tensor goes in as bytes and is then described.
        self.writer.add_tensor(f"{name}.weight", data.view(np.int8).reshape(-1))
        tensors = self.writer.tensors[0]
        tensors[f"{name}.weight"] = TensorInfo(shape, format.id, data.nbytes, tensors[f"{name}.weight"].tensor)
        if bias:
            self.floats(f"{name}.bias", *shape[:-1])


@contextmanager
def new_model(path, architecture, *, width=128, layers=2, seed=0):
    writer = GGUFWriter(path, architecture)
    writer.add_tokenizer_model("none")
    model = ModelWriter(writer, width, layers, seed)
    model.set({"block_count": layers, "embedding_length": width, "vocab_size": VOCABULARY})
    yield model
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
