"""Tiny models without a tokenizer, whose weights come out the same everywhere.

`python -m tests.trace.tiny_models LLAMA_DIR` records qwen-trace.gguf, which shows the pin's bits where it is not built.
"""

import math
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, quantize

from parity.inputs.noise import Noise
from parity.trace.options import Options
from parity.trace.record import record_trace

WIDTH, FFN_WIDTH, HEADS, KV_HEADS, LAYERS, VOCABULARY = 128, 192, 4, 2, 2, 96
KV_WIDTH = WIDTH // HEADS * KV_HEADS
QWEN_TRACE = Path(__file__).with_name("qwen-trace.gguf")


class Tensors:
    def __init__(self, writer, seed):
        self.writer, self.noise = writer, Noise(f"tiny model {seed}")

    def vector(self, name, size, mean):
        self.writer.add_tensor(name, mean + self.noise.floats(size) / 4)

    def matrix(self, name, rows, k, kind="Q8_0"):
        values, kind = self.noise.floats(rows, k) * np.float32(math.sqrt(3 / k)), GGMLQuantizationType[kind]
        self.writer.add_tensor(f"{name}.weight", quantize(values, kind), raw_dtype=kind)


@contextmanager
def decoder(path, architecture, seed):
    """Writes all but the layers' projections."""
    writer = GGUFWriter(path, architecture)
    writer.add_block_count(LAYERS)
    writer.add_context_length(256)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(FFN_WIDTH)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    writer.add_vocab_size(VOCABULARY)
    writer.add_tokenizer_model("none")
    add, blocks = Tensors(writer, seed), [f"blk.{layer}" for layer in range(LAYERS)]
    add.matrix("token_embd", VOCABULARY, WIDTH)
    add.matrix("output", VOCABULARY, WIDTH)
    for name in ("output_norm", *(f"{block}.{norm}" for block in blocks for norm in ("attn_norm", "ffn_norm"))):
        add.vector(f"{name}.weight", WIDTH, 1)
    yield add, blocks
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_tiny_qwen(path, seed=0):
    """Biases on Q, K and V, and NeoX rope."""
    with decoder(path, "qwen2", seed) as (add, blocks):
        for block in blocks:
            for name, rows in (("attn_q", WIDTH), ("attn_k", KV_WIDTH), ("attn_v", KV_WIDTH)):
                add.matrix(f"{block}.{name}", rows, WIDTH)
                add.vector(f"{block}.{name}.bias", rows, 0)
            add.matrix(f"{block}.attn_output", WIDTH, WIDTH, "Q5_0")
            add.matrix(f"{block}.ffn_gate", FFN_WIDTH, WIDTH, "Q4_0")
            add.matrix(f"{block}.ffn_up", FFN_WIDTH, WIDTH, "Q4_0")
            add.matrix(f"{block}.ffn_down", WIDTH, FFN_WIDTH)
    return path


def write_tiny_phi(path):
    """Fused projections, rope on part of each head with frequency factors, and weights that are not quantized."""
    with decoder(path, "phi3", 0) as (add, blocks):
        add.writer.add_rope_dimension_count(24)
        add.writer.add_rope_scaling_attn_factors(1.2)
        add.vector("rope_factors_long.weight", 12, 3)
        add.vector("rope_factors_short.weight", 12, 2)
        for block in blocks:
            add.matrix(f"{block}.attn_qkv", WIDTH + 2 * KV_WIDTH, WIDTH, "Q5_1")
            add.matrix(f"{block}.attn_output", WIDTH, WIDTH, "BF16")
            add.matrix(f"{block}.ffn_up", 2 * FFN_WIDTH, WIDTH, "F16")
            add.matrix(f"{block}.ffn_down", WIDTH, FFN_WIDTH, "F32")
    return path


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        model = write_tiny_qwen(Path(folder) / "qwen.gguf")
        record_trace(model, Path(sys.argv[1]), [5, 17, 3, 88, 41, 9], QWEN_TRACE, Options(steps=2))
