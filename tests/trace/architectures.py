"""How the tests trace the tiny models, and more models that only they need."""

from itertools import cycle

from parity.formats import FORMATS
from parity.inputs.tiny_models import DECODERS
from parity.inputs.tiny_models.parts import FFN_WIDTH, HEADS, add_ffn, language_model
from parity.inputs.tiny_models.writer import VOCABULARY, new_model
from parity.trace.options import Options

ARCHITECTURES = {name: write for name, write in DECODERS.items() if name != "gemma4"}  # test_outputs.py has that one
WEIGHT_TYPES = [name for name, format in FORMATS.items() if format.dot_type]

# Enough tokens and threads for flash attention to work in tiles, with a tile left over.
PROMPT = [(7 * index * index + 3 * index + 5) % VOCABULARY for index in range(70)]
OPTIONS = Options(steps=2, threads=2, flash_attention=True)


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


def rwkv6(path):
    """Our backend leaves its scan to llama.cpp."""
    head, rank = 32, 32
    with new_model(path, "rwkv6") as model:
        width = model.width
        model.set({"context_length": 4096, "feed_forward_length": FFN_WIDTH, "attention.head_count": 0})
        model.set({"attention.layer_norm_epsilon": 1e-5, "wkv.head_size": head})
        model.set({"time_mix_extra_dim": rank, "time_decay_extra_dim": rank})
        for name in ("token_embd", "output"):
            model.matrix(name, VOCABULARY, width)
            model.norm(f"{name}_norm", bias=True)
        for block in model.blocks:
            for name in ("attn_norm", "attn_norm_2", "time_mix_ln"):
                model.norm(f"{block}.{name}", bias=True)
            for name in ("time_mix_lerp_x", "time_mix_decay", "channel_mix_lerp_k", "channel_mix_lerp_r"):
                model.floats(f"{block}.{name}.weight", width)
            model.floats(f"{block}.time_mix_lerp_fused.weight", 5, 1, 1, width)
            model.floats(f"{block}.time_mix_first.weight", width // head, head)
            model.matrix(f"{block}.time_mix_w1", 5 * rank, width, kind="F32")
            model.matrix(f"{block}.time_mix_w2", 5, width, rank, kind="F32")
            model.matrix(f"{block}.time_mix_decay_w1", rank, width, kind="F32")
            model.matrix(f"{block}.time_mix_decay_w2", width, rank, kind="F32")
            for name in ("key", "value", "receptance", "gate", "output"):
                model.matrix(f"{block}.time_mix_{name}", width, width)
            model.matrix(f"{block}.channel_mix_receptance", width, width)
            model.matrix(f"{block}.channel_mix_key", FFN_WIDTH, width)
            model.matrix(f"{block}.channel_mix_value", width, FFN_WIDTH)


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
