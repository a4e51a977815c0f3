"""Writes two layers of a real model's size, for `parity bench`.

    python bench/sized_models.py OUT.gguf TYPE [--experts]

The layers are Llama 3 8B's, or with --experts Qwen3-30B-A3B's. TYPE is a weight type or Q4_K_M. The weights are made
up and the vocabulary is tiny, so the time is that of the layers alone.
"""

import argparse
from pathlib import Path

from parity.inputs.tiny_models.parts import language_model
from parity.inputs.tiny_models.writer import ModelWriter

HEADS, HEAD_SIZE = 32, 128


def types_by_layer(name: str) -> list[tuple[str, str]]:
    """For each layer, the type of most matrices and that of V and the down projection."""
    if name == "Q4_K_M":
        return [("Q4_K", "Q6_K"), ("Q4_K", "Q4_K")]  # llama.cpp gives half of the layers more bits
    return [(name, name)] * 2


def add_attention(model: ModelWriter, block: str, kv_heads: int, usual: str, wider: str) -> None:
    for norm in ("attn_norm", "ffn_norm"):
        model.floats(f"{block}.{norm}.weight", model.width, mean=0.1, spread=0.02)  # keeps the scores moderate
    model.matrix(f"{block}.attn_q", HEADS * HEAD_SIZE, model.width, kind=usual)
    model.matrix(f"{block}.attn_k", kv_heads * HEAD_SIZE, model.width, kind=usual)
    model.matrix(f"{block}.attn_v", kv_heads * HEAD_SIZE, model.width, kind=wider)
    model.matrix(f"{block}.attn_output", model.width, HEADS * HEAD_SIZE, kind=usual)


def set_heads(model: ModelWriter, kv_heads: int) -> None:
    model.set({"attention.head_count": HEADS, "attention.head_count_kv": kv_heads})
    model.set({"attention.key_length": HEAD_SIZE, "attention.value_length": HEAD_SIZE})


def write_dense(path: Path, name: str) -> None:
    kv_heads, ffn_width = 8, 14336
    with language_model(path, "llama", width=4096) as model:
        set_heads(model, kv_heads)
        model.set({"feed_forward_length": ffn_width})
        for block, (usual, wider) in zip(model.blocks, types_by_layer(name), strict=True):
            add_attention(model, block, kv_heads, usual, wider)
            model.matrix(f"{block}.ffn_gate", ffn_width, model.width, kind=usual)
            model.matrix(f"{block}.ffn_up", ffn_width, model.width, kind=usual)
            model.matrix(f"{block}.ffn_down", model.width, ffn_width, kind=wider)


def write_experts(path: Path, name: str) -> None:
    kv_heads, experts, expert_width = 4, 128, 768
    with language_model(path, "qwen3moe", width=2048) as model:
        set_heads(model, kv_heads)
        model.set({"feed_forward_length": 6144, "expert_feed_forward_length": expert_width})
        model.set({"expert_count": experts, "expert_used_count": 8})
        for block, (usual, wider) in zip(model.blocks, types_by_layer(name), strict=True):
            add_attention(model, block, kv_heads, usual, wider)
            model.norm(f"{block}.attn_q_norm", HEAD_SIZE)
            model.norm(f"{block}.attn_k_norm", HEAD_SIZE)
            model.matrix(f"{block}.ffn_gate_inp", experts, model.width, kind="F32")
            model.matrix(f"{block}.ffn_gate_exps", experts, expert_width, model.width, kind=usual)
            model.matrix(f"{block}.ffn_up_exps", experts, expert_width, model.width, kind=usual)
            model.matrix(f"{block}.ffn_down_exps", experts, model.width, expert_width, kind=wider)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("type")
    parser.add_argument("--experts", action="store_true")
    arguments = parser.parse_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists")
    write = write_experts if arguments.experts else write_dense
    write(arguments.out, arguments.type)


if __name__ == "__main__":
    main()
