"""pip is replaced here, since a real build takes minutes."""

import json
import os
import select
import shutil
import subprocess
import sys

import pytest

from parity.errors import ParityError
from parity.native.targets import isas
from parity.reference import install

FAKE_PIP = """
import json, os, pathlib, sys, time
with open(os.environ["CALLS"], "a") as calls:
    print(json.dumps({**os.environ, "words": " ".join(sys.argv)}), file=calls)
target = pathlib.Path(next(word for word in sys.argv if word.startswith("--target=")).split("=", 1)[1])
names = ["lib/libllama.so", "lib/libggml-cpu.so", "lib/libggml-cpu-unwanted.so", "include/llama.h"]
for file in [target.parent / "build/bin/libggml-cpu.so", *(target / name for name in names)]:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch()
if "PARITY_EMPTIED" in " ".join(sys.argv):
    (target.parent / "emptied").write_text("ggml-cpu-unwanted")
print("  [1/200] cc [7/8]", "  [2/200] cc", "  [101/200] cc", "[100%] Built", sep="\\n", flush=True)
if "PIPE" in os.environ:
    pathlib.Path(os.environ["TMPDIR"], "unpacked").touch()
    print(file=(pipe := open(os.environ["PIPE"], "w")), flush=True)
    time.sleep(100)
sys.exit(int(os.environ.get("STATUS", 0)))
"""


@pytest.fixture
def pip(monkeypatch, tmp_path):
    """Gives the environment of each call so far, with its arguments as `words`."""
    (tmp_path / "pip.py").write_text(FAKE_PIP)
    (calls := tmp_path / "calls").touch()
    for name, value in {"PARITY_CACHE": tmp_path, "PYTHONPATH": tmp_path, "CALLS": calls}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(install, "HOST_ARCH", "x86_64")
    monkeypatch.setattr(install.shutil, "which", lambda name: name)
    return lambda: list(map(json.loads, calls.read_text().splitlines()))


def folders(path):
    return sorted(child.name for child in path.iterdir() if child.is_dir())


def test_each_part_is_built_once_and_only_the_folder_is_printed(pip, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("CFLAGS", "-ffast-math")
    install.main("1.2.3")
    install.main("1.2.3")
    folder = tmp_path / "llama.cpp-1.2.3"
    assert capsys.readouterr().out == f"{folder}\n" * 2
    assert folders(folder) == sorted(install.PARTS)
    assert (folder / "neon/libggml-cpu.so").exists()
    assert ["CFLAGS" in environment for environment in pip()] == [False] * len(install.PARTS)


def test_a_failed_build_leaves_no_part(pip, monkeypatch):
    monkeypatch.setenv("STATUS", "1")
    with pytest.raises(ParityError, match=r"x86\.log says why"):
        install.install()
    assert folders(install.reference_folder()) == []


def test_a_part_without_its_compiler_is_skipped_aloud(pip, monkeypatch, capsys):
    monkeypatch.setattr(install.shutil, "which", lambda name: "aarch64" not in name)
    assert folders(install.install()) == ["x86"]
    assert capsys.readouterr().err.count("apt install g++-aarch64-linux-gnu") == len(install.PARTS) - 1
    with pytest.raises(ParityError, match="nothing was installed"):
        install.install(names=("neon", "neon-dotprod"))


def test_a_cross_build_gets_its_isas_options_and_its_architectures_tools(pip):
    install.install(names=("neon-dotprod",))
    assert pip()[0]["CMAKE_ARGS"].split() == [
        *install.COMMON_OPTIONS,
        "-DGGML_CPU_ARM_ARCH=armv8.2-a+dotprod",
        "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON",
    ]


def test_an_unknown_part_is_refused_before_any_is_built(pip):
    with pytest.raises(ParityError, match="no part 'noen'"):
        install.install(names=("x86", "noen"))
    assert not pip()


def test_a_version_is_not_a_path(pip):
    with pytest.raises(ParityError, match="not a version"):
        install.install("../elsewhere")


def test_progress_is_shown_and_the_log_is_whole(pip, capsys):
    folder = install.install(names=("x86",))
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines()[1:]] == ["0%", "50%", "100%"]
    assert "[2/200]" in (folder / "x86.log").read_text()


def test_a_quick_build_does_not_stand_for_a_full_one_but_a_full_one_does_for_it(pip):
    install.main(quick=True)
    folder = install.reference_folder()
    assert sorted(it.name for it in (folder / "x86-quick/lib").iterdir()) == ["libggml-cpu.so", "libllama.so"]
    install.main(only="x86")
    shutil.rmtree(folder / "x86-quick")
    install.main(quick=True)
    assert ["trim.cmake" in call["words"] for call in pip()] == [True, False]


def test_an_arm_host_gets_libllama_even_where_an_earlier_build_lacked_it(pip, monkeypatch):
    folder = install.install(names=("neon",))
    assert not (folder / "neon/libllama.so").exists()
    monkeypatch.setattr(install, "HOST_ARCH", "aarch64")
    monkeypatch.setattr(install, "best_isa", lambda: isas()["neon-dotprod"])
    install.main(quick=True)
    assert folders(folder) == ["neon", "neon-dotprod"]
    assert all((folder / "neon" / name).exists() for name in ("libllama.so", "libggml-cpu.so", "include/llama.h"))
    assert ["cmake.targets" in call["words"] for call in pip()] == [True, False, True]


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_pip_ends_with_us(pip, tmp_path, ending):
    os.mkfifo(tmp_path / "pipe")
    command = [sys.executable, "-m", "parity.reference.install", "--quick"]
    with (
        os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe,
        subprocess.Popen(command, env=os.environ | {"PIPE": tmp_path / "pipe"}) as run,
    ):
        has_begun = select.select([pipe], [], [], 90)[0]
        getattr(run, ending)()
        assert has_begun
        run.wait(60)
        assert pipe.read(4096).isspace()
        assert select.select([pipe], [], [], 20)[0], "pip is still there"
    if ending == "kill":
        install.main(quick=True)
    assert not list(tmp_path.rglob("unpacked"))


VARIANTS = """
cmake_minimum_required(VERSION 3.21)
project(variants CXX)
add_library(ggml-base any.cpp)
function(variant name)
    add_library(ggml-cpu-${name} any.cpp)
    add_library(ggml-cpu-${name}-feats OBJECT any.cpp)
    target_compile_definitions(ggml-cpu-${name}-feats PRIVATE ${ARGN} GGML_BACKEND_DL)
endfunction()
variant(x64)
variant(sse42 GGML_SSE42)
variant(wide GGML_SSE42 GGML_AVX512 GGML_AVX512_VNNI)
variant(hybrid GGML_SSE42 GGML_AVX_VNNI)
"""


@pytest.mark.skipif(not (shutil.which("cmake") and shutil.which("c++")), reason="needs cmake and a C++ compiler")
def test_the_trim_keeps_the_baseline_and_the_best_variant(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(VARIANTS)
    (tmp_path / "any.cpp").touch()
    options = [f"-DCMAKE_PROJECT_INCLUDE={install.TRIM}", f"-DPARITY_EMPTIED={tmp_path / 'emptied'}"]
    for flags, emptied in {
        "sse2": "sse42 wide hybrid",
        "sse4_2,avx512f": "wide hybrid",
        "sse4_2,avx_vnni,avx512f,avx512_vnni": "sse42 hybrid",
    }.items():
        subprocess.run(["cmake", ".", *options, f"-DPARITY_CPU_FLAGS={flags}"], cwd=tmp_path, check=True)
        assert (tmp_path / "emptied").read_text().replace("ggml-cpu-", "").split() == emptied.split()
