"""Plants one fault at a time in a small engine, and says what `parity audit` makes of each.

    python bench/audit_planted.py MODEL.gguf [--llama DIR] [--layer N] [--int8] [--saved all] [FAULT ...]

MODEL has the architecture llama, whose engine runs one token at a time, or gpt2, whose engine runs all at once. By
default it saves its tokens, each layer's output and the logits, and has the fault in every layer.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np

from parity.inputs.gguf_reader import GgufFile
from parity.inputs.model import open_model
from parity.jobs.audit.run import audit_arrays
from parity.reference.installed import installed_llama
from parity.trace.libllama import locate

TOKENS = [504, 262, 513, 278, 842, 335, 897, 260, 277, 513, 761, 30]
LATE = 8  # the position at which some faults start
# Each fault, with words that a right cause has.
IN_LAYERS = {
    "eps": "eps", "norm plus 1": "adds 1", "other norm": "in place of", "centred norm": "mean",
    "no norm weight": "_norm", "ffn without norm": "norm", "neox": "pair", "base": "freq_base", "half rope": "dims",
    "K not turned": "ROPE", "V turned": "ROPE", "K position": "position", "late": "one too high",
    "K and V swapped": "swapped", "kv modulo": "%", "no scale": "scale", "scale by width": "scale",
    "extra slot": "empty", "own key": "own key", "first key": "first key", "window": "window", "ring": "window",
    "no division": "sum", "capped scores": "cap", "last head": "head", "not cleared": "adds", "one cache": "cache",
    "stale V": "cache", "no attention": "attn_out", "no projection": "attn_output", "transposed": "transposed",
    "normed residual": "attn_norm", "no residual": "ADD", "half residual": "0.5", "parallel": "in place of",
    "gelu": "GELU", "relu": "ReLU", "gate and up": "swapped", "tail": "last 32", "last rows": "last 8",
    "no ffn": "ffn_out", "skipped": "skips",
}  # fmt: skip
OUTSIDE = {
    "scaled embedding": "24", "no final norm": "norm", "final norm twice": "twice", "other final norm": "in place of",
    "scaled logits": "1.25", "capped logits": "cap",
}  # fmt: skip
GPT2_IN_LAYERS = {
    "eps": "eps", "eps outside": "eps", "unbiased": "- 1", "not centred": "mean", "no root": "root",
    "no norm bias": "norm.bias", "other norm": "in place of", "no bias": "ffn_up.bias", "no biases": "does not add",
    "transposed": "transposed", "layer before": "in place of", "heads fused": "neighbours",
    "Q and K swapped": "K for Q", "no mask": "no causal", "mask leaks": "key", "scale": "scale",
    "softmax axis": "queries", "heads not moved": "heads", "quick gelu": "1.702", "gelu constant": "0.44715",
}  # fmt: skip
GPT2_OUTSIDE = {"late positions": "too high", "no positions": "position_embd", "no final norm": "norm"}


class Engine:
    def __init__(self, model: GgufFile, is_int8: bool) -> None:
        self.model, self.is_int8 = model, is_int8
        self.settings = {key.partition(".")[2]: value for key, value in model.metadata.items()}
        self.weight = cache(self._decoded)

    def _decoded(self, name: str, kind: str = "weight") -> np.ndarray:
        tensor = self.model.tensors.get(f"{name}.{kind}") or self.model.tensors["token_embd.weight"]
        return tensor.format.dequantize(tensor.data).reshape(tensor.shape)

    def times(self, matrix: np.ndarray, x: np.ndarray) -> np.ndarray:
        if self.is_int8:
            step = np.abs(x.reshape(-1, 32)).max(axis=1, keepdims=True) / 127
            x = (np.rint(x.reshape(-1, 32) / np.where(step, step, 1)) * step).reshape(x.shape)
        return x @ matrix.T

    def has(self, fault: str) -> bool:
        return fault == self.fault and self.at is not None and self.layer in (None, self.at)


class Llama(Engine):
    FAULTS = IN_LAYERS, OUTSIDE

    def run(self, tokens: list[int], fault: str, layer: int | None) -> dict[str, np.ndarray]:
        self.rows, self.fault, self.layer = defaultdict(list), fault, layer
        size = self.settings["rope.dimension_count"]
        shape = 2, self.settings["block_count"], len(tokens) + 1, self.settings["attention.head_count_kv"], size
        self.cache = np.zeros(shape, np.float32)
        for position, token in enumerate(tokens):
            self.position = position
            x = self.weight("token_embd")[token]
            x = x * np.float32(len(x) ** 0.5) if fault == "scaled embedding" else x
            for at in range(self.settings["block_count"]):
                self.at = at
                x = self.keep("out", x if self.has("skipped") else self.feed_forward(x, self.attend(x)))
            self.at = None
            for _ in range({"no final norm": 0, "final norm twice": 2}.get(fault, 1)):
                x = self.norm(x, "blk.0.attn_norm" if fault == "other final norm" else "output_norm")
            logits = self.times(self.weight("output"), x) * np.float32(1.25 if fault == "scaled logits" else 1)
            self.rows["logits"].append(30 * np.tanh(logits / 30) if fault == "capped logits" else logits)
        return {name: np.array(rows, np.float32) for name, rows in self.rows.items()}

    def keep(self, name: str, x: np.ndarray) -> np.ndarray:
        self.rows[f"{name}{self.at}"].append(x.ravel())
        return x

    def project(self, name: str, x: np.ndarray) -> np.ndarray:
        matrix = self.weight(f"blk.{self.at}.{name}")
        return self.times(matrix.T if self.has("transposed") and name == "attn_output" else matrix, x)

    def norm(self, x: np.ndarray, name: str) -> np.ndarray:
        x = x - x.mean() if self.has("centred norm") else x
        eps = 1e-2 if self.has("eps") else self.settings["attention.layer_norm_rms_epsilon"]
        weight = 1 if self.has("no norm weight") else self.weight(name) + self.has("norm plus 1")
        return x / np.sqrt((x * x).mean() + np.float32(eps)) * weight

    def rope(self, x: np.ndarray, position: int) -> np.ndarray:
        size = x.shape[1] // 2 if self.has("half rope") else x.shape[1]
        base = 10000 if self.has("base") else self.settings["rope.freq_base"]
        angle = (position + (self.has("late") and position >= LATE)) * base ** (-np.arange(0, size, 2) / size)
        a, b = np.arange(size).reshape(2, -1) if self.has("neox") else np.arange(size).reshape(-1, 2).T
        out = x.copy()
        out[:, a] = x[:, a] * np.cos(angle) - x[:, b] * np.sin(angle)
        out[:, b] = x[:, a] * np.sin(angle) + x[:, b] * np.cos(angle)
        return out

    def visible(self) -> np.ndarray:
        end = self.position + 1 + self.has("extra slot") - (self.has("own key") and self.position > 0)
        start = max(end - LATE, 0) if self.has("window") else int(self.has("first key") and self.position > 0)
        return np.arange(min(end, LATE)) if self.has("ring") else np.arange(start, end)

    def attend(self, x: np.ndarray) -> np.ndarray:
        size, position = self.cache.shape[-1], self.position
        normed = self.keep("xb", self.norm(x, f"blk.{self.at}.attn_norm"))
        q, k, v = (self.project(f"attn_{name}", normed).reshape(-1, size) for name in "qkv")
        k, v = (v, k) if self.has("K and V swapped") else (k, v)
        q = self.keep("q", self.rope(q, position))
        k = self.keep("k", k if self.has("K not turned") else self.rope(k, position + self.has("K position")))
        v = self.keep("v", self.rope(v, position) if self.has("V turned") else v)
        caches = self.cache[:, 0 if self.has("one cache") else self.at]
        stored = caches[1, position - 1] if self.has("stale V") and position == LATE else v
        caches[:, position % LATE if self.has("ring") else position] = k, stored
        heads = np.arange(len(q))
        keys, values = caches[:, self.visible()][
            :, :, heads % len(k) if self.has("kv modulo") else heads * len(k) // len(q)
        ]
        divisor = 1 if self.has("no scale") else len(x) if self.has("scale by width") else size
        scores = np.einsum("hd,shd->hs", q, keys) / np.float32(divisor**0.5)
        scores = 5 * np.tanh(scores / 5) if self.has("capped scores") else scores
        shares = np.exp(scores - scores.max(axis=1, keepdims=True))
        out = np.einsum("hs,shd->hd", shares if self.has("no division") else shares / shares.sum(1)[:, None], values)
        if self.has("last head"):
            out[-1] = 0
        out = self.keep("att", out.ravel() + normed if self.has("not cleared") else out.ravel())
        out = out if self.has("no projection") else self.project("attn_output", out)
        if self.has("no residual"):
            return out
        return (normed if self.has("normed residual") else x) + (0 * out if self.has("no attention") else out)

    def feed_forward(self, before: np.ndarray, x: np.ndarray) -> np.ndarray:
        source = before if self.has("parallel") else self.keep("mid", x)
        if not self.has("ffn without norm"):
            source = self.norm(source, f"blk.{self.at}.{'attn' if self.has('other norm') else 'ffn'}_norm")
        gate, up = (self.project(name, source) for name in ("ffn_gate", "ffn_up"))
        gate, up = (up, gate) if self.has("gate and up") else (gate, up)
        if self.has("gelu"):
            active = gate / 2 * (1 + np.tanh(0.7978845608 * (gate + 0.044715 * gate**3)))
        else:
            active = np.maximum(gate, 0) if self.has("relu") else gate / (1 + np.exp(-gate))
        hidden = self.keep("hb", active * up).copy()
        if self.has("tail"):
            hidden[-32:] = 0
        out = self.project("ffn_down", hidden)
        if self.has("last rows"):
            out[-8:] = 0
        return x if self.has("no ffn") else x + (out / 2 if self.has("half residual") else out)


class Gpt2(Engine):
    FAULTS = GPT2_IN_LAYERS, GPT2_OUTSIDE

    def run(self, tokens: list[int], fault: str, layer: int | None) -> dict[str, np.ndarray]:
        self.arrays, self.fault, self.layer = {}, fault, layer
        positions = self.weight("position_embd")[np.arange(len(tokens)) + (fault == "late positions")]
        x = self.weight("token_embd")[tokens] + positions * (fault != "no positions")
        for at in range(self.settings["block_count"]):
            self.at = at
            self.block = f"blk.{max(at - 1, 0) if self.has('layer before') else at}"
            x = self.keep("mid", x + self.attend(self.keep("xb", self.norm(x, f"{self.block}.attn_norm"))))
            normed = self.norm(x, f"{self.block}.{'attn' if self.has('other norm') else 'ffn'}_norm")
            x = self.keep("out", x + self.linear("ffn_down", self.keep("hb", self.gelu(self.linear("ffn_up", normed)))))
        self.at = None
        x = x if fault == "no final norm" else self.norm(x, "output_norm")
        return self.arrays | {"logits": self.times(self.weight("output"), x)}

    def keep(self, name: str, x: np.ndarray) -> np.ndarray:
        self.arrays[f"{name}{self.at}"] = x = x.astype(np.float32)
        return x

    def linear(self, name: str, x: np.ndarray) -> np.ndarray:
        matrix, bias = self.weight(f"{self.block}.{name}"), self.weight(f"{self.block}.{name}", "bias")
        matrix = matrix.T if self.has("transposed") and name == "attn_output" else matrix
        is_left_out = self.has("no biases") or (self.has("no bias") and name == "ffn_up")
        return self.times(matrix, x) + (0 if is_left_out else bias)

    def norm(self, x: np.ndarray, name: str) -> np.ndarray:
        x = x if self.has("not centred") else x - x.mean(axis=1, keepdims=True)
        variance = x.var(axis=1, keepdims=True, ddof=int(self.has("unbiased")))
        eps = 1e-3 if self.has("eps") else 1e-5
        divisor = np.sqrt(variance) + eps if self.has("eps outside") else np.sqrt(variance + eps)
        x = x / (variance + eps if self.has("no root") else divisor)
        return x * self.weight(name) + (0 if self.has("no norm bias") else self.weight(name, "bias"))

    def gelu(self, x: np.ndarray) -> np.ndarray:
        if self.has("quick gelu"):
            return x / (1 + np.exp(-1.702 * x))
        cubic = 0.44715 if self.has("gelu constant") else 0.044715
        return x / 2 * (1 + np.tanh(0.7978845608 * (x + cubic * x**3)))

    def attend(self, x: np.ndarray) -> np.ndarray:
        count, heads = len(x), self.settings["attention.head_count"]
        fused = self.keep("qkv", self.linear("attn_qkv", x))
        if self.has("heads fused"):
            fused = fused.reshape(count, heads, 3, -1).swapaxes(1, 2)
        q, k, v = fused.reshape(count, 3, heads, -1).transpose(1, 2, 0, 3)
        q, k = (k, q) if self.has("Q and K swapped") else (q, k)
        seen = np.tri(count, k=count if self.has("no mask") else int(self.has("mask leaks")))
        scores = np.where(seen, q @ k.swapaxes(1, 2) / q.shape[-1] ** (1 if self.has("scale") else 0.5), -np.inf)
        axis = 1 if self.has("softmax axis") else 2
        powers = np.exp(scores - scores.max(axis=axis, keepdims=True))
        out = powers / powers.sum(axis=axis, keepdims=True) @ v
        out = out if self.has("heads not moved") else out.swapaxes(0, 1)
        return self.linear("attn_output", self.keep("att", out.reshape(count, -1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("faults", nargs="*", help="by default, none and then each")
    parser.add_argument("--llama", type=Path)
    parser.add_argument("--layer", type=int, help="the only layer that has the fault")
    parser.add_argument("--int8", action="store_true", help="quantize the activations to 8 bits")
    parser.add_argument("--saved", choices=["logits", "layers", "all"], default="layers")
    given = parser.parse_intermixed_args()
    llama, model = given.llama or installed_llama(locate), open_model(given.model)
    engine = (Gpt2 if model.metadata["general.architecture"] == "gpt2" else Llama)(model, given.int8)
    in_layers, outside = engine.FAULTS
    kept = {"logits": ("logits",), "layers": ("out", "logits"), "all": ("",)}[given.saved]
    for fault in given.faults or ["none", *in_layers, *outside]:
        with tempfile.TemporaryDirectory() as folder, np.errstate(all="ignore"):
            arrays = {
                name: rows for name, rows in engine.run(TOKENS, fault, given.layer).items() if name.startswith(kept)
            }
            np.savez(path := Path(folder, "mine.npz"), tokens=TOKENS, **arrays)
            start = time.process_time()
            audit = audit_arrays(path, given.model, llama)
        wrong, marks = audit.first_wrong, ""
        if wrong:
            is_placed = wrong.layer == (None if fault in outside else given.layer or 0)
            is_named = wrong.cause and (in_layers | outside).get(fault, "\0") in f"{wrong.cause} {wrong.cause.labels}"
            marks = f"{'placed' if is_placed else 'MISPLACED'}, {'named' if is_named else 'NOT NAMED'}: {wrong.array} "
            marks += f"{wrong.cause} {wrong.cause.labels}" if wrong.cause else ""
        seconds = time.process_time() - start
        print(f"{fault:<18}{seconds:5.1f} s  exit {audit.exit_status}  {marks or audit.too_little or ''}", flush=True)


if __name__ == "__main__":
    main()
