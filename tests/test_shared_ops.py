"""A check of our own library shares its ops among processes."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import parity
from parity.jobs.check import run, tasks
from parity.native.children import descendants

# It has no `if __name__ == "__main__"`, as a user's script may not.
SCRIPT = """
import os, time
from parity.native.children import raise_on_endings
from parity.native.pool import map_in_processes
{handler}
with map_in_processes(time.sleep, [0, 600]) as results:
    next(results)
    print("running", flush=True)
    next(results)
"""


def test_sharing_ops_among_processes_changes_no_result(monkeypatch):
    here, check_op = [], run.check_op
    monkeypatch.setattr(tasks, "MIN_TASKS_PER_PROCESS", 1)
    monkeypatch.setattr(run, "check_op", lambda checker, op, builds: here.append(op) or check_op(checker, op, builds))

    def checked_on(cores):
        here.clear()
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
        report = parity.check(isa="scalar", select="(q4_0 or q5_0 or silu) and (real or attn_q)", against="haswell")
        return report.results, report.coverage, len(here)

    (results, coverage, all_ops), shared = checked_on(1), checked_on(2)
    assert {result.verdict for result in results} >= {"exact", "rounding"}
    assert shared == (results, coverage, (all_ops + 1) // 2)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("handler", ["", "raise_on_endings()"], ids=["script", "command"])
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_a_signal(tmp_path, handler, ending):
    (tmp_path / "script.py").write_text(SCRIPT.format(handler=handler))
    (tmp_path / "current").mkdir()
    (tmp_path / "current/pickle.py").write_text("raise SystemExit('imported from the current folder')")
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"],
        cwd=tmp_path / "current",
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as script:
        assert script.stdout.readline() == b"running\n"
        children = list(descendants(script.pid))
        script.send_signal(ending)
        assert script.wait(60) != 0
    deadline = time.monotonic() + 30
    while any(map(is_running, children)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert len(children) >= 2
    assert list(filter(is_running, children)) == []
