"""Tiny decoders that carry a state from token to token, in all of their layers or in some."""

from pathlib import Path

from parity.inputs.tiny_models.parts import (
    FFN_WIDTH,
    add_attention,
    add_ffn,
    language_model,
    set_heads,
    set_state_space,
)


def qwen35(path: Path) -> None:
    """Delta net, then gated attention with multi-section rope on part of each head, then delta net."""
    state, key_heads, value_heads = 32, 2, 4
    inner = value_heads * state
    mixed = 2 * key_heads * state + inner
    with language_model(path, "qwen35", layers=3) as model:
        set_heads(model, 64, 1e7)
        set_state_space(model, inner, state, value_heads)
        model.set({"feed_forward_length": FFN_WIDTH, "full_attention_interval": 2, "ssm.group_count": key_heads})
        model.set({"rope.dimension_count": 16, "rope.dimension_sections": [3, 3, 2, 0]})
        for layer, block in enumerate(model.blocks):
            if layer % 2:
                add_attention(model, block, 64, head_norms=True, gated=True)
            else:
                model.norm(f"{block}.attn_norm")
                model.matrix(f"{block}.attn_qkv", mixed, model.width, kind="Q5_0")
                model.matrix(f"{block}.attn_gate", inner, model.width, kind="Q4_0")
                model.floats(f"{block}.ssm_conv1d.weight", mixed, 4, spread=1)
                model.floats(f"{block}.ssm_dt.bias", value_heads, mean=-2, spread=1)
                model.floats(f"{block}.ssm_a", value_heads, mean=-1, spread=0.9)
                model.matrix(f"{block}.ssm_beta", value_heads, model.width)
                model.matrix(f"{block}.ssm_alpha", value_heads, model.width)
                model.norm(f"{block}.ssm_norm", state)
                model.matrix(f"{block}.ssm_out", model.width, inner)
            model.norm(f"{block}.post_attention_norm")
            add_ffn(model, block)


def mamba(path: Path) -> None:
    """A selective scan with a decay for each value of its state, and no attention."""
    state, rank = 16, 8
    with language_model(path, "mamba", width=64, output=None) as model:
        inner = 2 * model.width
        set_state_space(model, inner, state, rank)
        for block in model.blocks:
            model.norm(f"{block}.attn_norm")
            model.matrix(f"{block}.ssm_in", 2 * inner, model.width, kind="Q4_0")
            model.floats(f"{block}.ssm_conv1d.weight", inner, 4, spread=1)
            model.floats(f"{block}.ssm_conv1d.bias", inner)
            model.matrix(f"{block}.ssm_x", rank + 2 * state, inner)
            model.matrix(f"{block}.ssm_dt", inner, rank, kind="F32")
            model.floats(f"{block}.ssm_dt.bias", inner, mean=-2, spread=2)
            model.floats(f"{block}.ssm_a", inner, state, mean=-4, spread=3.9)
            model.floats(f"{block}.ssm_d", inner, mean=1)
            model.matrix(f"{block}.ssm_out", model.width, inner)


def mamba2(path: Path) -> None:
    """A scan with one decay for each head, and heads that share their B and C in groups."""
    state, heads, groups = 64, 8, 2
    with language_model(path, "mamba2", width=64, output=None) as model:
        inner = 2 * model.width
        mixed = inner + 2 * groups * state
        set_state_space(model, inner, state, heads)
        model.set({"ssm.group_count": groups, "attention.head_count": heads})  # b9222 counts its heads by this key
        for block in model.blocks:
            model.norm(f"{block}.attn_norm")
            model.matrix(f"{block}.ssm_in", inner + mixed + heads, model.width, kind="Q4_0")
            model.floats(f"{block}.ssm_conv1d.weight", mixed, 4, spread=1)
            model.floats(f"{block}.ssm_conv1d.bias", mixed)
            model.floats(f"{block}.ssm_dt.bias", heads, mean=-2, spread=2)
            model.floats(f"{block}.ssm_a", heads, 1, mean=-2, spread=1.9)
            model.floats(f"{block}.ssm_d", heads, 1, mean=1)
            model.norm(f"{block}.ssm_norm", groups, inner // groups)
            model.matrix(f"{block}.ssm_out", model.width, inner)
