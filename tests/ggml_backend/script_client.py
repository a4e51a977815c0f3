"""Builds script_client.c, and writes and runs its scripts."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from parity.formats import by_name
from parity.jobs.bench.llama_client import BACKEND_VARIABLE, INVARIANT_VARIABLE, folder_with_only, link_flags
from parity.native.compile import host_compiler


class Script:
    """Feeds made-up texts, which have numbers, to llama.cpp's sequences. A text has one token at each position."""

    def __init__(self, **settings):
        self.lines = []
        self.batches = []  # the text and the position of each token that is decoded
        self.context(**settings)

    def context(self, threads=1, tokens=512, sequences=1, batch=512, unified=0, full_swa=1, flash=1, cache="F16"):
        self.do("context", threads, tokens, sequences, batch, unified, full_swa, flash, by_name(cache).id)

    def do(self, *words):
        self.lines.append(" ".join(map(str, words)))
        return self

    def decode(self, *pieces):
        """One batch. A piece is a sequence, a text, and the range of its positions."""
        tokens = [(sequence, text, position) for sequence, text, positions in pieces for position in positions]
        self.batches.append([(text, position) for _, text, position in tokens])
        words = (f"{sequence} {at} {(7 + 2 * text) * at * at + 3 * at + 5 + text}" for sequence, text, at in tokens)
        return self.do("decode", len(tokens), *words)


@dataclass(frozen=True)
class ScriptRun:
    statuses: list[int]  # of each batch
    logits: list[tuple[tuple[int, int], np.ndarray]]  # of each token that was decoded, with its text and position
    messages: list[str]  # our backend's

    def unlike(self, reference):
        """The text and the position of each token whose logits have other bits in the reference."""
        wanted = dict(reference.logits)
        return [token for token, logits in self.logits if logits.tobytes() != wanted[token].tobytes()]


class ScriptClient:
    def __init__(self, files, folder, flags=()):
        self._folder, self._program = folder, folder / "script_client"
        command = [*host_compiler(), "-std=c11", "-w", *flags, Path(__file__).with_suffix(".c")]
        command += [f"-I{header.parent}" for header in files.headers]
        subprocess.run([*command, *link_flags(files), "-o", self._program], check=True)

    def run(self, model, script, cpu, variables):
        file = self._folder / "logits"
        inherited = {
            name: value for name, value in os.environ.items() if name not in (BACKEND_VARIABLE, INVARIANT_VARIABLE)
        }
        done = subprocess.run(
            [self._program, model, folder_with_only(cpu, self._folder), file],
            input="\n".join(script.lines),
            env=inherited | variables,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-3000:]
        statuses = [int(word) for word in done.stdout.split()]
        batches = zip(script.batches, statuses, strict=True)
        tokens = [token for batch, status in batches if status == 0 for token in batch]
        rows = np.fromfile(file, np.float32).reshape(len(tokens), -1) if tokens else []
        messages = [line for line in done.stderr.splitlines() if line.startswith("parity:")]
        return ScriptRun(statuses, list(zip(tokens, rows, strict=True)), messages)

    def whole_texts(self, model, lengths, x64, **settings):
        """What llama.cpp alone gives for each text as one batch."""
        script = Script(**settings)
        for text, length in enumerate(lengths):
            script.decode((0, text, range(length))).do("remove", 0, 0)
        run = self.run(model, script, x64, {})
        assert not any(run.statuses)
        return run
