"""Faults that need rare values or very long buffers, and faults whose cause must be read back from the outputs."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from parity.generated.sizes import EFFORTS
from parity.ops.rope.plain import RopeCases
from tests.ops.switched_faults import checker

ATTENTION = "x, k_cache, v_cache, sinks, out, tokens, heads, kv_heads, keys, k, scale, window"
# By function: its section, its args after the fault, and its other keys.
LINES = {
    "experts": ("mul_mat_id", "w, x, ids, out, experts, used, tokens, rows, k", ', w = "F32", x = "F32"'),
    "attention": ("flash_attn", ATTENTION, ', type = "F32", causal = true'),
    "yarn": ("rope", "x, k, position, dims, mode, freq_base, freq_scale, ext_factor", ""),
    "late_section": ("mrope", "x, positions, sections_thw, tokens, heads, k", ""),
    "guessed_positions": ("rope_qk", "x, y, positions, cis_table, tokens, heads, k", ""),
    "delta": ("gated_delta_net", "query, key, x, gate, beta, state, ids, out, tokens, heads, k", ""),
    "lookup": ("get_rows", "x, indices, out, rows, k", ', type = "F32"'),
    "negate": ("neg", "x, out, rows, k", ""),
    "masked_soft_max": ("soft_max", "x, mask, k", ""),
}
# The function and its fault's number, the cause, and what the detail and the shrunk input must name.
RARE = {
    "skewed routing": ("experts", 1, "length-limit", "as many slots of an expert as there are tokens"),
    "expert offset": ("experts", 2, "offset-overflow", "2^31 bytes into w"),
    "tokens in 16 bits": ("experts", 3, "size-dependent", "right up to 65,535 tokens"),
    "finite mask": ("attention", 1, "finite-mask", "hidden keys a finite score"),
    "keys past 8,192": ("attention", 3, "size-dependent", "right up to 8,192 keys, wrong from 8,193"),
    "key offset": ("attention", 6, "offset-overflow", "2^31 bytes into k_cache"),
    "state offset": ("delta", 3, "offset-overflow", "2^31 bytes into state"),
    "table offset": ("lookup", 1, "offset-overflow", "2^31 bytes into x"),
    "row offset": ("negate", 1, "offset-overflow", "2^31 bytes into x"),
    "finite mask in a softmax": ("masked_soft_max", 1, "feature-dependent", "far below 0"),
}
READ_BACK = {
    "another token's row": ("experts", 4, "wrong-route", "wrong row of x"),
    "window in whole tiles": ("attention", 4, "wrong-keys", "also uses key", "window = "),
    "rounded groups": ("attention", 7, "operand", "kv head"),
    "a key twice": ("attention", 8, "wrong-weights", "key 32 by 2"),
    "range of the whole head": ("yarn", 1, "wrong-rotation", "frequency", "K > dims", "dims = "),
    "gain in one mode": ("yarn", 2, "wrong-formula", "leaves out YaRN's magnitude", "mode = neox"),
    "partner of the whole head": ("yarn", 3, "wrong-rotation", "pairs the wrong elements", "K > dims"),
    "late section": ("late_section", None, "wrong-rotation", "pair 4 takes the first", "should take the second"),
    "ignored state": ("delta", 1, "operand", "ignores state"),
    "no decay at a border": ("delta", 2, "size-dependent", "goes wrong at token 16"),
}


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    report_of = checker(Path(__file__).with_name("rare_faults.c"), LINES, tmp_path_factory.mktemp("rare"))

    def result_of(function, fault, limits=""):
        (result,) = report_of(function, fault, limits).results
        return result

    return result_of


@pytest.fixture
def with_extremes(monkeypatch):
    """The default effort's extreme cases, without its hundreds of usual ones."""
    assert EFFORTS["standard"].extremes
    monkeypatch.setitem(EFFORTS, "quick", replace(EFFORTS["quick"], extremes=True, sample=40))


def assert_named(result, cause, *words):
    assert result.verdict in ("wrong", "crashed")
    assert result.cause == cause, result.detail
    assert [word for word in words if word not in f"{result.detail} {result.smallest}"] == []
    assert not re.search(r"\b(args|manifest|ith)\b", result.fix or ""), "these kernels are called rightly"


@pytest.mark.usefixtures("with_extremes")
@pytest.mark.parametrize("name", RARE)
def test_a_rare_fault_is_convicted_with_its_cause(check, name):
    function, fault, *expected = RARE[name]
    assert_named(check(function, fault), *expected)


@pytest.mark.usefixtures("with_extremes")
@pytest.mark.parametrize("function", dict.fromkeys(function for function, *_ in RARE.values()))
def test_its_sound_twin_is_not(check, function):
    result = check(function, 0)
    assert result.verdict in ("exact", "rounding"), result.detail


@pytest.mark.parametrize("name", READ_BACK)
def test_a_cause_is_read_back(check, name):
    function, fault, *expected = READ_BACK[name]
    assert_named(check(function, fault), *expected)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [(2, ["half-precision", "scores"]), (5, ["wrong-weights", "wrong total", "right without sinks"])],
)
def test_a_small_fault_in_attention_is_read_back(check, fault, expected):
    assert_named(check("attention", fault, ", limits = { tokens = 2, heads = 2, keys = 70, k = 32 }"), *expected)


def test_a_fault_in_a_case_of_few_lines_gets_a_cause(check, monkeypatch):
    def sweeps(self, noise):
        case = self.random(noise, {"tokens": 4, "heads": 1, "kv_heads": 1, "k": 8})
        yield case.having(positions=np.array([100, 37, 512, 103], np.int32))

    monkeypatch.setattr(RopeCases, "sweeps", sweeps)
    assert_named(check("guessed_positions", None), "wrong-rotation", "as if its position were 102, not 512")
