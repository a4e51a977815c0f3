"""What to run, and which of its nodes to keep."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from parity.errors import ParityError

MAX_THREADS = 512  # ggml's own limit
MAX_LAYER = 9999
MAX_TIMEOUT = 10**6
QUANTIZED_CACHE_TYPES = ("Q8_0", "Q4_0", "Q4_1", "IQ4_NL", "Q5_0", "Q5_1")
CACHE_TYPES = ("F32", "F16", "BF16", "F8_E4M3", *QUANTIZED_CACHE_TYPES)  # those that llama.cpp's tools offer


@dataclass(frozen=True, kw_only=True)
class Options:
    """The defaults are the reproducible ones."""

    steps: int = 2  # decode steps after the prompt, each fed the greedy token
    threads: int = 1
    batch: int = 512  # a longer prompt takes several steps, as with llama.cpp's --ubatch-size
    backend: str | None = None  # a ggml device, which gets every layer
    blas: bool = False
    repack: bool = False
    flash_attention: bool = False
    cache_type_k: str = "F16"
    cache_type_v: str = "F16"
    full_swa_cache: bool = True  # otherwise a sliding window's cache reuses its cells, which reorders the keys
    long_context: bool = False  # take the rope factors that the model has for its whole context, as the tools do
    layers: frozenset[int] | None = None
    names: tuple[str, ...] = ()  # shell patterns
    timeout: int = 600  # the most seconds without a kept node or a finished step

    def __post_init__(self) -> None:
        if self.steps < 0:
            raise ParityError(f"--steps is {self.steps}; give 0 or more")
        if not 1 <= self.threads <= MAX_THREADS:
            raise ParityError(f"--threads is {self.threads}; give 1 to {MAX_THREADS}")
        if self.batch < 1:
            raise ParityError(f"--batch is {self.batch}; give 1 or more")
        if not 1 <= self.timeout <= MAX_TIMEOUT:
            raise ParityError(f"--timeout is {self.timeout}; give 1 to {MAX_TIMEOUT} seconds")
        for flag, name in (("--cache-type-k", self.cache_type_k), ("--cache-type-v", self.cache_type_v)):
            if name not in CACHE_TYPES:
                raise ParityError(f"{flag} {name!r} is unsupported; give one of {', '.join(CACHE_TYPES)}")
        if self.cache_type_v in QUANTIZED_CACHE_TYPES and not self.flash_attention:
            raise ParityError("llama.cpp quantizes the V cache only for flash attention; add --flash-attention")

    @property
    def filtered(self) -> bool:
        return self.layers is not None or bool(self.names)

    def keeps(self, name: str, layer: int | None) -> bool:
        if self.layers is not None and layer not in self.layers:
            return False
        return not self.names or any(fnmatchcase(name, pattern) for pattern in self.names)


def parse_layers(text: str | None) -> frozenset[int] | None:
    if text is None:
        return None
    layers: set[int] = set()
    for part in text.split(","):
        found = re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", part)
        if not found or not int(found[1]) <= int(found[2] or found[1]) <= MAX_LAYER:
            raise ParityError(f"--layers has {part!r}; give numbers and ranges up to {MAX_LAYER}, like 0,4-6")
        layers.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return frozenset(layers)
