"""Where llama.cpp's files lie: in an install prefix, a distribution's folders, a build tree or one folder."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from parity.native.targets import HOST_ARCH

CPU_LIBRARY = re.compile(r"libggml-cpu(?:-([\w.+-]+?))?\.so(?:\.\d+)*")
DEEPEST_FOLDER = 4
LIBRARY_FOLDERS = ("lib", "lib64", f"lib/{HOST_ARCH}-linux-*")
# Debian keeps the backends in ggml/backends0, and its earlier packages kept libllama in llama.
PREFIX_FOLDERS = (
    "bin",
    "include",
    *(folder + below for folder in LIBRARY_FOLDERS for below in ("", "/ggml", "/ggml/backends*", "/llama")),
)
INSIDE_A_PREFIX = re.compile(r"(.*)/(bin|lib(64)?(/[^/]+-linux-[^/]+)?(/ggml(/backends\d*)?)?)", re.DOTALL)


def is_library(path: Path, name: str) -> bool:
    """A package for running programs has only the versioned names, such as libllama.so.0."""
    return path.name == name or path.name.startswith(f"{name}.")


def files_of_prefix(prefix: Path) -> list[Path]:
    patterns = (f"{folder}/*{word}*" for folder in PREFIX_FOLDERS for word in ("ggml", "llama"))
    return [path for pattern in patterns for path in sorted(prefix.glob(pattern))]


def files_below(folder: Path) -> list[Path]:
    """The files in which to look for a llama.cpp. In a prefix, only those installed in it count: /usr also holds
    /usr/local, and conda's base its environments."""
    installed = files_of_prefix(folder) if (folder / "include").is_dir() else []
    if any(CPU_LIBRARY.fullmatch(path.name) for path in installed):
        return installed
    return list(_breadth_first(folder))


def files_around(folder: Path) -> list[Path]:
    """Those of the prefix, if the folder is one of a prefix's own."""
    inside = INSIDE_A_PREFIX.fullmatch(os.path.normpath(folder))
    return files_of_prefix(Path(inside[1] or "/")) if inside else []


def _breadth_first(folder: Path) -> Iterator[Path]:
    """The files below `folder`, the shallowest first. It does not go deep, so that a folder as large as a home is no
    long wait."""
    level = [folder]
    for _ in range(DEEPEST_FOLDER):
        below = []
        for parent in level:
            _, folders, names = next(os.walk(parent), ("", [], []))
            yield from (parent / name for name in sorted(names))
            below += [parent / name for name in sorted(folders) if not name.startswith(".")]
        level = below
