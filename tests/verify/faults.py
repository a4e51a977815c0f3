"""Faults of a conversion, each made in a sound GGUF file, with the finding that names it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, TokenType


@dataclass
class Contents:
    keys: dict
    tensors: dict  # float32 arrays, or the bytes of a quantized one with its type


def rewrite(source: Path, target: Path, change: Callable[[Contents], object]) -> Path:
    reader = gguf.GGUFReader(source)
    fields = {name: field for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    contents = Contents(
        {name: field.contents() for name, field in fields.items()},
        {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type).copy() for tensor in reader.tensors},
    )
    change(contents)
    writer = gguf.GGUFWriter(target, contents.keys.pop("general.architecture"))
    for name, value in contents.keys.items():
        writer.add_key_value(name, value, *(fields[name].types if name in fields else [_type_of(value)]))
    for name, tensor in contents.tensors.items():
        values, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(values), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def _type_of(value):
    return GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)


def set_key(name, value):
    return lambda contents: contents.keys.update({name: value})


def change_key(name, change):
    return lambda contents: contents.keys.update({name: change(contents.keys[name])})


def _named(table, parts):
    """A whole name, or else all the names with one of these parts."""
    names = [name for name in parts if name in table] or [name for name in table if any(map(name.count, parts))]
    assert names
    return names


def drop_keys(*parts):
    return lambda contents: [contents.keys.pop(name) for name in _named(contents.keys, parts)]


def drop_tensors(*parts):
    return lambda contents: [contents.tensors.pop(name) for name in _named(contents.tensors, parts)]


def change_tensors(change, *parts):
    def apply(contents):
        for name in _named(contents.tensors, parts):
            contents.tensors[name] = change(contents.tensors[name])

    return apply


def swap_tensors(first, second):
    def apply(contents):
        for name in _named(contents.tensors, [first]):
            other, tensors = name.replace(first, second), contents.tensors
            tensors[name], tensors[other] = tensors[other], tensors[name]

    return apply


def together(*changes):
    return lambda contents: [change(contents) for change in changes]


def quantize(kind=GGMLQuantizationType.Q4_0):
    def apply(contents):
        for name, values in contents.tensors.items():
            if values.ndim > 1 and values.shape[-1] % 32 == 0 and "gate_inp" not in name:
                contents.tensors[name] = gguf.quantize(values, kind), kind

    return apply


def _dequantize(contents):
    for name, tensor in contents.tensors.items():
        if isinstance(tensor, tuple):
            contents.tensors[name] = gguf.dequantize(*tensor)


def _with(index, value):
    def change(values):
        values[index] = value
        return values

    return change


def _swapped(first, second):
    def change(values):
        order = list(range(len(values)))
        order[first], order[second] = second, first
        return values[order] if isinstance(values, np.ndarray) else [values[at] for at in order]

    return change


def _replaced(old, new):
    return lambda text: text.replace(old, new)


def _interleaved(size):
    return lambda values: values.reshape(-1, 2, size // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def _in_halves(size):
    return lambda values: values.reshape(-1, size // 2, 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def _noise(values):
    return np.random.default_rng(0).normal(0, values.std(), values.shape).astype(np.float32)


@dataclass(frozen=True)
class Fault:
    architecture: str
    change: Callable[[Contents], object]
    stage: str
    key: str | None = None
    tensor: str | None = None
    layer: int | None = None

    def is_named_by(self, finding) -> bool:
        wanted = {"stage": self.stage, "key": self.key, "tensor": self.tensor, "layer": self.layer}
        return all(getattr(finding, name) == value for name, value in wanted.items() if value is not None)


def _key(architecture, stage, name, value):
    """None takes the key out, and a function changes its value."""
    change = drop_keys(name) if value is None else (change_key if callable(value) else set_key)(name, value)
    return Fault(architecture, change, stage, name)


def _tensor(architecture, name, change):
    return Fault(architecture, change_tensors(change, name) if change else drop_tensors(name), "weights", tensor=name)


def _tensors(architecture, change, first):
    return Fault(architecture, change, "weights", tensor=first)


FAULTS = {
    "eos": _key("llama", "metadata", "tokenizer.ggml.eos_token_id", 1),
    "bos": _key("llama", "metadata", "tokenizer.ggml.bos_token_id", 7),
    "adds bos": _key("llama", "metadata", "tokenizer.ggml.add_bos_token", True),
    "adds eos": _key("llama", "metadata", "tokenizer.ggml.add_eos_token", True),
    "ends a turn at a letter": _key("llama", "metadata", "tokenizer.ggml.eot_token_id", 70),
    "control token as text": _key("llama", "metadata", "tokenizer.ggml.token_type", _with(1, int(TokenType.NORMAL))),
    "plain token as the user's": _key(
        "llama", "metadata", "tokenizer.ggml.token_type", _with(300, int(TokenType.USER_DEFINED))
    ),
    "context length": _key("llama", "metadata", "llama.context_length", 128),
    "pre-tokenizer": _key("llama", "tokenizer", "tokenizer.ggml.pre", "qwen2"),
    "no pre-tokenizer": _key("llama", "tokenizer", "tokenizer.ggml.pre", None),
    "last merge lost": _key("llama", "tokenizer", "tokenizer.ggml.merges", lambda merges: merges[:-1]),
    "merges reversed": _key("llama", "tokenizer", "tokenizer.ggml.merges", lambda merges: merges[::-1]),
    "two tokens swapped": _key("llama", "tokenizer", "tokenizer.ggml.tokens", _swapped(300, 301)),
    "no template": _key("llama", "template", "tokenizer.chat_template", None),
    "template's newline": _key("llama", "template", "tokenizer.chat_template", _replaced("ant\n", "ant")),
    "template's tools": _key("llama", "template", "tokenizer.chat_template", _replaced("if tools", "if 0")),
    "one row of zeros": _tensor("llama", "token_embd.weight", _with(440, 0)),
    "embeddings shifted": _tensor("llama", "token_embd.weight", lambda rows: np.roll(rows, 1, 0)),
    "embeddings scaled": _tensor("gemma", "token_embd.weight", lambda rows: rows * 8),
    "two rows of the head swapped": _tensor("llama", "output.weight", _swapped(300, 301)),
    "infinite value": _tensor("llama", "blk.1.ffn_up.weight", _with((3, 4), np.inf)),
    "another tensor": _tensor("llama", "blk.1.ffn_down.weight", _noise),
    "transposed": _tensor("llama", "blk.1.attn_output.weight", np.transpose),
    "scaled a little": _tensor("llama", "blk.1.attn_v.weight", lambda rows: rows * np.float32(1.02)),
    "norm of ones": _tensor("llama", "blk.1.ffn_norm.weight", np.ones_like),
    "bias of zeros": _tensor("qwen2", "blk.1.attn_v.bias", np.zeros_like),
    "bias lost": _tensor("llama-biases", "blk.1.attn_output.bias", None),
    "matrix lost": _tensor("llama", "blk.1.ffn_up.weight", None),
    "rope's factors lost": _tensor("llama3", "rope_freqs.weight", None),
    "rope's factors inverted": _tensor("llama3", "rope_freqs.weight", np.reciprocal),
    "rope's last factor": _tensor("llama3-long", "rope_freqs.weight", _with(-1, 8)),
    "rope's short factors": _tensor("phi3-longrope", "rope_factors_short.weight", np.ones_like),
    "rope's long factors": _tensor("phi3-longrope", "rope_factors_long.weight", np.ones_like),
    "all through Q4_0": _tensors("llama", together(quantize(), _dequantize), "output.weight"),
    "experts swapped": _tensor("mixtral", "blk.1.ffn_down_exps.weight", _swapped(1, 2)),
    "router's rows swapped": _tensor("mixtral", "blk.1.ffn_gate_inp.weight", _swapped(1, 2)),
    "fused halves swapped": _tensor("phi3", "blk.1.ffn_up.weight", lambda rows: np.roll(rows, len(rows) // 2, 0)),
    "positions shifted": _tensor("gpt2", "position_embd.weight", lambda rows: np.roll(rows, 2, 0)),
    "square matrix not transposed": _tensor("gpt2", "blk.0.attn_output.weight", np.transpose),
    "no -exp": _tensor("mamba", "blk.1.ssm_a", lambda values: np.log(-values)),
    "convolution reversed": _tensor("mamba", "blk.0.ssm_conv1d.weight", lambda rows: rows[:, ::-1]),
    "wrong shape": _tensor("llama", "blk.1.ffn_down.weight", np.transpose),
    "head lost": _tensor("llama", "output.weight", None),
    "Q and K not permuted": _tensors("llama", change_tensors(_in_halves(16), "_q.", "_k."), "blk.0.attn_q.weight"),
    "K not permuted": _tensors("llama", change_tensors(_in_halves(16), "_k."), "blk.0.attn_k.weight"),
    "Q and K permuted": _tensors("qwen2", change_tensors(_interleaved(16), "_q.", "_k."), "blk.0.attn_q.weight"),
    "Q's bias not permuted": _tensors("llama-biases", change_tensors(_in_halves(16), "_q.bias"), "blk.0.attn_q.bias"),
    "1 not added": _tensors("gemma", change_tensors(lambda norm: norm - 1, "norm"), "blk.0.attn_norm.weight"),
    "1 not added to K's norm": _tensor("gemma3", "blk.3.attn_k_norm.weight", lambda norm: norm - 1),
    "1 added": _tensor("llama", "output_norm.weight", lambda norm: norm + 1),
    "gate and up swapped": _tensors("llama", swap_tensors("1.ffn_gate", "1.ffn_up"), "blk.1.ffn_gate.weight"),
    "experts' gate and up swapped": _tensors(
        "mixtral", swap_tensors("gate_exps", "up_exps"), "blk.0.ffn_gate_exps.weight"
    ),
    "norms swapped": _tensors(
        "gemma2", swap_tensors("ffn_norm", "post_attention_norm"), "blk.0.post_attention_norm.weight"
    ),
    "layers swapped": Fault("smollm3", swap_tensors("blk.1.", "blk.2."), "weights", layer=1),
    "last layer lost": Fault(
        "llama", together(drop_tensors("blk.1."), set_key("llama.block_count", 1)), "graph", "llama.block_count"
    ),
    "KV heads": _key("llama", "graph", "llama.attention.head_count_kv", 4),
    "rope's base": _key("llama", "graph", "llama.rope.freq_base", 10_000.0),
    "no rope's base": _key("llama", "graph", "llama.rope.freq_base", None),
    "rope's base, quantized": Fault(
        "llama-bfloat16",
        together(quantize(), set_key("llama.rope.freq_base", 45_000.0)),
        "graph",
        "llama.rope.freq_base",
    ),
    "rotated part": _key("stablelm", "graph", "stablelm.rope.dimension_count", 8),
    "linear scaling": _key("llama-linear", "graph", "llama.rope.scaling.factor", 2.0),
    "no YaRN": Fault("qwen2-yarn", drop_keys("rope.scaling"), "graph", "qwen2.rope.scaling.type"),
    "YaRN's context": _key("qwen2-yarn", "graph", "qwen2.rope.scaling.original_context_length", 256),
    "linear for YaRN": _key("qwen2-yarn", "graph", "qwen2.rope.scaling.type", "linear"),
    "eps": _key("llama", "graph", "llama.attention.layer_norm_rms_epsilon", 1e-5),
    "window one too long": _key("gemma2", "graph", "gemma2.attention.sliding_window", 49),
    "no window": _key("gemma3", "graph", "gemma3.attention.sliding_window", None),
    "soft cap": _key("gemma2", "graph", "gemma2.attn_logit_softcapping", 50.0),
    "final soft cap": _key("gemma2", "graph", "gemma2.final_logit_softcapping", 50.0),
    "experts used": _key("mixtral", "graph", "llama.expert_used_count", 1),
    "experts' gate": _key("deepseek3", "graph", "deepseek2.expert_gating_func", 1),
    "experts' scale": _key("deepseek3", "graph", "deepseek2.expert_weights_scale", None),
    "logits' scale": _key("granite", "graph", "granite.logit_scale", 0.5),
    "embeddings' scale": _key("granite", "graph", "granite.embedding_scale", None),
    "residual's scale": _key("granite", "graph", "granite.residual_scale", 1.0),
    "not causal": _key("llama", "graph", "llama.attention.causal", False),
}
