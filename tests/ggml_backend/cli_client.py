"""Builds and runs cli_client.cpp, which starts with llama-cli's own code."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from parity.jobs.bench.llama_client import BACKEND_VARIABLE, LEFT_TO_LLAMA, folder_with_only, link_flags
from parity.reference.ggml_backend import pinned_source

# The quick reference has neither llama-common nor mtmd. These few of their files are all that the client calls, and
# take half a minute to compile, once. What they need of the others, such as the HTTP client, stays unresolved.
COMMON_FILES = ("arg", "common", "download", "fit", "json", "log", "sampling", "speculative")
LLAMA_FILES = (*(f"common/{name}.cpp" for name in COMMON_FILES), "tools/mtmd/mtmd-subcontext.cpp")
INCLUDED = (".", "common", "include", "ggml/include", "vendor", "tools/mtmd")
COMPILER = ("g++", "-std=c++17", "-O0", "-w", "-pthread", "-ffunction-sections", "-fdata-sections")
LEAVE_UNRESOLVED = ("-no-pie", "-Wl,--gc-sections", "-Wl,--unresolved-symbols=ignore-in-object-files")


def link_with_pin(program, own_files, pin_files, files):
    """Links a program to the llama.cpp of `files`, and to some of the pin's C++ files."""
    source = pinned_source()
    compiler = [*COMPILER, *(f"-I{source / name}" for name in INCLUDED)]
    inputs = [*own_files, *_objects(source, pin_files, compiler), *link_flags(files)]
    subprocess.run([*compiler, *inputs, *LEAVE_UNRESOLVED, "-o", program], check=True)


def _objects(source, names, compiler):
    """The compiled files, which are kept beside their source."""
    objects = [(source / name).with_suffix(".o") for name in names]
    with FileLock(source / "objects.lock"):
        for path in objects:
            if not path.exists():
                partial = path.with_suffix(".partial")
                subprocess.run([*compiler, "-c", path.with_suffix(".cpp"), "-o", partial], check=True)
                partial.rename(path)
    return objects


@dataclass(frozen=True)
class CliRun:
    lines: list[list[str]]
    logits: np.ndarray | None
    left_to_llama: list[str]

    def all(self, name):
        """The other words of each line that begins with this name."""
        return [tuple(words[1:]) for words in self.lines if words[0] == name]

    def number(self, name):
        ((value,),) = self.all(name)
        return int(value)


class CliClient:
    def __init__(self, files, folder):
        self._folder, self._program = folder, folder / "cli_client"
        link_with_pin(self._program, [Path(__file__).with_suffix(".cpp")], LLAMA_FILES, files)

    def run(self, action, cpu, variables, *arguments):
        """ggml looks for CPU variants in the working folder, where it finds only `cpu`."""
        logits = self._folder / "logits"
        logits.unlink(missing_ok=True)
        environment = {name: value for name, value in os.environ.items() if name != BACKEND_VARIABLE}
        done = subprocess.run(
            [self._program, action, logits, *map(str, arguments)],
            cwd=folder_with_only(cpu, self._folder),
            env=environment | variables,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        lines = [line.split() for line in done.stdout.splitlines()]
        values = np.fromfile(logits, np.float32) if logits.exists() else None
        return CliRun(lines, values, LEFT_TO_LLAMA.findall(done.stderr))
