"""Measures the CPU time and memory of `parity audit` or `parity replay`, on Linux.

    python bench/audit_cost.py MODEL.gguf [--llama DIR] [--tokens N] [--fault] [--last-logits] [--replay]

MODEL has the architecture llama; if the file does not exist, two layers of Llama 3 8B's sizes are written there, with
random weights. A float32 engine saves its tokens, each layer's output and the logits, and only their audit is measured.
With --replay, a trace of so many tokens is recorded, and its replay is measured.
Memory is the sum over parity and its workers, sampled 20 times a second. It leaves out the mapped files, whose pages
the system drops when it needs room.
"""

import argparse
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter

from parity.formats import Q8_0
from parity.inputs.gguf_reader import GgufFile
from parity.inputs.model import open_model
from parity.inputs.tiny_models.writer import ModelWriter

FAULTY_LAYER = 1


def write_large_layers(path: Path) -> None:
    width, hidden, vocabulary, random = 4096, 14336, 128256, np.random.default_rng(0)
    writer = GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    settings = {"block_count": 2, "vocab_size": vocabulary, "context_length": 8192, "embedding_length": width}
    settings |= {"feed_forward_length": hidden, "attention.head_count": 32, "attention.head_count_kv": 8}
    settings |= {"rope.dimension_count": 128, "rope.freq_base": 5e5, "attention.layer_norm_rms_epsilon": 1e-5}
    ModelWriter(writer, 0, 2, 0).set(settings)
    shapes = {"attn_q": (width, width), "attn_k": (1024, width), "attn_v": (1024, width), "attn_output": (width, width)}
    shapes |= {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    shapes = {f"blk.{layer}.{name}": shape for layer in range(2) for name, shape in shapes.items()}
    for name, (rows, k) in ({"token_embd": (vocabulary, width)} | shapes).items():
        data = np.frombuffer(bytearray(random.bytes(rows * Q8_0.row_bytes(k))), np.uint8).reshape(rows, -1)
        Q8_0.blocks(data)["d"] = 1 / 74 / k**0.5  # random codes are 74 from 0, as a root mean square
        writer.add_tensor(f"{name}.weight", data, raw_dtype=GGMLQuantizationType.Q8_0)
    for name in ("output", "blk.0.attn", "blk.0.ffn", "blk.1.attn", "blk.1.ffn"):
        writer.add_tensor(f"{name}_norm.weight", random.uniform(0.5, 1.5, width).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run_engine(model: GgufFile, count: int, has_fault: bool, logit_rows: int) -> Iterator[tuple[str, np.ndarray]]:
    """Each array that the engine saves. The fault makes one layer's attention scale 5% too large."""
    settings = {key.removeprefix("llama."): value for key, value in model.metadata.items()}
    size, table = settings["rope.dimension_count"], model.tensors["token_embd.weight"]
    angles = np.arange(count)[:, None, None] * settings["rope.freq_base"] ** (-np.arange(0, size, 2) / size)
    turns, mask = np.exp(1j * angles).astype(np.complex64), np.triu(np.full((count, count), -np.inf, np.float32), 1)

    def times(name: str, x: np.ndarray) -> np.ndarray:
        matrix = model.tensors.get(f"{name}.weight", table)
        parts = (matrix.data[first : first + 4096] for first in range(0, matrix.rows, 4096))
        return np.hstack([x @ matrix.format.dequantize(part).T for part in parts])

    def norm(name: str, x: np.ndarray) -> np.ndarray:
        weight = model.tensors[f"{name}_norm.weight"]
        scale = np.sqrt((x * x).mean(axis=1, keepdims=True) + settings["attention.layer_norm_rms_epsilon"])
        return x / scale * weight.format.dequantize(weight.data)

    tokens = np.random.default_rng(0).integers(100, min(table.rows, 8000), count)
    yield "tokens", tokens
    h = table.format.dequantize(table.data[tokens])
    for layer in range(settings["block_count"]):
        block, x = f"blk.{layer}", norm(f"blk.{layer}.attn", h)
        q, k, v = (times(f"{block}.attn_{name}", x).reshape(count, -1, size) for name in "qkv")
        q, k = ((each.view(np.complex64) * turns).view(np.float32) for each in (q, k))
        scale = (1.05 if has_fault and layer == FAULTY_LAYER else 1) / size**0.5
        for head in range(q.shape[1]):
            shared = head * k.shape[1] // q.shape[1]
            scores = q[:, head] @ k[:, shared].T * scale + mask
            powers = np.exp(scores - scores.max(axis=1, keepdims=True))
            q[:, head] = powers @ v[:, shared] / powers.sum(axis=1, keepdims=True)
        h = h + times(f"{block}.attn_output", q.reshape(count, -1))
        gate, up = (times(f"{block}.ffn_{name}", norm(f"{block}.ffn", h)) for name in ("gate", "up"))
        h = h + times(f"{block}.ffn_down", gate / (1 + np.exp(-gate)) * up)
        yield f"layer{layer}", h
    yield "logits", times("output", norm("output", h[-logit_rows:]))


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def kibibytes_of(process: int) -> int:
    """With its descendants."""
    try:
        own = re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", Path(f"/proc/{process}/status").read_text())
        children = " ".join(path.read_text() for path in Path(f"/proc/{process}/task").glob("*/children"))
    except OSError:  # it has just ended
        return 0
    return sum(map(int, own)) + sum(kibibytes_of(int(child)) for child in children.split())


def measured(*arguments: str | Path) -> tuple[float, float, str]:
    """A command's CPU seconds, its peak megabytes, and its report's last line."""
    before, peak = children_seconds(), 0
    with subprocess.Popen([sys.executable, "-m", "parity", *arguments], stdout=subprocess.PIPE, text=True) as audit:
        while audit.poll() is None:
            peak = max(peak, kibibytes_of(audit.pid))
            time.sleep(0.05)
        report = audit.stdout.read()
    if audit.returncode not in (0, 1):
        sys.exit(audit.returncode)
    return children_seconds() - before, peak * 1024 / 1e6, report.splitlines()[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama", type=Path)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--fault", action="store_true", help="make one layer's attention scale 5%% too large")
    parser.add_argument("--last-logits", action="store_true", help="save only the last token's logits")
    parser.add_argument("--replay", action="store_true", help="measure the replay of a trace")
    given = parser.parse_args()
    if not given.model.exists():
        write_large_layers(given.model)
    with tempfile.TemporaryDirectory() as folder, np.errstate(over="ignore"):
        llama = ("--llama", given.llama) if given.llama else ()
        if given.replay:
            trace, tokens = Path(folder, "trace.gguf"), ",".join(str(at % 900 + 100) for at in range(given.tokens))
            measured("trace", given.model, *llama, "--tokens", tokens, "--steps", "0", "-o", trace)
            print(f"the trace takes {trace.stat().st_size / 1e6:,.0f} MB")
            seconds, megabytes, outcome = measured("replay", trace, "--model", given.model)
        else:
            rows = 1 if given.last_logits else given.tokens
            for name, values in run_engine(open_model(given.model), given.tokens, given.fault, rows):
                np.save(Path(folder, name), values)
            seconds, megabytes, outcome = measured("audit", folder, "--model", given.model, *llama)
    print(f"{given.tokens:,} tokens: {seconds:.1f} CPU seconds, {megabytes:.0f} MB  {outcome}")


if __name__ == "__main__":
    main()
