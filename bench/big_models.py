"""Measures the time and memory of `parity check` on whole models, for one native build. Linux only.

    python bench/big_models.py [MODEL.gguf] [--folder DIR]

MODEL is checked sampled and with --all-rows. Then synthetic models of three sizes are written, checked and removed:
sampled up to 5 GB, which DIR must have room for, and with --all-rows up to 134 million weights.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter

from parity.formats import by_name
from parity.inputs.real import real_weights
from parity.native.compile import kernel_library
from parity.native.targets import best_isa

TYPE = by_name("Q4_K")
K = 4096
LAYER_ROWS = (4096, 4096, 4096, 4096, 14336, 14336, 14336)
LAST_TENSOR_ROWS = 540_000  # over 2^31 elements; it begins below 4 GiB and ends above
ROWS_AT_ONCE = 4093
POLL_SECONDS = 0.05


def write_model(path: Path, tensor_rows: Sequence[int]) -> None:
    """Every row is real blocks in a random order, so that a row read from a wrong offset is another row."""
    blocks = real_weights(TYPE).reshape(-1, TYPE.block_bytes)
    picks = np.random.default_rng(0).integers(len(blocks), size=(ROWS_AT_ONCE, K // TYPE.block_size))
    chunk, row_bytes = blocks[picks].reshape(ROWS_AT_ONCE, -1), TYPE.row_bytes(K)
    with closing(GGUFWriter(path, "llama")) as writer:
        for index, rows in enumerate(tensor_rows):
            kind = GGMLQuantizationType(TYPE.id)
            writer.add_tensor_info(f"blk.{index}.weight", (rows, row_bytes), chunk.dtype, rows * row_bytes, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    with path.open("ab") as file:
        writer.write_padding(file, file.tell())
        for rows in tensor_rows:
            for row in range(0, rows, ROWS_AT_ONCE):
                file.write(chunk[: rows - row].data)


def memory_beyond_files(process: int) -> int:
    """Of a process and all below it, in bytes. Pages that several share count once."""
    total = 0
    with suppress(OSError):  # it may end at any moment
        for line in Path(f"/proc/{process}/smaps_rollup").read_text().splitlines():
            total += 1024 * int(line.split()[1]) if line.startswith(("Pss_Anon", "Pss_Shmem")) else 0
        for listing in Path(f"/proc/{process}/task").glob("*/children"):
            total += sum(memory_beyond_files(int(child)) for child in listing.read_text().split())
    return total


def measure(name: str, model: Path, isa: str, *options: str) -> None:
    command = [sys.executable, "-m", "parity", "check", str(model), "--isa", isa, "-k", "not generated", *options]
    peak, start = 0, time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as check:
        while check.poll() is None:
            peak = max(peak, memory_beyond_files(check.pid))
            time.sleep(POLL_SECONDS)
    seconds = time.monotonic() - start
    cells = (name, f"{model.stat().st_size / 1e6:,.0f}", " ".join(options) or "sampled", f"{seconds:.1f}")
    print("|", " | ".join(cells), f"| {peak / 1e6:.0f} | {check.returncode} | {os.getloadavg()[0]:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, nargs="?")
    parser.add_argument("--folder", type=Path)
    arguments, isa = parser.parse_args(), best_isa().name
    kernel_library(isa)
    print("| Model | MB | Rows | Seconds | MB beyond the mapping | Exit status | Load |\n" + "|---" * 7 + "|")
    if arguments.model:
        measure(arguments.model.name, arguments.model, isa)
        measure(arguments.model.name, arguments.model, isa, "--all-rows")
    sampled = [([*LAYER_ROWS * 7 * quarters, LAST_TENSOR_ROWS * quarters // 4], ()) for quarters in (1, 2, 4)]
    whole = [([K] * count, ("--all-rows",)) for count in (2, 4, 8)]
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for tensor_rows, options in (*sampled, *whole):
            write_model(path := Path(folder) / "synthetic.gguf", tensor_rows)
            measure(f"synthetic, {len(tensor_rows)} tensors", path, isa, *options)


if __name__ == "__main__":
    main()
