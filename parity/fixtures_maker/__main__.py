"""`python -m parity.fixtures_maker --llama DIR -o fixtures`"""

import re
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from parity.errors import ParityError
from parity.fixtures_maker.activations import received_rows, spread_rows
from parity.fixtures_maker.quantize import quantize_model, quantize_rows
from parity.fixtures_maker.smollm import REPOSITORY, SmolLM
from parity.formats import FORMATS
from parity.inputs.gguf_reader import read_gguf
from parity.inputs.gguf_writer import GgufOutput, gguf_kind
from parity.overwrite import Output, OutputKind, check_outputs, starts_with
from parity.trace.file import TRACE, Trace
from parity.trace.libllama import Installation, locate
from parity.trace.options import Options
from parity.trace.record import record_trace

LAYERS, TOKENS = 2, 1024
OVERRIDES = {"ffn_up": "Q4_0", "ffn_gate": "Q4_0"}  # Q4_K_M alone would leave the model without Q4_0
WHOLE_MIXES = ("Q4_K_M", "Q8_0", "Q4_0")
SLICED_WEIGHT, SLICE_ROWS, ACTIVATION_ROWS = "blk.5.ffn_down.weight", 16, 32
ACTIVATIONS, SLICES = "parity-activations", "parity-slices"  # their files' architectures
TRACE_PROMPT = "The same bits on every machine"
TEXT = (
    "The ferry left at 7:45, before the fog had lifted. Nobody on board knew why the lighthouse was dark, "
    "and the captain, who had crossed these waters for thirty years, asked for a second cup of coffee. "
    '"Is it far?" said a child.'
)
# `SmolLM.write` gives a model this name, which no converter does.
MODEL_NAME = re.escape(REPOSITORY).encode() + rb", \d+ layers, \d+ tokens"
MODEL = OutputKind("a fixture model", starts_with(rb"GGUF.*general\.name.{12}" + MODEL_NAME))
WHOLE_MODELS = {f"smollm2-135m-{mix}.gguf": MODEL for mix in WHOLE_MIXES}
FILES = {
    "model.gguf": MODEL,
    "trace.gguf": TRACE,
    "activations.gguf": gguf_kind("a file of activations", ACTIVATIONS),
    "slices.gguf": gguf_kind("a file of slices", SLICES),
}


def make_fixtures(
    llama: Annotated[Path, typer.Option(help="The pinned llama.cpp: the folder that `make reference` prints.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.")],
    whole: Annotated[
        bool, typer.Option("--whole", help="Write all 30 layers as Q4_K_M, Q8_0 and Q4_0 instead.")
    ] = False,
) -> None:
    """Remake model.gguf, slices.gguf, activations.gguf and trace.gguf."""
    output.mkdir(parents=True, exist_ok=True)
    check_outputs(Output("-o", output / name, kind) for name, kind in (WHOLE_MODELS if whole else FILES).items())
    files, original = locate(llama), SmolLM()
    with tempfile.TemporaryDirectory() as folder:
        full, cut, run = (Path(folder, name) for name in ("full.gguf", "cut.gguf", "run.gguf"))
        original.write(full)
        if whole:
            for name, mix in zip(WHOLE_MODELS, WHOLE_MIXES, strict=True):
                quantize_model(files, full, output / name, mix)
            return
        original.write(cut, LAYERS, TOKENS)
        quantize_model(files, cut, output / "model.gguf", "Q4_K_M", OVERRIDES)
        record_trace(output / "model.gguf", llama, TRACE_PROMPT, output / "trace.gguf")
        _write_rows(files, full, record_trace(full, llama, TEXT, run, Options(steps=0)), output)


def _write_rows(files: Installation, model: Path, run: Trace, output: Path) -> None:
    received = received_rows(run)
    with GgufOutput(output / "activations.gguf", ACTIVATIONS) as file:
        for k in sorted({rows.shape[1] for rows in received.values()}):
            file.add(str(k), spread_rows(received, k, ACTIVATION_ROWS))

    weight = read_gguf(model).tensors[SLICED_WEIGHT]
    rows = weight.format.dequantize(weight.data[:SLICE_ROWS])
    importance = np.square(received[SLICED_WEIGHT], dtype=np.float64).mean(axis=0).astype(np.float32)
    with GgufOutput(output / "slices.gguf", SLICES) as file:
        for name, blocks in quantize_rows(files, rows, importance).items():
            file.add(name, blocks, FORMATS[name])
        file.add("importance", importance)


if __name__ == "__main__":
    try:
        typer.run(make_fixtures)
    except (ParityError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
