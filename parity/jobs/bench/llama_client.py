"""Builds and runs llama_client.c against one llama.cpp."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from parity.arrays import Floats
from parity.errors import ParityError
from parity.native.compile import host_compiler, run_tool
from parity.trace.libllama import Installation

BACKEND_VARIABLE = "GGML_BACKEND_PATH"
INVARIANT_VARIABLE = "PARITY_BATCH_INVARIANT"
IK_LLAMA_FIELD = b"repack_tensors"  # in ik_llama.cpp's llama.h, and not in llama.cpp's
LEFT_TO_LLAMA = re.compile(r"^parity: (.+) is left to llama\.cpp", re.MULTILINE)


@dataclass(frozen=True)
class Work:
    model: Path
    prompt_tokens: int
    steps: int
    context: int = 0  # the tokens before the prompt, which are not timed


@dataclass(frozen=True)
class Settings:
    """The defaults are llama.cpp's."""

    flash_attention: bool = True
    repack: bool = True
    batch: int | None = None  # the most tokens in one batch, if not the library's default


@dataclass(frozen=True)
class Run:
    prompt_seconds: float
    step_seconds: float
    peak_bytes: int
    logits: Floats  # a row for the prompt, and one for each step
    left_to_llama: tuple[str, ...]  # the ops that our backend said it would not compute


class LlamaClient:
    def __init__(self, files: Installation, folder: Path, flags: Sequence[str] = ()) -> None:
        """Compiles the client against this llama.cpp. `folder` is an empty one, for the program and its files."""
        self._folder, self._program = folder, folder / "llama_client"
        command = [*host_compiler(), "-std=c11", "-O2", "-w", *flags, str(Path(__file__).with_suffix(".c"))]
        command += [f"-I{header.parent}" for header in files.headers]
        if IK_LLAMA_FIELD in files.headers[0].read_bytes():
            command.append("-DIK_LLAMA")
        run_tool([*command, *link_flags(files), "-o", str(self._program)], f"a client of {files.llama}")

    def run(
        self, work: Work, cpu: Installation, threads: int, variables: Mapping[str, str], settings: Settings = Settings()
    ) -> Run:
        backends, logits = folder_with_only(cpu, self._folder), self._folder / "logits"
        sizes = threads, work.context, work.prompt_tokens, work.steps, settings.batch or 0
        switches = int(settings.flash_attention), int(settings.repack)
        environment = {name: value for name, value in os.environ.items() if name != BACKEND_VARIABLE}
        done = subprocess.run(
            [self._program, work.model, backends, logits, *map(str, sizes + switches)],
            env={**environment, "GGML_DISABLE_VULKAN": "1", **variables},
            capture_output=True,
            text=True,
            errors="backslashreplace",
        )
        if done.returncode:
            side = "with our backend" if BACKEND_VARIABLE in variables else "alone"
            raise ParityError(f"llama.cpp's {cpu.build} {side} failed on {work.model}:\n{done.stderr[-3000:].strip()}")
        prompt, steps, kib = done.stdout.split()[-3:]
        rows = np.fromfile(logits, np.float32).reshape(work.steps + 1, -1)
        return Run(float(prompt), float(steps), int(kib) * 1024, rows, tuple(LEFT_TO_LLAMA.findall(done.stderr)))


def link_flags(files: Installation) -> list[str]:
    """What links a program to this llama.cpp's libraries, so that it finds them when it runs."""
    flags = []
    for library in (files.llama, files.registry, files.base):
        flags += [str(library), "-Xlinker", "-rpath", "-Xlinker", str(library.parent)]
    return flags


def folder_with_only(cpu: Installation, parent: Path) -> Path:
    """A folder under `parent` in which ggml finds this CPU variant and no other."""
    folder = parent / f"only-{cpu.build}"
    if not folder.exists():
        folder.mkdir()
        (folder / cpu.cpu.name).symlink_to(cpu.cpu)
    return folder
