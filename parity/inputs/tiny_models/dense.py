"""Tiny decoders with attention and one feed-forward network in each layer."""

from pathlib import Path

from gguf import PoolingType

from parity.inputs.tiny_models.parts import (
    CONTEXT,
    FFN_WIDTH,
    WINDOW,
    add_attention,
    add_ffn,
    language_model,
    set_heads,
)


def llama(path: Path) -> None:
    """Grouped heads, SwiGLU, and rope with Llama 3's frequency factors."""
    with language_model(path, "llama") as model:
        set_heads(model, 64, 5e5)
        model.set({"feed_forward_length": FFN_WIDTH})
        model.floats("rope_freqs.weight", 32, mean=4, spread=3)
        for block in model.blocks:
            add_attention(model, block, 64)
            model.norm(f"{block}.ffn_norm")
            add_ffn(model, block, down="Q6_K")


def qwen3(path: Path, pooling: PoolingType | None = None) -> None:
    """A norm on each head of Q and K, and a tied embedding. With a pooling it is Qwen3-Embedding."""
    with language_model(path, "qwen3", output=None) as model:
        if pooling is not None:
            model.writer.add_pooling_type(pooling)
        set_heads(model, 64, 1e6)
        model.set({"feed_forward_length": FFN_WIDTH})
        for block in model.blocks:
            add_attention(model, block, 64, head_norms=True)
            model.norm(f"{block}.ffn_norm")
            add_ffn(model, block)


def gemma3(path: Path) -> None:
    """A layer with a sliding window and one without, GEGLU, and soft-capped logits."""
    with language_model(path, "gemma3", output=None) as model:
        set_heads(model, 64, 1e6)
        model.set({"feed_forward_length": FFN_WIDTH, "final_logit_softcapping": 3.0})
        model.set({"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": 2})
        model.set({"rope.scaling.type": "linear", "rope.scaling.factor": 8.0})
        for block in model.blocks:
            add_attention(model, block, 64, head_norms=True)
            for norm in ("post_attention_norm", "ffn_norm", "post_ffw_norm"):
                model.norm(f"{block}.{norm}")
            add_ffn(model, block)


def gemma4(path: Path) -> None:
    """Its last two layers share the KV cache of earlier ones, so the graph gathers rows of the integer positions."""
    with language_model(path, "gemma4", output=None, layers=4) as model:
        set_heads(model, 32, 1e6)
        model.set({"attention.key_length_swa": 32, "attention.value_length_swa": 32, "attention.shared_kv_layers": 2})
        model.set({"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": [True, False] * 2})
        model.set({"feed_forward_length": FFN_WIDTH, "embedding_length_per_layer_input": 0})
        model.floats("rope_freqs.weight", 16, mean=4, spread=3)
        for block in model.blocks:
            add_attention(model, block, 32)
            # Its scores are not divided by the root of a head's size. Sharp attention would magnify every rounding.
            model.floats(f"{block}.attn_q_norm.weight", 32, mean=32**-0.5, spread=0.05)
            model.norm(f"{block}.attn_k_norm", 32)
            for norm in ("post_attention_norm", "ffn_norm", "post_ffw_norm"):
                model.norm(f"{block}.{norm}")
            add_ffn(model, block)


def gpt2(path: Path) -> None:
    """Learned positions, layer norm, GELU, and a bias on everything."""
    with language_model(path, "gpt2", output=None) as model:
        model.set({"attention.head_count": 2, "attention.layer_norm_epsilon": 1e-5, "feed_forward_length": FFN_WIDTH})
        model.matrix("position_embd", CONTEXT, model.width, kind="F32")
        for block in model.blocks:
            model.norm(f"{block}.attn_norm", bias=True)
            model.matrix(f"{block}.attn_qkv", 3 * model.width, model.width, kind="Q5_0", bias=True)
            model.matrix(f"{block}.attn_output", model.width, model.width, bias=True)
            model.norm(f"{block}.ffn_norm", bias=True)
            model.matrix(f"{block}.ffn_up", FFN_WIDTH, model.width, kind="Q4_0", bias=True)
            model.matrix(f"{block}.ffn_down", model.width, FFN_WIDTH, kind="Q6_K", bias=True)
