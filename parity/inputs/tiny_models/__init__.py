"""A tiny model of each architecture, with random weights and the features of the real ones that shape the graph.

Each is a function that writes a GGUF file at a path.
"""

from collections.abc import Callable
from pathlib import Path

from parity.inputs.tiny_models import dense, encoders, experts, recurrent

WriteModel = Callable[[Path], None]

DECODERS: dict[str, WriteModel] = {
    "llama": dense.llama,
    "mixtral": experts.mixtral,
    "qwen3": dense.qwen3,
    "qwen3moe": experts.qwen3moe,
    "qwen35": recurrent.qwen35,
    "gemma3": dense.gemma3,
    "gemma4": dense.gemma4,
    "gpt-oss": experts.gpt_oss,
    "deepseek2": experts.deepseek2,
    "mamba": recurrent.mamba,
    "mamba2": recurrent.mamba2,
    "gpt2": dense.gpt2,
}
ENCODERS: dict[str, WriteModel] = {"bert": encoders.bert, "t5": encoders.t5}
