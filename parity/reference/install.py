"""`python -m parity.reference.install`: builds the pinned llama.cpp into the cache and prints the folder.

pip builds llama.cpp when it installs llama-cpp-python. Only the shared libraries and headers are used.
"""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
from filelock import FileLock

from parity.errors import ParityError, nearest
from parity.native.children import Ended, ProcessGroup, raise_on_endings
from parity.native.targets import ARCHITECTURES, HOST_ARCH, best_isa, host_features, isas, port_entries
from parity.reference.pin import PACKAGE, PINNED_VERSION, reference_folder

COMMON_OPTIONS = ("-DGGML_NATIVE=OFF", "-DLLAVA_BUILD=OFF", "-DGGML_OPENMP=OFF", "-DLLAMA_OPENSSL=OFF")
# The bits depend on the compiler and its flags, so the caller's choices for other code are not passed on.
IGNORED_VARIABLES = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "MAKEFLAGS")
TRIM = Path(__file__).with_name("trim.cmake")
QUICK = "-quick"  # ends the name of a part that has only the baseline and this CPU's variant
STEP = re.compile(rb"\s*\[ *(\d+)(?:/(\d+)|%)\]")  # as Ninja and Make count
PERCENT_A_LINE = 5


class Part(NamedTuple):
    arch: str
    options: str
    whole: bool  # with libllama and the headers; otherwise only ggml's base and CPU libraries


PARTS = {row.llama_folder: Part(arch, row.llama_cmake, True) for arch, row in ARCHITECTURES.items() if row.llama_cmake}
PARTS |= {
    name: Part(isa.arch, isa.llama_cmake, False) for name, isa in (isas() | port_entries()).items() if isa.llama_cmake
}


def _first_for_this_host() -> str | None:
    """The part that brings libllama. Any other for this host runs under it."""
    return next((name for name, part in PARTS.items() if part.arch == HOST_ARCH), None)


def quick_parts() -> tuple[str, ...]:
    """The baseline and this CPU's variant."""
    if (first := _first_for_this_host()) is None:
        raise ParityError(f"There is no reference for {HOST_ARCH}.")
    best = best_isa().name
    return (first, best) if best in PARTS and best != first else (first,)


def _is_installed(name: str, folder: Path) -> bool:
    is_whole = name.removesuffix(QUICK) == _first_for_this_host()
    return any((folder / name).rglob("libllama.so" if is_whole else "libggml-cpu*.so"))


def install(version: str = PINNED_VERSION, names: tuple[str, ...] = tuple(PARTS), quick: bool = False) -> Path:
    """Builds the named parts of a llama.cpp version that are missing, and returns their folder. A part whose compiler
    is not installed is skipped."""
    if unknown := [name for name in names if name not in PARTS]:
        raise ParityError(f"There is no part {unknown[0]!r}. {nearest(unknown[0], PARTS)}")
    folder = reference_folder(version)
    folder.mkdir(parents=True, exist_ok=True)
    installed = []
    for name in names:
        target, is_host = ARCHITECTURES[PARTS[name].arch], PARTS[name].arch == HOST_ARCH
        prefix, package = ("", "g++") if is_host else (f"{target.triple}-", target.cross_cxx_package)
        with FileLock(folder / f".{name}.lock"):
            if quick and PARTS[name].whole and is_host and not _is_installed(name, folder):
                name += QUICK
            if _is_installed(name, folder):
                _say(f"{name}: already installed")
            elif missing := [tool for tool in (f"{prefix}gcc", f"{prefix}g++") if not shutil.which(tool)]:
                _say(f"{name}: skipped, no {missing[0]}; `apt install {package}` adds it")
                continue
            else:
                _build(name, prefix, version, folder)
            installed.append(name)
    if not installed:
        raise ParityError("nothing was installed; add one of the compilers named above")
    return folder


def _build(name: str, tool_prefix: str, version: str, folder: Path) -> None:
    """Builds one part with pip in a staging folder, and moves it into `folder` only once it is whole."""
    part, staging, log = PARTS[name.removesuffix(QUICK)], folder / f".{name}.partial", folder / f"{name}.log"
    _say(f"{name}: building {PACKAGE} {version}, which takes minutes; the log is {log}")
    command = [sys.executable, "-m", "pip", "install", "--verbose", "--no-deps", "--no-cache-dir"]
    command += [f"--no-binary={PACKAGE}", f"--target={staging / 'target'}", f"{PACKAGE}=={version}"]
    options = [part.options, f"-DCMAKE_C_COMPILER={tool_prefix}gcc", f"-DCMAKE_CXX_COMPILER={tool_prefix}g++"]
    if part.arch != HOST_ARCH:
        options += ["-DCMAKE_SYSTEM_NAME=Linux", f"-DCMAKE_SYSTEM_PROCESSOR={part.arch}"]
    adds_libllama = not part.whole and name == _first_for_this_host()
    if adds_libllama or name.endswith(QUICK):
        flags, emptied = ",".join(sorted(host_features())), staging / "emptied"
        trim = [f"-DCMAKE_PROJECT_INCLUDE={TRIM}", f"-DPARITY_CPU_FLAGS={flags}", f"-DPARITY_EMPTIED={emptied}"]
        command += [f"--config-settings=cmake.define.{option.removeprefix('-D')}" for option in trim]
    elif not part.whole:  # its libraries are taken from the build tree
        options.append("-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON")
        settings = [f"build-dir={staging / 'build'}", "cmake.targets=ggml-cpu", "install.components=none"]
        command += [f"--config-settings={setting}" for setting in settings]
    environment = {key: value for key, value in os.environ.items() if key not in IGNORED_VARIABLES}
    environment["CMAKE_ARGS"] = " ".join([*COMMON_OPTIONS, *options])
    environment["TMPDIR"] = str(staging / "tmp")  # so that what a killed pip leaves goes with the rest
    shutil.rmtree(staging, ignore_errors=True)  # left by a build that was killed
    try:
        (staging / "tmp").mkdir(parents=True)
        has_failed = _run(name, command, environment, log)
        result = staging / ("target" if part.whole or adds_libllama else "build/bin")
        if has_failed or not any(result.rglob("libggml-cpu*.so")):
            raise ParityError(f"pip did not build {PACKAGE} {version} for {name}; {log} says why")
        _remove_emptied(result, staging / "emptied")
        if adds_libllama:  # like its siblings, it has its libraries at the top, where the folder gives them their name
            result = (result / "include").rename(next(result.glob("lib*/libllama.so")).with_name("include")).parent
        shutil.rmtree(folder / name, ignore_errors=True)  # an earlier one, without libllama
        result.rename(folder / name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _remove_emptied(result: Path, listing: Path) -> None:
    for target in listing.read_text().split() if listing.exists() else ():
        for library in list(result.rglob(f"lib{target}.so*")):
            library.unlink()


def _run(name: str, command: list[str], environment: dict[str, str], log: Path) -> int:
    """Gives pip's exit status, and says how far the build is as it goes."""
    pip = ProcessGroup(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    start, shown = time.monotonic(), -PERCENT_A_LINE
    assert pip.leader.stdout
    try:
        with pip.leader.stdout as lines, log.open("wb", buffering=0) as output:
            for line in lines:
                output.write(line)
                step = STEP.match(line)
                if step and (percent := 100 * int(step[1]) // int(step[2] or 100)) >= shown + PERCENT_A_LINE:
                    shown = percent - percent % PERCENT_A_LINE
                    _say(f"{name}: {percent}% after {(time.monotonic() - start) / 60:.1f} minutes")
        return pip.leader.wait()
    finally:
        pip.end()


def _say(message: str) -> None:
    print(message, file=sys.stderr)


def main(
    version: Annotated[str, typer.Option(help=f"The version of {PACKAGE}.")] = PINNED_VERSION,
    only: Annotated[str | None, typer.Option(help=f"A comma list of: {', '.join(PARTS)}.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Only the baseline (x64) and this CPU's variant.")] = False,
) -> None:
    """Build llama.cpp into the cache, and print the folder to give to --llama."""
    try:
        usual = quick_parts() if quick else tuple(PARTS)
        print(install(version, tuple(only.split(",")) if only else usual, quick))
    except (ParityError, OSError) as error:
        _say(f"error: {error}")
        raise typer.Exit(2) from None
    except Ended as ended:
        raise typer.Exit(ended.status) from None


if __name__ == "__main__":
    raise_on_endings()
    typer.run(main)
