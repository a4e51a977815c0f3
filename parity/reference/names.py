"""A reference is always named: a build of llama.cpp, and a path through it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from parity.errors import ParityError, nearest
from parity.native.isa import Ran
from parity.reference.llama import build_rank

PATHS = {
    "vec_dot": "the function in the type's traits: one dot product, one row converted",
    "batch": "ggml_mul_mat on all the tokens, which may take tinyBLAS or the tiled kernels",
    "repack": "ggml_mul_mat with the weights in the CPU_REPACK buffer, as libllama loads them",
    "generic": "the portable C dot product, as this build's compiler flags made it",
    "chunk": "ggml_quantize_chunk, which llama-quantize calls",
}
SECTION_PATHS = {"matmul": ("vec_dot", "batch", "repack", "generic"), "quantize": ("vec_dot", "chunk")}


class Reference(NamedTuple):
    build: str
    path: str = "vec_dot"

    def __str__(self) -> str:
        return f"{self.build}/{self.path}"

    @property
    def rank(self) -> tuple[int, tuple[int, str]]:
        return list(PATHS).index(self.path), build_rank(self.build)


def paths_of(section: str) -> tuple[str, ...]:
    return SECTION_PATHS.get(section, ("vec_dot",))


def parse_reference(text: str) -> Reference:
    build, _, path = text.strip().partition("/")
    if path and path not in PATHS:
        raise ParityError(f"Unknown path {path!r} in {text!r}. {nearest(path, PATHS)}")
    return Reference(build, path or "vec_dot")


def short_commit(commit: str) -> str:
    # The pinned package is built outside its git tree, which is all that makes it "dirty".
    return commit.removesuffix("-dirty")


@dataclass(frozen=True)
class Fingerprint:
    build: str
    version: str  # ggml's
    commit: str
    compiler: str
    ran: Ran
    threads: int = 1
    libm: dict[str, str] = field(default_factory=dict, hash=False)  # a probe of each function

    @property
    def short_commit(self) -> str:
        return short_commit(self.commit)
