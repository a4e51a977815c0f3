"""The settings and layers that several tiny models share. Their weights have a mix of types, as in a Q4_K_M file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from parity.inputs.tiny_models.writer import VOCABULARY, ModelWriter, new_model

HEADS, KV_HEADS, FFN_WIDTH, CONTEXT = 4, 2, 256, 4096
WINDOW = 24  # shorter than the prompts, so that keys fall out of it


@contextmanager
def language_model(
    path: Path,
    architecture: str,
    *,
    embedding: str = "Q8_0",
    output: str | None = "Q8_0",
    width: int = 128,
    layers: int = 2,
) -> Iterator[ModelWriter]:
    """Gives a model that has all but its layers. Without a type for `output`, the embedding is its output head too."""
    with new_model(path, architecture, width=width, layers=layers) as model:
        model.set({"context_length": CONTEXT, "attention.layer_norm_rms_epsilon": 1e-6})
        model.matrix("token_embd", VOCABULARY, model.width, kind=embedding)
        model.norm("output_norm", bias=architecture == "gpt2")
        if output:
            model.matrix("output", VOCABULARY, model.width, kind=output)
        yield model


def set_heads(model: ModelWriter, size: int, rope_base: float) -> None:
    model.set({"attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS, "rope.freq_base": rope_base})
    model.set({"attention.key_length": size, "attention.value_length": size})


def set_experts(model: ModelWriter, count: int, used: int, width: int) -> None:
    model.set({"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": width})


def set_yarn(model: ModelWriter, factor: int) -> None:
    model.set({"rope.scaling.type": "yarn", "rope.scaling.factor": float(factor)})
    model.set({"rope.scaling.original_context_length": CONTEXT // factor})


def set_state_space(model: ModelWriter, inner: int, state: int, rank: int) -> None:
    model.set({"ssm.conv_kernel": 4, "ssm.inner_size": inner, "ssm.state_size": state, "ssm.time_step_rank": rank})


def add_attention(
    model: ModelWriter, block: str, size: int, *, head_norms: bool = False, gated: bool = False, bias: bool = False
) -> None:
    """Adds attention with heads of `size`. If it is `gated`, the projection of Q also gives a gate for each value."""
    model.norm(f"{block}.attn_norm")
    model.matrix(f"{block}.attn_q", HEADS * size * (2 if gated else 1), model.width, kind="Q4_0", bias=bias)
    model.matrix(f"{block}.attn_k", KV_HEADS * size, model.width, bias=bias)
    model.matrix(f"{block}.attn_v", KV_HEADS * size, model.width, bias=bias)
    model.matrix(f"{block}.attn_output", model.width, HEADS * size, kind="Q5_0", bias=bias)
    if head_norms:
        model.norm(f"{block}.attn_q_norm", size)
        model.norm(f"{block}.attn_k_norm", size)


def add_ffn(
    model: ModelWriter,
    block: str,
    *,
    width: int = FFN_WIDTH,
    suffix: str = "",
    experts: Sequence[int] = (),
    up: str = "Q4_0",
    down: str = "Q4_K",
    bias: bool = False,
) -> None:
    """Adds a gated feed-forward network. `up` and `down` are types, and `experts` is the shape of a stack of them."""
    model.matrix(f"{block}.ffn_gate{suffix}", *experts, width, model.width, kind=up, bias=bias)
    model.matrix(f"{block}.ffn_up{suffix}", *experts, width, model.width, kind=up, bias=bias)
    model.matrix(f"{block}.ffn_down{suffix}", *experts, model.width, width, kind=down, bias=bias)


def add_experts(
    model: ModelWriter, block: str, count: int, width: int, *, up: str = "Q4_0", down: str = "Q4_K", bias: bool = False
) -> None:
    """Adds a router, and `count` feed-forward networks for it to choose from."""
    model.matrix(f"{block}.ffn_gate_inp", count, model.width, kind="F32", bias=bias)
    add_ffn(model, block, width=width, suffix="_exps", experts=[count], up=up, down=down, bias=bias)
