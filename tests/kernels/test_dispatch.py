"""The library that chooses its ISA as it runs, as users build, install and link it."""

import os
import re
import shlex
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from filelock import FileLock

import parity
from parity.kernels import plain_header
from parity.locate import KERNELS
from parity.native.compile import LIBRARY_NAME, build_dir, host_compiler, kernel_library
from parity.native.elf import read_elf
from parity.native.targets import HOST_ARCH, Unavailable, isas

CLIENT = Path(__file__).with_name("client.c")
RESULTS = ": 5 5 5 5 7"
CMAKE_PROJECT = """
cmake_minimum_required(VERSION 3.16)
project(client C)
find_package(parity_kernels 0.1 REQUIRED COMPONENTS shared static)
find_package(parity_kernels 99 QUIET)
if(parity_kernels_FOUND)
  message(FATAL_ERROR "found a version from the future")
endif()
foreach(kind shared static)
  add_executable(${kind} client.c)
  target_link_libraries(${kind} parity_kernels::${kind} -pthread)
endforeach()
"""
# choose.c on a CPU that has AMX, under a Linux that answers as the environment's GRANT says.
WITH_TILES = """
#define _DEFAULT_SOURCE
#define PARITY_DISPATCH_CPU_H
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
typedef struct { bool amx_tile; } cpu_features;
static cpu_features read_cpu(void) { return (cpu_features){true}; }
static bool tiles_granted(void) { return printf("asked, "), getenv("GRANT"); }
#include "dispatch/choose.c"
const function_table older, amx;
int main(void) {
    if (parity_refusal()) printf("%s", parity_refusal());
    else printf("%s", parity_chosen_functions() == &amx ? "amx" : "older");
}
"""


def make(*arguments, folder=KERNELS):
    command = ["make", "-sC", folder, *arguments]
    return subprocess.check_output(command, env={**os.environ, "MAKEFLAGS": ""}, text=True)


def run(*command, **environment):
    environment = {**os.environ, "PARITY_KERNELS_ISA": "", **environment}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def link(folder, *flags):
    subprocess.run([*host_compiler(), CLIENT, *flags, "-pthread", "-o", folder / "client"], check=True)
    return folder / "client"


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    for isa in isas().values():
        if isa.arch == HOST_ARCH:
            with suppress(Unavailable):
                kernel_library(isa.name)  # under its lock, as other tests may be building it
    with FileLock(build_dir() / "dispatch.lock"):
        make("install", f"BUILD={build_dir()}", f"DESTDIR={folder}", "PREFIX=/my prefix")
    return folder / "my prefix"


@pytest.fixture(scope="module")
def client(prefix, tmp_path_factory):
    return link(tmp_path_factory.mktemp("client"), f"-I{prefix}/include", prefix / "lib/libparity_kernels.a", "-lm")


def test_it_chooses_the_best_build(client):
    assert run(client).stdout == parity.load_kernels().name + RESULTS


@pytest.mark.parametrize("isa", isas().values(), ids=isas())
def test_the_environment_names_a_build(client, isa):
    done = run(client, "refused", PARITY_KERNELS_ISA=isa.name)
    if isa.is_native and not (isa.needs_tiles and "does not grant" in done.stdout):
        assert done.stdout == isa.title + RESULTS
    else:
        assert done.stdout.startswith(f"refused: PARITY_KERNELS_ISA is '{isa.name}', but ")


def test_a_program_that_does_not_ask_is_stopped_with_the_reason(client):
    done = run(client, PARITY_KERNELS_ISA="avx%s")
    assert (done.returncode, done.stdout) == (-signal.SIGABRT, "")
    assert "PARITY_KERNELS_ISA is 'avx%s', but this library has no such build" in done.stderr
    assert "choose from: scalar" in done.stderr


@pytest.mark.skipif(HOST_ARCH != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs x86-64 and qemu-user")
@pytest.mark.parametrize(
    ("cpu", "title"), [("qemu64", "Scalar"), ("SandyBridge", "AVX"), ("Haswell", "AVX2"), ("Haswell,-xsave", "Scalar")]
)
def test_older_cpus_under_qemu(client, cpu, title):
    assert run("qemu-x86_64", "-cpu", cpu, client).stdout == title + RESULTS
    forced = run("qemu-x86_64", "-cpu", cpu, client, "refused", PARITY_KERNELS_ISA="avx512")
    assert "this CPU cannot run that build" in forced.stdout


def test_amx_needs_the_tiles_on_a_modelled_cpu(tmp_path):
    (tmp_path / "functions.inc").write_text("FUNCTION(void, , nothing, (void), ())")
    (tmp_path / "isas.inc").write_text('ISA("older", older, false, true) ISA("amx", amx, true, cpu.amx_tile)')
    program = tmp_path / "choose"
    command = [*host_compiler(), f"-I{KERNELS}", f"-I{tmp_path}", "-pthread", "-xc", "-", "-o", program]
    subprocess.run(command, input=WITH_TILES, text=True, check=True)
    assert run(program, GRANT="yes").stdout == "asked, amx"
    assert run(program).stdout == "asked, older"
    assert run(program, PARITY_KERNELS_ISA="older").stdout == "older"
    assert run(program, PARITY_KERNELS_ISA="amx").stdout.endswith("AMX tiles. Unset it, or choose from: older")


def test_every_function_has_its_names(prefix):
    assert re.findall(r"^\w[\w *]*\(", (KERNELS / "parity_kernels.h").read_text().replace("PARITY_FN", " "), re.M) == [
        "const char *parity_refusal("
    ]
    plain = set(re.findall(r"^\w[\w *]* (\w+)\(", plain_header(), re.MULTILINE))
    prefixed = {f"parity_{name}" for name in (*plain, "refusal")}
    for shared in (prefix / "lib" / LIBRARY_NAME, kernel_library("scalar")):
        assert set(read_elf(shared).functions) == plain | prefixed
    listing = subprocess.check_output(["nm", "-g", "--defined-only", prefix / "lib/libparity_kernels.a"], text=True)
    assert set(re.findall(r"^\w+ \w (\w+)", listing, re.MULTILINE)) == prefixed


def test_it_passes_the_check(prefix):
    report = parity.check(lib=prefix / "lib" / LIBRARY_NAME, select="gemm_packed_q4_k or dequant_q5_0 or rope_qk")
    parity.assert_ok(report)
    assert report.builds[0].name == parity.load_kernels().name


@pytest.mark.skipif(not shutil.which("pkg-config"), reason="needs pkg-config")
@pytest.mark.parametrize("static", [False, True])
def test_pkg_config(prefix, tmp_path, static):
    query = ["pkg-config", "--define-prefix", "--cflags", "--libs", *["--static"] * static, "parity_kernels"]
    (tmp_path / "moved").symlink_to(prefix)
    flags = shlex.split(run(*query, PKG_CONFIG_PATH=tmp_path / "moved/lib/pkgconfig").stdout)
    program = link(tmp_path, *flags, *["-static"] * static)
    assert run(program, LD_LIBRARY_PATH="" if static else prefix / "lib").stdout.endswith(RESULTS)


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
def test_cmake(prefix, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(CMAKE_PROJECT)
    shutil.copy(CLIENT, tmp_path)
    subprocess.run(["cmake", "-B", "out", f"-DCMAKE_PREFIX_PATH={prefix}"], cwd=tmp_path, check=True)
    subprocess.run(["cmake", "--build", "out"], cwd=tmp_path, check=True)
    for kind in ("shared", "static"):
        assert run(tmp_path / "out" / kind).stdout.endswith(RESULTS)
        assert (LIBRARY_NAME in read_elf(tmp_path / "out" / kind).needed) == (kind == "shared")


def test_first_calls_do_not_race(tmp_path):
    probe = [*host_compiler(), "-fsanitize=thread", "-xc", "-", "-o", tmp_path / "probe"]
    if subprocess.run(probe, input=b"int main(void) {}").returncode or run(tmp_path / "probe").returncode:
        pytest.skip("ThreadSanitizer does not run here")
    make("dispatch", "DISPATCHED=scalar", f"BUILD={tmp_path}", "EXTRA_CFLAGS=-O0 -fsanitize=thread")
    done = run(link(tmp_path, "-fsanitize=thread", f"-I{KERNELS}", tmp_path / "dispatch/libparity_kernels.a", "-lm"))
    assert (done.returncode, done.stderr, done.stdout) == (0, "", "Scalar" + RESULTS)


def test_a_rebuild_compiles_only_what_changed(tmp_path):
    sources, build = shutil.copytree(KERNELS, tmp_path / "my sources"), tmp_path / "my build"

    def rebuilt(flags="-O0"):
        before = {path: path.stat().st_ino for path in build.glob("scalar/objects/*/*.o")}
        make("dispatch", "DISPATCHED=scalar", f"BUILD={build}", f"EXTRA_CFLAGS={flags}", folder=sources)
        return {path.stem for path in build.glob("scalar/objects/*/*.o") if before.get(path) != path.stat().st_ino}

    everything = rebuilt()
    assert rebuilt() == set()
    with (sources / "ref/decode.h").open("a") as header:
        header.write("\n")
    assert rebuilt() == {"dequant", "gemm"}

    # A function needs only its line in the header and its definition.
    header = sources / "parity_kernels.h"
    header.write_text(header.read_text().replace("#undef PARITY_FN", "PARITY_FN(int, twice, (const int n[1]));"))
    (sources / "common/twice.c").write_text('#include "parity_kernels.h"\nint twice(const int n[1]) { return 2 * *n; }')
    assert "twice" in rebuilt() - everything
    assert {"twice", "parity_twice"} <= set(read_elf(build / "dispatch" / LIBRARY_NAME).functions)
