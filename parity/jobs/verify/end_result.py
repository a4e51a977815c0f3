"""Stage 6: what the real llama.cpp computes, against the original's output."""

import numpy as np

from parity.arrays import Floats
from parity.jobs.audit.logits import logit_shift
from parity.jobs.audit.tokens import TINY, finite, lengths
from parity.jobs.verify.results import Agreement, EndResult, Finding, StageReport

# The graph's stage computes llama.cpp's nodes itself, so only this run shows a fault in llama.cpp's own kernels. With
# float32 weights they round only in the F16 cache and in tables, which leaves about 0.001.
MAX_ERROR_WITHOUT_QUANTIZATION = 0.05


def _agreement(got: Floats, want: Floats, are_logits: bool) -> Agreement:
    if got.size != want.size:  # another pooling
        return Agreement(None)
    ours, theirs = got.reshape(want.shape).astype(np.float64), want.astype(np.float64)
    with np.errstate(all="ignore"):
        error = finite(float(np.median(lengths(ours - theirs) / np.maximum(lengths(theirs), TINY))))
        if not are_logits:
            return Agreement(error)
        shift = logit_shift(ours, theirs)
    return Agreement(error, finite(np.maximum(shift.divergences.mean(), 0)), float(np.mean(shift.gaps == 0)))


def _text(agreement: Agreement) -> str:
    if agreement.error is None:
        return "an output that is not finite, or has another shape"
    if agreement.kl_divergence is None:
        return f"a relative error of {agreement.error:.2g}"
    return f"KL divergence {agreement.kl_divergence:.2g}, and the same top token at {agreement.same_top_token:.0%}"


def end_result(
    report: StageReport, tokens: int, got: Floats, restored: Floats, want: Floats, are_logits: bool, is_explained: bool
) -> EndResult:
    """`got` is from the file, and `restored` from the checkpoint's weights in llama.cpp.

    `is_explained` says that an earlier stage has found why they may differ.
    """
    total, rest = _agreement(got, want, are_logits), _agreement(restored, want, are_logits)
    quantization = _agreement(got, restored, are_logits)
    report.otherwise = "measured"  # how much quantization may cost is for the user to say
    report.summary = (
        f"on {tokens} tokens, {_text(total)}\n"
        f"the file's weights and types alone give {_text(quantization)}\n"
        f"llama.cpp with the checkpoint's weights gives {_text(rest)}"
    )
    if not is_explained and (total.error is None or rest.error is None or rest.error > MAX_ERROR_WITHOUT_QUANTIZATION):
        detail = f"llama.cpp's own kernels give {_text(rest if total.error else total)}; `parity audit` a trace of it"
        report.findings.append(Finding("graph", detail, size=rest.error))
    return EndResult(tokens, total, quantization, rest)
