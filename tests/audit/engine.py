"""The fixture model in plain NumPy, with faults to plant. It shares nothing with the audit but the block decoders."""

from functools import cache

import numpy as np

from parity.formats import BF16
from parity.inputs.model import open_model
from parity.locate import FIXTURES

F = np.float32
HEAD = 64
PROMPT = 10  # tokens in the first step of the fixture's trace


@cache
def model():
    return open_model(FIXTURES / "model.gguf")


@cache
def weight(name):
    tensor = model().tensors[f"{name}.weight"]
    return tensor.format.dequantize(tensor.data.reshape(-1, tensor.data.shape[-1]))


def in_q8(x):
    blocks = x.reshape(-1, 32)
    step = np.abs(blocks).max(axis=1, keepdims=True) / 127
    return (np.rint(blocks / np.where(step, step, 1)) * step.astype(np.float16)).reshape(x.shape)


def run(tokens, arithmetic="float32", fault=None, faulty_layer=0):
    """Every array, for the whole sequence."""
    arrays, count, layer = {}, len(tokens), None

    def narrow(x):
        x = np.ascontiguousarray(x, F)
        if arithmetic == "cut bfloat16":
            return (x.view(np.uint32) & 0xFFFF0000).view(F)
        return BF16.dequantize(BF16.encode(x)) if arithmetic == "bfloat16" else x

    def keep(name, x):
        name, mark, number = name.partition("#")
        arrays[f"{name}-{layer}{mark}{number}"] = x = narrow(x)
        return x

    def has(name):
        return fault == name and layer == faulty_layer

    def times(name, x):
        return (in_q8(x) if arithmetic == "q8" else x) @ narrow(weight(f"blk.{layer}.{name}")).T

    def norm(name, x):
        eps = F(1e-6 if has("eps") else 1e-5)
        return keep(
            name, narrow(x / np.sqrt((x * x).mean(axis=1, keepdims=True) + eps)) * weight(f"blk.{layer}.{name}")
        )

    def rope(x):
        x, base = x.reshape(count, -1, HEAD), model().metadata["llama.rope.freq_base"]
        angle = np.arange(count)[:, None, None] * base ** (-np.arange(0, HEAD, 2) / HEAD)
        a, b = (np.s_[..., :32], np.s_[..., 32:]) if has("pairing") else (np.s_[..., 0::2], np.s_[..., 1::2])
        out = np.empty_like(x)
        out[a], out[b] = x[a] * np.cos(angle) - x[b] * np.sin(angle), x[a] * np.sin(angle) + x[b] * np.cos(angle)
        return out

    def attend(q, k, v):
        if arithmetic == "q8":
            k, v = (it.astype(np.float16).astype(F) for it in (k, v))
        if arithmetic == "q8 cache":
            k, v = in_q8(k), in_q8(v)
        shared = np.arange(9) % 3 if has("grouping") else np.arange(9) // 3
        scores = np.einsum("thd,shd->hts", q, k[:, shared]) * F(1.05 if has("scale") else 1) / 8
        if has("cached before rope"):
            unturned = arrays[f"Kcur-{layer}#1"].reshape(k.shape)
            is_cached = np.tri(count, k=-1, dtype=bool) & (np.arange(count)[:, None] >= PROMPT)
            scores = np.where(is_cached, np.einsum("thd,shd->hts", q, unturned[:, shared]) / 8, scores)
        scores = np.where(np.tri(count, k=int(has("mask"))), scores, -np.inf)
        powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
        shares = narrow(powers / powers.sum(axis=-1, keepdims=True))
        return np.einsum("hts,shd->thd", shares, v.reshape(count, 3, HEAD)[:, shared]).reshape(count, -1)

    h = arrays["embd"] = narrow(weight("token_embd")[list(tokens)])
    for layer in range(2):  # noqa: B007
        x = norm("attn_norm", h)
        q, k = (keep(f"{it}cur#2", rope(keep(f"{it}cur#1", times(f"attn_{it.lower()}", x)))) for it in "QK")
        attended = keep("kqv_out", attend(q, k, keep("Vcur", times("attn_v", x))))
        h = keep("ffn_inp", h + keep("attn_out", times("attn_output", attended)))
        x = norm("ffn_norm", h)
        gate, up = (keep(name, times(name, x)) for name in ("ffn_gate", "ffn_up"))
        gelu = gate / 2 * (1 + np.tanh(F(0.7978845608) * (gate + F(0.044715) * gate**3)))
        x = keep("ffn_swiglu", (gelu if has("gelu") else gate / (1 + np.exp(-gate))) * up)
        if has("tail"):
            x = x * (np.arange(x.shape[1]) < x.shape[1] - 32)
        if has("nameless"):
            x = x * (np.arange(x.shape[1]) % 7 > 0)
        h = keep("l_out", h + keep("ffn_out", times("ffn_down", x)))
    return arrays
