"""The pinned llama.cpp: the package that holds its source, its commit, and where its builds are kept."""

import re
from pathlib import Path

from parity.errors import ParityError
from parity.locate import cache_dir

PACKAGE = "llama-cpp-python"
PINNED_VERSION = "0.3.38"
PINNED_COMMIT = "f5e6915-dirty"  # the package leaves files of its git tree out, which is all that makes it "dirty"


def reference_folder(version: str = PINNED_VERSION) -> Path:
    if not re.fullmatch(r"\d[\w.]*", version):
        raise ParityError(f"{version!r} is not a version of {PACKAGE}; give one like {PINNED_VERSION}")
    return cache_dir() / f"llama.cpp-{version}"


def recorded_commit(commit: str, library: Path) -> str:
    """An edited tree at the pin's commit calls itself what the pin does. ggml's assertions say where it was built."""
    is_own_tree = commit == PINNED_COMMIT and PACKAGE.encode() not in library.read_bytes()
    return f"{commit}+local" if is_own_tree else commit


def short_commit(commit: str) -> str:
    return commit.removesuffix("-dirty") if commit == PINNED_COMMIT else commit
