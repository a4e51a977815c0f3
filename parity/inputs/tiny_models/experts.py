"""Tiny decoders that route each token to some of their experts."""

from pathlib import Path

from parity.inputs.tiny_models.parts import (
    FFN_WIDTH,
    HEADS,
    WINDOW,
    add_attention,
    add_experts,
    add_ffn,
    language_model,
    set_experts,
    set_heads,
    set_yarn,
)


def mixtral(path: Path) -> None:
    """Llama with 8 experts, of which a token takes 2."""
    with language_model(path, "llama") as model:
        set_heads(model, 32, 1e6)
        model.set({"feed_forward_length": FFN_WIDTH, "expert_count": 8, "expert_used_count": 2})
        for block in model.blocks:
            add_attention(model, block, 32)
            model.norm(f"{block}.ffn_norm")
            add_experts(model, block, 8, FFN_WIDTH)


def qwen3moe(path: Path) -> None:
    """Many narrow experts, and a norm on each head of Q and K."""
    with language_model(path, "qwen3moe") as model:
        set_heads(model, 64, 1e6)
        set_experts(model, 32, 4, 64)
        model.set({"feed_forward_length": FFN_WIDTH})
        for block in model.blocks:
            add_attention(model, block, 64, head_norms=True)
            model.norm(f"{block}.ffn_norm")
            add_experts(model, block, 32, 64, down="Q8_0")


def gpt_oss(
    path: Path,
    *,
    width: int = 128,
    head: int = 64,
    experts: int = 8,
    used: int = 4,
    expert_width: int = 96,
    window: int = WINDOW,
) -> None:
    """Sinks, a sliding window in every other layer, YaRN, and MXFP4 experts with biases."""
    with language_model(path, "gpt-oss", width=width) as model:
        set_heads(model, head, 1.5e5)
        set_experts(model, experts, used, expert_width)
        set_yarn(model, 32)
        model.set({"feed_forward_length": expert_width, "attention.sliding_window": window})
        for block in model.blocks:
            add_attention(model, block, head, bias=True)
            model.floats(f"{block}.attn_sinks.weight", HEADS, mean=1, spread=2)
            model.norm(f"{block}.post_attention_norm")
            add_experts(model, block, experts, expert_width, up="MXFP4", down="MXFP4", bias=True)


def deepseek2(path: Path) -> None:
    """As DeepSeek V3: latent attention with keys longer than values, YaRN, groups of experts and a shared one."""
    query_rank, latent, rotated, unrotated, value, experts = 96, 64, 32, 32, 32, 16
    with language_model(path, "deepseek2", layers=3) as model:
        set_experts(model, experts, 4, 64)
        set_yarn(model, 32)
        model.set(
            {
                "feed_forward_length": FFN_WIDTH,
                "leading_dense_block_count": 1,
                "attention.head_count": HEADS,
                "attention.head_count_kv": 1,
                "attention.q_lora_rank": query_rank,
                "attention.kv_lora_rank": latent,
                "attention.key_length": latent + rotated,
                "attention.value_length": latent,
                "attention.key_length_mla": unrotated + rotated,
                "attention.value_length_mla": value,
                "rope.dimension_count": rotated,
                "rope.scaling.yarn_log_multiplier": 0.1,
                "expert_shared_count": 1,
                "expert_group_count": 4,
                "expert_group_used_count": 2,
                "expert_gating_func": 2,  # sigmoid
                "expert_weights_norm": True,
                "expert_weights_scale": 2.5,
            }
        )
        for block in model.blocks:
            model.norm(f"{block}.attn_norm")
            model.matrix(f"{block}.attn_q_a", query_rank, model.width, kind="Q4_0")
            model.norm(f"{block}.attn_q_a_norm", query_rank)
            model.matrix(f"{block}.attn_q_b", HEADS * (unrotated + rotated), query_rank)
            model.matrix(f"{block}.attn_kv_a_mqa", latent + rotated, model.width)
            model.norm(f"{block}.attn_kv_a_norm", latent)
            model.matrix(f"{block}.attn_k_b", HEADS, latent, unrotated, kind="Q5_0")
            model.matrix(f"{block}.attn_v_b", HEADS, value, latent)
            model.matrix(f"{block}.attn_output", model.width, HEADS * value)
            model.norm(f"{block}.ffn_norm")
        add_ffn(model, model.blocks[0])
        for block in model.blocks[1:]:
            add_experts(model, block, experts, 64, down="Q5_0")
            model.floats(f"{block}.exp_probs_b.bias", experts, spread=0.1)
            add_ffn(model, block, width=64, suffix="_shexp", down="Q8_0")
