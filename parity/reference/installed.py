"""Finds the llama.cpp that this machine has, for a command that needs one and was given none."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from parity.errors import ParityError
from parity.reference.layout import files_of_prefix, is_library
from parity.reference.llama import find_llama
from parity.reference.pin import reference_folder

SYSTEM_PREFIXES = (Path("/usr/local"), Path("/usr"))
TOOLS = ("llama-cli", "llama-server")
WAYS_TO_GET_ONE = (
    "Install one with `sudo apt install libllama-dev` or `conda install -c conda-forge llama.cpp`, "
    "build the pin with `make reference ARGS=--quick`, or name yours with --llama."
)


def _prefixes() -> Iterator[Path]:
    yield from (Path(prefix) for prefix in (os.environ.get("CONDA_PREFIX"), sys.prefix) if prefix)
    yield from (Path(tool).resolve().parent.parent for tool in map(shutil.which, TOOLS) if tool)
    yield from SYSTEM_PREFIXES


def _candidates() -> Iterator[Path]:
    """The pin comes first, since the dumps have its bits."""
    if reference_folder().is_dir():
        yield reference_folder()
    for prefix in dict.fromkeys(_prefixes()):
        if any(is_library(path, "libggml-base.so") for path in files_of_prefix(prefix)):
            yield prefix


def installed_llama(require: Callable[[Path], object] = find_llama) -> Path:
    """The first for which `require` raises no ParityError."""
    reasons = []
    for folder in _candidates():
        try:
            require(folder)
        except ParityError as why:
            reasons.append(f"  passed over {folder}: {why}")
        else:
            return folder
    raise ParityError("\n".join([f"No llama.cpp was found. {WAYS_TO_GET_ONE}", *reasons]))
