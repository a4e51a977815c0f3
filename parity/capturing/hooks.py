"""Hooks into every module of a PyTorch model. PyTorch is an extra, so it is imported only on use."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from parity.capturing.gguf_loading import require_rope_scaling
from parity.capturing.sequence import TokenRows
from parity.errors import ParityError
from parity.files import whole_or_nothing
from parity.overwrite import Output, OutputKind, check_outputs
from parity.trace.file import Trace, open_trace
from parity.trace.user_arrays import ORDER_KEY

AnyPath = str | os.PathLike[str]


def _is_capture(path: Path) -> bool:
    """It lists its own tensors and no others. Earlier releases' are all named STEP/LABEL, unlike a checkpoint's."""
    try:
        with safe_open(path, "numpy") as file:
            names, listed = file.keys(), (file.metadata() or {}).get(ORDER_KEY, "")
    except SafetensorError:
        return False
    return set(names) == set(listed.split("\n")) or all(re.match(r"\d+/", name) for name in names)


CAPTURE = OutputKind("a capture", _is_capture)


@contextmanager
def capture(
    model: Any, trace: AnyPath | None = None, output: AnyPath | None = None, *, names: str | Iterable[str] = "*"
) -> Iterator[Any]:
    """Record the tokens and what each module of a PyTorch model computes within the block, for `parity audit`.

    `capture(model, output)` yields a dictionary, to which you may add tensors of your own. `capture(model, trace,
    output)` yields all the tokens of the trace, as a [1, tokens] tensor. `output`, a .safetensors file, is written when
    the block ends. `names` keeps only such modules, as in ["l_out-*", "logits"], where `l_out-N` is layer N.
    """
    if output is None:
        trace, output = None, trace
    if output is None or Path(output).suffix != ".safetensors":
        raise ParityError(f"capture writes a safetensors file, so {output} must end in .safetensors")
    destination = Output("the capture", Path(output), CAPTURE)
    check_outputs([destination])
    torch, rows, own = import_module("torch"), TokenRows(), dict[str, Any]()
    patterns = [names] if isinstance(names, str) else list(names)
    traced = open_trace(Path(trace)) if trace else None
    if traced:
        require_rope_scaling(model, traced)
    hooks = _Hooks(model, rows, patterns, has_trace=traced is not None)
    with ExitStack() as undo:
        hooks.attach(undo)
        undo.enter_context(torch.no_grad())
        yield torch.tensor([_tokens_of(traced)], device=next(model.parameters()).device) if traced else own
    if traced and rows.length:
        _cut_to_trace(rows, traced)
    arrays = dict(rows.joined()) | {name: torch.as_tensor(tensor).detach().cpu() for name, tensor in own.items()}
    if not arrays:
        raise ParityError(
            f"nothing named {' or '.join(patterns)} was captured; within the `with` block, run the model on token ids"
        )
    if rows.tokens is not None:
        arrays.setdefault("tokens", rows.tokens)
        if hooks.mask is not None and hooks.mask.shape == rows.tokens.shape and not hooks.mask.all():
            arrays.setdefault("attention_mask", hooks.mask.long())
    check_outputs([destination])
    with whole_or_nothing(Path(output)) as temporary:
        tensors = {name: tensor.contiguous() for name, tensor in arrays.items()}
        import_module("safetensors.torch").save_file(tensors, temporary, {ORDER_KEY: "\n".join(arrays)})


def _tokens_of(trace: Trace) -> list[int]:
    return [token for step in trace.steps for token in step.tokens]


def _cut_to_trace(rows: TokenRows, trace: Trace) -> None:
    """Drops what follows the trace's tokens. A model may well generate other ones than llama.cpp did."""
    traced = _tokens_of(trace)
    pairs = enumerate(zip(rows.tokens[0].tolist(), traced, strict=False))
    position = next((position for position, (ran, wanted) in pairs if ran != wanted), len(traced))
    if position < len(trace.prompt):
        raise ParityError(f"from position {position} the model ran other tokens; run those that `capture` yields")
    if position < min(rows.length, len(traced)):
        warnings.warn(f"from position {position} the model ran other tokens, which are not saved", stacklevel=4)
    rows.cut_to(position)


def _first_tensor(value: Any) -> Any:
    """Of what a module takes or returns: a tensor, or a tuple or mapping that starts with one."""
    if isinstance(value, Mapping):
        value = [value["logits"]] if "logits" in value else list(value.values())
    if isinstance(value, tuple | list):
        value = value[0] if value else None
    return value if import_module("torch").is_tensor(value) else None


class _Hooks:
    """A pass of the model starts where its first embedding table gets token ids."""

    def __init__(self, model: Any, rows: TokenRows, patterns: Sequence[str], has_trace: bool) -> None:
        self._nn = import_module("torch").nn
        self._model, self._rows, self._patterns, self._has_trace = model, rows, patterns, has_trace
        # A parametrization is a list of modules too, but it computes a weight.
        self._modules = {name: each for name, each in model.named_modules() if "parametrizations." not in f"{name}."}
        lists = [module for module in self._modules.values() if isinstance(module, self._nn.ModuleList)]
        layers = max(lists, key=lambda layers: sum(each.numel() for each in layers.parameters()), default=())
        self._node_names = {layer: f"l_out-{index}" for index, layer in enumerate(layers)}
        self._table: Any = None
        self._cached: int | None = None  # the length of the cache that the coming pass was given
        self._kept: dict[int, tuple[Any, int, str]] = {}  # in this pass, by identity: the tensor, its version and name
        self._calls: Counter[str] = Counter()
        self.mask: Any = None

    def attach(self, undo: ExitStack) -> None:
        for name, module in self._modules.items():
            undo.enter_context(module.register_forward_pre_hook(partial(self._before, name), with_kwargs=True))
            undo.enter_context(module.register_forward_hook(partial(self._after, name)))

    def _before(self, name: str, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if module is self._model:
            self._note_call(args, kwargs)
        if (tensor := _first_tensor(args)) is None:
            return
        if isinstance(module, self._nn.Embedding) and self._table in (None, module):
            self._table, tokens = (
                module,
                tensor.reshape(-1, tensor.shape[-1] if tensor.ndim else 1).to("cpu", copy=True),
            )
            self._rows.begin(tokens, self._rows.continues_at(tokens) if self._cached is None else self._cached)
            self._cached, self._kept, self._calls = None, {}, Counter()
        elif module is not self._model:
            self._keep(f"{name}.input", tensor)

    def _note_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A model of transformers shows its cache and its padding. The cache's keyword depends on the release."""
        if kwargs.get("inputs_embeds") is not None:
            raise ParityError("capture needs the tokens; pass input_ids, not inputs_embeds")
        if hasattr(self._model, "can_generate"):
            caches = [argument for argument in (*args, *kwargs.values()) if hasattr(argument, "get_seq_length")]
            has_other_state = kwargs.get("cache_params") is not None
            self._cached = int(caches[0].get_seq_length()) if caches else None if has_other_state else 0
        mask = _first_tensor(kwargs.get("attention_mask"))
        self.mask = None if mask is None else mask.to("cpu", copy=True)

    def _after(self, name: str, module: Any, _: Any, output: Any) -> None:
        if (tensor := _first_tensor(output)) is None:
            return
        if module is not self._model:
            self._keep(name, tensor, self._node_names.get(module), replaces=module in self._node_names)
        elif isinstance(output, Mapping) and "logits" not in output:
            self._keep("output", tensor)
        else:
            self._keep("logits", tensor, "result_output", replaces=True)

    def _keep(self, name: str, tensor: Any, node_name: str | None = None, replaces: bool = False) -> None:
        """Saves a tensor once, under its first name unless this one `replaces` that."""
        is_wanted = any(fnmatchcase(each, pattern) for each in (name, node_name or name) for pattern in self._patterns)
        if not is_wanted or not tensor.is_floating_point():
            return
        version = 0 if tensor.is_inference() else tensor._version  # it counts the changes in place
        _, kept_version, kept_name = self._kept.get(id(tensor), (None, None, ""))
        if kept_version == version:
            if not replaces:
                return
            self._rows.forget_last(kept_name)
        name = node_name if node_name and self._has_trace and name != "logits" else name
        self._calls[name] += 1
        name = name if self._calls[name] == 1 else f"{name}#{self._calls[name]}"
        self._kept[id(tensor)] = tensor, version, name
        self._rows.add(name, tensor)
