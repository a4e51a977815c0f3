"""The softmax of attention's scores: sinks, ALiBi, and a causal flag in place of a mask."""

from pathlib import Path

import numpy as np
import pytest

import parity
from parity.inputs.noise import Noise
from parity.ops.base import CaseMaker
from parity.ops.soft_max import ScoresSoftMax
from parity.ops.soft_max.masks import whole_mask, with_mask, without_mask
from parity.subjects.manifest import parse_manifest
from tests.ops.rope_and_cache import assert_as_planted, checked, needs_the_dumps_libm, replayed

SECTION = "soft_max_ext"


def causal(fault):
    args = f"{fault}.0, x, sinks, heads, tokens, k, n_past, window, scale, max_bias"
    return SECTION, f'symbol = "causal", args = "{args}", causal = true, takes_null = true'


PLANTED = {
    "causal": (*causal(0), "rounding"),
    "no_sinks": (*causal(1), "wrong", "operand", "ignores sinks"),
    "sink_not_shifted": (*causal(2), "wrong", "wrong-formula", "adds exp(sink)"),
    "sink_scaled": (*causal(3), "wrong", "operand", "sinks by scale"),
    "plain_slopes": (*causal(4), "wrong", "operand", "only for a power of two"),
    "slopes_from_0": (*causal(5), "wrong", "operand", "counts the heads from 0"),
    "leak": (*causal(6), "wrong", "setting", "one key after its own"),
    "no_past": (*causal(7), "wrong", "setting", "n_past = 0"),
    "long_window": (*causal(8), "wrong", "setting", "one key too long"),
    "keeps_hidden": (*causal(9), "wrong", "not-written", "hidden keys as they were"),
    "no_max": (*causal(10), "wrong", "not-stabilized"),
    "linear_exp": (*causal(11), "approximate", "coarse-exp"),
    "square": (SECTION, 'args = "x, heads, k", causal = true', "rounding", "other-formula", "libm's expf"),
    "queries_last": (SECTION, 'args = "x, tokens, k", causal = true', "rounding", "other-formula"),
    "one_row": (SECTION, 'args = "x, mask, slopes, sinks, k, scale", fixed = { tokens = 1 }', "rounding"),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return checked(tmp_path_factory.mktemp("soft_max"), "soft_max.c", PLANTED)


@needs_the_dumps_libm
@pytest.mark.parametrize("name", PLANTED)
def test_planted_kernels(results, name):
    assert_as_planted(results[name], *PLANTED[name][2:])


@needs_the_dumps_libm
def test_a_python_function_may_be_causal():
    def causal_soft_max(x, n_past, scale):
        seen = np.arange(x.shape[2]) <= n_past + np.arange(x.shape[1])[:, None]
        scores = np.where(seen, x * np.float32(scale), -np.inf)
        powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return powers / powers.sum(axis=-1, keepdims=True)

    (result,) = parity.check_function(causal_soft_max, op=SECTION, settings={"causal": True}).results
    assert_as_planted(result, "rounding")


def test_only_a_causal_mask_becomes_a_flag():
    for case in CaseMaker.of(ScoresSoftMax()).cases(Noise("")):
        if "mask" in case:
            assert without_mask(case) is None, case.name
        elif case.settings["causal"]:
            again = without_mask(with_mask(case, mask := whole_mask(case)))
            assert "mask" not in again
            assert whole_mask(again).tobytes() == mask.tobytes(), case.name


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"args": "x, heads, k"}, "must have 'tokens'"),
        ({"args": "x, tokens, k, n_past"}, "needs 'causal'"),
        ({"args": "x, mask, tokens, k, max_bias"}, "must have 'heads'"),
        ({"args": "x, tokens, k", "causal": 2}, "true or false"),
    ],
)
def test_a_bad_manifest_line(keys, message):
    with pytest.raises(parity.ParityError, match=message):
        parse_manifest({SECTION: {"mine": keys}}, Path("mine.toml"))


@needs_the_dumps_libm
def test_a_causal_kernel_serves_a_replay_whose_masks_are_causal(tmp_path):
    lines = {name: PLANTED[name] for name in ("causal", "leak")}
    assert replayed(tmp_path, "soft_max.c", lines) == {"causal": "rounding", "leak": "wrong"}
