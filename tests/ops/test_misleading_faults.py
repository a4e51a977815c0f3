"""Faults that look like other faults. A cause must say only what an experiment showed."""

import re
from pathlib import Path

import pytest

from parity.report.wording import headline
from tests.ops.switched_faults import checker

ATTENTION = "x, k_cache, v_cache, mask, out, tokens, heads, keys, k, scale, max_bias, softcap"
DELTA = "query, key, x, gate, beta, state, out, tokens, k"
# By function: its section, its args after the fault, and its other keys.
LINES = {
    "attention": ("flash_attn", ATTENTION, ', type = "F32"'),
    "fading_conv": ("ssm_conv", "x, state, weight, out, tokens, channels, k", ""),
    "mean_decay": ("gated_delta_net", DELTA, ', decay = "element"'),
    "rope": ("rope", "x, k, position, freq_scale", ""),
    "experts": ("mul_mat_id", "w, x, ids, out, used, tokens, rows, k", ', w = "F32", x = "F32"'),
    "last_is_off": ("silu", "x, out, k", ""),
}
# The function and its fault's number, the cause, what the detail or the fix must say, and what neither may say.
FAULTS = {
    "values, not scores": ("attention", 1, "operand", "other values of v_cache", "scores|weight"),
    "the mask, not the keys": ("attention", 2, "wrong-keys", "hides keys 0, 23", "leaves out"),
    "rows of v_cache, not keys": ("attention", 3, "wrong-keys", "none of their values from v_cache", "leaves out"),
    "tanh, not the softmax": ("attention", 5, "not-stabilized", "softcap = 0", "largest"),
    "a setting in the mask": ("attention", 6, "wrong-weights", "its mask is made for causal = 0", "with causal"),
    "rows of k_cache, not a scale": ("attention", 7, "wrong-weights", "Among keys 0-22", "scales|times"),
    "a capped bias, not hidden keys": ("attention", 8, "wrong-formula", "mask's finite values", "hidden"),
    "the new state, not padding": ("fading_conv", 1, "wrong-state", "1.5 times", "zeros"),
    "a state that stays, not a misread one": ("fading_conv", 2, "wrong-state", "as it was given", "reads"),
    "an axis of the gate": ("mean_decay", None, "wrong-state", "gate is constant along decays", "key is constant"),
    "a factor in some cases": ("rope", 1, "setting", "right with freq_scale = 1", "^acts as if"),
    "a position, not a frequency": ("rope", 2, "wrong-rotation", "wrong angles", "wrong frequency"),
    "one token, not repeated experts": ("experts", 1, "unexplained", "1 token", "room|two slots|used >"),
    "a count of experts, not a stride": ("experts", 2, "value-dependent", "up to 4 experts", "bytes of a row"),
}


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    return checker(Path(__file__).with_name("misleading_faults.c"), LINES, tmp_path_factory.mktemp("misleading"))


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_not_taken_for_one_like_it(check, name):
    function, fault, cause, true, false = FAULTS[name]
    (result,) = check(function, fault).results
    said = f"{result.detail} {result.fix}"
    assert (result.verdict, result.cause) == ("wrong", cause), said
    assert true in said
    assert not re.search(false, said)


def test_a_mask_that_only_makes_a_fault_larger_is_not_named(check):
    """Among 1,000 keys, a lost one shows only where a mask or the query favours it."""
    (result,) = check("attention", 4, ", limits = { tokens = 1, heads = 1, keys = 1100, k = 8 }").results
    assert "right up to 1,000 keys, wrong from 1,001" in result.detail
    assert "mask" not in result.detail
    assert not result.detail.startswith("leaves out")  # of fewer keys it leaves out none, though the bound allows that


def test_a_boundary_names_the_case_in_which_it_was_found(check):
    """With K taps, the fault shows below K - 1 tokens, so the boundary differs between cases."""
    (result,) = check("fading_conv", 1).results
    taps, right = re.search(r"Varied from a case with .*K = (\d+).* right at (\d+)", result.detail).groups()
    assert int(right) == int(taps) - 1


def test_values_that_differ_by_rounding_are_not_counted_as_wrong(check):
    report = check("last_is_off", None)
    (result,) = report.results
    assert 0 < result.first.wrong_values < result.differing / 4
    assert headline(result, report).startswith(f"{result.first.wrong_values:,} of {result.values:,} ")


def test_an_unwritten_output_is_not_fitted_and_fits_no_build(check):
    report = check("experts", 3, ", limits = { tokens = 20, rows = 9, k = 1 }")
    (result,) = report.results
    assert result.cause != "row-factor"
    assert "not written" in result.detail
    assert result.matches
    assert report.fitting_builds(result.build) == []


def test_a_lost_key_is_read_back_and_not_guessed_from_one_output(check):
    """With 33 keys, the only key that is lost happens to be the last query's own."""
    (result,) = check("attention", 9, ", limits = { tokens = 2, heads = 1, keys = 40, k = 8 }").results
    assert "leaves out key 32" in result.detail
    assert "own key" not in result.detail
