"""Runs `parity verify` on tiny random checkpoints as llama.cpp's converter writes them, and then with planted faults.

    python -m bench.verify_planted FOLDER [--llama DIR] [NAME ...]

FOLDER keeps the conversions for the next run. A NAME is an architecture of tests/verify/checkpoints.py or a fault of
tests/verify/faults.py. The exit status is 1 if a fault is not named, or if a sound conversion has another result than
is listed for it.
"""

import argparse
import sys
from pathlib import Path

from parity.jobs.verify.checkpoint import open_checkpoint
from parity.jobs.verify.results import Verification
from parity.jobs.verify.run import verify_model
from parity.reference.installed import installed_llama
from parity.trace.libllama import locate
from tests.verify.checkpoints import ARCHITECTURES, REAL_DIFFERENCES, write_conversions
from tests.verify.faults import FAULTS, rewrite


def show(name: str, outcome: str, found: Verification, in_full: bool) -> None:
    print(f"{name:<32}{outcome}", flush=True)
    if in_full:
        for line in (*(f"{finding.stage}: {finding.detail}" for finding in found.findings), *found.unproved):
            print(f"    {line}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--llama", type=Path)
    given = parser.parse_intermixed_args()
    folder, llama = given.folder, given.llama or installed_llama(locate)
    names = given.names or [*ARCHITECTURES, *FAULTS]
    needed = {FAULTS[name].architecture if name in FAULTS else name for name in names}
    if missing := [name for name in sorted(needed) if not (folder / f"{name}.gguf").exists()]:
        write_conversions(folder, missing)
    as_expected = 0
    for name in names:
        fault = FAULTS.get(name)
        architecture = fault.architecture if fault else name
        model = folder / f"{architecture}.gguf"
        if fault:
            model = rewrite(model, folder / "faulty.gguf", fault.change)
        found = verify_model(model, open_checkpoint(str(folder / architecture)), llama)
        if fault:
            is_expected = any(map(fault.is_named_by, found.findings))
            outcome = "named" if is_expected else "NOT NAMED"
        else:
            is_expected = found.exit_status == int(name in REAL_DIFFERENCES)
            outcome = REAL_DIFFERENCES.get(name, "passes") if is_expected else f"EXITS {found.exit_status}"
        show(name, outcome, found, in_full=bool(given.names) or not is_expected)
        as_expected += is_expected
    print(f"{as_expected} of {len(names)} as expected")
    return int(as_expected < len(names))


if __name__ == "__main__":
    sys.exit(main())
