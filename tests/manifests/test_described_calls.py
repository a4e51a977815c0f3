"""Kernels with other layouts, types, fixed sizes and structs need no shim, and their faults are still found."""

import subprocess
import tomllib
from pathlib import Path

import pytest

import parity

MANIFEST = Path(__file__).with_name("library.toml")
# Without a live llama.cpp, nothing has the bits of rounded inputs, or of a size that no dump has.
UNRECORDED = ("add_brain", "norm_half", "norm_80")
NARROW_STEPS = ("norm_in_brain", "soft_max_in_half")
LIVE = {"attend": "rounding", "conv_step": "exact", "conv_in_table": "exact", "best_in_64_bits": "exact"}
CAUSES = {
    "rope_heads_first": "stride",
    "rope_strided": "stride",
    "gemm_column_major": "stride",
    "gemv_k_first": "wrong-in-batch",
    "add_one_stride": "stride",
    "attend": "stride",
    "conv_step": "wrong-state",
    "conv_in_table": "dropped-tail",
    "dot_block_in_floats": "scale-misread",
    "best_in_64_bits": "unexplained",
    "add_brain": "truncation",
    "unpack_to_half": "unexplained",
    "gemv_to_brain": "not-written",
    "norm_half": "wrong-formula",
    "norm_in_brain": "constant-factor",
    "soft_max_in_half": "unexplained",
    "unpack_block": "subnormal-scale",
    "pack_block": "truncation",
    "dot_block": "misread-weights",
    "gemm_4_by_2": "misplaced-output",
    "norm_80": "row-factor",
    "norm_by_struct": "setting",
    "gemv_by_structs": "row-split",
}


def test_every_kernel_has_a_fault():
    sections = (it for it in tomllib.loads(MANIFEST.read_text()).values() if isinstance(it, dict))
    assert {name for it in sections for name in it} == CAUSES.keys()


@pytest.mark.parametrize("name", [it for it in CAUSES if it not in LIVE])
def test_a_sound_kernel(sound, name):
    expected = dict.fromkeys(UNRECORDED, ("unchecked", "no-reference"))
    expected |= dict.fromkeys(NARROW_STEPS, ("approximate", "half-precision"))
    expected["dot_block_in_floats"] = "rounding", "unexplained"  # and not the order in which parity adds its results
    assert (sound[name].verdict, sound[name].cause) == expected.get(name, ("exact", None)), sound[name].detail
    assert sound[name].generated


@pytest.mark.parametrize("name", LIVE)
def test_a_sound_kernel_with_inner_sizes_or_several_results(sound, name):
    assert sound[name].verdict in (LIVE[name], "unchecked"), sound[name].detail
    assert sound[name].generated


def test_a_result_says_which_bits_were_compared(sound):
    assert sound["gemv_to_brain"].warnings == (
        "the bits compared are those of llama.cpp's op, with its output rounded to BF16",
    )
    assert "bits were compared at K = 32 alone" in sound["dot_block"].warnings[0]
    assert "no fixed case has K = 80" in sound["norm_80"].detail


def test_one_block_kernels_get_whole_rows(sound):
    assert sound["unpack_block"].values == sound["unpack_to_half"].values


def test_a_live_llama_has_the_other_bits(libraries, pinned_llama):
    expected = dict.fromkeys(UNRECORDED, "exact") | LIVE
    report = parity.check(kernels=MANIFEST, lib=libraries[0], llama=pinned_llama, select=" or ".join(expected))
    assert {it.kernel: it.verdict for it in report.results if it.source == "live"} == expected


@pytest.mark.parametrize("name", CAUSES)
def test_a_fault_is_convicted_and_reproduced(faulty, libraries, compile_c, tmp_path, name):
    result = faulty[name]
    assert result.verdict in ("wrong", "crashed")
    assert result.cause == CAUSES[name], result.detail
    compile_c("-O0", "-std=c11", "-Wall", "-Werror", result.reproducer, "-o", tmp_path / "repro", "-ldl")
    mended, broken = (subprocess.run([tmp_path / "repro", it], capture_output=True, text=True) for it in libraries)
    assert (mended.returncode, broken.returncode) == (0, 1), mended.stdout + broken.stdout


def test_a_narrow_value_is_shown_with_its_own_bits(faulty):
    first = faulty["add_brain"].first
    assert (len(first.got.split()[0]), first.ulp) == (len("0x4005"), 1)
