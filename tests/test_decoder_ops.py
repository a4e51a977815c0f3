"""`parity check` on the ops of a decoder: users' calling styles, the verdicts, and the host's libm."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import parity
from parity.native.libm import probe_libm
from parity.ops import all_ops
from parity.ops.base import InLlama
from parity.ops.matmul.orders.builds import is_miscompiled
from parity.ops.suite import Suite
from parity.reference.dump import EMBEDDED_DUMP, read_dump, write_dump
from parity.reference.oracle import embedded_dump
from parity.subjects.manifest import parse_manifest
from tests.libm import host_has_libm
from tests.users_decoder import users_manifest

F = np.float32
needs_the_dumps_libm = pytest.mark.skipif(
    not host_has_libm(embedded_dump().fingerprints["x64"].libm), reason="this host's libm differs from the dump's"
)


def has_a_known_fault(build, case):
    """The two that docs/limits.md lists first."""
    floats = {"sve-128": 4, "sve-256": 8}.get(build, 1)
    overruns = case.op.name == "ssm_scan" and case.settings["decay"] and case.k % floats
    return overruns or (case.op.name == "flash_attn" and is_miscompiled(build, case.op.format, case.k))


@pytest.mark.parametrize(
    "op", [op for op in all_ops() if InLlama.of(op).family in ("Decoder ops", "Attention")], ids=str
)
def test_every_llama_build_is_within_the_rounding_bound(op):
    for case in Suite().cases(op):
        outputs = {by: it for by, it in embedded_dump().outputs_for(case).items() if it.is_whole}
        with np.errstate(all="ignore"):
            verdicts = {it: op.arithmetic(case).judge(it.values(case)).verdict for it in set(outputs.values())}
        for (build, _), stored in outputs.items():
            assert verdicts[stored] == ("wrong" if has_a_known_fault(build, case) else "rounding"), (build, case.name)


@needs_the_dumps_libm
def test_kernels_as_small_engines_write_them(tmp_path):
    manifest = """
        add.accumulate = { args = "x, y, k" }
        add.subtract = { args = "x, y, k" }
        add.add_one_too_many = { args = "x, y, k" }
        rms_norm.norm = { args = "out, x, weight, k", eps = 1e-6 }
        rms_norm.misdescribed = { symbol = "norm", args = "out, x, weight, k" }
        soft_max.softmax = { args = "x, k" }
        swiglu.gate = { args = "x, y, k" }
        rope.rotate = { args = "x, k, position, freq_base:f64" }
        rope.as_neox = { symbol = "rotate", args = "x, k, position, freq_base:f64", mode = "neox" }
        set_rows.store = { type = "F32", args = "out, index, x, k" }
    """
    results = {it.kernel: it for it in parity.check(kernels=users_manifest(tmp_path, manifest)).results}
    assert {name: result.verdict for name, result in results.items()} == {
        **dict.fromkeys(("accumulate", "norm", "store"), "exact"),
        **dict.fromkeys(("softmax", "gate", "rotate"), "rounding"),
        **dict.fromkeys(("subtract", "misdescribed", "as_neox"), "wrong"),
        "add_one_too_many": "crashed",
    }
    assert 1 <= results["softmax"].max_ulp < 100


def linear_exp(x):
    """Schraudolph's: the mantissa is a straight line between powers of two."""
    return np.clip(x.astype(float) * 12102203 + 1064986823, 0, 0x7F800000).astype(np.int32).view(F)


def soft_max(x, scale, mask=0, exp=np.exp, shift=1, count=None):
    scores = x * F(scale) + mask
    powers = exp(scores - shift * scores.max(axis=1, keepdims=True))
    return powers / powers[:, :count].sum(axis=1, keepdims=True)


def rms_norm(x, eps, weight=1, less=0, kind=F):
    scale = 1 / np.sqrt((x * x).sum(axis=1, keepdims=True) / F(x.shape[1] - less) + F(eps))
    mantissa, exponent = np.frexp(scale)
    return x * np.ldexp(mantissa.astype(kind).astype(F), exponent) * weight


def rope(x, positions, dims, mode, freq_base, freq_scale, attn_factor, factors=1, kind=np.complex128):
    angles = positions[:, None, None] * freq_scale / freq_base ** (np.arange(0, dims, 2) / dims) / factors
    turn = (
        np.exp(1j * angles) if kind is np.complex128 else np.cos(angles).astype(kind) + 1j * np.sin(angles).astype(kind)
    )
    a, b = (
        (np.s_[..., : dims // 2], np.s_[..., dims // 2 : dims])
        if mode
        else (np.s_[..., 0:dims:2], np.s_[..., 1:dims:2])
    )
    turned, out = (x[a] + 1j * x[b]) * turn * attn_factor, x.copy()
    out[a], out[b] = turned.real, turned.imag
    return out


def store(x, indices, cache, keep=0xFFFFFFFF):
    cache[indices] = np.where(np.isnan(x), x, (x.view(np.uint32) & keep).view(F))
    return cache


VERDICTS = {
    "soft_max in another order": ("soft_max", soft_max, "rounding"),
    "soft_max by a linear exp": ("soft_max", lambda x, **it: soft_max(x, **it, exp=linear_exp), "approximate"),
    "soft_max without the max": ("soft_max", lambda x, **it: soft_max(x, **it, shift=0), "wrong"),
    "soft_max short of a term": ("soft_max", lambda x, **it: soft_max(x, **it, count=36), "wrong"),
    "soft_max 1% too large": ("soft_max", lambda x, **it: soft_max(x, **it) * F(1.01), "wrong"),
    "soft_max with a scaled mask": ("soft_max", lambda x, scale, mask=0: soft_max(x + mask, scale), "wrong"),
    "silu by libm": ("silu", lambda x: x / (1 + np.exp(-x)), "rounding"),
    "silu by a linear exp": ("silu", lambda x: x / (1 + linear_exp(-x)), "approximate"),
    "silu 1% too large": ("silu", lambda x: F(1.01) * x / (1 + np.exp(-x)), "wrong"),
    "quick gelu for silu": ("silu", lambda x: x / (1 + np.exp(F(-1.702) * x)), "wrong"),
    "swiglu swapped": ("swiglu", lambda x, y: y / (1 + np.exp(-y)) * x, "wrong"),
    "rms_norm summed in float": ("rms_norm", rms_norm, "rounding"),
    "rms_norm by an estimate": ("rms_norm", lambda x, **it: rms_norm(x, **it, kind=np.float16), "approximate"),
    "rms_norm over k - 1": ("rms_norm", lambda x, **it: rms_norm(x, **it, less=1), "wrong"),
    "rope in double": ("rope", rope, "rounding"),
    "rope by half tables": ("rope", lambda x, **it: rope(x, **it, kind=np.float16), "approximate"),
    "rope without its factors": ("rope", lambda x, **it: rope(x, **it | {"factors": 1}), "wrong"),
    "set_rows": ("set_rows F16", store, "exact"),
    "set_rows cut towards zero": ("set_rows F16", lambda x, **it: store(x, **it, keep=0xFFFFE000), "wrong"),
    "get_rows one off": ("get_rows F32", lambda x, indices: x.view(F)[indices - 1], "wrong"),
}


@needs_the_dumps_libm
@pytest.mark.parametrize("name", VERDICTS)
def test_verdicts(name):
    op, function, verdict = VERDICTS[name]
    (result,) = parity.check_function(function, op=op).results
    assert result.verdict == verdict
    assert (result.cause or "").startswith("coarse-") == (verdict == "approximate")


def test_a_half_precision_cache_differs_in_its_own_ulps():
    (result,) = parity.check_function(
        VERDICTS["set_rows cut towards zero"][1], op="set_rows F16", select="real"
    ).results
    assert (result.max_ulp, result.first.ulp, len(result.first.got.split()[0])) == (1, 1, len("0x3c00"))


def test_another_libm_excuses_only_differences_where_it_is_called(tmp_path):
    dump = read_dump(EMBEDDED_DUMP)
    libm = probe_libm() | {"cosf": "another", "expf": "another"}
    dump.fingerprints = {name: replace(it, libm=libm) for name, it in dump.fingerprints.items()}
    write_dump(dump, tmp_path / "dump.gguf")
    (ours,) = parity.check(isa="scalar", dumps=tmp_path / "dump.gguf", select="rope_f32").results
    assert ours.verdict == "exact"
    # Only the tail of a row goes to expf.
    tail, whole = (
        parity.check_function(VERDICTS["silu by libm"][1], op="silu", dumps=tmp_path / "dump.gguf", select=it)
        for it in ("length-37", "real")
    )
    assert [(it.verdict, it.cause == "libm-differs") for it in (*tail.results, *whole.results)] == [
        ("unchecked", True),
        ("rounding", False),
    ]
    assert "libm differs from the reference's in expf;" in tail.results[0].detail
    (wrong,) = parity.check_function(
        VERDICTS["rope without its factors"][1], op="rope", dumps=tmp_path / "dump.gguf"
    ).results
    assert wrong.verdict == "wrong"


def test_a_probe_that_an_old_dump_lacks_is_not_blamed_on_the_host(tmp_path):
    dump = read_dump(EMBEDDED_DUMP)
    libm = {name: probe for name, probe in probe_libm().items() if name != "expf"}
    dump.fingerprints = {name: replace(fingerprint, libm=libm) for name, fingerprint in dump.fingerprints.items()}
    write_dump(dump, tmp_path / "dump.gguf")
    (result,) = parity.check_function(
        VERDICTS["silu by libm"][1], op="silu", dumps=tmp_path / "dump.gguf", select="length-37"
    ).results
    assert result.verdict == "unchecked"
    assert "no probe of expf" in result.detail
    assert "host" not in result.detail


@pytest.mark.parametrize(
    ("section", "keys", "message"),
    [
        ("swiglu", {"args": "x, out, k"}, "must have 'y'"),
        ("rope", {"args": "x, k"}, "must have 'positions' or 'position'"),
        ("rope", {"args": "x, k, positions, tokens"}, "must have 'heads' too"),
        ("rope", {"args": "x, k, position, tokens, heads"}, "Use 'positions'"),
        ("rope", {"args": "x, k, position", "mode": 2}, "'normal' or 'neox'"),
        ("rope", {"args": "x, k, position", "dims": 1.5}, "a whole number"),
        ("get_rows", {"type": "Q8_0", "args": "x, index, k"}, "must have 'out'"),
        ("get_rows", {"args": "x, index, out, k"}, "'type' is missing"),
        ("set_rows", {"type": "Q4_K", "args": "x, index, out, k"}, "no set_rows Q4_K"),
        ("rms_norm", {"args": "x, k, eps", "eps": 1e-6}, "Remove the key"),
        ("rms_norm", {"args": "x, k", "eps": "small"}, "must be a number"),
        ("rms_norm", {"args": "x, k, eps:i32"}, "is a float"),
        ("silu", {"args": "x, k, eps"}, "the role 'eps' is not supported"),
    ],
)
def test_a_bad_manifest_line(section, keys, message):
    with pytest.raises(parity.ParityError, match=message):
        parse_manifest({section: {"mine": keys}}, Path("mine.toml"))
