"""Measures the CPU time and memory of `parity audit`, on Linux.

    python bench/audit_cost.py MODEL TRACE [ARRAYS ...]

It audits the trace, and then each ARRAYS. The target is 30 CPU seconds for SmolLM2-135M on 64 tokens; the exit status
is 1 if an audit takes longer. Memory is the process's own (RssAnon), sampled 20 times a second. That leaves out the
mapped files, whose pages the system drops when it needs room.
"""

import argparse
import re
import resource
import subprocess
import sys
import time
from pathlib import Path

TARGET_SECONDS = 30


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measured(*arguments: str | Path) -> tuple[float, float, str]:
    """CPU seconds, peak megabytes, and the report's last line."""
    before, peak = children_seconds(), 0
    command = [sys.executable, "-m", "parity", "audit", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as audit:
        while audit.poll() is None:
            if found := re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{audit.pid}/status").read_text()):
                peak = max(peak, int(found[1]))
            time.sleep(0.05)
        report = audit.stdout.read()
    if audit.returncode not in (0, 1):
        sys.exit(audit.returncode)
    return children_seconds() - before, peak * 1024 / 1e6, report.splitlines()[-1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("trace", type=Path)
    parser.add_argument("arrays", type=Path, nargs="*")
    given, slowest = parser.parse_args(), 0.0
    for files in ([given.trace], *([given.trace, it] for it in given.arrays)):
        seconds, megabytes, outcome = measured(*files, "--model", given.model)
        print(f"{files[-1].name:<40}{seconds:>6.1f} s{megabytes:>6.0f} MB  {outcome}", flush=True)
        slowest = max(slowest, seconds)
    return int(slowest > TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
