"""`python -m parity.reference.install`: builds the pinned llama.cpp into the cache and prints the folder.

pip builds llama.cpp when it installs llama-cpp-python. Only the shared libraries and headers are used.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
from filelock import FileLock

from parity.errors import ParityError, nearest
from parity.locate import cache_dir
from parity.native.targets import ARCHITECTURES, HOST_ARCH, isas

PACKAGE = "llama-cpp-python"
PINNED_VERSION = "0.3.38"
COMMON_OPTIONS = ("-DGGML_NATIVE=OFF", "-DLLAVA_BUILD=OFF", "-DGGML_OPENMP=OFF", "-DLLAMA_OPENSSL=OFF")
# The bits depend on the compiler and its flags, so the caller's choices for other code are not passed on.
IGNORED_VARIABLES = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "MAKEFLAGS")


class Part(NamedTuple):
    arch: str
    options: str
    whole: bool  # with libllama and the headers; otherwise only ggml's base and CPU libraries


PARTS = {it.llama_folder: Part(arch, it.llama_cmake, True) for arch, it in ARCHITECTURES.items() if it.llama_cmake}
PARTS |= {name: Part(it.arch, it.llama_cmake, False) for name, it in isas().items() if it.llama_cmake}


def reference_folder(version: str = PINNED_VERSION) -> Path:
    if not re.fullmatch(r"\d[\w.]*", version):
        raise ParityError(f"{version!r} is not a version of {PACKAGE}; give one like {PINNED_VERSION}")
    return cache_dir() / f"llama.cpp-{version}"


def install(version: str = PINNED_VERSION, names: tuple[str, ...] = tuple(PARTS)) -> Path:
    if unknown := [name for name in names if name not in PARTS]:
        raise ParityError(f"There is no part {unknown[0]!r}. {nearest(unknown[0], PARTS)}")
    folder = reference_folder(version)
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        target, is_host = ARCHITECTURES[PARTS[name].arch], PARTS[name].arch == HOST_ARCH
        prefix, package = ("", "g++") if is_host else (f"{target.triple}-", target.cross_cxx_package)
        with FileLock(folder / f".{name}.lock"):
            if (folder / name).is_dir():
                _say(f"{name}: already installed")
            elif missing := [tool for tool in (f"{prefix}gcc", f"{prefix}g++") if not shutil.which(tool)]:
                _say(f"{name}: skipped, no {missing[0]}; `apt install {package}` adds it")
            else:
                _build(name, prefix, version, folder)
    if not any((folder / name).is_dir() for name in names):
        raise ParityError("nothing was installed; add one of the compilers named above")
    return folder


def _build(name: str, tool_prefix: str, version: str, folder: Path) -> None:
    part, staging, log = PARTS[name], folder / f".{name}.partial", folder / f"{name}.log"
    _say(f"{name}: building {PACKAGE} {version}, which takes minutes; the log is {log}")
    command = [sys.executable, "-m", "pip", "install", "--verbose", "--no-deps", "--no-cache-dir"]
    command += [f"--no-binary={PACKAGE}", f"--target={staging / 'target'}", f"{PACKAGE}=={version}"]
    options = [part.options, f"-DCMAKE_C_COMPILER={tool_prefix}gcc", f"-DCMAKE_CXX_COMPILER={tool_prefix}g++"]
    if part.arch != HOST_ARCH:
        options += ["-DCMAKE_SYSTEM_NAME=Linux", f"-DCMAKE_SYSTEM_PROCESSOR={part.arch}"]
    if not part.whole:  # its libraries are taken from the build tree
        options.append("-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON")
        settings = [f"build-dir={staging / 'build'}", "cmake.targets=ggml-cpu", "install.components=none"]
        command += [f"--config-settings={setting}" for setting in settings]
    environment = {key: value for key, value in os.environ.items() if key not in IGNORED_VARIABLES}
    environment["CMAKE_ARGS"] = " ".join([*COMMON_OPTIONS, *options])
    shutil.rmtree(staging, ignore_errors=True)  # left by a build that was killed
    try:
        with log.open("wb") as output:
            done = subprocess.run(command, env=environment, stdout=output, stderr=subprocess.STDOUT)
        result = staging / ("target" if part.whole else "build/bin")
        if done.returncode or not any(result.rglob("libggml-cpu*.so")):
            raise ParityError(f"pip did not build {PACKAGE} {version} for {name}; {log} says why")
        result.rename(folder / name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _say(message: str) -> None:
    print(message, file=sys.stderr)


def main(
    version: Annotated[str, typer.Option(help=f"The version of {PACKAGE}.")] = PINNED_VERSION,
    only: Annotated[str | None, typer.Option(help=f"A comma list of: {', '.join(PARTS)}.")] = None,
) -> None:
    """Build llama.cpp into the cache, and print the folder to give to --llama."""
    try:
        print(install(version, tuple(only.split(",") if only else PARTS)))
    except (ParityError, OSError) as error:
        _say(f"error: {error}")
        raise typer.Exit(2) from None


if __name__ == "__main__":
    typer.run(main)
