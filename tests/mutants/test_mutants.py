import pytest

from tests.mutants import checker, compiler, witnesses
from tests.mutants.catch_rate import SAMPLE
from tests.mutants.mutator import kernel_names, mutate, shuffled_mutants, source_of
from tests.mutants.outcomes import Outcome, tally

ROUNDING_KERNELS = {"soft_max", "swiglu"}  # libm's exp, where llama.cpp has a polynomial


def changes(source):
    return [(mutant.old, mutant.new) for mutant in mutate("kernel", source)]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("float *y = p->x * -z;", [("*", "+")]),
        ("sum += q8_0;", [("+=", "="), ("+=", "-=")]),
        ("x[0] = 0.5f;", [("0", "1"), ("0", "(-1)"), ("0.5f", "1.0f")]),
        ("if (a < b) f();", [("<", "<=")]),
        ("for (i = a; i < n; i++) f();", [("<", "<="), ("<", "+ 1 <")]),
        ("f(MIN(a, QK));", [("MIN", "MAX"), ("QK", "(QK + 1)"), ("QK", "(QK - 1)")]),
        ("enum { TILE = 4 };\nfloat acc[TILE][2];", [("4", "5"), ("4", "3")]),
        ("#if A > 1\n/* a + 1\n b - 2 */", []),
    ],
)
def test_mutations(source, expected):
    assert changes(source) == expected


def test_keys_tell_equal_lines_apart_and_outlast_other_edits():
    source = "a = b + c;\na = b + c;\n"
    before, after = list(mutate("kernel", source)), list(mutate("kernel", "f();\n  " + source))
    assert len({it.key for it in before}) == 2
    assert [(it.key, it.line + 1) for it in before] == [(it.key, it.line) for it in after]
    assert before[1].source == "a = b + c;\na = b - c;\n"


def test_the_sample_covers_every_kernel_and_has_its_findings_and_reasons():
    sample = shuffled_mutants()[:SAMPLE]
    assert len({it.source for it in sample}) == SAMPLE
    assert {it.kernel for it in sample} == set(kernel_names())
    found = witnesses.recorded(sample)
    assert set(found) == {it.key for it in sample}, "run python -m tests.mutants.catch_rate"
    assert set(witnesses.reasons()) == {key for key, finding in found.items() if finding.changes == "nothing"}


def test_only_a_conviction_with_a_witness_counts_as_caught():
    cases = {
        ("values", "wrong", None): "convicted",
        ("crash", "exact", None): "missed",
        ("values", "rounding", None): "missed",
        ("rounding", "rounding", None): "rounding",
        ("none", "crashed", "a reason"): "disputed",
        ("none", "exact", "a reason"): "equivalent",
        ("none", "exact", None): "unlisted",
    }
    outcomes = [
        Outcome(None, witnesses.Finding(effect, ""), checker.Verdict(verdict, None, ""), "exact", reason)
        for effect, verdict, reason in cases
    ]
    assert [it.status for it in outcomes] == list(cases.values())
    assert list(tally(outcomes).values()) == [7, 3, 1, 3, 1, 2]


def test_the_fuzzer_finds_a_fault_that_needs_a_second_chunk():
    source = source_of("swiglu").replace("y + at", "y")
    assert witnesses.fuzz("swiglu", compiler.library(source)).effect == "values"


@pytest.mark.parametrize("kernel", kernel_names())
def test_unmutated_kernels_pass(kernel):
    expected = "rounding" if kernel in ROUNDING_KERNELS else "exact"
    assert checker.check_originals([kernel])[kernel].verdict == expected
