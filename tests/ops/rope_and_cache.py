"""Builds a C file of planted kernels, and checks them all in one run."""

import subprocess
from pathlib import Path

import pytest

import parity
from parity.jobs.replay.run import replay_trace
from parity.jobs.request import Request
from parity.native.compile import host_compiler
from parity.reference.oracle import embedded_dump
from tests.libm import host_has_libm

needs_the_dumps_libm = pytest.mark.skipif(
    not host_has_libm(embedded_dump().fingerprints["x64"].libm), reason="this host's libm differs from the dump's"
)


def planted_manifest(folder, source, lines):
    """`lines` has each kernel's section and keys first."""
    command = [*host_compiler(), "-O1", "-ffp-contract=off", "-shared", "-fPIC", Path(__file__).with_name(source)]
    subprocess.run([*command, "-o", folder / "libmine.so", "-lm"], check=True)
    text = "\n".join(f"{section}.{name} = {{ {keys} }}" for name, (section, keys, *_) in lines.items())
    (folder / "mine.toml").write_text(f'{text}\n[builds]\nmine = "libmine.so"\n')
    return folder / "mine.toml"


def checked(folder, source, lines):
    return {it.kernel: it for it in parity.check(kernels=planted_manifest(folder, source, lines)).results}


def replayed(folder, source, lines):
    report = replay_trace(None, Request.of(kernels=planted_manifest(folder, source, lines)))
    return {it.kernel: it.verdict for it in report.results if it.build == "mine"}


def assert_as_planted(result, verdict, cause=None, words=""):
    assert (result.verdict, result.cause if cause else None) == (verdict, cause), result.detail
    assert words in result.detail
    assert verdict == "wrong" or result.generated > 10
