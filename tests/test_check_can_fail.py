"""Each of these would be a green run in a checker that does not check."""

import os
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import parity
from parity.locate import KERNELS
from parity.native.compile import kernel_library
from parity.native.targets import HOST_ARCH, host_features
from parity.reference.dump import EMBEDDED_DUMP, read_dump, write_dump
from parity.subjects.invocation import NativeSubject
from tests.cli import run_parity

ONE_KERNEL = ("--isa", "scalar", "-k", "gemm_nt_q5_0_q8_0_ref")


def test_the_plain_run_is_green():
    run = run_parity("check", *ONE_KERNEL)
    (result,) = run.json["results"]
    assert (run.status, run.json["schema"], result["verdict"], result["ran"]) == (0, 1, "exact", "native")
    assert (result["reference"], result["source"], result["cause"], result["differing"]) == (
        "x64/vec_dot",
        "dump",
        None,
        0,
    )
    assert f"{result['values']:,} values compared" in run.out
    assert "llama.cpp f5e6915 x64" in run.out


@pytest.mark.parametrize(
    ("kernel", "verdict", "position"),
    [("gemm_nt_q5_0_q8_0_ref", "rounding", "token 1, row 77"), ("dequant_q5_0_ref", "wrong", "row 1, element 77")],
)
def test_one_flipped_bit(monkeypatch, kernel, verdict, position):
    def run(self, case, *layout, real=NativeSubject.run):
        outcome = real(self, case, *layout)
        if case.name == "blk.0.attn_k.weight":
            outcome.output.view(np.uint32)[1, 77] ^= 1
        return outcome

    monkeypatch.setattr(NativeSubject, "run", run)
    report = parity.check(isa="scalar", select=kernel)
    (result,) = report.results
    assert (report.exit_status, result.verdict, result.differing, result.max_ulp) == (1, verdict, 1, 1)
    assert (result.first.case, result.first.position, result.first.ulp) == ("blk.0.attn_k.weight", position, 1)
    assert int(result.first.got.split()[0], 16) ^ int(result.first.want.split()[0], 16) == 1


def test_a_damaged_dump(tmp_path):
    data = bytearray(EMBEDDED_DUMP.read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "dump.gguf").write_bytes(data)
    run = run_parity("check", *ONE_KERNEL, "--dumps", tmp_path / "dump.gguf")
    assert (run.status, run.json) == (2, None)
    assert "is damaged" in run.err


@pytest.mark.parametrize("what", ["model", "case"])
def test_a_dump_of_other_inputs(tmp_path, what):
    dump = read_dump(EMBEDDED_DUMP)
    dump.outputs = {key: outputs for key, outputs in dump.outputs.items() if key.startswith("matmul Q5_0")}
    if what == "case":
        dump.digests["matmul Q5_0/fixed/order"] = "0" * 32
    write_dump(replace(dump, model_digest="another" * (what == "model")), tmp_path / "dump.gguf")
    run = run_parity("check", *ONE_KERNEL, "--dumps", tmp_path / "dump.gguf")
    assert run.status == 2
    assert "other inputs" in run.err


def test_a_build_with_contraction_on(tmp_path):
    if HOST_ARCH == "x86_64" and "fma" not in host_features():
        pytest.skip("this CPU has no fused multiply-add")
    flags = "-DPARITY_EXACT_H -ffp-contract=fast" + " -mfma" * (HOST_ARCH == "x86_64")  # without common/exact.h
    subprocess.run(["make", "-sC", KERNELS, f"BUILD={tmp_path}", f"EXTRA_CFLAGS={flags}", "scalar"], check=True)
    arguments = ("check", "--lib", tmp_path / "scalar" / "libparity_kernels.so", *ONE_KERNEL)
    run = run_parity(*arguments)
    (result,) = run.json["results"]
    assert (run.status, result["verdict"]) == (1, "rounding")
    assert "-ffp-contract=off" in result["fix"]
    assert run_parity(*arguments, "--accept", "rounding").status == 0


def test_a_required_build_that_did_not_run():
    run = run_parity("check", *ONE_KERNEL, "--require", "scalar,avx2")
    assert run.status == 2
    assert "required but not run: avx2" in run.out


@pytest.mark.parametrize("require", [False, True])
def test_a_skipped_build_is_no_pass(tmp_path, require):
    for tool in ("cc", "make"):
        (tmp_path / tool).symlink_to("/bin/false")
    foreign = "neon" if HOST_ARCH == "x86_64" else "avx2"
    arguments = ["check", "--isa", foreign, "-k", "dequant_q4_0_ref", *["--require", foreign] * require]
    run = run_parity(*arguments, env={**os.environ, "PATH": str(tmp_path)})
    assert (run.status, [(it["verdict"], it["ran"]) for it in run.json["results"]]) == (2, [("skipped", None)])
    assert "apt-get install gcc-" in run.out
    assert "qemu-user" in run.out


def test_a_skipped_build_shows_when_k_names_a_case(tmp_path, cannot_run):
    cannot_run("foreign")
    (tmp_path / "m.toml").write_text(
        f'builds = {{ built = "{kernel_library("scalar")}", foreign = "{kernel_library("scalar")}" }}\n'
        'dequantize.dequant_q4_0 = { type = "Q4_0", args = "x, out, k" }'
    )
    report = parity.check(kernels=tmp_path / "m.toml", select="real")
    assert [(it.build, it.verdict) for it in report.results] == [("built", "exact"), ("foreign", "skipped")]
    assert report.ok


def test_zero_cases():
    run = run_parity("check", "--isa", "scalar", "-k", "gemm_nt_q5_0_q8_0_ref and ties")
    assert run.status == 2
    assert "Nothing was checked" in run.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--isa", "avx3"], "Did you mean 'avx"),
        (["--require", "neno"], "Did you mean 'neon'"),
        (["--accept", "roundng"], "Did you mean 'rounding'"),
        (["--against", "haswell/repak"], "Did you mean 'repack'"),
        (["--against", "pentium"], "cannot serve pentium"),
        (["-k", "a b"], "Join words with and"),
        (["no-such.gguf"], "no-such.gguf"),
        (["--llama", "no-such-folder"], "is not a folder"),
    ],
)
def test_a_bad_call_names_its_cause(arguments, message):
    run = run_parity("check", *arguments)
    assert run.status == 2
    assert message in run.err
