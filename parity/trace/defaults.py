"""What llama.cpp's own tools choose on this machine when they are given no options."""

import os
from collections.abc import Sequence
from pathlib import Path

from cffi import FFI

from parity.errors import ParityError
from parity.native.process import Send
from parity.native.targets import HOST_ARCH
from parity.reference.llama import LlamaBuild, find_subject
from parity.trace.libllama import BLAS_LIBRARY, locate
from parity.trace.options import MAX_THREADS, Options
from parity.trace.record import in_worker

DEVICES = Path("/sys/devices")


def tool_defaults(folder: Path, against: str | None = None) -> tuple[str, Options]:
    """The build, unless `against` names one, and the options."""
    files = locate(folder, against or best_build(folder))
    return files.build, Options(
        threads=min(math_cores(), MAX_THREADS),
        blas=files.cpu.with_name(BLAS_LIBRARY).exists(),
        repack=True,
        flash_attention=True,  # their `auto` turns it off only for a device that lacks it, and the CPU has it
        full_swa_cache=False,
        long_context=True,
    )


def math_cores(devices: Path = DEVICES) -> int:
    """One thread for each physical core. Of a hybrid Intel CPU, one for every two performance threads."""
    if (performance := devices / "cpu_core/cpus").exists():
        spans = [[int(end) for end in span.split("-")] for span in performance.read_text().split(",")]
        return (sum(span[-1] - span[0] + 1 for span in spans) + 1) // 2
    cores = {file.read_text() for file in devices.glob("system/cpu/cpu[0-9]*/topology/thread_siblings")}
    threads = os.cpu_count() or 4
    return len(cores) or (threads if threads <= 4 else threads // 2)


def best_build(folder: Path) -> str | None:
    builds = [build for build in find_subject(folder).builds.values() if build.arch == HOST_ARCH]
    if len(builds) <= 1:
        return builds[0].name if builds else None
    scores: dict[str, int] = dict(in_worker(Options.timeout, _scores, builds))
    return max(scores, key=scores.__getitem__)


def _scores(send: Send, builds: Sequence[LlamaBuild]) -> None:
    """Each variant rates itself for this CPU, and ggml loads the best. One that gives no rating comes last."""
    ffi = FFI()
    ffi.cdef("int ggml_backend_score(void);")
    for build in builds:
        try:
            _base, variant = ffi.dlopen(str(build.base_library)), ffi.dlopen(str(build.cpu_library))
        except OSError as error:
            raise ParityError(f"cannot load the build {build.name}: {error}; choose one with --against") from None
        send((build.name, getattr(variant, "ggml_backend_score", int)()))
