"""What a library may take from the machine, and what the machine may refuse it."""

import os
import select
from pathlib import Path

import pytest

import parity
from parity.native import targets
from parity.subjects import library as libraries


@pytest.fixture(scope="module")
def path(build_library):
    return build_library(Path(__file__).with_name("runaways.c"))


@pytest.fixture
def check(path, tmp_path):
    def run(kernel):
        (tmp_path / "k.toml").write_text(f'dequantize.{kernel} = {{ type = "Q8_0", args = "x, out, k" }}')
        return parity.check(kernels=tmp_path / "k.toml", lib=path, select="blocks-1", timeout=30).results[0]

    return run


@pytest.mark.parametrize(("kernel", "cause"), [("leaves_a_child", None), ("forks_and_aborts", "sigabrt")])
def test_a_kernels_children_end_with_it(check, tmp_path, monkeypatch, kernel, cause):
    os.mkfifo(tmp_path / "pipe")
    monkeypatch.setenv("CHILD_PIPE", str(tmp_path / "pipe"))
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        assert check(kernel).cause == cause
        assert pipe.read(4096).startswith(b"!")
        assert select.select([pipe], [], [], 20)[0], "a child is still there"
        assert pipe.read(1) == b""


@pytest.mark.parametrize("kernel", ["returns_twice", "floods"])
def test_a_right_kernel_that_forks_or_prints_is_exact(check, kernel):
    assert check(kernel).verdict == "exact"


@pytest.mark.parametrize("kernel", ["allocates", "leaks_in_each_call"])
def test_memory_has_a_limit(check, monkeypatch, kernel):
    monkeypatch.setenv("PARITY_KERNEL_MEMORY", "48")
    result = check(kernel)
    assert (result.verdict, result.cause) == ("crashed", "memory")
    assert "limit of 48 MiB" in result.detail
    assert "PARITY_KERNEL_MEMORY" in result.fix


def test_a_limit_that_is_no_number(check, monkeypatch):
    monkeypatch.setenv("PARITY_KERNEL_MEMORY", "2G")
    with pytest.raises(parity.ParityError, match="a number of MiB"):
        check("floods")


@pytest.mark.skipif(targets.HOST_ARCH != "x86_64", reason="AMX is x86-64's")
def test_refused_tiles_skip_an_amx_build_and_warn_of_any_other(check, path, monkeypatch):
    features = targets.host_features() | targets.isas()["amx"].features
    monkeypatch.setattr(targets, "host_features", lambda: features)
    monkeypatch.setattr(targets, "ASK_FOR_TILES", (*targets.ASK_FOR_TILES[:2], 63))  # no CPU has that state
    for build in (libraries.our_build("amx"), libraries.foreign_build("amx", path)):
        assert (build.ran, build.why_skipped) == (None, libraries.NO_TILES)
    assert libraries.NO_TILES in check("returns_twice").warnings
