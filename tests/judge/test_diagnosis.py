"""What holds of every diagnosis: it is honest about what it cannot tell, and the docs list its causes."""

import re
from pathlib import Path

import numpy as np
import pytest

import parity
from parity.formats import Q8_0, Rounding, by_name
from parity.ops import OPS
from parity.ops.base import FIXES, Diagnostics, causes, last_passing
from parity.ops.base.fma import fma
from parity.ops.blocks.codes import layout
from parity.ops.matmul.orders.float_dot import FloatDot
from parity.ops.matmul.orders.order import DotOrder
from parity.ops.matmul.orders.sums import Sum
from tests.judge.test_diagnosis_types import diagnosed, fixed_cases, matmul, with_parts
from tests.planted.table import build

ROOT = Path(__file__).parents[2]
Q4_0 = by_name("Q4_0")


def test_every_cause_is_listed_once():
    assert sum(map(len, causes.CAUSES.values())) == len(FIXES)


def test_every_cause_is_in_the_table_and_in_use():
    sources = [path.read_text() for path in (ROOT / "parity").rglob("*.py") if path != Path(causes.__file__)]
    named = {slug for text in sources for slug in re.findall(r'(?:cause=|Diagnosis\(\s*)"([a-z-]+)"', text)}
    assert named <= FIXES.keys()
    assert [slug for slug in FIXES if not any(f'"{slug}"' in text.lower() for text in sources)] == ["sigfpe"]


@pytest.mark.parametrize("limit", [32, 96, 4096, 8160, 28640])
def test_bisection_finds_the_limit(limit):
    assert last_passing(lambda k: k <= limit, 32, 28672, 32) == limit


def test_a_fault_that_no_experiment_shows_is_not_guessed_at():
    def wrong_for_one_scale(fmt, w):
        return fmt.exact_values(w) * np.where(fmt.blocks(w)["d"][:, :1] == trigger, 3, 1)

    trigger = Q4_0.blocks(fixed_cases(OPS["matmul"](Q4_0))["blocks-3"]["w"])["d"][5, 0]
    result = diagnosed("matmul", Q4_0, matmul(Q4_0, wrong_for_one_scale), "one-block blocks-3")
    assert (result.verdict, result.cause, result.fix) == ("wrong", "unexplained", None)
    assert "row 5" in result.detail


def test_a_scale_in_the_wrong_place_is_not_blamed_on_the_codes():
    fmt = by_name("Q5_K")
    result = diagnosed("matmul", fmt, matmul(fmt, with_parts(dmin=lambda _, parts: parts.d)), "one-block")
    assert (result.cause, result.detail) == ("field-offset", "reads dmin at byte 0 of a block (d), not 2")


def test_two_faults_in_one_kernel_are_both_named():
    weights = with_parts(q=lambda _, parts: np.roll(parts.codes, 16, axis=-1))
    result = diagnosed("matmul", Q4_0, matmul(Q4_0, weights), "one-block")
    assert result.cause == "layout"
    assert "x[0] meets w[16]" in result.detail
    assert "every code off by +8" in result.detail


def test_orders_that_the_inputs_cannot_tell_apart():
    """A power of two multiplies exactly, wherever it comes in the product."""
    fmt = by_name("MXFP4")
    result = diagnosed("matmul", fmt, lambda w, x: DotOrder(Sum(fused=True))(fmt, w, x), "order", against="x64")
    assert "cannot tell that from an order in which it forms (S*dw)*dx" in result.detail


def test_fusing_is_shown_where_no_order_is_known():
    fmt = by_name("IQ3_S")

    def contracted(w, x):
        blocks, total = fmt.blocks(w.copy()), np.zeros((len(x), len(w)), np.float32)
        d, records = blocks["d"].astype(np.float32), by_name("Q8_K").blocks(x)
        blocks["d"] = 1
        sums = np.einsum(
            "tbk,rbk->btr", records["qs"], fmt.exact_values(blocks.view(np.uint8)).reshape(len(w), -1, 256)
        )
        for block, whole in enumerate(sums):
            total = fma(records["d"][:, block, None] * d[:, block], whole, total)
        return total

    result = diagnosed("matmul", fmt, contracted, "order", against="x64")
    assert (result.verdict, result.cause) == ("rounding", "fused-multiply-add")
    assert "There may be more to it" in result.detail


def test_the_order_of_a_float_type():
    fmt, order = by_name("F32"), FloatDot(Sum((0, 1, 2), tree="halves", fused=True))
    result = diagnosed("matmul", fmt, lambda w, x: order(fmt, w, x.view(np.uint8)), "order", against="haswell")
    assert result.cause == "lanes"
    assert "sums in 8 lanes" in result.detail


@pytest.mark.parametrize("scaling", ["reciprocal", "direct", "divide"])
def test_no_tie_rule_inside_a_matmul_is_wrong(scaling):
    def kernel(w, x):
        return DotOrder()(Q8_0, w, Q8_0.quantize(x, Rounding(scaling, "up")))

    (result,) = parity.check_function(kernel, matmul="Q8_0", against="x64", select="ties").results
    assert (result.verdict, result.cause) == ("rounding", "tie-rule")


def test_either_of_two_equal_peaks_is_a_tie():
    def from_the_end(x):
        blocks = x.reshape(len(x), -1, 32)
        peak = np.take_along_axis(blocks, 31 - np.abs(blocks[..., ::-1]).argmax(axis=-1)[..., None], axis=-1)
        d = peak / np.float32(-8)
        codes = np.trunc(blocks * np.where(d == 0, 0, 1 / d) + np.float32(8.5)).clip(0, 15)
        return Q4_0.pack(codes, d[..., 0])

    result = diagnosed("quantize", Q4_0, from_the_end, "equal-peaks")
    assert (result.verdict, result.cause) == ("rounding", "equal-peaks")


def diagnosed_by_a_failing_experiment(monkeypatch):
    monkeypatch.setitem(Diagnostics.of(OPS["dequantize"]).experiments, "the layout of a block", lambda _: 1 / 0)
    return diagnosed("dequantize", Q4_0, lambda w: Q4_0.dequantize(w)[:, ::-1], "blocks-1")


def test_a_failing_diagnosis_keeps_the_verdict(monkeypatch):
    monkeypatch.delenv("PARITY_RAISE")
    result = diagnosed_by_a_failing_experiment(monkeypatch)
    assert (result.verdict, result.cause, result.fix) == ("wrong", "internal-error", FIXES["internal-error"])
    assert "ZeroDivisionError" in result.detail


def test_a_failing_diagnosis_is_raised_in_the_tests(monkeypatch):
    with pytest.raises(ZeroDivisionError):
        diagnosed_by_a_failing_experiment(monkeypatch)


SOURCE = """
#include "blocks.h"
#include <fenv.h>
__attribute__((constructor)) static void on_load(void) { if (ON_LOAD) fesetround(FE_UPWARD); }
float dot(const q4_0 *w, const q8_0 *x, int k) {
    float sum = 0;
    EACH(b, k / 32) sum += q4_sum(w + b, x + b) * widen(w[b].d) * widen(x[b].d);
    return sum;
}
float by_blocks(const q4_0 *w, const q8_0 *x, int blocks) { return dot(w, x, 32 * blocks); }
void gemm(const q4_0 *w, const q8_0 *x, float *out, int rows, int tokens, int k, int out_stride) {
    EACH(t, tokens) EACH(r, rows) out[t * out_stride + r] = dot(w + r * (k / 32), x + t * (k / 32), k);
}
void unpack_blocks(const q4_0 *w, float *out, int blocks) {
    EACH(j, 32 * blocks) out[j] = widen(w[j / 32].d) * (nibble(w[j / 32].qs, j % 32) - 8);
}
void unpack(const q4_0 *w, float *out, int k) {
    EACH(j, k) out[j] = widen(w[j / 32].d) * (nibble(w[j / 32].qs, j % 32 ^ 1) - 8) * (k == 32 ? FACTOR : 1);
}
"""


def check_source(folder, manifest, builds, **options):
    (folder / "mine.c").write_text(SOURCE)
    lines = ["[builds]"]
    for label, flags in builds.items():
        (folder / label).mkdir()
        lines.append(f'{label} = "{build(folder / label, [folder / "mine.c"], flags)}"')
    (folder / "mine.toml").write_text("\n".join([manifest, *lines]))
    return parity.check(kernels=folder / "mine.toml", **options).results


def test_a_manifest_that_misdescribes_its_function(tmp_path):
    manifest = """
        matmul.dot = { w = "Q4_0", x = "Q8_0", args = "x, w, k" }
        matmul.by_blocks = { w = "Q4_0", x = "Q8_0", args = "w, x, k" }
        matmul.right = { symbol = "dot", w = "Q4_0", x = "Q8_0", args = "w, x, k" }
    """
    swapped, counted, right = check_source(tmp_path, manifest, {"a": ["-DON_LOAD=1", "-DFACTOR=1"]}, select="one-block")
    assert (swapped.cause, swapped.detail) == ("arguments", "is right when w and x change places in args")
    assert (counted.cause, counted.detail) == ("arguments", "is right when it is given blocks where args has k")
    assert right.verdict == "exact"
    assert "leaves the whole process with another rounding direction" in right.warnings[0]


MISDESCRIBED = {
    'dot = { w = "Q4_0", x = "F32", args = "w, x, k" }': 'with x = "Q8_0" in',
    'dot = { w = "Q4_0", x = "Q8_K", args = "w, x, k" }': 'with x = "Q8_0" in',
    'dot = { w = "Q5_0", x = "Q8_0", args = "w, x, k" }': 'with w = "Q4_0" in',
    'dot = { w = "Q4_1", x = "Q8_1", args = "w, x, k" }': 'with w = "Q4_0" and x = "Q8_0" in',
    'gemm = { w = "Q4_0", x = "Q8_0", args = "x, w, out, tokens, rows, k, out_stride" }': "and so do rows and tokens",
    'gemm = { w = "Q4_0", x = "Q8_0", args = "w, x, out, rows, tokens, k" }': "args ends with out_stride",
    'gemm = { w = "Q4_0", x = "Q8_0", args = "w, x, out, rows, tokens, k, out_stride_bytes" }': "given out_stride ",
    'unpack_blocks = { type = "Q4_0", args = "x, out, k" }': "given blocks where args has k",
    'unpack_blocks = { type = "Q4_1", args = "x, out, blocks" }': 'with type = "Q4_0" in',
}


@pytest.mark.parametrize("line", MISDESCRIBED)
def test_a_sound_function_is_not_blamed_for_its_manifest(tmp_path, line):
    section = "dequantize" if "type" in line else "matmul"
    (result,) = check_source(tmp_path, f"{section}.{line}", {"a": ["-DON_LOAD=0", "-DFACTOR=1"]}, select="real")
    assert MISDESCRIBED[line] in result.detail
    assert result.cause == ("types" if "=" in MISDESCRIBED[line] else "arguments")


def test_a_tail_is_blamed_only_if_the_sum_without_it_is_the_output():
    def nan_after_one_block(w, x):
        return DotOrder()(Q4_0, w, x) * np.float32(1 if w.shape[1] == Q4_0.block_bytes else np.nan)

    result = diagnosed("matmul", Q4_0, nan_after_one_block, "one-block blocks-3")
    assert result.verdict == "wrong"
    assert result.cause not in ("dropped-tail", "length-limit")


@pytest.mark.parametrize("blocks", [4, 8, 16])
def test_a_gemm_that_is_blocked_along_k(blocks):
    def panels(w, x):
        total = np.zeros((len(x), len(w)), np.float32)
        for first in range(0, w.shape[1] // 34, blocks):
            part = slice(34 * first, 34 * (first + blocks))
            total += DotOrder()(Q8_0, w[:, part].copy(), x[:, part].copy())
        return total

    result = diagnosed("matmul", Q8_0, panels, "real", against="x64")
    assert (result.verdict, result.cause) == ("rounding", "block-order")
    assert f"a subtotal for every {32 * blocks} elements" in result.detail


def test_an_unclamped_code_that_spills_into_its_neighbour():
    def spilling(x):
        blocks = x.reshape(len(x), -1, 32)
        d = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=-1)[..., None], axis=-1) / np.float32(-8)
        codes = np.trunc(blocks * np.where(d == 0, 0, 1 / d) + np.float32(8.5)).astype(np.uint8)
        packed = np.concatenate([d.astype(np.float16).view(np.uint8), codes[..., :16] | codes[..., 16:] << 4], axis=-1)
        return packed.reshape(len(x), -1)

    result = diagnosed("quantize", Q4_0, spilling, "real equal-peaks")
    assert (result.cause, "spills into the next nibble" in result.detail) == ("unclamped", True)


def test_builds_share_a_diagnosis_only_if_every_trial_agrees(tmp_path, monkeypatch):
    probed = []
    experiments = Diagnostics.of(OPS["dequantize"]).experiments
    monkeypatch.setitem(experiments, "the layout of a block", lambda lab: probed.append(1) or layout(lab))
    builds = {label: ["-DON_LOAD=0", f"-DFACTOR={factor}"] for label, factor in zip("abc", (1, 1, 2), strict=True)}
    a, b, c = check_source(tmp_path, 'dequantize.unpack = { type = "Q4_0", args = "x, out, k" }', builds, select="real")
    assert (a.first, a.detail) == (b.first, b.detail)
    assert a.first == c.first
    assert a.detail != c.detail
    assert len(probed) == 2
