"""Tiny models that read a whole prompt at once."""

from pathlib import Path

from gguf import PoolingType

from parity.inputs.tiny_models.parts import (
    FFN_WIDTH,
    HEADS,
    add_ffn,
)
from parity.inputs.tiny_models.writer import VOCABULARY, new_model

DECODER_START = 7  # the token that T5's decoder begins with


def bert(path: Path, pooling: PoolingType | None = None) -> None:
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


def t5(path: Path, *, decoder: bool = True) -> None:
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
