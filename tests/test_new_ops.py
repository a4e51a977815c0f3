"""GELU and LayerNorm have nothing but their modules, and get verdicts, replay, `init` and the NumPy API from those."""

import math
import subprocess

import numpy as np
import pytest

import parity
from parity.jobs.replay.run import replay_trace
from parity.jobs.request import Request
from parity.native.compile import host_compiler
from parity.native.targets import HOST_ARCH, best_isa
from parity.trace.record import record_trace
from tests.cli import run_parity
from tests.trace.tiny_models import FFN_WIDTH, KV_WIDTH, LAYERS, WIDTH, decoder

F = np.float32


def layer_norm(x, eps, weight=1, bias=0, centre=1, fewer=0):
    centred = x - centre * x.mean(axis=1, keepdims=True)
    return centred / np.sqrt((centred**2).sum(axis=1, keepdims=True) / F(x.shape[1] - fewer) + F(eps)) * weight + bias


def gelu(x, cubic=0.044715):
    return x / 2 * (1 + np.tanh(F(math.sqrt(2 / math.pi)) * (x + F(cubic) * x**3)))


def gelu_by_erf(x):
    return (x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))).astype(F)


VERDICTS = {
    "gelu in float32": ("gelu", gelu, "rounding", ""),
    "gelu by erf": ("gelu", gelu_by_erf, "approximate", "erf form"),
    "gelu without its cube": ("gelu", lambda x: gelu(x, 0), "wrong", "leaves out the cubic term"),
    "silu for gelu": ("gelu", lambda x: x / (1 + np.exp(-x)), "wrong", "computes SiLU"),
    "layer_norm in float32": ("layer_norm", layer_norm, "rounding", ""),
    "not centred": ("layer_norm", lambda x, **it: layer_norm(x, **it, centre=0), "wrong", "not subtract the mean"),
    "unbiased variance": ("layer_norm", lambda x, **it: layer_norm(x, **it, fewer=1), "wrong", "by k - 1"),
    "no bias": ("layer_norm", lambda x, **it: layer_norm(x, **it | {"bias": 0}), "wrong", "ignores bias"),
    "one eps": ("layer_norm", lambda x, **it: layer_norm(x, **it | {"eps": 1e-5}), "wrong", "as if eps were 1e-05"),
}


@pytest.mark.parametrize("name", VERDICTS)
def test_verdicts(name):
    op, function, verdict, words = VERDICTS[name]
    (result,) = parity.check_function(function, op=op).results
    if result.cause == "libm-differs":
        pytest.skip(result.detail)
    assert result.verdict == verdict
    assert words in result.detail


def test_on_numpy_arrays():
    kernels, x = parity.load_kernels(), np.random.default_rng(0).standard_normal((2, 3, 50), F)
    assert np.allclose(kernels.gelu(x), gelu(x), atol=2e-3)
    got = kernels.layer_norm(x, x[0, 0], bias=x[0, 1], eps=0.5)
    assert np.allclose(got[1], layer_norm(x[1], 0.5, x[0, 0], x[0, 1]), atol=1e-5)


def test_init_drafts_their_lines(tmp_path):
    (tmp_path / "mine.c").write_text(
        "void gelu_forward(float *out, const float *inp, int n) {}\n"
        "void layernorm(const float *x, const float *gamma, const float *beta, float *dst, int rows, int cols,"
        " float epsilon) {}\n"
    )
    subprocess.run([*host_compiler(), "-g", "-shared", "-fPIC", "mine.c", "-o", "mine.so"], cwd=tmp_path, check=True)
    drafted = run_parity("init", tmp_path / "mine.so").json["kernels"]
    assert {it["section"]: it["keys"]["args"] for it in drafted} == {
        "gelu": "out, x, k",
        "layer_norm": "x, weight, bias, out, rows, k, eps",
    }


def write_tiny_starcoder(path):
    with decoder(path, "starcoder2", 0) as (add, blocks):
        add.writer.add_layer_norm_eps(1e-5)
        add.vector("output_norm.bias", WIDTH, 0)
        shapes = {"attn_q": (WIDTH, WIDTH), "attn_k": (KV_WIDTH, WIDTH), "attn_v": (KV_WIDTH, WIDTH)}
        shapes |= {"attn_output": (WIDTH, WIDTH), "ffn_up": (FFN_WIDTH, WIDTH), "ffn_down": (WIDTH, FFN_WIDTH)}
        for block in blocks:
            for name, (rows, k) in shapes.items():
                add.matrix(f"{block}.{name}", rows, k)
                add.vector(f"{block}.{name}.bias", rows, 0)
            add.vector(f"{block}.attn_norm.bias", WIDTH, 0)
            add.vector(f"{block}.ffn_norm.bias", WIDTH, 0)
    return path


@pytest.mark.skipif(HOST_ARCH != "x86_64", reason="our kernels have the bits of x86-64's llama.cpp")
@pytest.mark.parametrize("llama", ["pinned_llama", "conda_llama"])
def test_a_model_with_both_replays(llama, request, tmp_path):
    model = write_tiny_starcoder(tmp_path / "starcoder.gguf")
    trace = record_trace(model, request.getfixturevalue(llama), [5, 17, 3, 88, 41], tmp_path / "trace.gguf")
    report = replay_trace(trace.path, Request.of(model=model, isa=best_isa().name))
    results = {it.kernel: it for it in report.results}
    assert report.chains[0].unsupplied == ()
    assert (results["gelu_f32"].verdict, results["gelu_f32"].cases) == ("exact", 3 * LAYERS)
    assert results["layer_norm_f32"].verdict == "exact"
    assert report.logits_exact == (llama == "pinned_llama")  # b9222 has another F16 matmul
