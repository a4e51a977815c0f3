"""`make asm` can fail. The libraries here are a few planted functions, which are compiled but never run."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "ci" / "check_asm.py"
ISA, FLAGS, DOT = {
    "x86_64": ("avx", ["-mavx", "-mfma"], "vpmaddubsw"),
    "aarch64": ("neon", [], "smull"),
}[platform.machine()]

PLANTED = """
typedef float vf __attribute__((vector_size(16)));
#define CALLED __attribute__((noinline))
static CALLED void scale_vector(vf *v) { v[0] *= v[1]; }
static CALLED void scale_one(float *v) { v[0] *= v[1]; }
static void (*const volatile table[])(vf *) = {scale_vector};

void dequant_q4_0(vf *v) { scale_vector(v); }
void dequant_q4_1(vf *v) { table[0](v); }
void dequant_q5_0(float *v) { scale_one(v); }
CALLED void dequant_q5_1_ref(float *v) { v[0] *= v[2]; }
void dequant_q5_1(vf *v) { scale_vector(v); dequant_q5_1_ref((float *)v); }
void dequant_q8_0_ref(vf *v) { v[0] *= v[2]; }
void gemm_nt_q8_0_q8_0(vf *v) { v[0] *= v[3]; }
float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
"""


def check_asm(*arguments):
    environment = {**os.environ, "PYTHONPATH": SCRIPT.parents[1]}  # this tree's table, whichever is installed
    return subprocess.run([sys.executable, SCRIPT, *arguments], env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    build = tmp_path_factory.mktemp("build")
    (build / ISA).mkdir()
    library = build / ISA / "libparity_kernels.so"
    command = ["cc", "-O1", "-shared", "-fPIC", "-Wl,-Bsymbolic", *FLAGS, "-x", "c", "-", "-o", library]
    subprocess.run(command, input=PLANTED, text=True, check=True)
    return check_asm(build)


@pytest.mark.parametrize(
    "fault",
    [
        "dequant_q5_0 has no 128-bit vector multiply",
        "dequant_q5_1 calls the scalar dequant_q5_1_ref",
        "dequant_q8_0_ref should be scalar",
        f"gemm_nt_q8_0_q8_0 has no {DOT}",
        "fused has a fused multiply-add",
        "dequant_q6_k is not in the library",
    ],
)
def test_a_planted_fault_fails(planted, fault):
    assert planted.returncode == 1
    assert f"{ISA}: {fault}" in planted.stdout


@pytest.mark.parametrize("kernel", ["dequant_q4_0", "dequant_q4_1", "dequant_q5_1_ref"])
def test_a_sound_kernel_passes_through_calls_and_tables(planted, kernel):
    assert f"{ISA}: dequant_q5_0 " in planted.stdout
    assert f"{ISA}: {kernel} " not in planted.stdout


def test_checking_nothing_fails(tmp_path):
    result = check_asm(tmp_path)
    assert result.returncode == 1
    assert "nothing was checked" in result.stdout


def test_an_unknown_isa_is_refused(tmp_path):
    result = check_asm(tmp_path, "mmx")
    assert result.returncode == 2
    assert "no row is called mmx" in result.stderr
