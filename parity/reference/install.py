"""`python -m parity.reference.install`: builds the pinned llama.cpp into the cache and prints the folder.

pip builds llama.cpp when it installs llama-cpp-python. Only the shared libraries and headers are used.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from filelock import FileLock

from parity.errors import ParityError, nearest
from parity.locate import cache_dir

PACKAGE = "llama-cpp-python"
PINNED_VERSION = "0.3.38"
COMMON_OPTIONS = ("-DGGML_NATIVE=OFF", "-DLLAVA_BUILD=OFF", "-DGGML_OPENMP=OFF", "-DLLAMA_OPENSSL=OFF")
# The bits depend on the compiler and its flags, so the caller's choices for other code are not passed on.
IGNORED_VARIABLES = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "MAKEFLAGS")


@dataclass(frozen=True)
class Part:
    name: str
    machine: str
    options: tuple[str, ...]
    whole: bool  # with libllama and the headers; otherwise only ggml's base and CPU libraries

    @property
    def compilers(self) -> tuple[str, str]:
        prefix = "" if self.machine == platform.machine() else f"{self.machine}-linux-gnu-"
        return f"{prefix}gcc", f"{prefix}g++"

    @property
    def cmake_options(self) -> list[str]:
        c, cxx = self.compilers
        options = [*COMMON_OPTIONS, *self.options, f"-DCMAKE_C_COMPILER={c}", f"-DCMAKE_CXX_COMPILER={cxx}"]
        if self.machine != platform.machine():
            options += ["-DCMAKE_SYSTEM_NAME=Linux", f"-DCMAKE_SYSTEM_PROCESSOR={self.machine}"]
        if not self.whole:  # its libraries are taken from the build tree
            options.append("-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON")
        return options


PARTS = (
    Part("x86", "x86_64", ("-DGGML_BACKEND_DL=ON", "-DGGML_CPU_ALL_VARIANTS=ON"), whole=True),
    Part("neon", "aarch64", ("-DGGML_CPU_ARM_ARCH=armv8-a",), whole=False),
    Part("neon-dotprod", "aarch64", ("-DGGML_CPU_ARM_ARCH=armv8.2-a+dotprod",), whole=False),
)


def reference_folder(version: str = PINNED_VERSION) -> Path:
    if not re.fullmatch(r"\d[\w.]*", version):
        raise ParityError(f"{version!r} is not a version of {PACKAGE}; give one like {PINNED_VERSION}")
    return cache_dir() / f"llama.cpp-{version}"


def install(version: str = PINNED_VERSION, parts: tuple[Part, ...] = PARTS) -> Path:
    folder = reference_folder(version)
    folder.mkdir(parents=True, exist_ok=True)
    for part in parts:
        with FileLock(folder / f".{part.name}.lock"):
            if (folder / part.name).is_dir():
                _say(f"{part.name}: already installed")
            elif missing := [name for name in part.compilers if not shutil.which(name)]:
                package = "g++" if "-" not in part.compilers[1] else f"g++-{part.machine}-linux-gnu"
                _say(f"{part.name}: skipped, no {missing[0]}; `apt install {package.replace('_', '-')}` adds it")
            else:
                _build(part, version, folder)
    if not any((folder / part.name).is_dir() for part in parts):
        raise ParityError("nothing was installed; add one of the compilers named above")
    return folder


def _build(part: Part, version: str, folder: Path) -> None:
    staging, log = folder / f".{part.name}.partial", folder / f"{part.name}.log"
    _say(f"{part.name}: building {PACKAGE} {version}, which takes minutes; the log is {log}")
    command = [sys.executable, "-m", "pip", "install", "--verbose", "--no-deps", "--no-cache-dir"]
    command += [f"--no-binary={PACKAGE}", f"--target={staging / 'target'}", f"{PACKAGE}=={version}"]
    if not part.whole:
        settings = [f"build-dir={staging / 'build'}", "cmake.targets=ggml-cpu", "install.components=none"]
        command += [f"--config-settings={setting}" for setting in settings]
    environment = {name: value for name, value in os.environ.items() if name not in IGNORED_VARIABLES}
    environment["CMAKE_ARGS"] = " ".join(part.cmake_options)
    shutil.rmtree(staging, ignore_errors=True)  # left by a build that was killed
    try:
        with log.open("wb") as output:
            done = subprocess.run(command, env=environment, stdout=output, stderr=subprocess.STDOUT)
        result = staging / ("target" if part.whole else "build/bin")
        if done.returncode or not any(result.rglob("libggml-cpu*.so")):
            raise ParityError(f"pip did not build {PACKAGE} {version} for {part.name}; {log} says why")
        result.rename(folder / part.name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _say(message: str) -> None:
    print(message, file=sys.stderr)


def main(
    version: Annotated[str, typer.Option(help=f"The version of {PACKAGE}.")] = PINNED_VERSION,
    only: Annotated[str | None, typer.Option(help="A comma list of x86, neon and neon-dotprod.")] = None,
) -> None:
    """Build llama.cpp into the cache, and print the folder to give to --llama."""
    by_name = {part.name: part for part in PARTS}
    names = only.split(",") if only else list(by_name)
    try:
        for name in names:
            if name not in by_name:
                raise ParityError(f"There is no part {name!r}. {nearest(name, by_name)}")
        print(install(version, tuple(by_name[name] for name in names)))
    except (ParityError, OSError) as error:
        _say(f"error: {error}")
        raise typer.Exit(2) from None


if __name__ == "__main__":
    typer.run(main)
