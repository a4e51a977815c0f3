"""Signals, full disks, endless inputs and odd names."""

import errno
import os
import re
import select
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import parity
from parity.files import whole_or_nothing
from parity.native import compile as compiling
from parity.selection import LONGEST_EXPRESSION, Selection, selecting
from parity.subjects.library import our_build
from tests.cli import run_parity
from tests.inputs.test_gguf_reader import Q8_0, entry, layout, pad

# Stands for the compiler. A real compilation says through a pipe that it has begun, and holds it open while it lives.
SLOW_COMPILER = """#!/bin/sh
case "$*" in *ref/*.c*) exec 9>"$PIPE"; echo >&9; exec sleep 100; esac
exec {compiler} "$@"
"""
WRITER = """
import sys, time, pathlib, parity.cli, parity.files
def write():
    with parity.files.whole_or_nothing(pathlib.Path(sys.argv[1])):
        print(flush=True)
        time.sleep(100)
parity.cli._run = write
parity.cli.main()
"""


def start(*arguments, **options):
    def as_from_a_terminal():  # a background job inherits SIG_IGN
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    return subprocess.Popen([sys.executable, *arguments], preexec_fn=as_from_a_terminal, **options)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_partial_file(tmp_path, ending):
    with start("-c", WRITER, tmp_path / "out.gguf", stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        writer.send_signal(ending)
        assert writer.wait(60) == 128 + ending
    assert not list(tmp_path.iterdir())


def test_a_later_run_clears_what_a_killed_one_left_and_spares_a_living_one(tmp_path):
    def files_after_a_write():
        with whole_or_nothing(tmp_path / "other"):
            pass
        return set(tmp_path.iterdir()) - {tmp_path / "other"}

    with start("-c", WRITER, tmp_path / "out.gguf", stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            partial = set(tmp_path.iterdir())
            assert files_after_a_write() == partial != set()
        finally:
            writer.kill()
    assert not files_after_a_write()


def test_sigterm_in_a_build_leaves_no_compiler_and_no_folder(tmp_path):
    (tmp_path / "cc").write_text(SLOW_COMPILER.format(compiler=shlex.join(compiling.host_compiler())))
    (tmp_path / "cc").chmod(0o755)
    (tmp_path / "build/.scalar.Killed").mkdir(parents=True)
    os.mkfifo(tmp_path / "pipe")
    settings = {"CC": tmp_path / "cc", "PIPE": tmp_path / "pipe", "PARITY_BUILD": tmp_path / "build"}
    with (
        os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe,
        start("-m", "parity", "check", "--isa", "scalar", env=os.environ | settings) as run,
    ):
        has_begun = select.select([pipe], [], [], 90)[0]
        run.terminate()
        assert has_begun
        assert run.wait(60) == 143
        assert pipe.read(4096).isspace()
        assert select.select([pipe], [], [], 20)[0], "the compiler is still there"
    assert not list((tmp_path / "build").glob(".*"))


@pytest.mark.parametrize(("complaint", "free"), [("", 0), (os.strerror(errno.EDQUOT), 1 << 40)])
def test_a_build_on_a_full_disk_is_skipped_with_the_cause(tmp_path, monkeypatch, complaint, free):
    (tmp_path / "cc").write_text(f"#!/bin/sh\necho {complaint} >&2\nexit 1\n")
    (tmp_path / "cc").chmod(0o755)
    usage = compiling.shutil.disk_usage(tmp_path)._replace(free=free)
    monkeypatch.setattr(compiling.shutil, "disk_usage", lambda folder: usage)
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    monkeypatch.setenv("PARITY_BUILD", str(tmp_path / "build"))
    monkeypatch.setattr("parity.subjects.library.kernel_library", compiling.kernel_library.__wrapped__)
    assert our_build("scalar").why_skipped.startswith("no space is left to build it in")


@pytest.fixture
def faulty(tmp_path):
    """A manifest whose one kernel takes our Q4_0 dequantizer for Q4_1's."""

    def write(name):
        line = f'dequantize."{name}" = {{ symbol = "dequant_q4_0", type = "Q4_1", args = "x, out, k" }}'
        (tmp_path / "k.toml").write_text(f"builds.mine = '{compiling.kernel_library('scalar')}'\n{line}")
        return tmp_path / "k.toml"

    return write


def test_a_reproducer_that_cannot_be_saved_costs_no_verdict(faulty, tmp_path):
    folder = tmp_path / "saved"
    folder.mkdir()
    (folder / "one.mine.c").symlink_to("/dev/full")
    report = parity.check(kernels=faulty("one"), select="blocks-1", reproducers=folder)
    (result,) = report.results
    assert (report.exit_status, result.verdict, result.reproducer) == (1, "wrong", None)
    assert os.strerror(errno.ENOSPC) in result.warnings[-1]


def test_the_again_command_runs_whatever_a_kernel_is_called(faulty):
    (result,) = parity.check(kernels=faulty("-my dot (v2) or not"), select="blocks-1").results
    again = run_parity(*shlex.split(result.again)[1:])
    assert (again.status, list(again.by_kernel)) == (1, [result.kernel])


@pytest.mark.parametrize("name", ["a(b)c", "and", "x) or (y", 'it\'s "so"\\', "é\u00a0ß", "w " * LONGEST_EXPRESSION])
def test_any_name_can_be_selected(name):
    selection = Selection(selecting(name, "case"))
    assert selection.takes(name, "case")
    assert not selection.takes("else", "case")


def test_an_endless_manifest_is_refused_and_a_piped_one_is_read(faulty):
    with pytest.raises(parity.ParityError, match="over 1 MiB"):
        parity.check(kernels="/dev/zero")
    reading, writing = os.pipe()
    with os.fdopen(writing, "wb") as pipe:
        pipe.write(faulty("piped").read_bytes())
    with os.fdopen(reading):
        assert parity.check(kernels=Path(f"/dev/fd/{reading}"), select="blocks-1").results[0].kernel == "piped"


def test_a_pipe_is_no_library(tmp_path):
    os.mkfifo(tmp_path / "lib.so")
    with pytest.raises(parity.ParityError, match="it is a pipe"):
        parity.check(lib=tmp_path / "lib.so")


def test_rows_past_the_limit_are_refused(tmp_path):
    path = tmp_path / "long.gguf"
    path.write_bytes(pad(layout([], [entry(b"long", (16, 2**26), Q8_0)])))
    os.truncate(path, path.stat().st_size + 16 * 2**21 * 34)  # sparse
    with pytest.raises(parity.ParityError, match="'long' has rows of 67,108,864 values, and the limit is 524,288"):
        parity.check(path, isa="scalar", select="dequant_q8_0 and long")


OTHER_SINF = """
#include <math.h>
float sinf(float x) { return (float)sin(x) * (1 + 0x1p-23f); }
void sincosf(float x, float *sine, float *cosine) { *sine = sinf(x), *cosine = cosf(x); }
"""


@pytest.mark.parametrize("command", [("check", "-k", "rope_f32 or add_f32"), ("replay",)], ids=["check", "replay"])
def test_our_kernels_pass_with_another_libm_and_say_what_was_not_checked(tmp_path, command):
    """As on musl."""
    (tmp_path / "m.c").write_text(OTHER_SINF)
    options = ["-shared", "-fPIC", "-fno-builtin", "m.c", "-o", "m.so", "-lm"]
    subprocess.run([*compiling.host_compiler(), *options], cwd=tmp_path, check=True)
    compiling.kernel_library("scalar")
    words = [sys.executable, "-m", "parity", *command, "--isa", "scalar", "--require", "scalar"]
    environment = os.environ | {"LD_PRELOAD": tmp_path / "m.so", "COLUMNS": "1000"}
    run = subprocess.run(words, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert re.search(r"skipped +rope_f32.* in scalar .*libm differs from the reference's in sinf", run.stdout)
