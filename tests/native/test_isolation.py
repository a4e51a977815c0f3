"""Whatever one kernel does is that kernel's verdict alone, and no worker outlives the run."""

import os
import resource
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import parity
from parity.formats import by_name
from parity.judge.probes import LAYOUTS
from parity.native.targets import HOST_ARCH
from parity.ops import OPS
from parity.ops.base import GUARDED
from parity.ops.suite import Suite
from parity.subjects.invocation import NativeSubject
from parity.subjects.library import Library, foreign_build
from parity.subjects.manifest import parse_kernel

SOURCE = Path(__file__).with_name("misbehaving.c")
KEYS = {"type": "Q8_0", "args": "x, out, k"}
FAULTS = {
    "k_prints": None,
    "k_exits": ("exit", "called exit(3): bad size 32"),
    "k_exits_quietly": ("exit", "called exit(0)"),
    "k_null": ("sigsegv", "ended with SIGSEGV"),
    "k_asserts": ("sigabrt", "k == 7"),
    "k_panics": ("sigabrt", "(Aborted): out of range"),
    "k_real_time_signal": ("signal", f"ended with signal-{signal.SIGRTMIN + 3}"),
    "k_recurses": ("sigsegv", "ended with SIGSEGV"),
    "k_hangs": ("timeout", "did not return within 1 s"),
    "k_reads_stdin": None,
    "k_closes_stdout": None,
    "k_closes_all": ("exit", "closed a file descriptor that it did not open"),
    "k_writes_after": ("sigsegv", "ended with SIGSEGV"),
    "k_writes_before": ("write-before-start", "wrote 4 bytes before the start of out"),
    "k_reads_after": ("sigsegv", "ended with SIGSEGV"),
    "k_reads_before": ("sigsegv", "ended with SIGSEGV"),
    "k_changes_input": ("input-changed", "changed its input x"),
    "k_flushes": ("float-mode", "flush-to-zero on"),
    "k_rounds_up": ("float-mode", "another rounding direction"),
    "k_truncates_vectors": ("float-mode", "another rounding direction"),
}


@pytest.fixture(scope="module")
def path(build_library):
    return build_library(SOURCE)


@pytest.fixture(scope="module")
def manifest(path):
    text = '[builds]\nmine = "libmine.so"\n[dequantize]\n"k_*" = { type = "Q8_0", args = "x, out, k" }'
    path.with_name("kernels.toml").write_text(text)
    return path.with_name("kernels.toml")


@pytest.fixture(scope="module")
def case():
    return next(it for it in Suite().cases(OPS["dequantize"](by_name("Q8_0"))) if it.name == "blocks-1")


@pytest.fixture(scope="module")
def library(path):
    library = Library(foreign_build("mine", path), timeout=1)
    yield library
    library.close()


def first_fault(library, name, case):
    subject = NativeSubject(parse_kernel(OPS["dequantize"], name, KEYS), library)
    return next(filter(None, (subject.run(case, layout).fault for layout in (GUARDED, *LAYOUTS))), None)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_and_leaves_no_trace(library, case, name):
    assert first_fault(library, "k_prints", case) is None
    fault = first_fault(library, name, case)
    if FAULTS[name] is None:
        assert fault is None
        library.close()
    else:
        assert fault.cause == FAULTS[name][0]
        assert FAULTS[name][1] in fault.what
        assert "chatter" not in fault.what
    assert first_fault(library, "k_sound", case) is None


def test_faults_under_qemu(build_library, case, tmp_path, monkeypatch):
    arch = "aarch64" if HOST_ARCH == "x86_64" else "x86_64"
    if not shutil.which(f"qemu-{arch}"):
        pytest.skip(f"needs qemu-{arch}")
    library = Library(foreign_build("mine", build_library(SOURCE, compiler=f"{arch}-linux-gnu-gcc")))
    monkeypatch.chdir(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (limits[1], limits[1]))
    try:
        for name in ("k_exits", "k_reads_after", "k_closes_all", "k_flushes", "k_truncates_vectors"):
            fault = first_fault(library, name, case)
            assert fault.cause == FAULTS[name][0]
            assert fault.what.startswith(FAULTS[name][1].partition(":")[0]) or fault.cause == "float-mode"
    finally:
        resource.setrlimit(resource.RLIMIT_CORE, limits)
        library.close()
    assert not list(tmp_path.iterdir()), "a crash left a core file"


def test_the_rest_still_run(manifest, capfd):
    select = "blocks-1 and (asserts or changes or quietly or flushes or prints or sound)"
    assert [(it.kernel, it.verdict) for it in parity.check(kernels=manifest, select=select).results] == [
        ("k_asserts", "crashed"),
        ("k_changes_input", "crashed"),
        ("k_exits_quietly", "crashed"),
        ("k_flushes", "wrong"),
        ("k_prints", "exact"),
        ("k_sound", "exact"),
    ]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("ending", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_no_worker_is_left(manifest, tmp_path, ending, status):
    """The worker and its child hold the writing end of a pipe, so the pipe ends when both have."""
    pid_file, worker = tmp_path / "pid", None
    command = [sys.executable, "-m", "parity", "check", "--kernels", manifest, "-k", "k_hangs", "--timeout", "3600"]
    os.mkfifo(pid_file)
    reader = os.open(pid_file, os.O_RDONLY | os.O_NONBLOCK)
    with subprocess.Popen(
        command,
        env={**os.environ, "HUNG_PID_FILE": str(pid_file)},
        stderr=subprocess.PIPE,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits SIG_IGN
    ) as parent:
        try:
            assert select.select([reader], [], [], 120)[0], "the kernel never started"
            worker = int(os.read(reader, 100))
            # A terminal sends Ctrl-C to the whole group.
            (os.killpg if ending == signal.SIGINT else os.kill)(parent.pid, ending)
            assert parent.wait(60) == status
            assert b"Traceback" not in parent.stderr.read()
            assert select.select([reader], [], [], 20)[0], "the worker is still there"
            assert os.read(reader, 1) == b""
            worker = None
        finally:
            os.close(reader)
            parent.kill()
            if worker:
                os.kill(worker, signal.SIGKILL)
