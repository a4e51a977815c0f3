"""The fixture model in plain NumPy, with faults to plant. It shares nothing with the audit but the block decoders."""

import re
from functools import cache

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter

from parity.formats import BF16
from parity.inputs.model import open_model
from parity.inputs.tiny_models.writer import ModelWriter
from parity.locate import FIXTURES

F = np.float32
HEAD = 64
PROMPT = 10  # tokens in the first step of the fixture's trace


@cache
def model():
    return open_model(FIXTURES / "model.gguf")


@cache
def weight(name):
    """A deeper model repeats the fixture's two layers."""
    name = re.sub(r"\d+", lambda layer: str(int(layer[0]) % 2), name)
    tensor = model().tensors[f"{name}.weight"]
    return tensor.format.dequantize(tensor.data.reshape(-1, tensor.data.shape[-1]))


def in_q8(x):
    blocks = x.reshape(-1, 32)
    step = np.abs(blocks).max(axis=1, keepdims=True) / 127
    return (np.rint(blocks / np.where(step, step, 1)) * step.astype(np.float16)).reshape(x.shape)


def attend_in_overlapping_caches(q, caches):
    """The last layer's attention, token by token, if layer l writes position t to cell l + t of one cache."""
    cells, last, results = np.zeros((2, len(caches) + len(q), 3, HEAD), F), len(caches) - 1, []
    for position, query in enumerate(q):
        for layer, (k, v) in enumerate(caches):
            cells[:, layer + position] = k[position], v[position].reshape(3, HEAD)
        k, v = cells[:, last : last + position + 1].repeat(3, axis=2)
        scores = np.einsum("hd,shd->hs", query, k) / 8
        powers = np.exp(scores - scores.max(axis=1, keepdims=True))
        results.append(np.einsum("hs,shd->hd", powers / powers.sum(axis=1, keepdims=True), v).ravel())
    return np.array(results)


def run(tokens, arithmetic="float32", fault=None, faulty_layer=0, layers=2):
    """Every array, for the whole sequence. `faulty_layer` may be "all"."""
    arrays, caches, count, layer = {}, {}, len(tokens), None

    def narrow(x):
        x = np.ascontiguousarray(x, F)
        if arithmetic == "cut bfloat16":
            return (x.view(np.uint32) & 0xFFFF0000).view(F)
        if arithmetic == "float16":
            return x.astype(np.float16).astype(F)
        return BF16.dequantize(BF16.encode(x)) if arithmetic == "bfloat16" else x

    def keep(name, x):
        name, mark, number = name.partition("#")
        arrays[f"{name}-{layer}{mark}{number}"] = x = narrow(x)
        return x

    def has(name):
        return fault == name and faulty_layer in (layer, "all")

    def in_last_token(name, right, wrong):
        return np.concatenate([right[:-1], wrong[-1:]]) if has(name) else right

    def times(name, x):
        return (in_q8(x) if arithmetic == "q8" else x) @ narrow(loaded(name)).T

    def loaded(name):
        values = weight(f"blk.{layer}.{name}")
        if has("1 added") and name.endswith("norm"):
            return values + 1
        if has("other norm") and name == "ffn_norm":
            return weight(f"blk.{layer}.attn_norm")
        if has("gate for up") and name in ("ffn_gate", "ffn_up"):
            return weight(f"blk.{layer}.{'ffn_up' if name == 'ffn_gate' else 'ffn_gate'}")
        if has("transposed") and name == "attn_output":
            return values.T
        if has("K in halves") and name == "attn_k":
            return values.reshape(3, HEAD // 2, 2, -1).swapaxes(1, 2).reshape(values.shape)
        if has("nibbles") and name == "ffn_up":
            tensor = model().tensors[f"blk.{layer % 2}.{name}.weight"]
            blocks = tensor.format.blocks(tensor.data).copy()
            blocks["qs"] = blocks["qs"] << 4 | blocks["qs"] >> 4
            return tensor.format.dequantize(blocks.view(np.uint8))
        return values

    def norm(name, x):
        eps = F(1e-6 if has("eps") else 1e-5)
        square = x.var(axis=1, keepdims=True) if has("variance") else (x * x).mean(axis=1, keepdims=True)
        divisor = np.sqrt(square) + eps if has("eps outside") else np.sqrt(square + eps)
        return keep(name, narrow(x / divisor) * loaded(name))

    def rope(x):
        x, base = x.reshape(count, -1, HEAD), model().metadata["llama.rope.freq_base"]
        positions = in_last_token("stale position", np.arange(count), np.arange(count) - 1)
        positions = positions + (has("late") or has("slot late")) * (positions >= PROMPT)
        positions = positions % 512 if has("9 bits") else positions
        angle = positions[:, None, None] * base ** (-np.arange(0, HEAD, 2) / HEAD)
        angle = narrow(angle) if has("narrow angles") else angle
        angle = angle * (np.arange(HEAD // 2) < (16 if has("slow pairs") else HEAD))
        a, b = (np.s_[..., :32], np.s_[..., 32:]) if has("pairing") else (np.s_[..., 0::2], np.s_[..., 1::2])
        out = np.empty_like(x)
        out[a], out[b] = x[a] * np.cos(angle) - x[b] * np.sin(angle), x[a] * np.sin(angle) + x[b] * np.cos(angle)
        return out

    def attend(q, k, v):
        if arithmetic == "q8":
            k, v = (it.astype(np.float16).astype(F) for it in (k, v))
        if arithmetic == "q8 cache":
            k, v = in_q8(k), in_q8(v)
        caches[layer] = k, v
        v = in_last_token("stale value", v, np.roll(v, 1, axis=0))
        shared = np.arange(9) % 3 if has("grouping") else np.arange(9) // 3
        scores = np.einsum("thd,shd->hts", q, k[:, shared]) * F(1.05 if has("scale") else 1) / 8
        scores = 30 * np.tanh(scores / 30) if has("score cap") else scores
        is_cached = np.tri(count, k=-1, dtype=bool) & (np.arange(count)[:, None] >= PROMPT)
        if has("cached before rope"):
            unturned = arrays[f"Kcur-{layer}#1"].reshape(k.shape)
            scores = np.where(is_cached, np.einsum("thd,shd->hts", q, unturned[:, shared]) / 8, scores)
        if has("aliased"):
            scores = np.where(is_cached, np.einsum("thd,shd->hts", q, caches[0][0][:, shared]) / 8, scores)
        if has("overlap"):
            return attend_in_overlapping_caches(q, list(caches.values()))
        if has("one head's scale"):
            scores[4, -1] *= F(1.5)
        if has("dropped key"):
            scores[:, -1, -2] = -np.inf
        seen = np.tri(count, k=int(has("mask")), dtype=bool)
        seen[:PROMPT, :PROMPT] |= has("no mask in the prompt")
        scores = np.where(seen, scores, -np.inf)
        if has("window"):
            scores = np.where(np.tri(count, k=-6), -np.inf, scores)
        powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
        if has("fast exp"):
            below_peak = np.maximum(scores - scores.max(axis=-1, keepdims=True), -80)
            powers = (12102203 * below_peak + 1064866805).astype(np.int32).view(F)
        # An empty cell of the cache has the score 0, and adds nothing to the values.
        total = powers.sum(axis=-1, keepdims=True)
        if has("extra slot") or has("slot late"):
            first = PROMPT if has("slot late") else 0
            total[:, first:] += np.exp(-scores.max(axis=-1, keepdims=True))[:, first:]
        shares = narrow(powers / (1 if has("softmax") else total))

        def summed(shares, v):
            return np.einsum("hts,shd->thd", shares, v.reshape(count, 3, HEAD)[:, shared]).reshape(count, -1)

        if has("aliased"):
            return summed(shares * ~is_cached, v) + summed(shares * is_cached, caches[0][1])
        return summed(shares, v)

    h = arrays["embd"] = narrow(weight("token_embd")[np.array(tokens) % (256 if fault == "8-bit ids" else 1024)])
    h = narrow(h * 24) if fault == "scaled embedding" else h
    for layer in range(layers):  # noqa: B007
        x, before = norm("attn_norm", h), h
        q, k = (keep(f"{it}cur#2", rope(keep(f"{it}cur#1", times(f"attn_{it.lower()}", x)))) for it in "QK")
        attended = keep("kqv_out", attend(q, k, keep("Vcur", times("attn_v", x))))
        h = h * F(1.25) if has("scaled residual") else h
        h = keep("ffn_inp", h + keep("attn_out", times("attn_output", attended)) * (not has("no attention")))
        x = norm("ffn_norm", before if has("parallel") else h)
        h = x if has("norm in place") else h
        gate, up = (keep(name, times(name, x)) for name in ("ffn_gate", "ffn_up"))
        gelu = gate / 2 * (1 + np.tanh(F(0.7978845608) * (gate + F(0.044715) * gate**3)))
        x = keep("ffn_swiglu", (gelu if has("gelu") else gate / (1 + np.exp(-gate))) * up)
        if has("tail"):
            x = x * (np.arange(x.shape[1]) < x.shape[1] - 32)
        if has("nameless"):
            x = x * (np.arange(x.shape[1]) % 7 > 0)
        h = h + keep("ffn_out", times("ffn_down", x))
        if has("drift"):  # by a few times bfloat16's rounding
            h = h + F(0.025) * np.roll(h, 1, axis=1)
        h = keep("l_out", h)
    if fault != "no final norm":
        h = narrow(h / np.sqrt((h * h).mean(axis=1, keepdims=True) + F(1e-5))) * weight("output_norm")
    h = arrays["result_norm"] = narrow(h)
    arrays["logits"] = narrow((in_q8(h) if arithmetic == "q8" else h) @ narrow(weight("token_embd")).T)
    return arrays


def write_deep_model(path, layers, in_f16=False, norm_factor=1):
    """The fixture model with its two layers repeated. `in_f16` rounds its quantized weights to F16."""
    writer = GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    settings = {
        key.removeprefix("llama."): value for key, value in model().metadata.items() if key.startswith("llama.")
    }
    ModelWriter(writer, 0, layers, 0).set(settings | {"block_count": layers, "vocab_size": 1024})
    for name, tensor in model().tensors.items():
        copies = [name]
        if in_layer := re.fullmatch(r"blk\.(\d)\.(.*)", name):
            copies = [f"blk.{layer}.{in_layer[2]}" for layer in range(int(in_layer[1]), layers, 2)]
        for copy in copies:
            if in_f16 and tensor.format.block_size > 1:
                writer.add_tensor(copy, tensor.format.dequantize(tensor.data).astype(np.float16))
                continue
            if "norm" in name and norm_factor != 1:
                writer.add_tensor(copy, tensor.format.dequantize(tensor.data).ravel() * F(norm_factor))
                continue
            writer.add_tensor(copy, tensor.data, raw_dtype=GGMLQuantizationType(tensor.format.id))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
