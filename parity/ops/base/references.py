"""A reference is always named: a build of llama.cpp, and a path through it."""

from typing import NamedTuple

from parity.errors import ParityError, nearest

# The builds in the committed dumps, in the order in which reports name them.
X86_BUILDS = ("x64", "sse42", "sandybridge", "ivybridge", "piledriver", "haswell", "skylakex", "zen4")
ARM_BUILDS = ("neon", "neon-dotprod", "neon-i8mm", "sve-128", "sve-256")
RECORDED_BUILDS = (*X86_BUILDS, *ARM_BUILDS)
PATHS = {
    "vec_dot": "the function in the type's traits: one dot product, one row converted; attention key by key",
    "batch": "the op on all the tokens and one thread, which may take tinyBLAS or the tiled kernels",
    "repack": "ggml_mul_mat with the weights in the CPU_REPACK buffer, as libllama loads them",
    "two_rows": "the dot product of Arm's i8mm builds on two rows and two tokens at once",
    "generic": "the portable C dot product, as this build's compiler flags made it",
    "chunk": "ggml_quantize_chunk, which llama-quantize calls",
    "tiled": "attention in tiles of 64 keys, as for 64 queries or more",
    "split2": "attention a query at a time on 2 threads, which share its keys if it has 512 or more",
    "split4": "the same on 4 threads",
}
BATCHED_PATHS = ("batch", "repack")  # their bits depend on the batch


def build_rank(name: str) -> tuple[int, str]:
    return (RECORDED_BUILDS.index(name) if name in RECORDED_BUILDS else len(RECORDED_BUILDS), name)


class Reference(NamedTuple):
    build: str
    path: str = "vec_dot"

    def __str__(self) -> str:
        return f"{self.build}/{self.path}"

    @property
    def rank(self) -> tuple[int, tuple[int, str]]:
        return list(PATHS).index(self.path), build_rank(self.build)


def parse_reference(text: str) -> Reference:
    build, _, path = text.strip().partition("/")
    if path and path not in PATHS:
        raise ParityError(f"Unknown path {path!r} in {text!r}. {nearest(path, PATHS)}")
    return Reference(build, path or "vec_dot")
