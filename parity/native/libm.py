"""Fingerprints the C library's float functions, on which the bits of many of llama.cpp's ops depend."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from parity.arrays import Array, Floats
from parity.native.process import Worker
from parity.native.targets import Runtime
from parity.ops import OPS
from parity.ops.base import InLlama
from parity.ops.base.floats import libm

# Every argument is an exact float32, so that the probe does not itself depend on a libm.
_COUNT = np.arange(4096, dtype=np.float32)
_ANGLES = np.ldexp(_COUNT * 2047 + 1, -10 - np.arange(4096) % 16).astype(np.float32)  # up to 8,192
_POSITIVE = np.ldexp(_COUNT * 2047 + 2**23, np.arange(4096) % 64 - 55).astype(np.float32)  # from 2^-32 to 2^32
_ARGUMENTS: dict[str, tuple[Array, ...]] = {
    "sinf": (_ANGLES,),
    "cosf": (_ANGLES,),
    "powf": ((_COUNT // 64 + 1) ** 2 * 2500, -(_COUNT % 64 + 1) / 512),
    "expf": ((_COUNT * 2047 - 2**22) / 2**16,),
    # The sign of the NaN that a negative argument gives depends on the CPU.
    **dict.fromkeys(("logf", "log2f", "log1pf"), (_POSITIVE,)),
}
_UP_TO_8 = ((_COUNT * 2047 - 2**22) / 2**19,)
PROBE_ARGUMENTS = {name: _ARGUMENTS.get(name, _UP_TO_8) for op in OPS.values() for name in InLlama.of(op).libm}
LINKED_IN = "linked in"  # a WebAssembly module has a copy of its own, which no probe can reach


def probe_hash(results: Floats) -> str:
    return hashlib.sha256(results.tobytes()).hexdigest()[:16]


@cache
def probe_libm() -> dict[str, str]:
    """For each function, a hash of what this process's libm returns for PROBE_ARGUMENTS."""
    return {name: probe_hash(libm(name, *arguments)) for name, arguments in PROBE_ARGUMENTS.items()}


@cache
def probe_runtime_libm(runtime: Runtime) -> dict[str, str]:
    """For each function, a hash of what a runtime's libm returns for PROBE_ARGUMENTS. It starts a worker of its own,
    since another thread may be using the others."""
    if runtime.module:
        return dict.fromkeys(PROBE_ARGUMENTS, LINKED_IN)
    if not runtime.qemu_cpu:
        return probe_libm()
    with Worker(runtime) as worker:
        handle = worker.open("libm.so.6")
        results = {
            name: worker.call_many(worker.symbol(name, handle), "f" + "f" * len(arguments), arguments)
            for name, arguments in PROBE_ARGUMENTS.items()
        }
    return {name: probe_hash(values.astype(np.float32)) for name, values in results.items()}


def libm_gap(functions: Sequence[str], ours: Mapping[str, str], theirs: Mapping[str, str]) -> str | None:
    """Why bits that depend on these functions cannot be compared, if the two probes differ or one is missing."""
    if unprobed := [name for name in functions if name not in theirs]:
        return f"the dump has no probe of {', '.join(unprobed)}, so the two libms cannot be compared"
    unlike = [name for name in functions if ours[name] != theirs[name]]
    if unlike and ours[unlike[0]] == LINKED_IN:
        return f"a WebAssembly module brings its own {', '.join(unlike)}, which may not round as the reference's libm"
    return f"this host's libm differs from the reference's in {', '.join(unlike)}" if unlike else None
