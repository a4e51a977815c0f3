"""Runs the original model, and keeps what its modules compute."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
from gguf import PoolingType

from parity.arrays import Floats
from parity.capturing.hooks import capture
from parity.errors import ParityError
from parity.inputs.gguf_reader import GgufFile
from parity.jobs.audit.array_rows import Saved
from parity.jobs.audit.engine_tokens import EMBEDDINGS
from parity.jobs.verify.checkpoint import Checkpoint, failing_as
from parity.jobs.verify.keys import number
from parity.trace.user_arrays import open_arrays

POOLING_MODES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
LAYERS, ALL_MODULES = "l_out-*", "*"  # patterns for `capture`
POSITIONS = "position_ids"


def stated_pooling(checkpoint: Checkpoint) -> int | None:
    """The pooling of a sentence-transformers checkpoint, as llama.cpp numbers it."""
    for module in checkpoint.read_json("modules.json") or ():
        if module["type"].endswith("Pooling"):
            settings = checkpoint.read_json(f"{module['path']}/config.json") or {}
            modes = [name.removeprefix("pooling_mode_") for name, value in settings.items() if value is True]
            for mode in (settings.get("pooling_mode", ""), *modes):
                if (name := mode.removesuffix("_tokens").removesuffix("_token")) in POOLING_MODES:
                    return int(POOLING_MODES[name])
    return None


def _spread(stride: int, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if POSITIONS in kwargs:
        return args, kwargs | {POSITIONS: kwargs[POSITIONS] * stride}
    return (args[0], args[1] * stride, *args[2:]), kwargs


class Original:
    def __init__(self, checkpoint: Checkpoint, model: GgufFile, only_embeds: bool, folder: Path) -> None:
        self._folder, self._runs = folder, 0
        self._vocabulary = model.tensors[EMBEDDINGS].rows
        self._pooling = (stated_pooling(checkpoint) or number(model, "pooling_type")) if only_embeds else None
        if any(module["type"].endswith("Dense") for module in checkpoint.read_json("modules.json") or ()):
            raise ParityError("the checkpoint has Dense modules of sentence-transformers, which verify cannot run")
        auto_class = "AutoModel" if only_embeds else "AutoModelForCausalLM"
        if self._pooling == PoolingType.RANK:
            auto_class = "AutoModelForSequenceClassification"
        self._model = checkpoint.load_model(auto_class)
        self.erf_gelu_error: float | None = None  # if it has GELU's erf form, how far the tanh form is from that

    def run(
        self, tokens: Sequence[int], modules: str | None, last_rows: int, stride: int = 1
    ) -> tuple[list[Saved], Floats]:
        """The arrays of these modules in order, and the model's output: its embeddings, or its last rows of logits."""
        torch, self._runs = import_module("torch"), self._runs + 1
        path = self._folder / f"original-{self._runs}.safetensors"
        parameters = signature(self._model.forward).parameters
        options = {"use_cache": False, "logits_to_keep": last_rows}
        with ExitStack() as stack, failing_as("transformers cannot run the checkpoint"):
            stack.enter_context(capture(self._model, path, names=modules) if modules else torch.no_grad())
            stack.enter_context(self._watching_gelu())
            for rope in self._ropes() if stride > 1 else ():
                stack.enter_context(rope.register_forward_pre_hook(partial(_spread, stride), with_kwargs=True))
            outputs = self._model(torch.tensor([tokens]), **{k: v for k, v in options.items() if k in parameters})
        output = self._as_in_llama(outputs, last_rows)
        if not modules:
            return [], output
        arrays = [(name, load()[0]) for name, load in open_arrays(path).items() if name not in ("tokens", "logits")]
        name = "logits" if self._pooling is None else "embeddings"
        named = [*arrays, (name, output)]
        return [Saved(name, path, rows.shape, True, partial(np.asarray, rows)) for name, rows in named], output

    def _ropes(self) -> list[Any]:
        """The modules that make rope's angles from the positions."""
        return [
            module
            for module in self._model.modules()
            if any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False))
            and list(signature(module.forward).parameters)[1:2] == [POSITIONS]
        ]

    @property
    def can_spread_positions(self) -> bool:
        return bool(self._ropes())

    @property
    def rope_frequencies(self) -> list[Floats]:
        """Those of the last run. transformers also keeps the ones that it started with."""
        buffers = self._model.named_buffers()
        return [each.numpy() for name, each in buffers if name.endswith("inv_freq") and "original" not in name]

    def _as_in_llama(self, outputs: Any, last_rows: int) -> Floats:
        if self._pooling is None:
            logits = outputs.logits[0, -last_rows:, : self._vocabulary].float().numpy()
            return np.pad(logits, ((0, 0), (0, self._vocabulary - logits.shape[1])))  # converters pad with zeros
        if self._pooling == PoolingType.RANK:
            return np.asarray(outputs.logits.numpy())
        rows = outputs.last_hidden_state[0].numpy()
        pooled = {PoolingType.MEAN: rows.mean(axis=0), PoolingType.CLS: rows[0], PoolingType.LAST: rows[-1]}
        return np.atleast_2d(pooled.get(PoolingType(self._pooling), rows))

    @contextmanager
    def _watching_gelu(self) -> Iterator[None]:
        torch = import_module("torch")
        gelu = torch.nn.functional.gelu

        def note(_: Any, inputs: Any, output: Any) -> None:
            by_erf, by_tanh = (float((gelu(inputs[0], approximate=form) - output).norm()) for form in ("none", "tanh"))
            if 10 * by_erf < by_tanh:
                self.erf_gelu_error = max(self.erf_gelu_error or 0, by_tanh / float(output.norm()))

        with ExitStack() as undo:
            for module in self._model.modules():
                if "gelu" in type(module).__name__.lower() and not any(module.children()):
                    undo.enter_context(module.register_forward_hook(note))
            yield
