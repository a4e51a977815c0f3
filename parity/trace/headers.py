"""Turns a build's own llama.h into cffi declarations, since its structs change from release to release."""

import os
import re
import shlex
import subprocess
from pathlib import Path
from typing import Any

from cffi import FFI, CDefError, FFIError

from parity.errors import ParityError
from parity.locate import cache_dir
from parity.native.compile import cached_bindings

# cffi knows the types of these headers, and cannot parse the system's versions of them.
SYSTEM_HEADERS = ("stdbool.h", "stddef.h", "stdint.h", "stdio.h")


def declare(headers: list[Path]) -> Any:
    """An FFI. `headers` is llama.h, then any header from another folder that it includes."""
    text = re.sub(r"\bstatic const [^;]*;", "", _preprocess(headers))
    bindings: dict[str, Any] = {}
    exec(cached_bindings(text, lambda: _parse(text, headers)).read_bytes(), bindings)
    return bindings["ffi"]


def _parse(text: str, headers: list[Path]) -> FFI:
    ffi = FFI()
    try:
        ffi.cdef(re.sub(r"sizeof\((\w+)\)", lambda found: str(ffi.sizeof(found[1])), text), override=True)
    except (CDefError, FFIError) as error:
        raise ParityError(f"cannot parse {headers[0]}: {error}; try another release of llama.cpp") from error
    return ffi


def _preprocess(headers: list[Path]) -> str:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    stubs = cache_dir() / "runners" / "empty-headers"  # not a temporary folder, which a killed worker would leave
    stubs.mkdir(parents=True, exist_ok=True)
    for stub in (stubs / name for name in SYSTEM_HEADERS if not (stubs / name).exists()):
        stub.touch()
    folders = [f"-I{folder}" for folder in (stubs, *(header.parent for header in headers))]
    options = ["-E", "-P", "-nostdinc", "-D__attribute__(x)=", "-xc"]
    try:
        done = subprocess.run([*compiler, *options, *folders, headers[0]], capture_output=True, text=True)
    except OSError as error:
        raise ParityError(
            f"cannot run {compiler[0]} to read {headers[0]}: {error.strerror}; install a C compiler, or name one in CC"
        ) from error
    if done.returncode:
        raise ParityError(f"cannot read {headers[0]}; install all of its headers:\n{done.stderr.strip()}")
    return done.stdout
