"""Makes a tiny Qwen2-style model with random weights: biases on Q, K and V, NeoX rope, and no tokenizer."""

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, quantize

WIDTH, FFN_WIDTH, HEADS, KV_HEADS, LAYERS, VOCABULARY = 128, 192, 4, 2, 2, 96
KV_WIDTH = WIDTH // HEADS * KV_HEADS


def write_tiny_qwen(path, seed=0):
    random = np.random.default_rng(seed)
    writer = GGUFWriter(path, "qwen2")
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

    def vector(name, size, mean):
        writer.add_tensor(name, random.normal(mean, 0.2, size).astype(np.float32))

    def matrix(name, rows, k, kind="Q8_0"):
        values = random.normal(0, k**-0.5, (rows, k)).astype(np.float32)
        kind = GGMLQuantizationType[kind]
        writer.add_tensor(f"{name}.weight", quantize(values, kind), raw_dtype=kind)

    matrix("token_embd", VOCABULARY, WIDTH)
    matrix("output", VOCABULARY, WIDTH)
    vector("output_norm.weight", WIDTH, 1)
    for block in (f"blk.{layer}" for layer in range(LAYERS)):
        vector(f"{block}.attn_norm.weight", WIDTH, 1)
        vector(f"{block}.ffn_norm.weight", WIDTH, 1)
        for name, rows in (("attn_q", WIDTH), ("attn_k", KV_WIDTH), ("attn_v", KV_WIDTH)):
            matrix(f"{block}.{name}", rows, WIDTH)
            vector(f"{block}.{name}.bias", rows, 0)
        matrix(f"{block}.attn_output", WIDTH, WIDTH, "Q5_0")
        matrix(f"{block}.ffn_gate", FFN_WIDTH, WIDTH, "Q4_0")
        matrix(f"{block}.ffn_up", FFN_WIDTH, WIDTH, "Q4_0")
        matrix(f"{block}.ffn_down", WIDTH, FFN_WIDTH)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
