"""Opens a device of a llama.cpp by its name."""

from pathlib import Path

from parity.errors import ParityError
from parity.reference.llama import find_subject
from parity.subjects.backend import Backend, NamedBackend


def open_backend(name: str, folder: Path, timeout: float) -> Backend:
    """The device of this name in the llama.cpp at `folder`."""
    llama = find_subject(folder)
    if not (registry := llama.find_file("libggml.so")):
        raise ParityError(f"{folder} lacks libggml.so, which lists the devices. Build it with -DBUILD_SHARED_LIBS=ON.")
    # Backends that are loaded at run time lie beside the CPU's.
    beside = next(
        (build.cpu_library.parent for build in llama.builds.values() if build.is_for_this_host), registry.parent
    )
    return NamedBackend(name, registry, beside, timeout)
