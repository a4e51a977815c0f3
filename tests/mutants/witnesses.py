"""What each mutant does to its kernel's output, found without parity and recorded in witnesses.json."""

import json
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tests.mutants import compiler
from tests.mutants.mutator import digest

RECORD = Path(__file__).with_name("witnesses.json")
REASONS = Path(__file__).with_name("equivalent.toml")


class Finding(NamedTuple):
    effect: str  # same-code, none, rounding, values or crash
    witness: str

    @property
    def changes(self):
        return {"same-code": "nothing", "none": "nothing", "rounding": "rounding"}.get(self.effect, "output")


def fuzz(kernel, library):
    command = [compiler.fuzzer(), kernel, compiler.original(kernel), library]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{kernel}: {done.stderr}")
    effect, _, witness = done.stdout.strip().partition(" ")
    return Finding(effect, witness)


def calibrate(kernel):
    """Every trial must pass on the kernel as written, or a mutant would be blamed for it."""
    if (finding := fuzz(kernel, compiler.original(kernel))).effect != "none":
        raise RuntimeError(f"{kernel} differs from itself: {finding}")


def examine(mutant):
    library = compiler.library(mutant.source)
    if library.read_bytes() == compiler.original(mutant.kernel).read_bytes():
        return Finding("same-code", "")
    return fuzz(mutant.kernel, library)


def stamps(mutants):
    """A finding holds for as long as the mutant's source and the fuzzer's do."""
    shared = digest(compiler.FLAGS, [path.read_text() for path in (compiler.HEADER, *compiler.FUZZER_SOURCES)])
    return {mutant.key: digest(shared, mutant.source)[:8] for mutant in mutants}


def recorded(mutants):
    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    current = stamps(mutants)
    return {key: Finding(*finding) for key, (stamp, *finding) in record.items() if current.get(key) == stamp}


def findings(sample, wanted, jobs, refuzz=False):
    """Fuzzes those of `wanted` that have no current record. The record keeps to the mutants in `sample`."""
    found = recorded(sample)
    if missing := [mutant for mutant in wanted if refuzz or mutant.key not in found]:
        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(calibrate, {mutant.kernel for mutant in missing}))
            found.update(zip((mutant.key for mutant in missing), pool.map(examine, missing), strict=True))
        stamp = stamps(sample)
        lines = [f'"{key}": {json.dumps([stamp[key], *finding])}' for key, finding in sorted(found.items())]
        RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return found


def reasons():
    return tomllib.loads(REASONS.read_text())
