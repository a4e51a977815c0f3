"""Hooks into a model of the transformers package. PyTorch is an extra, so it is imported only on use."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

from safetensors import SafetensorError, safe_open

from parity.capturing.gguf_loading import require_rope_scaling
from parity.capturing.sequence import TokenRows
from parity.errors import ParityError
from parity.files import whole_or_nothing
from parity.overwrite import Output, OutputKind, check_outputs
from parity.trace.file import open_trace

# transformers rotates element i of a head with i + size / 2. For the families marked True, llama.cpp's converter
# reorders the rows of Q and K so that those two are neighbours.
INTERLEAVED = {"llama": True, "mistral": True, "qwen2": False, "qwen3": False}
# A layer's modules, and the weights that they have in a GGUF.
WEIGHTS = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
# Nodes that no module returns, by the module that takes them.
INPUTS = {"self_attn.o_proj": "kqv_out", "post_attention_layernorm": "ffn_inp", "mlp.down_proj": "ffn_swiglu"}
ROPE = "apply_rotary_pos_emb"


def _is_capture(path: Path) -> bool:
    """Unlike a checkpoint's, all its tensors are named STEP/LABEL."""
    try:
        with safe_open(path, "numpy") as file:
            names = file.keys()
    except SafetensorError:
        return False
    return all(re.match(r"\d+/", name) for name in names)


CAPTURE = OutputKind("a capture", _is_capture)


@contextmanager
def capture(
    model: Any, trace: str | os.PathLike[str], output: str | os.PathLike[str], *, names: str | Iterable[str] = "*"
) -> Iterator[Any]:
    """Record what a transformers model computes within the block, under the labels of `trace`, for `parity audit`.

    It yields all the tokens of the trace, as a [1, tokens] tensor on the model's device. Run them at once or in
    pieces with a cache, or generate from the prompt. `output`, a .safetensors file, is written when the block ends.
    `names` keeps only such nodes, as in ["l_out-*", "logits"].
    """
    family = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
    if family not in INTERLEAVED:
        raise ParityError(
            f"capture knows the transformers families {', '.join(INTERLEAVED)}, and not {family}; "
            "save its tensors yourself, named as `parity trace --json` lists them"
        )
    if Path(output).suffix != ".safetensors":
        raise ParityError(f"capture writes a safetensors file, so {output} must end in .safetensors")
    destination = Output("the capture", Path(output), CAPTURE)
    check_outputs([destination])
    torch = import_module("torch")
    patterns = [names] if isinstance(names, str) else list(names)
    rows = TokenRows(open_trace(Path(trace)), patterns)
    require_rope_scaling(model, rows.trace)
    with ExitStack() as undo:
        _Hooks(rows, undo, INTERLEAVED[family]).attach(model)
        undo.enter_context(torch.no_grad())
        yield torch.tensor([rows.traced_tokens], device=model.device)
    arrays = {label: torch.stack(its_rows) for label, its_rows in rows.by_label()}
    if not arrays:
        raise ParityError(
            f"nothing named {' or '.join(patterns)} was captured; within the `with` block, run the model on at least "
            f"the {len(rows.trace.steps[0].tokens)} tokens of the trace's first step"
        )
    check_outputs([destination])
    with whole_or_nothing(Path(output)) as temporary:
        temporary.write_bytes(import_module("safetensors.torch").save(arrays))


class _Hooks:
    def __init__(self, rows: TokenRows, undo: ExitStack, interleaved: bool) -> None:
        self._rows, self._undo, self._interleaved = rows, undo, interleaved
        self._cached = 0
        self._rotating: Callable[[Any, Any], None] | None = None

    def attach(self, model: Any) -> None:
        decoder = model.base_model
        traced = {name.split(".")[1] for name in self._rows.trace.weights if name.startswith("blk.")}
        if not self._rows.trace.filtered and len(traced) != len(decoder.layers):
            raise ParityError(
                f"the model has {len(decoder.layers)} layers, and {self._rows.trace.path} has {len(traced)}; "
                "trace the same model"
            )
        self._undo.enter_context(decoder.register_forward_pre_hook(self._note_call, with_kwargs=True))
        self._on_input(decoder.embed_tokens, self._begin)
        self._on_output(decoder.embed_tokens, partial(self._keep, "embd"))
        for index, layer in enumerate(decoder.layers):
            self._attach_layer(index, layer)
        self._on_output(decoder.norm, partial(self._keep, "result_norm"))
        if hasattr(model, "lm_head"):
            self._on_output(model.lm_head, partial(self._keep, "result_output"))
        # Rope is a function, not a module, so it is wrapped where the attention looks it up.
        for source in {sys.modules[type(layer.self_attn).__module__] for layer in decoder.layers}:
            if hasattr(source, ROPE):
                self._undo.enter_context(patch.object(source, ROPE, partial(self._rope, getattr(source, ROPE))))

    def _attach_layer(self, index: int, layer: Any) -> None:
        modules, attention = dict(layer.named_modules()), layer.self_attn
        head_size = attention.head_dim if self._interleaved else None
        for path in WEIGHTS.keys() & modules.keys():
            # A linear module adds its bias at once, which llama.cpp does in a node of its own.
            last = "weight" if getattr(modules[path], "bias", None) is None else "bias"
            keep = partial(self._keep, f"blk.{index}.{WEIGHTS[path]}.{last}")
            rotated = WEIGHTS[path] in ("attn_q", "attn_k")
            self._on_output(modules[path], partial(keep, head_size=head_size if rotated else None))
        for path in INPUTS.keys() & modules.keys():
            self._on_input(modules[path], partial(self._keep, f"{INPUTS[path]}-{index}"))
        self._on_output(layer, partial(self._keep, f"l_out-{index}"))

        def keep_rotated(q: Any, k: Any) -> None:  # [1, heads, tokens, head size]
            self._keep(f"Qcur-{index}", q.transpose(1, 2), head_size)
            self._keep(f"Kcur-{index}", k.transpose(1, 2), head_size)

        # Other models share the rope function, so it records only while this attention runs.
        enter, leave = (lambda *_, to=to: setattr(self, "_rotating", to) for to in (keep_rotated, None))
        self._undo.enter_context(attention.register_forward_pre_hook(enter))
        self._undo.enter_context(attention.register_forward_hook(leave, always_call=True))

    def _on_input(self, module: Any, take: Callable[[Any], None]) -> None:
        self._undo.enter_context(module.register_forward_pre_hook(lambda _, inputs: take(inputs[0])))

    def _on_output(self, module: Any, take: Callable[[Any], None]) -> None:
        def hook(_module: Any, _inputs: Any, output: Any) -> None:
            take(output[0] if isinstance(output, tuple) else output)

        self._undo.enter_context(module.register_forward_hook(hook))

    def _note_call(self, _module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if kwargs.get("inputs_embeds") is not None:
            raise ParityError("capture holds the model to the trace's tokens; pass input_ids, not inputs_embeds")
        # The cache's keyword depends on the release.
        caches = [argument for argument in (*args, *kwargs.values()) if hasattr(argument, "get_seq_length")]
        self._cached = int(caches[0].get_seq_length()) if caches else 0

    def _begin(self, tokens: Any) -> None:
        if tokens.ndim != 2 or len(tokens) != 1:
            raise ParityError(f"a trace has one sequence, but the model got tokens of the shape {list(tokens.shape)}")
        self._rows.begin(tokens[0].tolist(), self._cached)

    def _rope(self, rope: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        rotated = rope(*args, **kwargs)
        if self._rotating:
            self._rotating(*rotated)
        return rotated

    def _keep(self, name: str, tensor: Any, head_size: int | None = None) -> None:
        if self._rows.wants(name):
            rows = tensor.detach()[0].flatten(1)
            if head_size:
                rows = rows.unflatten(1, (-1, 2, head_size // 2)).transpose(2, 3).flatten(1)
            self._rows.add(name, rows.to("cpu", copy=True))  # the model may go on to change it in place
