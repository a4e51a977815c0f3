"""`parity init --probe`, and the same search in `check`."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import parity
from parity.diagnose.fit import Shape, hazardous_probe, odd_probe, plain_probe, telling_probes
from parity.formats import F32
from parity.init.text import draft_summary, save_draft
from parity.jobs.probe import probed_manifest
from parity.ops import OPS
from parity.ops.base import CSignature
from parity.subjects.kernel import Kernel, roles_of
from parity.subjects.signature import Call, Parameter
from tests.cli import run_parity

SOURCE = Path(__file__).with_name("mixed.c")
SOUND = {
    "gemm_q8_0": "matmul | Q8_0 | F32 | out, w, x, rows, tokens, k",
    "linear": "matmul | Q8_0 | F32 | out, x, w, bias, 1, tokens, k, rows | False",
    "unpack_q8_0": "dequantize | Q8_0 | x, out, blocks",
    "embed": "get_rows | F32 | out, x, indices, k, rows",
    "rmsnorm": "rms_norm | out, x, weight, k | 1e-06",
    "rms_norm_rows": "rms_norm | x, weight, out, null, rows, k, k | 0.0003",
    "softmax_rows": "soft_max | x, rows, k, 1.0",
    "rope": "rope | x, position, k | neox | 500000.0",
    "swiglu": "swiglu | out, y, x, k",
    "activate": "silu | x, k",
    "sgemm": "matmul | F32 | F32 | tokens, rows, k, x, w, w_stride_blocks, out | {'w': 'k, rows'}",
    "swiglu_f16": "swiglu | &{gate_up, out, rows:i16, k:i64} | {'gate_up': 'F16'}",
    "attention_decode": "flash_attn | F32 | x, k_cache, v_cache, out, heads, kv_heads, k, keys, "
    "k_cache.keys_capacity = v_cache.keys_capacity | "
    "{'k_cache': 'kv_heads, keys, k', 'v_cache': 'kv_heads, keys, v_size'}",
    "swiglu_clamped": "swiglu_clamp | x, y, k | 12.0",
    "rope_forward": "rope | x, cos_table, sin_table, heads, tokens, k, n_past | {'x': 'heads, tokens, k'} | normal",
    "vec_dot_q8_0": "matmul | Q8_0 | F32 | k, out, 0, w, 0, x, 0, 1",
    "remember": "set_rows | F16 | out, x, index, k",
}
BUGGY = {
    "silu_unrolled": "silu | x, out, k",
    "gelu": "gelu | x, out, k",
    "rmsnorm_v2": "rms_norm | out, x, weight, k, eps",
    "matvec_q8_0": "matmul | Q8_0 | F32 | out, w, x, k, rows",
    "rope_qk": "rope_qk | x, y, heads, kv_heads, k, position | neox | 500000.0",
    "add_rows": "add | out, x, y, rows, k",
}
COMMENTED = {
    "swiglu_v2": "a bug is likely",
    "rmsnorm_gemma": "no fit among",
    "silu_clipped": "`clipped` in its name",
    "silu_simd": "for some sizes only",
    "neg_ref": "it computes [silu], but its name says [neg]",
    "gemv_q4_0": "SIGABRT",
    "mul_vec": "did not return",
    "mha": "no fit among",
}


def build(folder, *flags, source=SOURCE):
    subprocess.run(["cc", "-O1", "-shared", "-fPIC", *flags, source, "-o", folder / "libmine.so", "-lm"], check=True)
    return folder / "libmine.so"


def lines_of(entries):
    return {it.name: " | ".join([it.section, *map(str, it.keys.values())]) for it in entries}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build(tmp_path_factory.mktemp("mixed"), "-g")


@pytest.fixture(scope="module")
def probed(library):
    steps = []
    return probed_manifest({"mine": library}, library.parent, 600, lambda *step: steps.append(step)), steps


def test_sound_kernels_and_small_bugs_get_their_lines(probed):
    draft, steps = probed
    assert lines_of(draft.kernels) == SOUND | BUGGY
    assert {it.name for it in draft.kernels if "may have a bug" in it.note} == set(BUGGY)
    assert draft.init == []
    assert {name for _, _, name in steps} >= set(SOUND)


def test_what_does_not_fit_is_commented_out_and_named(probed):
    draft, _ = probed
    reasons = {it.name: it.why for it in draft.commented}
    assert set(reasons) == set(COMMENTED)
    assert {name: why for name, why in reasons.items() if COMMENTED[name] not in why} == {}
    assert all(name in draft_summary(draft) for name in COMMENTED)
    assert {it.symbol for it in draft.unplaced} == {"log_softmax", "silu_backward", "broken_init"}


def test_check_convicts_the_bugs_alone_and_never_blames_their_args(probed, library):
    save_draft(probed[0], library.with_name("kernels.toml"))
    results = parity.check(kernels=library.with_name("kernels.toml")).results
    assert {it.kernel for it in results if it.verdict in ("wrong", "crashed")} == set(BUGGY)
    assert {it.cause for it in results} & {"arguments", "types"} == set()


def test_without_debug_info(tmp_path):
    kept = ("gemm_q8_0", "rmsnorm", "unpack_q8_0", "rms_norm_rows", "vec_dot_q8_0")
    (tmp_path / "exports").write_text(f"{{ global: {'; '.join(kept)}; local: *; }};")
    library = build(tmp_path, f"-Wl,--version-script={tmp_path / 'exports'}")
    document = run_parity("init", library, "--probe", "--timeout", "600").json
    assert {it["name"]: it["keys"]["args"] for it in document["kernels"]} == {
        "gemm_q8_0": "out, w, x, rows, tokens, k",
        "rmsnorm": "out, x, weight, k",
        "unpack_q8_0": "x, out, blocks",
        "vec_dot_q8_0": "k, out, 0, w, 0, x, 0, 1",
    }


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        (
            'matmul.gemm_q8_0 = { w = "Q8_0", x = "F32", args = "out, w, x, tokens, rows, k" }',
            '"out, w, x, rows, tokens, k"',
        ),
        ('get_rows.embed = { type = "F32", args = "out, x, indices, k, 0" }', '"out, x, indices, k, rows"'),
        ('rms_norm.rmsnorm = { args = "x, out, weight, k" }', '"out, x, weight, k", eps = 1e-06'),
        (
            'swiglu.swiglu_f16 = { args = "&{gate_up, out, k:i16, rows:i64}", types = { gate_up = "F16" } }',
            '"&{gate_up, out, rows:i16, k:i64}"',
        ),
        ('swiglu.swiglu_v2 = { args = "out, x, y, k" }', None),
        ('matmul.matvec_q8_0 = { w = "Q8_0", x = "F32", args = "out, w, x, rows, k" }', None),
    ],
)
def test_check_gives_the_line_that_makes_a_kernel_right(library, tmp_path, line, fix):
    (tmp_path / "kernels.toml").write_text(f'{line}\nbuilds.mine = "{library}"')
    (result,) = parity.check(kernels=tmp_path / "kernels.toml").results
    assert result.verdict in ("wrong", "crashed")
    assert (result.cause == "arguments") == bool(fix)
    assert not fix or result.fix == f"check this line's args: it passes with args = {fix}"


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_no_two_sizes_of_a_probe_are_equal(op):
    sizes = Shape(op(op.formats[0]), None, (), (), ()).sizes()
    told = [sizes[axis] for axis in (*op.axes, *(axis for axis, it in op.sizes.items() if it.otherwise != 1), "k")]
    assert len(set(told)) == len(told), sizes


@pytest.mark.parametrize("op", [op for op in OPS.values() if F32 in op.formats], ids=lambda op: op.name)
def test_an_ops_probes_take_its_right_output_and_no_other(op):
    c_signature = CSignature.of(op)
    roles = [role for role in roles_of(op) if role not in c_signature.forms and role not in ("ith", "row_end")]
    call = Call("", tuple(Parameter(role, "q") for role in roles))
    kernel = Kernel("", op(), F32 if c_signature.x_formats else None, call)
    probes = [
        plain_probe(kernel),
        *(it for it, _ in (*telling_probes(kernel), odd_probe(kernel), hazardous_probe(kernel))),
    ]
    with np.errstate(all="ignore"):
        for probe in probes:
            assert probe.suits(kernel)
            right = probe.ideal.astype(kernel.op.out_dtype).reshape(probe.case.out_shape)
            assert probe.fit(right, None).passes
        right = probes[0].ideal.astype(kernel.op.out_dtype)
        assert not probes[0].fit(np.roll(right, 1).reshape(probes[0].case.out_shape), None).passes
