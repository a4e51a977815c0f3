"""Finds the builds of llama.cpp in a folder: an install prefix, a build tree or just libraries."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from parity.errors import ParityError
from parity.native.elf import read_elf
from parity.native.libm import probe_runtime_libm
from parity.native.targets import HOST_ARCH, Ran, build_labels, isas, port_entries
from parity.ops.base import RECORDED_BUILDS, build_rank
from parity.reference.layout import CPU_LIBRARY, DEEPEST_FOLDER, files_around, files_below, is_library
from parity.reference.pin import recorded_commit, short_commit
from parity.subjects.ggml import GgmlLibrary
from parity.subjects.ggml_files import base_library_of, is_ggml

UNNAMED_BUILD = "local"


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


def fingerprint_of(ggml: GgmlLibrary) -> Fingerprint:
    version, commit = (ggml.worker.read_text(ggml.api(name)) for name in ("ggml_version", "ggml_commit"))
    commit = recorded_commit(commit, base_library_of(ggml.path) or ggml.path)
    runtime, compiler = ggml.build.runtime, read_elf(ggml.path).compiler
    return Fingerprint(ggml.build.label, version, commit, compiler, runtime.ran, libm=probe_runtime_libm(runtime))


@dataclass(frozen=True)
class LlamaBuild:
    name: str
    cpu_library: Path
    base_library: Path

    @property
    def compiler(self) -> str:
        return read_elf(self.cpu_library).compiler

    @property
    def arch(self) -> str:
        return read_elf(self.cpu_library).arch

    @property
    def is_for_this_host(self) -> bool:
        return self.arch == HOST_ARCH

    def open(self) -> GgmlLibrary:
        return GgmlLibrary(self.name, self.cpu_library)


@dataclass(frozen=True)
class Llama:
    folder: Path
    builds: dict[str, LlamaBuild]

    @cached_property
    def _files(self) -> list[Path]:
        return files_below(self.folder) + files_around(self.folder)

    def find_file(self, name: str) -> Path | None:
        """The shallowest file of that name, such as llama.h; of a library such as libllama.so, one for this host."""
        if not name.endswith(".so"):
            return next((path for path in self._files if path.name == name), None)
        libraries = (path for path in self._files if is_library(path, name) and path.exists())
        return next((path for path in libraries if read_elf(path).arch == HOST_ARCH), None)


def find_subject(folder: Path) -> Llama:
    """The builds to check in `folder`: those of `find_llama`, or else one libggml that holds all of ggml. Such a build
    cannot be a reference or record a trace."""
    files = files_below(folder.absolute())
    if not any(CPU_LIBRARY.fullmatch(path.name) for path in files):
        for path in files:
            if is_library(path, "libggml.so") and path.exists() and is_ggml(path):
                return Llama(folder.absolute(), {UNNAMED_BUILD: LlamaBuild(UNNAMED_BUILD, path, path)})
    return find_llama(folder)


def find_llama(folder: Path) -> Llama:
    """The CPU builds of llama.cpp in or below `folder`. Of two with the same name, the first found counts."""
    if not folder.is_dir():
        raise ParityError(
            f"{folder} is not a folder. --llama takes an install prefix, a build tree or a library folder."
        )
    folder = folder.absolute()
    builds: dict[str, LlamaBuild] = {}
    for path in files_below(folder):
        if not (found := CPU_LIBRARY.fullmatch(path.name)):
            continue
        # `make reference` keeps each Arm build, which has no name of its own, in a folder named after it.
        is_named = path.parent.name in (*RECORDED_BUILDS, *isas(), *port_entries())
        for name in build_labels(found[1] or (path.parent.name if is_named else UNNAMED_BUILD)):
            if name in builds:
                continue
            base = base_library_of(path)
            if base is None:
                raise ParityError(f"Found {path} but not the libggml-base that it needs. Keep the two together.")
            builds[name] = LlamaBuild(name, path, base)
    if not builds:
        raise ParityError(
            f"There is no libggml-cpu*.so in {folder} or up to {DEEPEST_FOLDER - 1} folders below. "
            "Build llama.cpp with -DBUILD_SHARED_LIBS=ON, or run `make reference`."
        )
    return Llama(folder, {name: builds[name] for name in sorted(builds, key=build_rank)})
