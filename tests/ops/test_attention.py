import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import parity
from parity.formats import F16, F32
from parity.generated.extremes import PAST_16_BITS
from parity.generated.plan import Signature, plan
from parity.generated.sizes import EFFORTS
from parity.inputs.noise import Noise
from parity.ops.base import CaseMaker, CSignature
from parity.ops.flash_attn import FlashAttn
from parity.ops.flash_attn.scores import whole_mask

SIZES = "tokens, heads, kv_heads, keys, k, v_size"
ARGS = f"x, k_cache, v_cache, sinks, out, {SIZES}, scale, causal, window, max_bias, softcap"
FAULTS = {
    "kv_by_remainder": ("operand", "h % kv_heads"),
    "leak": ("setting", "the key after its own"),
    "top_left": ("setting", "see keys 0 to i"),
    "long_window": ("setting", "one key too long"),
    "sums_not_rescaled": (
        "wrong-formula",
        "does not rescale its weighted sums when the largest score rises, from one tile of 16",
    ),
    "dropped_tail": ("dropped-tail", "step of 4"),
    "no_max": ("not-stabilized", "overflows"),
    "nan_after_hidden": ("not-stabilized", "first keys are all hidden"),
    "cap_after_mask": ("wrong-formula", "after adding the mask"),
    "no_sinks": ("operand", "ignores sinks"),
    "plain_slopes": ("wrong-formula", "a power of two"),
    "scale_off": ("setting", "as if scale were 0.17"),
    "keys_up_to_4096": ("size-dependent", "right up to 4,096 keys, wrong from 4,097"),
}
NEED_GENERATED_CASES = ("cap_after_mask", "keys_up_to_4096", "online")
NEEDED_SETTINGS = {"long_window": "window", "cap_after_mask": "softcap", "plain_slopes": "max_bias"}


@pytest.fixture(scope="module")
def verdict_on(tmp_path_factory):
    folder = tmp_path_factory.mktemp("attention")
    source = Path(__file__).with_name("attention.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", folder / "lib.so", "-lm"], check=True)

    def check(name, args=ARGS):
        (folder / "kernels.toml").write_text(f'[flash_attn]\n{name} = {{ type = "F32", args = "{args}" }}')
        effort = "standard" if name in NEED_GENERATED_CASES else "quick"
        (result,) = parity.check(kernels=folder / "kernels.toml", lib=folder / "lib.so", effort=effort).results
        return result

    return check


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_convicted_with_its_cause(verdict_on, name):
    result, (cause, words) = verdict_on(name), FAULTS[name]
    assert (result.verdict, result.cause) == ("wrong", cause)
    assert words in result.detail
    if name in NEEDED_SETTINGS:
        assert f"{NEEDED_SETTINGS[name]} = " in result.smallest


def test_sound_kernels_are_not(verdict_on):
    online = verdict_on("online")
    assert (online.verdict, online.largest["keys"]) == ("rounding", PAST_16_BITS)
    assert verdict_on("one_query", "out, x, k_cache, v_cache, keys, k").verdict == "rounding"
    halves = verdict_on("half_sums")
    assert (halves.verdict, halves.cause) == ("approximate", "narrow-operands")


def test_a_line_that_would_get_only_one_key_is_refused(verdict_on):
    with pytest.raises(parity.ParityError, match="only copies its value"):
        verdict_on("one_query", "out, x, k_cache, v_cache, 1, k")


def test_a_kernel_for_one_query_and_head_gets_no_more():
    ties = ("tokens", 1), ("heads", 1), ("kv_heads", "heads"), ("v_size", "k")
    draws = plan(FlashAttn(F16), Signature(8, frozenset({"keys", "k"}), (), (), True, ties), EFFORTS["standard"], 0)
    assert {(it.sizes["tokens"], it.sizes["kv_heads"], it.sizes["v_size"] - it.sizes["k"]) for it in draws} == {
        (1, 1, 0)
    }
    assert max(it.sizes["keys"] for it in draws) == 32_768


@pytest.mark.parametrize(("tokens", "window"), [(1, 0), (5, 0), (5, 3), (1, 4)])
def test_a_padded_causal_mask_is_recast_as_a_flag(tokens, window):
    op, sizes = FlashAttn(F32), {"tokens": tokens, "heads": 2, "kv_heads": 1, "keys": 16, "v_size": 8, "k": 8}
    case = CaseMaker.of(op).random(Noise("recast"), sizes)
    mask = whole_mask(replace(case.take(keys=slice(9)), given={"causal": 1, "window": window}))
    traced = case.having(mask=np.pad(mask, ((0, 0), (0, 7)), constant_values=-np.inf))
    c_signature = CSignature.of(op)
    flagged = c_signature.recast(traced, {"causal", "window"})
    assert "mask" not in flagged
    assert np.allclose(*(op.arithmetic(it).bounds[0].exact for it in (traced, flagged)), rtol=1e-12)
    holed = traced.having(mask=np.where(np.arange(16) == 7, np.float32(-np.inf), traced["mask"]))
    assert c_signature.recast(holed, {"causal", "window"}) is holed
