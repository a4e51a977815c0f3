"""Measures the CPU time and memory of an audit.

    python bench/audit_cost.py MODEL TRACE [ARRAYS ...]

It audits the trace, and then each ARRAYS. The target is 30 CPU seconds for SmolLM2-135M on 64 tokens; the exit status
is 1 if an audit takes longer. Memory is the most that Python and NumPy hold at once, so the mapped files do not count.
Watching it costs time, so that is a second run, which --no-memory leaves out.
"""

import argparse
import sys
import time
import tracemalloc
from pathlib import Path

from parity.jobs.audit.run import audit_run

TARGET_SECONDS = 30


def peak_megabytes(trace: Path, arrays: Path | None, model: Path) -> float:
    tracemalloc.start()
    audit_run(trace, arrays, model)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("trace", type=Path)
    parser.add_argument("arrays", type=Path, nargs="*")
    parser.add_argument("--no-memory", action="store_true")
    given, slowest = parser.parse_args(), 0.0
    for arrays in (None, *given.arrays):
        before = time.process_time()
        audit = audit_run(given.trace, arrays, given.model)
        seconds = time.process_time() - before
        memory = "" if given.no_memory else f"{peak_megabytes(given.trace, arrays, given.model):>6.0f} MB"
        counts = f"{audit.checked:>6} checked{len(audit.having('wrong')):>5} wrong"
        print(f"{(arrays or given.trace).name:<32}{counts}{seconds:>7.1f} s{memory}", flush=True)
        slowest = max(slowest, seconds)
    return int(slowest > TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
