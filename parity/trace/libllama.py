"""The real libllama through cffi. `locate` is safe anywhere; the classes belong in a worker."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np

from parity.arrays import Floats
from parity.errors import ParityError
from parity.native.elf import read_elf
from parity.native.targets import HOST_ARCH
from parity.reference.layout import CPU_LIBRARY, is_library
from parity.reference.llama import Llama, find_llama
from parity.subjects.backend import device_named, matching_names
from parity.subjects.ggml_files import base_library_of
from parity.trace.headers import declare
from parity.trace.options import MAX_LAYER, Options

DEFAULT_BUILD = "x64"
OLDEST_RELEASE = "b6402 (September 2025)"
NEWEST_NEED = "LLAMA_FLASH_ATTN_TYPE_ENABLED"  # of all that is used here, the last to come into llama.h
BLAS_LIBRARY = "libggml-blas.so"
SOURCE_FOLDER = re.compile(rb"^llama\.cpp_SOURCE_DIR:STATIC=(.+)$", re.MULTILINE)
CFFI_LACKS = re.compile(r"cffi library |symbol '|cdata '")  # how its AttributeErrors begin
LOGITS_NODE = "result_output"  # the name that all but a few architectures give it
EVAL_CALLBACK = "bool(struct ggml_tensor *, bool, void *)"

ModelKind = Literal["decoder", "encoder-decoder", "embedding"]


@contextmanager
def known_api() -> Iterator[None]:
    """A fork or a later release may have dropped a function or a field."""
    try:
        yield
    except AttributeError as error:
        if not CFFI_LACKS.match(str(error)):
            raise
        served = f"releases from {OLDEST_RELEASE} to the pin are served"
        raise ParityError(f"this llama.cpp lacks a part of the API that a trace needs ({error}); {served}") from None


@dataclass(frozen=True)
class Installation:
    build: str
    compiler: str | None
    base: Path
    cpu: Path
    registry: Path
    llama: Path
    headers: tuple[Path, ...]


def locate(folder: Path, against: str | None = None) -> Installation:
    """The files of one build: by default x64, or else the plainest for this host."""
    return files_of(find_llama(folder), against)


def files_of(llama: Llama, against: str | None = None) -> Installation:
    folder = llama.folder
    registry, libllama = llama.find_file("libggml.so"), llama.find_file("libllama.so")
    if registry is None or libllama is None:
        raise ParityError(
            f"{folder} lacks libllama.so or libggml.so, which run a model; "
            "build the whole of llama.cpp with -DBUILD_SHARED_LIBS=ON, or run `make reference`"
        )
    name = against or next((build.name for build in llama.builds.values() if build.is_for_this_host), DEFAULT_BUILD)
    if name not in llama.builds:
        raise ParityError(f"{folder} has no build {name!r}; give --against one of: {', '.join(llama.builds)}")
    build = llama.builds[name]
    if build.arch != HOST_ARCH:
        raise ParityError(f"the build {name} is for {build.arch}; record its trace on such a machine")
    headers = _headers(llama)
    return Installation(name, build.compiler, build.base_library, build.cpu_library, registry, libllama, headers)


def locate_beside(name: str, cpu: Path) -> Installation:
    """The files that run a model on exactly this CPU library. They must lie beside it or beside its libggml-base, since
    any others may be of another build."""
    cpu, base = cpu.absolute(), base_library_of(cpu)
    folders = (cpu.parent, base.parent, base.parent / "llama") if base else ()  # the last is Debian's
    files = [path for folder in folders for path in sorted(folder.glob("lib*.so*")) if path.exists()]
    registry, libllama = (
        next((path for path in files if is_library(path, wanted)), None) for wanted in ("libggml.so", "libllama.so")
    )
    if not (base and registry and libllama):
        raise ParityError(f"{cpu.name} has no libllama.so, libggml.so and libggml-base.so beside it")
    headers = _headers(Llama(libllama.resolve().parent, {}))
    return Installation(name, read_elf(cpu).compiler, base, cpu, registry, libllama, headers)


def _headers(llama: Llama) -> tuple[Path, ...]:
    """Those that were installed with the libraries or, for a build tree, those of its source."""
    places = [llama.folder, llama.folder.parent]  # the folder may be PREFIX/lib or BUILD/bin
    candidates = [(llama.find_file("llama.h"), llama.find_file("ggml.h"))]
    for cache in (place / "CMakeCache.txt" for place in places):
        if cache.is_file() and (found := SOURCE_FOLDER.search(cache.read_bytes())):
            source = Path(os.fsdecode(found[1]))
            candidates.append((source / "include/llama.h", source / "ggml/include/ggml.h"))
    for first, second in candidates:
        if first and second and first.is_file() and second.is_file():
            return first, second
    raise ParityError(
        f"{llama.folder} has no llama.h and ggml.h. llama.cpp's structs change between releases, so they are "
        "read from the build's own headers; name an install prefix (`cmake --install`), or a build tree "
        "whose source is still in place. On Debian they are in libllama-dev"
    )


class Libllama:
    """One build, loaded for the life of the process, with no backend but the CPU and, if asked, BLAS or a device."""

    def __init__(self, files: Installation, blas: bool = False, backend: str | None = None) -> None:
        if NEWEST_NEED.encode() not in files.headers[0].read_bytes():
            raise ParityError(f"{files.llama} is too old; the oldest release of llama.cpp served is {OLDEST_RELEASE}")
        self.ffi = ffi = declare(list(files.headers))
        if not backend:
            os.environ["GGML_DISABLE_VULKAN"] = "1"  # or a build that has Vulkan starts it when it is loaded
        try:
            # In this order, each finds the ones before it already loaded, wherever they are.
            self.base = ffi.dlopen(str(files.base))
            self._cpu = ffi.dlopen(str(files.cpu))
            self._registry = ffi.dlopen(str(files.registry))
            self.lib = ffi.dlopen(str(files.llama))
        except OSError as error:
            raise ParityError(f"cannot load the build {files.build}: {error}; name one for this host") from None
        self._log = ffi.callback("void(enum ggml_log_level, const char *, void *)", self._log_errors)
        self.lib.llama_log_set(self._log, ffi.NULL)
        if not self._register_cpu(files.cpu):
            raise ParityError(f"this CPU cannot run the build {files.build}; choose another with --against")
        named = self._device(backend, files) if backend else None
        name = self.text(self.base.ggml_backend_dev_name(named)) if named else None
        self.device_name = None if name in ("CPU", "BLAS") else name
        # llama.cpp uses an accelerator without being told to, and gives layers to any other device.
        on_host = self.base.GGML_BACKEND_DEVICE_TYPE_CPU, self.base.GGML_BACKEND_DEVICE_TYPE_ACCEL
        self.device = named if named and self.base.ggml_backend_dev_type(named) not in on_host else None
        self.has_blas = blas = blas or (backend or "").upper() == "BLAS"
        if not blas and (loaded := self._registry.ggml_backend_reg_by_name(b"BLAS")):
            self._registry.ggml_backend_unload(loaded)
        if blas and not self._backend(b"BLAS", files.cpu.with_name(BLAS_LIBRARY)):
            raise ParityError("this llama.cpp has no BLAS backend; leave out --blas, or build it with one")
        self.lib.llama_backend_init()

    def _register_cpu(self, library: Path) -> Any:
        """Makes this library llama.cpp's CPU, in place of any other that libggml was linked with."""
        linked = self._registry.ggml_backend_reg_by_name(b"CPU")
        if linked and linked != (wanted := self._cpu.ggml_backend_cpu_reg()):
            self._registry.ggml_backend_unload(linked)
            self._registry.ggml_backend_register(wanted)
        return self._backend(b"CPU", library)

    def _device(self, name: str, files: Installation) -> Any:
        beside = sorted(path for path in files.cpu.parent.glob("libggml-*.so") if not CPU_LIBRARY.fullmatch(path.name))
        devices = self._devices_after_loading(beside)
        # Only where it is needed: our own backend would take the CPU's place in a trace of another device.
        if (added := os.environ.get("GGML_BACKEND_PATH")) and not matching_names(name, devices):
            devices = self._devices_after_loading([Path(added)])
        return device_named(name, devices)

    def _devices_after_loading(self, libraries: Sequence[Path]) -> dict[str, Any]:
        registry = self._registry
        for library in libraries:
            if "ggml_backend_init" in read_elf(library).functions:
                self._backend(library.stem.removeprefix("libggml-").encode(), library)
        handles = map(registry.ggml_backend_dev_get, range(registry.ggml_backend_dev_count()))
        return {self.text(self.base.ggml_backend_dev_name(handle)): handle for handle in handles}

    def _backend(self, name: bytes, library: Path) -> Any:
        registry = self._registry
        return registry.ggml_backend_reg_by_name(name) or registry.ggml_backend_load(os.fsencode(library))

    def _log_errors(self, level: int, text: Any, _: Any) -> None:
        if level == self.base.GGML_LOG_LEVEL_ERROR:
            print(self.text(text), end="", file=sys.stderr, flush=True)

    def text(self, pointer: Any) -> str:
        return cast(bytes, self.ffi.string(pointer)).decode(errors="backslashreplace")


class Model:
    def __init__(self, llama: Libllama, path: Path, options: Options, only_vocabulary: bool = False) -> None:
        self._ffi, self._lib, self._text, self._options = llama.ffi, llama.lib, llama.text, options
        params = self._lib.llama_model_default_params()
        self._offloads = bool(llama.device)
        params.devices = self._devices = self._ffi.new("ggml_backend_dev_t[2]", [llama.device or self._ffi.NULL])
        params.n_gpu_layers = (MAX_LAYER + 2) * self._offloads
        params.use_extra_bufts, params.vocab_only = options.repack, only_vocabulary
        self._model = self._lib.llama_model_load_from_file(os.fsencode(path), params)
        if not self._model:
            raise ParityError(f"llama.cpp cannot load {path}; name a model that this release supports")
        self.vocab = self._lib.llama_model_get_vocab(self._model)
        self.vocab_size: int = self._lib.llama_vocab_n_tokens(self.vocab)

    def close(self) -> None:
        """Frees the model, whose contexts must be freed first."""
        self._lib.llama_model_free(self._model)

    @cached_property
    def kind(self) -> ModelKind:
        lib = self._lib
        if lib.llama_model_has_encoder(self._model):
            return "encoder-decoder" if lib.llama_model_has_decoder(self._model) else "embedding"
        # No function tells whether a model has an output head. Without one, llama_get_logits gives a buffer that
        # nothing wrote, so run one token and look at the graph.
        nodes: list[tuple[str, int]] = []

        def note_node(live: Any, ask: bool, _: Any) -> bool:
            nodes.append((self._text(live.name), live.ne[0]))
            return not ask

        callback = self._ffi.callback(EVAL_CALLBACK, note_node)
        with self.new_context(1, 1, callback) as context:
            if lib.llama_pooling_type(context) != lib.LLAMA_POOLING_TYPE_NONE:
                return "embedding"
            self._run(lib.llama_decode, context, [0])
        if any(name == LOGITS_NODE for name, _ in nodes):
            return "decoder"
        _, last_width = nodes[-1]
        return "decoder" if last_width == self.vocab_size != lib.llama_model_n_embd(self._model) else "embedding"

    def decoder_start_token(self) -> int:
        """The first token of an encoder-decoder model's decoder, chosen as llama.cpp's tools do."""
        token = self._lib.llama_model_decoder_start_token(self._model)
        if token < 0:
            token = self._lib.llama_vocab_bos(self.vocab)
        if token < 0:
            raise ParityError("the model has neither a decoder start token nor a BOS token; convert it again")
        return int(token)

    def tokens_of(self, prompt: str | Sequence[int]) -> list[int]:
        tokens = self.tokenize(prompt) if isinstance(prompt, str) else list(prompt)
        if not tokens:
            raise ParityError("the prompt has no tokens; give some text or token ids")
        for token in tokens:
            if not 0 <= token < self.vocab_size:
                raise ParityError(f"the model has no token {token}; give ids from 0 to {self.vocab_size - 1}")
        return tokens

    def tokenize(self, prompt: str, add_special: bool = True) -> list[int]:
        """The prompt's token ids, as llama.cpp's tools get them: with the model's BOS rule, and special tokens
        recognized."""
        if self._lib.llama_vocab_type(self.vocab) == self._lib.LLAMA_VOCAB_TYPE_NONE:
            raise ParityError("the model has no tokenizer; give token ids with --tokens")
        text = prompt.encode(errors="surrogateescape")
        count = -self._lib.llama_tokenize(self.vocab, text, len(text), self._ffi.NULL, 0, add_special, True)
        tokens = self._ffi.new("llama_token[]", count)
        self._lib.llama_tokenize(self.vocab, text, len(text), tokens, count, add_special, True)
        return list(tokens)

    def new_context(
        self,
        length: int,
        batch: int,
        callback: Any = None,
        embeddings: bool = False,
        *,
        options: Options | None = None,
        sequences: int = 1,
        is_unified: bool = False,
    ) -> Any:
        """A context for `length` tokens in all. It has the model's options, unless others are given."""
        lib, options = self._lib, options or self._options
        params = lib.llama_context_default_params()
        params.n_ctx, params.n_seq_max, params.kv_unified = length, sequences, is_unified
        params.n_batch = params.n_ubatch = min(batch, length)
        params.embeddings = embeddings
        params.n_threads = params.n_threads_batch = options.threads
        on, off = lib.LLAMA_FLASH_ATTN_TYPE_ENABLED, lib.LLAMA_FLASH_ATTN_TYPE_DISABLED
        params.flash_attn_type = on if options.flash_attention else off
        params.type_k, params.type_v = map(self._type_id, (options.cache_type_k, options.cache_type_v))
        params.swa_full = options.full_swa_cache
        params.offload_kqv, params.op_offload = self._offloads, False
        params.cb_eval = callback or self._ffi.NULL
        context = lib.llama_init_from_model(self._model, params)
        if not context:
            raise ParityError(f"llama.cpp cannot make a context of {length} tokens; try fewer, or other options")
        return self._ffi.gc(context, lib.llama_free)

    def _type_id(self, name: str) -> int:
        if not hasattr(self._lib, f"GGML_TYPE_{name}"):
            raise ParityError(f"this llama.cpp has no type {name}; choose another cache type, or a newer release")
        return int(getattr(self._lib, f"GGML_TYPE_{name}"))

    def decode(self, context: Any, tokens: Sequence[int]) -> Floats:
        """The logits after the last token."""
        self._run(self._lib.llama_decode, context, tokens)
        return self._floats(self._lib.llama_get_logits_ith(context, -1), self.vocab_size, "logits")

    def decode_all(self, context: Any, tokens: Sequence[int]) -> Floats:
        """The logits after each token."""
        held, wanted = self._ffi.new("llama_token[]", list(tokens)), self._ffi.new("int8_t[]", [1] * len(tokens))
        batch = self._lib.llama_batch_get_one(held, len(tokens))
        batch.logits = wanted
        if status := self._lib.llama_decode(context, batch):
            raise ParityError(f"llama.cpp cannot run the model on these tokens (status {status})")
        rows = (self._lib.llama_get_logits_ith(context, row) for row in range(len(tokens)))
        return np.stack([self._floats(row, self.vocab_size, "logits") for row in rows])

    def embed(self, context: Any, tokens: Sequence[int]) -> Floats:
        """The embedding with the model's pooling, a reranker's scores, or with no pooling a row for each token."""
        lib = self._lib
        self._run(lib.llama_encode if lib.llama_model_has_encoder(self._model) else lib.llama_decode, context, tokens)
        # Older releases have one width for the input and the output.
        width = getattr(lib, "llama_model_n_embd_out", lib.llama_model_n_embd)(self._model)
        pooling = lib.llama_pooling_type(context)
        if pooling == lib.LLAMA_POOLING_TYPE_NONE:
            return self._floats(lib.llama_get_embeddings(context), len(tokens) * width, "embeddings")
        if pooling == lib.LLAMA_POOLING_TYPE_RANK:
            width = lib.llama_model_n_cls_out(self._model)
        return self._floats(lib.llama_get_embeddings_seq(context, 0), width, "embeddings")

    def _run(self, function: Any, context: Any, tokens: Sequence[int]) -> None:
        held = self._ffi.new("llama_token[]", list(tokens))
        if status := function(context, self._lib.llama_batch_get_one(held, len(tokens))):
            raise ParityError(f"llama.cpp cannot run the model on these tokens (status {status})")

    def _floats(self, pointer: Any, count: int, what: str) -> Floats:
        if not pointer:
            raise ParityError(f"llama.cpp returned no {what}; name a model that generates text or embeddings")
        return np.frombuffer(self._ffi.buffer(pointer, 4 * count), np.float32).copy()
