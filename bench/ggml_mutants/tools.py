"""Runs each tool on one mutant, or on none, and measures its CPU time."""

import json
import os
import re
import resource
import signal
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal
from uuid import uuid4

from bench.ggml_mutants.build import LIBRARY, Build
from bench.ggml_mutants.mutants import Mutant
from parity.judge.result import WHOLE_MODEL

UNMUTATED = "unmutated"
CASE = re.compile(r"  (\w+\(.*\)): .*?(OK|FAIL|not supported)")
THREADS = 4  # test-backend-ops takes half the cores, and on one thread it could miss every fault in sharing out work
WHOLE_RUN_SECONDS = 600  # of CPU time, after which test-backend-ops is stopped
HUNG_SECONDS = 60  # of CPU time in one of its cases
# A word of -k matches any part of a name, so MUL would also choose MUL_MAT.
SLOW_OPS = ("MUL_MAT", "MUL_MAT_ID", "FLASH_ATTN_EXT")


@dataclass(frozen=True)
class Outcome:
    """`other bits` is a pass that reports a change. `unfinished` is a run that ended with no verdict."""

    verdict: Literal["convicted", "other bits", "passed", "unfinished"]
    evidence: str
    cpu_seconds: float
    wide: bool = False


def test_backend_ops(build: Build, mutant: Mutant | None, wide: bool) -> Outcome:
    """The unmodified program, with the mutated library as a device and the unmutated one as its CPU reference.

    It runs the mutant's op, up to the first failure. `wide` runs the other tests that are named after an op which calls
    the mutant's function, such as RMS_NORM_MUL_ROPE for ROPE.
    """
    if mutant and mutant.file.endswith("repack.cpp"):
        return Outcome("passed", "not run: it never puts weights in a repacking buffer", 0)
    command = ["stdbuf", "-oL", str(build.test_backend_ops), "-b", "MUTANT"]
    if mutant:
        others = [f"^{op}$" for op in mutant.ops if op != mutant.op] + [f"^{op}_|_{op}" for op in mutant.ops]
        command += ["-o", "|".join(others) if wide else mutant.op]
    environment = _environment(mutant) | {
        "GGML_BACKEND_PATH": str(build.mutated / LIBRARY),
        "WITH_MUTANT_DEVICE": "MUTANT",
        "GGML_NO_BACKTRACE": "1",  # an assertion that fails on several threads would leave forks that never end
        "TEST_ARG_HARDWARE_CONCURRENCY": str(2 * THREADS),
    }
    process = subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    _allow(process.pid, HUNG_SECONDS if mutant else WHOLE_RUN_SECONDS)
    assert process.stdout
    cases, failures = 0, []
    with process.stdout as lines:
        for case in filter(None, map(CASE.search, lines)):
            cases += 1
            if mutant:
                _allow(process.pid, HUNG_SECONDS)
            if case[2] == "FAIL":
                failures.append(case[1])
            if failures and mutant:
                os.kill(process.pid, signal.SIGKILL)
                break
    status, seconds = _wait(process)
    if status == -signal.SIGXCPU and not mutant:
        return Outcome("unfinished", " ".join([f"stopped after {cases} cases", *failures]), seconds)
    if failures:
        return Outcome("convicted", " ".join(failures), seconds)
    if status < 0:
        return Outcome("convicted", f"{signal.Signals(-status).name} after {cases} cases", seconds)
    return Outcome("passed", f"{cases} cases", seconds)


def parity_compare(build: Build, mutant: Mutant | None, wide: bool) -> Outcome:
    """`parity compare` at its defaults, on the mutant's op. `wide` runs each op that calls the mutant's function, and
    the tiny models.

    Without a mutant it runs twice on all ops, to time a check of both builds and then one with the base cached.
    """
    if mutant:
        words = (*mutant.ops, WHOLE_MODEL) if wide else (mutant.op,)
        unwanted = (op for op in SLOW_OPS if not any(op in word for word in words))
        selection = " and not ".join([f"({' or '.join(words)})", *unwanted])
        return _compare(build, mutant.name, selection, _environment(mutant))
    environment = _environment(None) | {"GGML_BENCH_RUN": uuid4().hex}  # such a variable is part of the cache's key
    fresh, cached = (_compare(build, UNMUTATED, "", environment) for _ in range(2))
    return replace(fresh, evidence=f"{fresh.evidence} ({cached.cpu_seconds:.0f} with the base cached)".strip())


def _compare(build: Build, name: str, selection: str, environment: dict[str, str]) -> Outcome:
    report = build.folder / "reports" / f"{name}.json"
    report.parent.mkdir(exist_ok=True)
    report.unlink(missing_ok=True)
    command = [sys.executable, "-m", "parity", "compare", str(build.base), str(build.mutated), "--json", str(report)]
    if selection:
        command += ["-k", selection]
    with report.with_suffix(".txt").open("w") as log:
        status, seconds = _wait(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
    if not report.exists():
        return Outcome("unfinished", f"exit status {status}", seconds)
    changes = ", ".join(f"{change['kernel']} {change['after']}" for change in json.loads(report.read_text())["changes"])
    if status == 0:
        return Outcome("other bits" if changes else "passed", changes, seconds)
    return Outcome("convicted" if status == 1 else "unfinished", changes, seconds)


def _environment(mutant: Mutant | None) -> dict[str, str]:
    """Threads that wait must sleep, or their spinning would count as a tool's CPU time."""
    return {**os.environ, "WITH_MUTANT": mutant.name if mutant else "", "OMP_WAIT_POLICY": "passive"}


def _allow(pid: int, seconds: int) -> None:
    """The process gets SIGXCPU once it has used this much more CPU time."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    used = (int(fields[11]) + int(fields[12])) // os.sysconf("SC_CLK_TCK")  # utime and stime
    resource.prlimit(pid, resource.RLIMIT_CPU, (used + seconds, resource.RLIM_INFINITY))


def _wait(process: subprocess.Popen[str] | subprocess.Popen[bytes]) -> tuple[int, float]:
    """The exit status, and the CPU seconds of the process and of the children that it waited for."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return process.returncode, round(usage.ru_utime + usage.ru_stime, 1)


TOOLS = {"test-backend-ops": test_backend_ops, "parity": parity_compare}
