"""A tiny model of each architecture, with the features of the real ones that shape the graph."""

from contextlib import contextmanager
from itertools import cycle

from gguf import PoolingType

from parity.formats import FORMATS
from parity.trace.options import Options
from tests.trace.model_writer import VOCABULARY, new_model

HEADS, KV_HEADS, FFN_WIDTH, CONTEXT = 4, 2, 256, 4096
WINDOW = 24  # shorter than the prompt, so that keys fall out of it
DECODER_START = 7
WEIGHT_TYPES = [name for name, format in FORMATS.items() if format.dot_type]

# Enough tokens and threads for flash attention to work in tiles, with a tile left over.
PROMPT = [(7 * index * index + 3 * index + 5) % VOCABULARY for index in range(70)]
OPTIONS = Options(steps=2, threads=2, flash_attention=True)


@contextmanager
def language_model(path, architecture, *, embedding="Q8_0", output="Q8_0", **sizes):
    """Writes all but the layers. Without `output`, the embedding serves for it."""
    with new_model(path, architecture, **sizes) as model:
        model.set({"context_length": CONTEXT, "attention.layer_norm_rms_epsilon": 1e-6})
        model.matrix("token_embd", VOCABULARY, model.width, kind=embedding)
        model.norm("output_norm", bias=architecture == "gpt2")
        if output:
            model.matrix("output", VOCABULARY, model.width, kind=output)
        yield model


def set_heads(model, size, rope_base):
    model.set({"attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS, "rope.freq_base": rope_base})
    model.set({"attention.key_length": size, "attention.value_length": size})


def set_experts(model, count, used, width):
    model.set({"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": width})


def set_yarn(model, factor):
    model.set({"rope.scaling.type": "yarn", "rope.scaling.factor": float(factor)})
    model.set({"rope.scaling.original_context_length": CONTEXT // factor})


def set_state_space(model, inner, state, rank):
    model.set({"ssm.conv_kernel": 4, "ssm.inner_size": inner, "ssm.state_size": state, "ssm.time_step_rank": rank})


def add_attention(model, block, size, *, head_norms=False, gated=False, bias=False):
    model.norm(f"{block}.attn_norm")
    model.matrix(f"{block}.attn_q", HEADS * size * (1 + gated), model.width, kind="Q4_0", bias=bias)
    model.matrix(f"{block}.attn_k", KV_HEADS * size, model.width, bias=bias)
    model.matrix(f"{block}.attn_v", KV_HEADS * size, model.width, bias=bias)
    model.matrix(f"{block}.attn_output", model.width, HEADS * size, kind="Q5_0", bias=bias)
    if head_norms:
        model.norm(f"{block}.attn_q_norm", size)
        model.norm(f"{block}.attn_k_norm", size)


def add_ffn(model, block, *, width=FFN_WIDTH, suffix="", experts=(), up="Q4_0", down="Q4_K", bias=False):
    model.matrix(f"{block}.ffn_gate{suffix}", *experts, width, model.width, kind=up, bias=bias)
    model.matrix(f"{block}.ffn_up{suffix}", *experts, width, model.width, kind=up, bias=bias)
    model.matrix(f"{block}.ffn_down{suffix}", *experts, model.width, width, kind=down, bias=bias)


def add_experts(model, block, count, width, *, bias=False, **kinds):
    model.matrix(f"{block}.ffn_gate_inp", count, model.width, kind="F32", bias=bias)
    add_ffn(model, block, width=width, suffix="_exps", experts=[count], bias=bias, **kinds)


def llama(path):
    """With Llama 3's frequency factors."""
    with language_model(path, "llama") as model:
        set_heads(model, 64, 5e5)
        model.set({"feed_forward_length": FFN_WIDTH})
        model.floats("rope_freqs.weight", 32, mean=4, spread=3)
        for block in model.blocks:
            add_attention(model, block, 64)
            model.norm(f"{block}.ffn_norm")
            add_ffn(model, block, down="Q6_K")


def mixtral(path):
    with language_model(path, "llama") as model:
        set_heads(model, 32, 1e6)
        model.set({"feed_forward_length": FFN_WIDTH, "expert_count": 8, "expert_used_count": 2})
        for block in model.blocks:
            add_attention(model, block, 32)
            model.norm(f"{block}.ffn_norm")
            add_experts(model, block, 8, FFN_WIDTH)


def qwen3(path, pooling=None):
    """With a pooling it is Qwen3-Embedding."""
    with language_model(path, "qwen3", output=None) as model:
        if pooling is not None:
            model.writer.add_pooling_type(pooling)
        set_heads(model, 64, 1e6)
        model.set({"feed_forward_length": FFN_WIDTH})
        for block in model.blocks:
            add_attention(model, block, 64, head_norms=True)
            model.norm(f"{block}.ffn_norm")
            add_ffn(model, block)


def qwen3moe(path):
    with language_model(path, "qwen3moe") as model:
        set_heads(model, 64, 1e6)
        set_experts(model, 32, 4, 64)
        model.set({"feed_forward_length": FFN_WIDTH})
        for block in model.blocks:
            add_attention(model, block, 64, head_norms=True)
            model.norm(f"{block}.ffn_norm")
            add_experts(model, block, 32, 64, down="Q8_0")


def qwen35(path):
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


def gemma3(path):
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


def gpt_oss(path, *, width=128, head=64, experts=8, used=4, expert_width=96, window=WINDOW):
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


def deepseek2(path):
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


def mamba(path):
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


def mamba2(path):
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


def gpt2(path):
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


def gemma4(path):
    """Its last two layers share the KV cache of earlier ones, so the graph gathers rows of the integer positions."""
    with language_model(path, "gemma4", output=None, layers=4) as model:
        set_heads(model, 32, 1e6)
        model.set({"attention.key_length_swa": 32, "attention.value_length_swa": 32, "attention.shared_kv_layers": 2})
        model.set({"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": [True, False] * 2})
        model.set({"feed_forward_length": FFN_WIDTH, "embedding_length_per_layer_input": 0})
        model.floats("rope_freqs.weight", 16, mean=4, spread=3)
        for block in model.blocks:
            add_attention(model, block, 32, head_norms=True)
            for norm in ("post_attention_norm", "ffn_norm", "post_ffw_norm"):
                model.norm(f"{block}.{norm}")
            add_ffn(model, block)


def cogvlm(path):
    """Its graph computes the logits of every token, whichever are asked for."""
    with language_model(path, "cogvlm") as model:
        model.set({"attention.head_count": HEADS, "feed_forward_length": FFN_WIDTH})
        for block in model.blocks:
            model.norm(f"{block}.attn_norm")
            model.norm(f"{block}.ffn_norm")
            for name in ("attn_qkv", "vis_attn_qkv"):
                model.matrix(f"{block}.{name}", 3 * model.width, model.width)
            for name in ("attn_output", "vis_attn_output"):
                model.matrix(f"{block}.{name}", model.width, model.width)
            add_ffn(model, block)
            model.matrix(f"{block}.vis_gate", FFN_WIDTH, model.width)
            model.matrix(f"{block}.vis_up", FFN_WIDTH, model.width)
            model.matrix(f"{block}.vis_down", model.width, FFN_WIDTH)


def bert(path, pooling=None):
    """An encoder with no output head. With the pooling RANK it is a reranker, which gives one score."""
    with new_model(path, "bert") as model:
        model.set({"context_length": 128, "feed_forward_length": FFN_WIDTH, "attention.causal": False})
        model.set({"attention.head_count": HEADS, "attention.layer_norm_epsilon": 1e-12})
        model.writer.add_token_type_count(2)
        if pooling is not None:
            model.writer.add_pooling_type(pooling)
        if pooling is PoolingType.RANK:
            model.matrix("cls", model.width, model.width, bias=True)
            model.matrix("cls.output", 1, model.width, kind="F32", bias=True)
        model.matrix("token_embd", VOCABULARY, model.width)
        model.matrix("token_types", 2, model.width, kind="F32")
        model.matrix("position_embd", 128, model.width, kind="F32")
        model.norm("token_embd_norm", bias=True)
        for block in model.blocks:
            for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
                model.matrix(f"{block}.{name}", model.width, model.width, bias=True)
            model.norm(f"{block}.attn_output_norm", bias=True)
            model.matrix(f"{block}.ffn_up", FFN_WIDTH, model.width, bias=True)
            model.matrix(f"{block}.ffn_down", model.width, FFN_WIDTH, bias=True)
            model.norm(f"{block}.layer_output_norm", bias=True)


def t5(path, *, decoder=True):
    """An encoder and a decoder with cross attention, both with relative position biases."""
    with new_model(path, "t5" if decoder else "t5encoder") as model:
        model.set({"context_length": 128, "feed_forward_length": FFN_WIDTH, "attention.head_count": HEADS})
        model.set({"attention.layer_norm_rms_epsilon": 1e-6, "attention.relative_buckets_count": 32})
        model.matrix("token_embd", VOCABULARY, model.width)
        attentions = {"enc": ["attn"]}
        if decoder:
            model.set({"decoder_start_token_id": DECODER_START})
            attentions["dec"] = ["attn", "cross_attn"]
        for stack, names in attentions.items():
            model.norm(f"{stack}.output_norm")
            model.floats(f"{stack}.blk.0.attn_rel_b.weight", 32, HEADS, spread=1)
            for block in (f"{stack}.{block}" for block in model.blocks):
                for name in names:
                    model.norm(f"{block}.{name}_norm")
                    for projection in "qkvo":
                        model.matrix(f"{block}.{name}_{projection}", model.width, model.width)
                model.norm(f"{block}.ffn_norm")
                add_ffn(model, block, down="Q8_0")


def every_type(path):
    """Each weight type is in a matmul and in experts."""
    kinds = cycle(WEIGHT_TYPES)
    with language_model(path, "llama", width=256, layers=-(-len(WEIGHT_TYPES) // 3), embedding="IQ3_S") as model:
        model.set({"attention.head_count": HEADS, "attention.head_count_kv": 1, "feed_forward_length": FFN_WIDTH})
        model.set({"expert_count": 2, "expert_used_count": 1})
        for block in model.blocks:
            query, value, output = next(kinds), next(kinds), next(kinds)
            model.norm(f"{block}.attn_norm")
            model.matrix(f"{block}.attn_q", model.width, model.width, kind=query)
            model.matrix(f"{block}.attn_k", model.width // HEADS, model.width)
            model.matrix(f"{block}.attn_v", model.width // HEADS, model.width, kind=value)
            model.matrix(f"{block}.attn_output", model.width, model.width, kind=output)
            model.norm(f"{block}.ffn_norm")
            model.matrix(f"{block}.ffn_gate_inp", 2, model.width, kind="F32")
            for name, kind in (("gate", query), ("up", value), ("down", output)):
                model.matrix(f"{block}.ffn_{name}_exps", 2, FFN_WIDTH, model.width, kind=kind)


ARCHITECTURES = {
    write.__name__.replace("_", "-"): write
    for write in (llama, mixtral, qwen3, qwen3moe, qwen35, gemma3, gpt_oss, deepseek2, mamba, mamba2, gpt2)
}
