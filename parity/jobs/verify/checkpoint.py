"""The original model's files, read with transformers. That is an extra, so it is imported only on use."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from parity.errors import ParityError
from parity.files import read_at_most

TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken")
SETTINGS_FILES = (".json", ".txt", ".model", ".tiktoken", ".jinja")
LARGEST_SETTINGS_FILE = 64 << 20


def open_checkpoint(name: str, trust_remote_code: bool = False) -> "Checkpoint":
    """`name` is a folder, or a repository of the Hugging Face Hub."""
    if not all(map(find_spec, ("torch", "transformers", "accelerate"))):
        raise ParityError("verify needs transformers. In parity's folder, run: pip install '.[transformers]'")
    folder = Path(name)
    if not folder.exists():
        folder = _download(name, trust_remote_code)
    if not (folder / "config.json").is_file():
        raise ParityError(f"{name} is no checkpoint; name the folder that has config.json and the weights")
    return Checkpoint(folder, trust_remote_code)


def _download(name: str, with_code: bool) -> Path:
    """Fetches the settings and one copy of the weights. Many repositories also have those in other formats."""
    from huggingface_hub import snapshot_download

    wanted = [f"*{suffix}" for suffix in SETTINGS_FILES] + (["*.py"] if with_code else [])
    try:
        folder = Path(snapshot_download(name, allow_patterns=[*wanted, "model*.safetensors"]))
        if not any(folder.glob("model*.safetensors")):
            snapshot_download(name, allow_patterns="pytorch_model*.bin")
    except Exception as error:  # the HTTP library, and so its errors, differ between releases
        raise ParityError(f"{name} is no folder, and cannot be fetched from the Hub: {_first_line(error)}") from error
    return folder


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def failing_as(what: str) -> Iterator[None]:
    """transformers raises errors of any type on files that it cannot use."""
    try:
        yield
    except (ParityError, MemoryError):
        raise
    except Exception as error:
        raise ParityError(f"{what}: {_first_line(error)}") from error


class Checkpoint:
    """Each part is loaded on first use, and raises ParityError if it cannot be."""

    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        self.folder, self._trusts = folder, trust_remote_code
        self.missing_weights: list[str] = []  # that the loaded model has, and that transformers had to make up

    @cached_property
    def _transformers(self) -> Any:
        transformers = import_module("transformers")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        return transformers

    def read_json(self, name: str) -> Any:
        """The content of one of its files. None if there is no such file."""
        if not (path := self.folder / name).is_file():
            return None
        with failing_as(f"cannot read {path}"):
            return json.loads(read_at_most(path, LARGEST_SETTINGS_FILE) or b"")

    @cached_property
    def _config(self) -> Any:
        with self._loading("configuration"):
            return self._transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=self._trusts)

    @cached_property
    def settings(self) -> Mapping[str, Any]:
        """The text model's configuration, with transformers' defaults if it knows the architecture."""
        written = self.read_json("config.json")
        if not isinstance(written, dict):
            raise ParityError(f"{self.folder / 'config.json'} holds no configuration")
        try:
            config = self._config.get_text_config()
        except ParityError:
            return written | (written.get("text_config") or {})
        return {**written, **config.to_dict(), **{name: getattr(config, name, None) for name in config.attribute_map}}

    @cached_property
    def tokenizer(self) -> Any:
        # Without these files, transformers makes a tokenizer that has no vocabulary.
        if not any(any(self.folder.glob(pattern)) for pattern in TOKENIZER_FILES):
            raise ParityError(f"{self.folder} has no tokenizer; add the original's tokenizer.json and its settings")
        with self._loading("tokenizer"):
            tokenizer = self._transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=self._trusts)
            if (path := self.folder / "tokenizer.json").is_file() and hasattr(tokenizer, "backend_tokenizer"):
                # transformers 5 takes these steps from the tokenizer's class, but the model learnt with the file's.
                written = import_module("tokenizers").Tokenizer.from_file(str(path))
                backend = tokenizer.backend_tokenizer
                backend.normalizer, backend.pre_tokenizer = written.normalizer, written.pre_tokenizer
        return tokenizer

    @cached_property
    def tensors(self) -> dict[str, Any]:
        """The float tensors as they are stored. They are mapped, not read."""
        torch, tensors = import_module("torch"), dict[str, Any]()
        files = sorted(self.folder.glob("model*.safetensors")) or sorted(self.folder.glob("pytorch_model*.bin"))
        index = self.read_json("model.safetensors.index.json")
        with failing_as(f"cannot read the weights in {self.folder}"):
            if index and not (self.folder / "model.safetensors").exists():
                files = sorted({self.folder / name for name in index["weight_map"].values()})
            for file in files:
                if file.suffix == ".bin":
                    tensors |= torch.load(file, map_location="cpu", weights_only=True, mmap=True)
                else:
                    tensors |= import_module("safetensors.torch").load_file(file)
        if not tensors:
            raise ParityError(f"{self.folder} has no weights; add the original's model.safetensors")
        return {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point() and tensor.numel()}

    def load_model(self, auto_class: str) -> Any:
        """The model as this class of transformers loads it. It computes in float32."""
        torch, loader = import_module("torch"), getattr(self._transformers, auto_class)
        stored = {tensor.dtype for tensor in self.tensors.values()}
        dtype = stored.pop() if stored in ({torch.bfloat16}, {torch.float16}) else torch.float32
        # The fused kernels leave out soft-capping and attention sinks.
        options = {"trust_remote_code": self._trusts, "attn_implementation": "eager"}
        with self._loading("model"):
            model, report = loader.from_pretrained(self.folder, dtype=dtype, output_loading_info=True, **options)
            if dtype != torch.float32:
                with import_module("accelerate").init_empty_weights(include_buffers=False):
                    in_float32 = loader.from_config(model.config, dtype=torch.float32, **options)
                _widen_on_use(model, in_float32)
        self.missing_weights = sorted(report["missing_keys"])
        return model.eval()

    @contextmanager
    def _loading(self, part: str) -> Iterator[None]:
        what = f"transformers cannot load the checkpoint's {part}"
        if not self._trusts and "auto_map" in self.read_json("config.json"):
            what += " without the checkpoint's own code, which only --trust-remote-code runs"
        with failing_as(what):
            yield


def _widen_on_use(model: Any, in_float32: Any) -> None:
    """Has each narrow weight become float32 only while it is in use, so that the model is never held twice.

    Constants such as rope's frequencies were rounded with the weights, so they are taken from `in_float32`.
    """
    torch = import_module("torch")
    stored = set(model.state_dict())
    for name, constant in in_float32.named_buffers():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, model.get_buffer(name).float() if name in stored else constant)
    widen = type("Widen", (torch.nn.Module,), {"forward": lambda _, weight: weight.float()})
    for module in list(model.modules()):
        for name, _ in list(module.named_parameters(recurse=False)):
            torch.nn.utils.parametrize.register_parametrization(module, name, widen(), unsafe=True)
