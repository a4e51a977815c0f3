"""`python -m tests.trace.experts_fixture LLAMA_DIR FOLDER` writes the fixtures' expert model and its trace."""

import sys
from pathlib import Path

from parity.inputs.tiny_models.experts import gpt_oss
from parity.trace.options import Options
from parity.trace.record import record_trace
from tests.trace.architectures import PROMPT

MODEL, TRACE = "experts.gguf", "experts-trace.gguf"
OPTIONS = Options(steps=2, threads=2, flash_attention=True)


def write_model(path):
    gpt_oss(path, width=64, head=32, experts=4, used=2, expert_width=32, window=4)
    return path


if __name__ == "__main__":
    llama, folder = map(Path, sys.argv[1:])
    record_trace(write_model(folder / MODEL), llama, PROMPT[:10], folder / TRACE, OPTIONS)
