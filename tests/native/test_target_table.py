"""kernels_c/targets.toml has three readers, and two of them are awk."""

import os
import platform
import shutil
import subprocess
import tomllib

import msgspec
import pytest
from cffi import FFI

from parity.locate import KERNELS, ROOT
from parity.native import targets
from parity.native.compile import helper_library
from parity.native.targets import ARCHITECTURES, HOST_ARCH, Isa, Runtime, Unavailable, emulated, isa_rows

TABLE = (KERNELS / "targets.toml").read_text()
NEW_ISA = """
[isa.new-one]  # a comment
title = "New (one, too)"
sources = ["scalar"]  # flags = "-wrong"
flags = "-DNEW=a+b -Wl,-z,now"
"""


@pytest.fixture
def with_a_new_isa(tmp_path):
    folder = shutil.copytree(KERNELS, tmp_path / "kernels_c")
    (folder / "targets.toml").write_text(TABLE + NEW_ISA)
    return folder


def make(folder, *arguments):
    command = ["make", "-s", *arguments]
    return subprocess.check_output(command, cwd=folder, env={**os.environ, "MAKEFLAGS": ""}, text=True)


def words(value):
    return value if isinstance(value, str) else " ".join(value)


def test_make_and_tomllib_read_the_same_values(with_a_new_isa):
    table = tomllib.loads(TABLE + NEW_ISA)
    expected = {"ISAS": words(table["isa"])}
    for section, keys in {"isa": ("title", "arch", "sources", "flags"), "architecture": ("triple",)}.items():
        for name, entry in table[section].items():
            expected |= {f"{section}.{name}.{key}": words(entry.get(key, "")) for key in keys}
    recipe = "".join(f"$(info {name}=$({name}))" for name in expected)
    shown = make(with_a_new_isa, f"--eval=show: ; @:{recipe}", "show")
    assert dict(line.split("=", 1) for line in shown.splitlines()) == expected


def test_an_entry_is_all_that_make_needs(with_a_new_isa):
    commands = make(with_a_new_isa, "-n", "new-one")
    assert "-DNEW=a+b -Wl,-z,now -std=c11" in commands
    assert "scalar/kernels.c" in commands


@pytest.mark.parametrize("options", [[], ["--cxx"], ["--ports"]])
def test_ci_installs_the_other_architectures_packages(tmp_path, options):
    for tool, script in {"apt-get": 'echo "$@" >"$LOG"', "sudo": 'exec "$@"'}.items():
        (tmp_path / tool).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / tool).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "LOG": tmp_path / "log"}
    subprocess.run([ROOT / "ci" / "install.sh", *options, "clang"], env=environment, check=True)
    expected = []
    for name, architecture in ARCHITECTURES.items():
        if name != platform.machine():
            more = {"--cxx": architecture.cross_cxx_package.split(), "--ports": architecture.port_packages}
            expected += [*architecture.cross_packages, *(name for option in options for name in more[option])]
    assert (tmp_path / "log").read_text().split("qemu-user")[1].split() == [*expected, "clang"]


def test_entries_name_only_what_exists():
    for isa in targets.all_rows().values():
        assert isa.arch in (HOST_ARCH, *ARCHITECTURES), isa.name
        assert isa.model in (None, *isa_rows()), isa.name
        assert all((KERNELS / folder).is_dir() for folder in isa.sources), isa.name
        assert isa.needs_tiles == ("amx_tile" in isa.features), isa.name
    assert all(bool(it.llama_cmake) == bool(it.llama_folder) for it in ARCHITECTURES.values())


@pytest.mark.parametrize("mistake", [{"needs_tile": True}, {"peers": "haswell"}])
def test_a_mistaken_key_is_refused(mistake):
    with pytest.raises(msgspec.ValidationError, match=next(iter(mistake))):
        msgspec.convert({"name": "new", "title": "New", "sources": [], **mistake}, Isa)


def test_a_runtime_names_its_tools(monkeypatch):
    monkeypatch.setattr(targets, "HOST_ARCH", "x86_64")
    native, older, arm = Runtime("x86_64"), Runtime("x86_64", "max"), Runtime("aarch64", "cortex-a53")
    assert (native.compiler, native.emulator) == ("cc", [])
    assert (older.compiler, older.emulator) == ("cc", ["qemu-x86_64", "-cpu", "max"])
    assert arm.compiler == "aarch64-linux-gnu-gcc"
    assert arm.emulator == ["qemu-aarch64", "-cpu", "cortex-a53", "-L", "/usr/aarch64-linux-gnu"]


def test_missing_cross_tools_name_their_packages(monkeypatch):
    monkeypatch.setattr(targets, "HOST_ARCH", "x86_64")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(Unavailable, match="needs aarch64-linux-gnu-gcc and qemu-aarch64") as caught:
        emulated("aarch64")
    assert caught.value.packages == ("gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross", "qemu-user")


def test_a_helper_library_is_rebuilt_when_a_header_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("PARITY_CACHE", str(tmp_path / "cache"))
    (tmp_path / "one.c").write_text('#include "value.h"\nint one(void) { return VALUE; }')
    (tmp_path / "two.c").write_text("int one(void);\nint two(void) { return 2 * one(); }")
    ffi = FFI()
    ffi.cdef("int two(void);")
    for value in (1, 2):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}\n")
        library = helper_library.__wrapped__(tmp_path / "one.c", tmp_path / "two.c")
        assert ffi.dlopen(str(library)).two() == 2 * value
