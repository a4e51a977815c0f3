"""Builds what is missing or stale: our kernel libraries, and the small C programs that run libraries."""

import hashlib
import os
import shlex
import shutil
import subprocess
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from filelock import FileLock

from parity.errors import ParityError
from parity.files import whole_or_nothing
from parity.locate import IS_CHECKOUT, KERNELS, ROOT, cache_dir
from parity.native.isa import HOST_ARCH, Unavailable, compiler_packages, install_line, isa_rows

HERE = Path(__file__).parent
LIBRARY_NAME = "libparity_kernels.so"


def host_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CC") or "cc")
    for tool in (command[0], "make"):
        if not shutil.which(tool):
            raise ParityError(f"Building the kernels needs {tool}. Run: {install_line(compiler_packages(HOST_ARCH))}")
    return command


def cache_key(sources: Iterable[Path], *settings: str) -> str:
    digest = hashlib.sha256(repr(settings).encode())
    for source in sorted(sources):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def run_tool(command: list[str], what: str) -> str:
    # A parent make's job server and variables would leak into ours.
    environment = {name: value for name, value in os.environ.items() if name not in ("MAKEFLAGS", "MFLAGS")}
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
    if done.returncode:
        raise ParityError(f"Could not build {what}:\n{(done.stderr or done.stdout)[-3000:]}")
    return done.stdout


@cache
def build_dir() -> Path:
    if os.environ.get("PARITY_BUILD"):
        return Path(os.environ["PARITY_BUILD"]).absolute()
    if IS_CHECKOUT:
        return ROOT / "build"
    compiler = run_tool([*host_compiler(), "--version"], "the kernels")
    sources = (path for path in KERNELS.rglob("*") if path.is_file())
    return cache_dir() / f"kernels-{cache_key(sources, compiler, os.environ.get('EXTRA_CFLAGS', ''))}"


@cache
def kernel_library(row: str) -> Path:
    """Our library for one row of the ISA table. Make decides whether it is stale."""
    host_compiler()
    arch = isa_rows()[row].arch
    if arch != HOST_ARCH and not shutil.which(f"{arch}-linux-gnu-gcc"):
        raise Unavailable(f"needs {arch}-linux-gnu-gcc", *compiler_packages(arch))
    with FileLock(build_dir() / f"{row}.lock"):
        run_tool(["make", "-s", "-C", str(KERNELS), f"BUILD={build_dir()}", row], f"the {row} kernels")
    return build_dir() / row / LIBRARY_NAME


def _compiled(source: str, compiler: list[str], *flags: str) -> Path:
    key = cache_key(HERE.rglob("*.[ch]"), source, *compiler, *flags)
    target = cache_dir() / "runners" / f"{Path(source).stem}-{key}"
    with FileLock(f"{target}.lock"):
        if not target.exists():
            with whole_or_nothing(target) as temporary:
                run_tool([*compiler, "-std=c11", "-O2", str(HERE / source), "-o", str(temporary), *flags], source)
    return target


@cache
def runner(arch: str) -> Path:
    compiler = host_compiler() if arch == HOST_ARCH else [f"{arch}-linux-gnu-gcc"]
    return _compiled("runner.c", compiler, "-ldl", "-lm")


@cache
def instruction_model() -> Path:
    return _compiled("instruction_model.c", host_compiler(), "-shared", "-fPIC")
