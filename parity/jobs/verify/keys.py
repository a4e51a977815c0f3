"""The GGUF keys that restate a setting of the checkpoint. Architectures share these names on both sides."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from parity.inputs.gguf_reader import GgufFile
from parity.jobs.verify.restored import KeyValue

EPS_NAMES = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon")
SHAPE_KEYS = {
    "block_count": ("num_hidden_layers",),
    "embedding_length": ("hidden_size",),
    "attention.head_count": ("num_attention_heads",),
    "attention.head_count_kv": ("num_key_value_heads",),
    "feed_forward_length": ("intermediate_size",),
    "expert_count": ("num_local_experts", "num_experts", "n_routed_experts"),
    "attention.key_length": ("head_dim",),
    "attention.value_length": ("v_head_dim", "head_dim"),
}


@dataclass(frozen=True)
class Key:
    name: str  # without the architecture
    kind: type
    settings: tuple[str, ...]  # the checkpoint's names for it
    # Converters copy it unchanged, so another value is a fault even if the graph's tokens do not show its effect.
    is_copied: bool = False
    fitted_as: tuple[str, str] | None = None  # the op and setting by which an audit names it
    choices: tuple[int, ...] = ()
    always_shows: bool = False  # so if the graphs agree, the converter has changed it for a reason


KEYS = (
    Key("rope.freq_base", float, ("rope_theta", "rotary_emb_base"), True, ("ROPE", "freq_base"), always_shows=True),
    Key("rope.freq_base_swa", float, ("sliding_rope_theta", "rope_local_base_freq"), True),
    Key("rope.dimension_count", int, ("qk_rope_head_dim", "rotary_dim")),
    Key("rope.scaling.type", str, ("rope_type",)),
    Key("rope.scaling.factor", float, ("factor",), True, ("ROPE", "freq_scale")),
    Key("rope.scaling.original_context_length", int, ("original_max_position_embeddings",), True),
    Key("rope.scaling.attn_factor", float, ("attention_factor",), False, ("ROPE", "attn_factor")),
    Key("rope.scaling.yarn_beta_fast", float, ("beta_fast",), True),
    Key("rope.scaling.yarn_beta_slow", float, ("beta_slow",), True),
    Key("attention.layer_norm_rms_epsilon", float, EPS_NAMES, True, ("RMS_NORM", "eps")),
    Key("attention.layer_norm_epsilon", float, EPS_NAMES, True, ("NORM", "eps")),
    Key("attention.sliding_window", int, ("sliding_window",), True),
    Key("attention.sliding_window_pattern", int, ("sliding_window_pattern", "_sliding_window_pattern")),
    Key("attention.causal", bool, ("is_causal",)),
    Key("attention.scale", float, ("attention_multiplier",), True, ("SOFT_MAX", "scale")),
    Key("attention.clamp_kqv", float, ("clip_qkv",), True),
    Key("attention.max_alibi_bias", float, ("alibi_bias_max",), False, ("SOFT_MAX", "max_bias")),
    Key("attn_logit_softcapping", float, ("attn_logit_softcapping",), True),
    Key("final_logit_softcapping", float, ("final_logit_softcapping",), True),
    Key("logit_scale", float, ("logit_scale", "logits_scaling")),
    Key("embedding_scale", float, ("embedding_multiplier", "scale_emb")),
    Key("residual_scale", float, ("residual_multiplier",)),
    Key("use_parallel_residual", bool, ("use_parallel_residual",)),
    Key("expert_used_count", int, ("num_experts_per_tok",), True),
    Key("expert_weights_scale", float, ("routed_scaling_factor",)),
    Key("expert_weights_norm", bool, ("norm_topk_prob",)),
    Key("expert_gating_func", int, ("expert_gating_func",), choices=(1, 2, 3)),
    Key("expert_group_count", int, ("n_group",)),
    Key("expert_group_used_count", int, ("topk_group",)),
    Key("ssm.dt_b_c_rms", bool, ()),
    Key("pooling_type", int, ("pooling_type",)),
    *(Key(name, int, settings) for name, settings in SHAPE_KEYS.items()),
)


@dataclass(frozen=True)
class Mismatch:
    """A key that does not say what the checkpoint does. None stands for a side that has no value."""

    key: Key
    name: str  # with the architecture
    got: KeyValue | None
    want: KeyValue | None
    is_guess: bool = False  # the checkpoint's code has the setting built in

    @property
    def is_on_both_sides(self) -> bool:
        return self.got is not None and self.want is not None

    def __str__(self) -> str:
        has = f"the GGUF has no {self.name}" if self.got is None else f"{self.name} is {shown(self.got)}"
        if self.is_guess and self.want is not None:
            return f"{has}, and the original acts as if it were {shown(self.want)}"
        stated = "no such setting" if self.want is None else shown(self.want)
        return f"{has}, and the checkpoint has {stated}"


def shown(value: KeyValue) -> str:
    return f"{value:,.7g}" if isinstance(value, float) else f"{value:,}" if type(value) is int else str(value).lower()


def full_name(model: GgufFile, name: str) -> str:
    return f"{model.metadata.get('general.architecture')}.{name}"


def number(model: GgufFile, name: str) -> int:
    """An integer key of the architecture. 0 if it is absent, and the largest if each layer has its own."""
    value = model.metadata.get(full_name(model, name), 0)
    value = max(value, default=0) if isinstance(value, list) else value
    return value if isinstance(value, int) else 0


def head_size(model: GgufFile) -> int:
    heads = number(model, "attention.head_count")
    return number(model, "attention.key_length") or (number(model, "embedding_length") // heads if heads else 0)


def flat_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The checkpoint's settings, with those of rope among them and with what a GGUF states and it only implies."""
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    flat = {"sliding_rope_theta": (rope.get("sliding_attention") or {}).get("rope_theta")}
    flat |= {**settings, **(rope.get("full_attention") or rope)}
    flat.setdefault("rope_type", flat.get("type"))
    if flat["rope_type"] not in ("linear", "yarn"):  # the others are tensors of factors in a GGUF
        flat |= {"rope_scaling_kind": flat["rope_type"], "rope_type": None, "factor": None}
    if flat.get("use_sliding_window") is False:
        flat["sliding_window"] = None
    heads, width = flat.get("num_attention_heads"), flat.get("hidden_size")
    if isinstance(heads, int) and isinstance(width, int) and heads and not flat.get("rotary_dim"):
        flat["rotary_dim"] = int((flat.get("head_dim") or width // heads) * (flat.get("partial_rotary_factor") or 1))
    flat["expert_gating_func"] = {"softmax": 1, "sigmoid": 2}.get(flat.get("scoring_func") or "")
    return flat


def mismatches(model: GgufFile, settings: Mapping[str, Any]) -> list[Mismatch]:
    """Those with a value on both sides come first. Sound files have some too, so these are only suspects."""
    return sorted(_mismatches(model, settings), key=lambda mismatch: not mismatch.is_on_both_sides)


def _mismatches(model: GgufFile, settings: Mapping[str, Any]) -> Iterator[Mismatch]:
    for key in KEYS:
        name, types = full_name(model, key.name), str if key.kind is str else (int, float)
        values = (settings.get(setting) for setting in key.settings)
        want = next((key.kind(value) for value in values if isinstance(value, types)), None)
        got = model.metadata.get(name)
        if isinstance(got, list) or got == want or (key.kind is int and (want or 0) < 0):
            continue
        if not (isinstance(got, float) and isinstance(want, float) and math.isclose(got, want, rel_tol=1e-6)):
            yield Mismatch(key, name, got, want)


def guesses(model: GgufFile) -> Iterator[Mismatch]:
    """The other values of the keys that have only a few."""
    for key in KEYS:
        got = model.metadata.get(name := full_name(model, key.name))
        if got is not None or (key.name.startswith("expert_") and number(model, "expert_count")):
            for want in (True, False) if key.kind is bool else key.choices:
                if want != got:
                    yield Mismatch(key, name, got, want, is_guess=True)


def wrong_context_length(model: GgufFile, settings: Mapping[str, Any]) -> Mismatch | None:
    """No graph shows this key, but llama.cpp's tools size the context by it."""
    key = Key("context_length", int, ("max_position_embeddings", "n_ctx", "n_positions", "max_seq_len", "seq_length"))
    stated = [value for name in key.settings if isinstance(value := settings.get(name), int)]
    scaled = [length * (settings.get("factor") or 1) for length in stated]
    got = number(model, key.name)
    # RoBERTa's first two positions are not used.
    if not stated or any(0 <= length - got <= 2 for length in stated + scaled):
        return None
    return Mismatch(key, full_name(model, key.name), got, stated[0])
