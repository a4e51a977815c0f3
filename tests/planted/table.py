"""Builds and checks the planted kernels, and reads what kernels.toml expects of each."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import parity

HERE = Path(__file__).parent
MANIFEST = HERE / "kernels.toml"
LINE = re.compile(r"^(\w+) = \{.*\} +# (bug|sound) (\w+) ([\w-]+): (.+)$", re.MULTILINE)
TIMEOUT = 2


@dataclass(frozen=True)
class Planted:
    is_bug: bool
    verdict: str
    cause: str
    words: str

    def is_caught(self, result):
        """llama.cpp shares the faults that get only a warning."""
        return self.is_explained(result) if self.cause == "warning" else result.verdict not in ("exact", "unchecked")

    def is_explained(self, result):
        if self.cause == "warning":
            return result.verdict == self.verdict and any(self.words in warning for warning in result.warnings)
        return (result.verdict, result.cause) == (self.verdict, self.cause) and self.words in result.detail


PLANTED = {name: Planted(kind == "bug", *expected) for name, kind, *expected in LINE.findall(MANIFEST.read_text())}


def build(folder, sources=(), flags=()):
    library = Path(folder) / "libplanted.so"
    flags = ["-O2", "-ffp-contract=off", "-shared", "-fPIC", f"-I{HERE}", *flags]
    sources = sources or sorted(HERE.glob("*.c"))
    subprocess.run([os.environ.get("CC", "cc"), *flags, "-o", library, *sources, "-lm"], check=True)
    return library


def check(library, **options):
    report = parity.check(kernels=MANIFEST, lib=library, timeout=TIMEOUT, **options)
    return {result.kernel: result for result in report.results}
