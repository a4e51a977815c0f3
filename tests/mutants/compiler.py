"""Compiles each kernel or mutant to a library of its own, and keeps it under build/."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

from tests.mutants.mutator import KERNELS, digest, source_of

CACHE = Path(__file__).parents[2] / "build" / "mutants"
FUZZER_SOURCES = sorted((Path(__file__).parent / "fuzzer").glob("*.[ch]"))
HEADER = KERNELS / "common.h"
CC = os.environ.get("CC", "cc")
FLAGS = ["-std=c11", "-O2", "-ffp-contract=off", "-s", "-Wl,--build-id=none"]


@functools.cache
def toolchain():
    return subprocess.run([CC, "--version"], capture_output=True, check=True).stdout, FLAGS, HEADER.read_text()


def compile_once(target, arguments, source=None):
    if not target.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            draft = Path(folder) / target.name
            done = subprocess.run([CC, *FLAGS, *arguments, "-o", draft], input=source, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(done.stderr)
            draft.replace(target)
    return target


def library(source):
    """The source goes in by a pipe, so that the same object code gives the same file."""
    target = CACHE / f"{digest(toolchain(), source)[:20]}.so"
    return compile_once(target, ["-shared", "-fPIC", "-pipe", f"-I{KERNELS}", "-xc", "-", "-lm"], source)


def original(kernel):
    return library(source_of(kernel))


def fuzzer():
    target = CACHE / f"fuzzer-{digest(toolchain(), [path.read_text() for path in FUZZER_SOURCES])[:20]}"
    return compile_once(target, [*(path for path in FUZZER_SOURCES if path.suffix == ".c"), "-lm", "-ldl"])
