"""Tells whether an engine may have run the float32 checkpoint that an F16 model was converted from."""

from collections.abc import Sequence

import numpy as np

from parity.formats import F16, F32
from parity.inputs.gguf_reader import GgufFile
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.spans import Span, reads_f16_weight
from parity.ops.base import NoKernel

MAX_ERROR_OF_SAME_WEIGHTS = 1e-5  # F16's rounding moved GPT-2's and MiniLM's tensors by 7e-5 to 4e-4
SAMPLED_ROWS = 16


def may_have_finer_weights(model: GgufFile, recomputer: Recomputer, spans: Sequence[Span]) -> bool:
    """False if the conversion lost nothing, or if a tensor shows that the engine has the model's very values."""
    spans = [span for span in spans if any(map(reads_f16_weight, span.nodes))]
    if not spans or recomputer.results is not F32 or _is_from_bfloat16(model):
        return False
    # The embedding and the head seldom share a fault with the layers.
    last = next(span for span in spans if span.target.label == spans[-1].target.label)
    return not any(_is_exact(recomputer, span) for span in dict.fromkeys((*spans[:2], last)))


def _is_from_bfloat16(model: GgufFile) -> bool:
    """Whether the F16 weights leave their last three bits unused."""
    samples = (tensor.data[:SAMPLED_ROWS] for tensor in model.tensors.values() if tensor.format is F16)
    return all((sample.view(np.uint16) & 7 != 0).mean() < 0.5 for sample in samples)


def _is_exact(recomputer: Recomputer, span: Span) -> bool:
    try:
        want = recomputer.in_float32(span, {span.target})[span.target]
    except NoKernel:
        return False
    error = np.linalg.norm(recomputer.recorded(span.target) - want)
    return bool(error <= MAX_ERROR_OF_SAME_WEIGHTS * np.linalg.norm(want))
