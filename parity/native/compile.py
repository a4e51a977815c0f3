"""Builds what is missing or stale: our kernel libraries, and the small C programs that run libraries."""

import errno
import hashlib
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from pathlib import Path

import cffi

from parity.errors import ParityError
from parity.files import whole_or_nothing
from parity.locate import IS_CHECKOUT, KERNELS, ROOT, cache_dir
from parity.native.targets import (
    HOST_ARCH,
    WASM,
    Runtime,
    Unavailable,
    compiler_packages,
    install_line,
    isa_rows,
    port_entries,
)

HERE = Path(__file__).parent
SHARED_CORES = HERE / "shared_cores.c"
LIBRARY_NAME, MODULE_NAME = "libparity_kernels.so", "parity_kernels.wasm"
MAKE_SETTINGS = ("CC", "EXTRA_CFLAGS", "WERROR")  # what kernels_c/Makefile reads from the environment
LEAST_FREE_BYTES = 1 << 20


def host_compiler() -> list[str]:
    try:
        command = shlex.split(os.environ.get("CC", "")) or ["cc"]
    except ValueError as error:
        raise ParityError(f"Cannot read CC={os.environ['CC']!r}: {error}.") from None
    if not shutil.which(command[0]):
        is_package = re.fullmatch(r"(gcc|clang)(-\d+)?", command[0])
        line = install_line(("build-essential", *([command[0]] if is_package else [])))
        raise ParityError(f"There is no C compiler {command[0]!r}. Set CC to one, or run: {line}")
    return command


def _compiler(arch: str) -> list[str]:
    if arch == HOST_ARCH:
        return host_compiler()
    if not shutil.which(cross := Runtime(arch).compiler):
        raise Unavailable(f"needs {cross}", *compiler_packages(arch))
    return [cross]


def _version(compiler: list[str]) -> str:
    return run_tool([*compiler, "--version"], f"with {shlex.join(compiler)}")


def cache_key(sources: Iterable[Path], *settings: str) -> str:
    # Machines of two architectures may share a home folder, and their compilers give the same version.
    digest = hashlib.sha256(repr((HOST_ARCH, *settings)).encode())
    for source in sorted(sources):
        digest.update(os.fsencode(source.name) + hashlib.sha256(source.read_bytes()).digest())
    return digest.hexdigest()[:16]


def run_tool(command: list[str], what: str) -> str:
    # A parent make's job server and variables would leak into ours.
    environment = {name: value for name, value in os.environ.items() if name not in ("MAKEFLAGS", "MFLAGS")}
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
    if done.returncode:
        raise ParityError(f"Could not build {what}:\n{(done.stderr or done.stdout)[-3000:]}")
    return done.stdout


@contextmanager
def _locked(target: Path) -> Iterator[None]:
    """The system frees the lock when its holder dies, however it dies."""
    from filelock import FileLock  # slow to import, and not needed for a helper that is already built

    lock = FileLock(f"{target}.lock")
    try:
        lock.acquire()
    except OSError as error:
        variable = "PARITY_CACHE" if target.is_relative_to(cache_dir()) else "PARITY_BUILD"
        why = f"Cannot build in {target.parent}: {error.strerror}"
        raise ParityError(f"{why}. Set {variable} to a folder that you can write to.") from error
    try:
        yield
    finally:
        lock.release()


def build_dir(arch: str = HOST_ARCH) -> Path:
    if os.environ.get("PARITY_BUILD"):
        return Path(os.environ["PARITY_BUILD"]).absolute()
    if IS_CHECKOUT:
        return ROOT / "build"
    sources = (path for path in KERNELS.rglob("*") if path.is_file())
    versions = _version(host_compiler()), _version(_compiler(arch))
    return (
        cache_dir() / f"kernels-{cache_key(sources, *versions, *(os.environ.get(name, '') for name in MAKE_SETTINGS))}"
    )


def _is_full(folder: Path, complaint: str) -> bool:
    """Whether a build failed for lack of disk space. On a full disk the compiler's complaint may itself be lost, since
    make keeps it in a file."""
    is_said = any(os.strerror(number) in complaint for number in (errno.ENOSPC, errno.EDQUOT))
    return is_said or shutil.disk_usage(folder).free < LEAST_FREE_BYTES


@cache
def kernel_library(row: str) -> Path:
    """Our library for one row of the ISA table. Make decides whether it is stale, and replaces it whole."""
    arch = (isa_rows() | port_entries())[row].arch
    host_compiler()
    _compiler(arch)
    if not shutil.which("make"):
        raise ParityError(f"Building the kernels needs make. Run: {install_line(('make',))}")
    folder = build_dir(arch)
    command = ["make", "-s", "-C", str(KERNELS), f"BUILD={str(folder).replace('$', '$$')}", row]
    with _locked(folder / row):
        if folder != ROOT / "build":  # there, a plain `make` may be at work without the lock
            for abandoned in folder.glob(f".{row}.??????"):
                shutil.rmtree(abandoned, ignore_errors=True)
        try:
            run_tool(command, f"the {row} kernels")
        except ParityError as error:
            if _is_full(folder, str(error)):
                raise Unavailable(f"no space is left to build it in {folder}; make room, or set PARITY_BUILD") from None
            # A compiler too old for the ISA, or without its C library, skips the build as in a plain `make`.
            if refusal := re.search(rf"^{re.escape(row)}: (cannot compile with .*)", str(error), re.MULTILINE):
                lacks_headers = arch != HOST_ARCH or re.search(r"\.h\b", refusal[1])
                raise Unavailable(refusal[1], *(compiler_packages(arch) if lacks_headers else ())) from None
            raise
    return folder / row / (MODULE_NAME if arch == WASM else LIBRARY_NAME)


def _compiled(sources: tuple[Path, ...], arch: str, *flags: str) -> Path:
    compiler, name = _compiler(arch), "+".join(source.stem for source in sources)
    headers = {header for source in sources for header in source.parent.glob("*.h")}
    key = cache_key([*sources, *headers], _version(compiler), *compiler, *flags)
    target = cache_dir() / "runners" / f"{name}-{key}"
    if target.exists():  # it appears whole or not at all
        return target
    with _locked(target):
        if not target.exists():
            with whole_or_nothing(target) as temporary:
                run_tool([*compiler, "-std=c11", "-O2", *map(str, sources), "-o", str(temporary), *flags], name)
    return target


@cache
def runner(arch: str) -> Path:
    return _compiled((HERE / "runner.c",), arch, "-ldl", "-lm")


@cache
def helper_library(*sources: Path, arch: str = HOST_ARCH) -> Path:
    return _compiled(sources, arch, "-shared", "-fPIC", "-pthread")


def cached_bindings(declarations: str, parse: Callable[[], cffi.FFI]) -> Path:
    """cffi's module for these declarations. It defines `ffi` without parsing any C, which is slow."""
    target = cache_dir() / "runners" / f"bindings-{cache_key([], cffi.__version__, declarations)}"
    if target.exists():
        return target
    with _locked(target):
        if not target.exists():
            ffi = parse()
            ffi.set_source("calls", None)
            with whole_or_nothing(target) as temporary, redirect_stdout(None):  # it prints the file's name
                ffi.emit_python_code(str(temporary))
    return target


@cache
def calls_bindings() -> Path:
    declaration = "int64_t parity_serve(int channel);"

    def parse() -> cffi.FFI:
        ffi = cffi.FFI()
        ffi.cdef(declaration)
        return ffi

    return cached_bindings(declaration, parse)


def instruction_model() -> Path:
    return helper_library(HERE / "instruction_model.c")
