"""Tiny random checkpoints of transformers, and the GGUF files that llama.cpp's converter makes of them."""

import subprocess
import sys
from functools import cache
from pathlib import Path

import tokenizers
import torch
import transformers

from parity.jobs.verify.corpus import TEXTS
from parity.reference.ggml_backend import pinned_source

VOCABULARY = 448
END, TURN_START, TURN_END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
COMMON = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2}
COMMON |= {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 0}
HEADS = {"num_attention_heads": 4, "max_position_embeddings": 256}
DENSE = HEADS | {"intermediate_size": 96, "num_key_value_heads": 2}
SIZED_HEADS = DENSE | {"head_dim": 32}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
WINDOW = {"sliding_window": 48}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
LATENT = DENSE | {
    **{"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32, "v_head_dim": 16},
    **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "first_k_dense_replace": 1, "moe_intermediate_size": 32},
    **{"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1},
}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 50_000.0, **settings}}


ORIGINAL = "original_max_position_embeddings"
SCALED = {"factor": 4.0, ORIGINAL: 64}
LONG = {"head_dim": 128, "max_position_embeddings": 131_072}
LLAMA_3_2 = {"rope_theta": 500_000.0, "factor": 32.0, ORIGINAL: 8192, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FACTORS = {"short_factor": [1 + at / 8 for at in range(8)], "long_factor": [1.0 + at for at in range(8)], ORIGINAL: 256}
# By our name: transformers' model type, and its settings.
ARCHITECTURES = {
    "llama": ("llama", DENSE | rope("default")),
    # As in many small models, the embeddings outweigh the layers.
    "llama-bfloat16": ("llama", DENSE | rope("default") | {"dtype": "bfloat16", "vocab_size": 2048}),
    "llama-biases": ("llama", DENSE | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-linear": ("llama", DENSE | rope("linear", factor=4.0)),
    "llama3": ("llama", DENSE | rope("llama3", **SCALED, low_freq_factor=1.0, high_freq_factor=4.0)),
    "llama3-long": ("llama", DENSE | LONG | rope("llama3", **LLAMA_3_2)),
    "mistral": ("mistral", DENSE | {"sliding_window": None}),
    "mistral-window": ("mistral", DENSE | WINDOW),
    "mixtral": ("mixtral", DENSE | LOCAL_EXPERTS),
    "qwen2": ("qwen2", DENSE),
    "qwen2-yarn": ("qwen2", DENSE | rope("yarn", **SCALED)),
    "qwen3-yarn-long": ("qwen3", DENSE | LONG | rope("yarn", rope_theta=1e6, factor=4.0, **{ORIGINAL: 32_768})),
    "qwen2-moe": ("qwen2_moe", DENSE | EXPERTS | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}),
    "qwen3": ("qwen3", SIZED_HEADS),
    "qwen3-moe": ("qwen3_moe", SIZED_HEADS | EXPERTS | {"moe_intermediate_size": 32, "norm_topk_prob": True}),
    "gemma": ("gemma", SIZED_HEADS),
    "gemma2": ("gemma2", SIZED_HEADS | ALTERNATING | {"query_pre_attn_scalar": 32, "attn_logit_softcapping": 5.0}),
    "gemma3": ("gemma3_text", SIZED_HEADS | WINDOW | {"query_pre_attn_scalar": 32, "num_hidden_layers": 6}),
    "phi2": ("phi", DENSE | {"num_key_value_heads": 4, "intermediate_size": 256}),
    "phi3": ("phi3", DENSE | {"original_max_position_embeddings": 256}),
    "phi3-longrope": ("phi3", DENSE | {ORIGINAL: 256, "max_position_embeddings": 1024} | rope("longrope", **FACTORS)),
    "gpt2": ("gpt2", HEADS | {"n_ctx": 256}),
    "bloom": ("bloom", {"num_attention_heads": 4}),
    "falcon": ("falcon", HEADS | {"num_kv_heads": 1, "max_position_embeddings": 2048}),
    "starcoder2": ("starcoder2", DENSE),
    "stablelm": ("stablelm", DENSE),
    "olmo": ("olmo", DENSE | {"clip_qkv": 2.0}),
    "olmo2": ("olmo2", DENSE),
    "olmoe": ("olmoe", DENSE | EXPERTS | {"num_key_value_heads": 4}),
    "cohere": ("cohere", DENSE),
    "cohere2": ("cohere2", DENSE | WINDOW | {"rotary_pct": 1.0, "num_hidden_layers": 4}),
    "granite": ("granite", DENSE | {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}),
    "granite-moe": ("granitemoe", DENSE | LOCAL_EXPERTS | {"attention_multiplier": 0.2}),
    "smollm3": ("smollm3", DENSE | {"num_hidden_layers": 4}),
    "deepseek3": ("deepseek_v3", LATENT | {"scoring_func": "sigmoid"}),
    "deepseek3-resaved": ("deepseek_v3", LATENT),
    "mamba": ("mamba", {"state_size": 16}),
    "mamba2": ("mamba2", {"state_size": 16, "num_heads": 8, "head_dim": 16, "n_groups": 1, "chunk_size": 16}),
    "jamba": ("jamba", DENSE | EXPERTS | {"attn_layer_period": 2, "attn_layer_offset": 1}),
    "lfm2": ("lfm2", DENSE | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
}
# Where the pin does not compute what transformers does.
REAL_DIFFERENCES = {
    "mistral-window": "differs: llama.cpp has no sliding window for this architecture",
    "deepseek3-resaved": "differs: transformers does not save scoring_func, so the GGUF gates by softmax",
}


@cache
def _tokenizer():
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(TEXTS, VOCABULARY, 1, show_progress=False, special_tokens=[END, TURN_START, TURN_END])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, bos_token=END, eos_token=TURN_END, pad_token=END, chat_template=TEMPLATE
    )


def write_checkpoint(folder: Path, name: str, seed: int = 0) -> Path:
    model_type, settings = ARCHITECTURES[name]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **COMMON | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    # transformers starts with tiny matrices, norms of ones and biases of zeros, which would hide most faults.
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * (0.1 if weight.ndim > 1 else 0.2)
    model.to(getattr(torch, settings.get("dtype", "float32"))).save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return folder


def write_conversions(folder: Path, names) -> None:
    """Writes the checkpoint NAME for each architecture, and has the pin's converter make NAME.gguf of it."""
    checkpoints = [write_checkpoint(folder / name, name) for name in names]
    source = pinned_source("converter", (".py",))
    subprocess.run([sys.executable, Path(__file__).with_name("convert.py"), source, *checkpoints], check=True)
