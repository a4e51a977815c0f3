"""The package as users get it: a wheel built from the sdist, run from an empty folder. Nothing here needs a network."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from parity.errors import ParityError
from parity.locate import KERNELS, ROOT
from parity.native import compile as compiling
from parity.subjects.library import our_build

# Stands for the compiler. It logs each real compilation, and on request dies in the middle of one with all its parents.
WRAPPER = """#!/bin/sh
for word; do
    case $word in */partial)
        echo compiled >>"$LOG"
        if [ -n "$DIE" ]; then echo half >"$word"; kill -9 0; fi
    esac
done
exec {compiler} "$@"
"""
ENGINE = r"""
#include <parity_kernels.h>
#include <stdio.h>
int main(void) {
    const unsigned char block[18] = {0x00, 0x3c, 0x9a}; /* scale 1; codes 10 and 9 */
    float out[32];
    dequant_q4_0(block, out, 32);
    printf("%s %g %g", gemm_batch_int8_impl_name(), out[0], out[16]);
}
"""


def hatchling(source, target, folder):
    command = [sys.executable, "-m", "hatchling", "build", "-t", target, "-d", folder]
    subprocess.run(command, cwd=source, check=True, capture_output=True)
    (built,) = folder.iterdir()
    return built


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("installed")
    with tarfile.open(hatchling(ROOT, "sdist", folder / "sdist")) as sdist:
        sdist.extraction_filter = getattr(tarfile, "data_filter", None)
        sdist.extractall(folder / "source")
    with zipfile.ZipFile(hatchling(next((folder / "source").iterdir()), "wheel", folder / "wheel")) as wheel:
        wheel.extractall(folder / "site packages")
    return folder / "site packages"


def files_in(folder):
    return {
        path: path.stat().st_mtime_ns
        for path in folder.rglob("*")
        if "__pycache__" not in path.parts and path.is_file()
    }


def test_an_installation_survives_a_kill_and_concurrent_builders(site, tmp_path):
    compiler, log, cache, empty = tmp_path / "cc", tmp_path / "log", tmp_path / "a $cache's", tmp_path / "empty"
    compiler.write_text(WRAPPER.format(compiler=shlex.join(compiling.host_compiler())))
    compiler.chmod(0o755)
    empty.mkdir()
    before = files_in(site)
    settings = {"PYTHONPATH": site, "PARITY_CACHE": cache, "PARITY_BUILD": "", "CC": compiler, "LOG": log}

    def start(*options, die=""):
        command = [sys.executable, "-m", "parity", "check", "--isa", "scalar", "-k", "quant_q8_1_ref", *options]
        environment = {**os.environ, **settings, "EXTRA_CFLAGS": "-O0", "DIE": die}
        return subprocess.Popen(command, cwd=empty, env=environment, stdout=subprocess.PIPE, start_new_session=True)

    with start(die="yes") as killed:
        assert killed.wait() == -signal.SIGKILL
    assert not list(cache.rglob(compiling.LIBRARY_NAME))
    for run in [start("--html", "page.html"), start()]:
        assert b"PASS  1 exact" in run.communicate()[0]
        assert run.returncode == 0
    assert log.read_text().split() == ["compiled"] * 2  # the killed one, and one of the other two
    assert len(list(cache.rglob(compiling.LIBRARY_NAME))) == 1
    assert [path.name for path in empty.iterdir()] == ["page.html"]
    assert files_in(site) == before


def test_the_capture_header_is_installed(site, tmp_path):
    command = [sys.executable, "-c", "import parity; print(parity.get_include())"]
    environment = {**os.environ, "PYTHONPATH": site}
    folder = Path(subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).rstrip("\n"))
    assert folder.is_relative_to(site.resolve())
    assert (folder / "parity_capture.h").is_file()


def test_an_editable_install_copies_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    with zipfile.ZipFile(tmp_path / pytest.importorskip("hatchling.build").build_editable(str(tmp_path))) as wheel:
        assert [Path(name).suffix for name in wheel.namelist() if ".dist-info/" not in name] == [".pth"]


def test_the_cache_is_keyed_by_source_compiler_and_flags(tmp_path, monkeypatch):
    sources, compiler = shutil.copytree(KERNELS, tmp_path / "kernels"), tmp_path / "cc"
    compiler.touch(0o755)
    monkeypatch.setattr(compiling, "IS_CHECKOUT", False)
    monkeypatch.setattr(compiling, "KERNELS", sources)
    monkeypatch.delenv("PARITY_BUILD", raising=False)
    monkeypatch.setenv("CC", str(compiler))
    changes = [
        lambda: compiler.write_text("#!/bin/sh\necho version 1\n"),
        lambda: compiler.write_text("#!/bin/sh\necho version 2\n"),
        lambda: monkeypatch.setenv("CC", f"{compiler} -O1"),
        lambda: monkeypatch.setenv("EXTRA_CFLAGS", "-DOTHER"),
        lambda: (sources / "common" / "blocks.h").write_text(""),
        lambda: (sources / "common" / "blocks.h").rename(sources / "common" / "blocks.c"),
    ]
    folders = set()
    for change in changes:
        change()
        folders |= {compiling.build_dir(), compiling.build_dir()}
    assert len(folders) == len(changes)


@pytest.fixture
def build_afresh(tmp_path, monkeypatch):
    monkeypatch.setenv("PARITY_BUILD", str(tmp_path / "build"))
    monkeypatch.setattr("parity.subjects.library.kernel_library", compiling.kernel_library.__wrapped__)
    return lambda: our_build("scalar")


@pytest.mark.parametrize(
    ("compiler", "packages"), [("", "build-essential"), ("clang-14", "build-essential clang-14"), ("/bin/sh", "make")]
)
def test_a_missing_tool_gives_the_line_that_installs_it(build_afresh, tmp_path, monkeypatch, compiler, packages):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(ParityError, match=f"sudo apt-get install {packages}$"):
        build_afresh()


def test_a_compiler_without_headers_skips_the_build(build_afresh, monkeypatch):
    monkeypatch.setenv("CC", shlex.join([*compiling.host_compiler(), "-nostdinc"]))
    build = build_afresh()
    assert (build.ran, build.install_line) == (None, "sudo apt-get install build-essential")
    assert "string.h" in build.why_skipped


def test_a_build_folder_that_cannot_be_made_names_the_way_out(build_afresh, tmp_path):
    (tmp_path / "build").touch()
    with pytest.raises(ParityError, match="Set PARITY_BUILD to a folder"):
        build_afresh()


def make_install(folder, prefix):
    """In a stand-in for the checkout, with the library that the other tests use."""
    (folder / "kernels_c").symlink_to(KERNELS)
    build = compiling.kernel_library("scalar").parent.parent
    command = ["make", "-f", ROOT / "Makefile", "install", "ISA=scalar", f"PREFIX={prefix}", f"BUILD={build}"]
    return subprocess.run(command, cwd=folder, env={**os.environ, "MAKEFLAGS": ""}, capture_output=True, text=True)


@pytest.mark.skipif(not shutil.which("pkg-config"), reason="needs pkg-config")
def test_a_program_builds_against_make_install(tmp_path):
    assert make_install(tmp_path, "my prefix").returncode == 0
    libraries = tmp_path / "my prefix" / "lib"
    environment = {**os.environ, "PKG_CONFIG_PATH": libraries / "pkgconfig", "LD_LIBRARY_PATH": libraries}
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "parity_kernels"], env=environment, text=True)
    (tmp_path / "engine.c").write_text(ENGINE)
    subprocess.run([*compiling.host_compiler(), "engine.c", *shlex.split(flags)], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"], env=environment) == b"Scalar 2 1"


def test_make_install_refuses_a_tilde_that_no_shell_expanded(tmp_path):
    done = make_install(tmp_path, "~/local")
    assert done.returncode
    assert "give PREFIX as an absolute path" in done.stderr
