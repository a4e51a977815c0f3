"""Loads a GGUF in transformers as llama.cpp runs it. transformers' own loader drops rope scaling and the head size."""

import math
import os
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from parity.errors import ParityError
from parity.inputs.model import open_model
from parity.trace.file import Trace

# Each pair's frequency is divided by these. A trace's context is short, so llama.cpp takes LongRoPE's short factors.
FREQUENCY_FACTORS = ("rope_freqs.weight", "rope_factors_short.weight")
FREQ_SCALE_PARAMETER, ATTN_FACTOR_PARAMETER = 6, 8  # in a ROPE node's op_params


def load_transformers(path: str | os.PathLike[str], **options: Any) -> Any:
    """A GGUF file as a causal language model of transformers. `options` go to `from_pretrained`, as `dtype` does."""
    torch, transformers, gguf = import_module("torch"), import_module("transformers"), open_model(os.fspath(path))
    prefix = f"{gguf.metadata['general.architecture']}."
    settings = {key.removeprefix(prefix): value for key, value in gguf.metadata.items() if key.startswith(prefix)}
    config = transformers.AutoConfig.from_pretrained(gguf.path.parent, gguf_file=gguf.path.name)
    if "attention.key_length" in settings:
        config.head_dim = settings["attention.key_length"]
    if scaling := _rope_scaling(settings):
        config.rope_parameters |= scaling
    model = transformers.AutoModelForCausalLM.from_pretrained(
        gguf.path.parent, gguf_file=gguf.path.name, config=config, **options
    )
    rope = getattr(model.base_model, "rotary_emb", None)
    if rope is None:
        return model
    if "rope.scaling.attn_factor" in settings:
        rope.attention_scaling *= settings["rope.scaling.attn_factor"]
    if factors := next((gguf.tensors[name] for name in FREQUENCY_FACTORS if name in gguf.tensors), None):
        rope.inv_freq /= torch.tensor(factors.format.dequantize(factors.data).ravel(), device=rope.inv_freq.device)
    return model


def _rope_scaling(settings: Mapping[str, Any]) -> dict[str, Any]:
    """transformers' rope parameters for a GGUF's settings. llama.cpp scales linearly unless the type says otherwise."""
    kind = settings.get("rope.scaling.type", "linear")
    factor = settings.get("rope.scaling.factor", settings.get("rope.scale_linear")) or 1.0
    if kind == "none" or factor == 1:
        return {}
    if kind != "yarn":
        return {"rope_type": "linear", "factor": factor}
    context = settings.get("rope.scaling.original_context_length") or settings["context_length"]
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": context}


def require_rope_scaling(model: Any, trace: Trace) -> None:
    """Refuses a model with a plain rope if the trace has a scaled one, since the loader is then at fault."""
    ropes = (node for node in trace.steps[0].nodes if node.op == "ROPE")
    is_scaled = any(
        len(node.sources) > 2
        or node.float_param(FREQ_SCALE_PARAMETER) != 1
        or node.float_param(ATTN_FACTOR_PARAMETER) != 1
        for node in ropes
    )
    if not is_scaled or not hasattr(getattr(model, "base_model", None), "rotary_emb"):
        return
    rope, base = model.base_model.rotary_emb, model.config.rope_parameters["rope_theta"]
    frequencies = rope.inv_freq.tolist()
    plain = [base ** (-pair / len(frequencies)) for pair in range(len(frequencies))]
    # The frequencies may have been rounded to bfloat16 with the weights.
    has_plain_frequencies = all(math.isclose(a, b, rel_tol=2**-7) for a, b in zip(frequencies, plain, strict=True))
    if has_plain_frequencies and rope.attention_scaling == 1:
        raise ParityError(
            f"{trace.path} has rope scaling, and the model has none, because transformers drops it from a GGUF. "
            "Load the file with parity.load_transformers."
        )
