"""Ways in which other checkers pass without checking. tests/test_check_can_fail.py has the rest."""

from dataclasses import replace

import numpy as np
import pytest

import parity
from parity.formats import Q8_0, by_name
from parity.inputs.noise import Noise
from parity.judge.case_judge import CaseJudge
from parity.judge.tally import Tally
from parity.ops import OPS, all_ops
from parity.ops.base import CaseMaker, Reference
from parity.ops.matmul.orders.order import DotOrder
from parity.reference.dump import EMBEDDED_DUMP, read_dump, write_dump
from parity.reference.oracle import Expected, Recorded, embedded_dump
from parity.subjects.callable import PythonSubject
from tests.cli import run_parity
from tests.planted.table import build

Q4_0, Q5_0 = by_name("Q4_0"), by_name("Q5_0")


def check_q8_0_dot(change):
    report = parity.check_function(lambda w, x: change(DotOrder()(Q8_0, w, x)), matmul="Q8_0", x="Q8_0", select="block")
    return report.results[0].verdict, report.exit_status


def test_the_unchanged_kernel_is_green():
    assert check_q8_0_dot(lambda out: out) == ("exact", 0)


def test_a_missing_llama_is_not_replaced_by_the_dump(tmp_path):
    with pytest.raises(parity.ParityError, match=tmp_path.name):
        parity.check_function(Q4_0.dequantize, dequantize="Q4_0", llama=tmp_path)


def test_a_case_without_a_reference_is_no_pass(tmp_path):
    dump = read_dump(EMBEDDED_DUMP)
    dump.outputs = {
        key: it for key, it in dump.outputs.items() if key.startswith("dequantize Q4_0") and "long" not in key
    }
    dump.fingerprints = {name: replace(it, commit="another") for name, it in dump.fingerprints.items()}
    write_dump(dump, tmp_path / "dump.gguf")
    report = parity.check_function(
        Q4_0.dequantize, dequantize="Q4_0", dumps=tmp_path / "dump.gguf", select="long or real"
    )
    assert [(it.verdict, it.cause, it.differing) for it in report.results] == [("unchecked", "no-reference", 0)]
    assert report.exit_status == 2


@pytest.mark.parametrize("cut", [np.s_[:, :-1], np.s_[:1], np.s_[:0]])
def test_a_shorter_output_is_not_trimmed_or_broadcast(cut):
    assert check_q8_0_dot(lambda out: out[cut]) == ("wrong", 1)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_error_that_is_not_a_number_is_too_large(value):
    def one_value_lost(out):
        out[0, 0] = value
        return out

    assert check_q8_0_dot(one_value_lost) == ("wrong", 1)


def test_minus_zero_is_not_zero():
    report = parity.check_function(lambda w: Q4_0.dequantize(w) + np.float32(0), dequantize="Q4_0", select="blocks")
    assert [(it.verdict, it.cause) for it in report.results] == [("rounding", "signed-zero")]
    assert report.exit_status == 1


def test_no_recorded_output_is_all_zeros():
    for op in (op for op in all_ops() if op.name in ("matmul", "dequantize", "quantize")):
        recorded = {key: it for key, it in embedded_dump().outputs.items() if key.startswith(f"{op}/")}
        assert recorded, op
        zeros = [key for key, it in recorded.items() for stored in set(it.values()) if not any(stored.content)]
        assert zeros == []


class Agreeable(Recorded):
    """A reference that gives whatever the kernel gives."""

    def __init__(self, subject):
        super().__init__(replace(embedded_dump()))
        self.subject = subject

    def expect(self, reference, case, answers):
        return Expected("live", lambda: self.subject.run(case).output)


def unsigned_q5_0(w, x):
    parts = Q5_0.unpack(w)
    return (Q8_0.exact_values(x) @ replace(parts, q=parts.q.view(np.uint8)).combine(np.float64).T).astype(np.float32)


@pytest.mark.parametrize(
    ("op", "function"),
    [
        (OPS["matmul"](Q5_0), unsigned_q5_0),  # the same source, miscompiled alike
        (OPS["matmul"](Q5_0), lambda w, x: np.zeros((len(x), len(w)), np.float32)),  # ggml_cpu_init was not called
        (OPS["dequantize"](Q4_0), lambda w: 0 * Q4_0.dequantize(w)),
        (OPS["quantize"](Q8_0), lambda x: Q8_0.quantize(x / 2)),
    ],
)
def test_equal_bits_do_not_excuse_wrong_values(op, function):
    subject = PythonSubject(function, op, op.activations if op.name == "matmul" else None)
    tally, case = Tally(subject, [], [Reference("x64")], strict=False), next(CaseMaker.of(op).cases(Noise(str(op))))
    tally.add(CaseJudge(case, Agreeable(subject)), subject.run(case))
    assert (tally.result().verdict, tally.result().differing) == ("wrong", 0)


def test_a_miscompiled_reference_is_pointed_out():
    report = parity.check_function(
        lambda w, x: DotOrder()(Q5_0, w, x), matmul="Q5_0", x="Q8_0", against="zen4/generic", select="one-block"
    )
    assert report.results[0].verdict == "rounding"
    assert "zen4/generic is itself outside the bound" in report.results[0].warnings[0]


def test_a_kernel_with_llamas_name_is_not_compared_with_itself(tmp_path, conda_llama):
    (tmp_path / "mine.c").write_text(
        '#include "blocks.h"\n'
        "void quantize_row_q8_0(const float *x, q8_0 *y, int k) {\n"
        "    EACH(b, k / 32) y[b] = q8_block(x + 32 * b, 127, truncf); }\n"
        "float ggml_vec_dot_q8_0_q8_0(const q8_0 *w, const q8_0 *x, int k) { return q8_dot(w, x, k); }\n"
    )
    (tmp_path / "mine.toml").write_text(
        'quantize.quantize_row_q8_0 = { type = "Q8_0", args = "x, out, k" }\n'
        'matmul.ggml_vec_dot_q8_0_q8_0 = { w = "Q8_0", x = "Q8_0", args = "w, x, k" }\n'
    )
    library = build(tmp_path, [tmp_path / "mine.c"])
    run = run_parity(
        "check", "--kernels", tmp_path / "mine.toml", "--lib", library, "--llama", conda_llama, "-k", "real"
    )
    quantizer, dot = run.by_kernel["quantize_row_q8_0"], run.by_kernel["ggml_vec_dot_q8_0_q8_0"]
    assert (run.status, quantizer["verdict"], quantizer["source"]) == (1, "wrong", "live")
    assert quantizer["differing"] > 0
    # Without ggml_cpu_init, llama.cpp's table of halves is empty and every dot product is 0.
    assert (dot["source"], dot["max_ulp"] is None or dot["max_ulp"] < 1 << 20) == ("live", True)
