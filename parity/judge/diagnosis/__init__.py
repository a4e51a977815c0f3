"""Finds out, by experiment, why a kernel's bits are not llama.cpp's.

A cause is named only when a probe shows it directly, or when recomputing with it gives the kernel's output.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from parity.inputs.case import PART
from parity.inputs.decoder_case import DecoderCase
from parity.judge.compare import unwritten
from parity.judge.diagnosis import calling, decoder, inside, integers, lengths, quantizers, reading, scales, shapes
from parity.judge.diagnosis.causes import FIXES, Diagnosis
from parity.judge.diagnosis.crashes import diagnose_fault
from parity.judge.diagnosis.description import misdescribed
from parity.judge.diagnosis.lab import Inconclusive, Lab, Trial
from parity.judge.diagnosis.orders import diagnose_order
from parity.judge.diagnosis.words import listed, ranges
from parity.judge.result import Result
from parity.judge.tally import Tally
from parity.native.subject import Outcome
from parity.reference.oracle import Oracle

__all__ = ["FIXES", "diagnose"]

# What an experiment rules out by finding nothing. Later ones count on the earlier ones having found nothing.
Experiments = dict[str, Callable[[Lab], Diagnosis | None]]


def _unwritten(lab: Lab) -> Diagnosis | None:
    output, bad = lab.finding.output, lab.finding.bad
    assert output is not None
    assert bad is not None
    if not unwritten(output)[bad].all():
        return None
    columns = ranges(
        "row" if lab.is_matmul else "byte" if output.itemsize == 1 else "position", np.flatnonzero(bad.any(axis=0))
    )
    return Diagnosis("not-written", f"the output is not written at K = {lab.case.k}, for {columns}")


CALLING: Experiments = {
    "other args or types in the manifest": misdescribed,
    "state kept between calls": calling.state,
    "the old contents of out": calling.old_contents,
    "addresses, strides and row splits": calling.placement,
    "the bias": calling.bias,
    "the size of the batch": shapes.shape,
}
LENGTHS: Experiments = {"a dropped tail": lengths.coverage, "unwritten output": _unwritten}
BLOCKS: Experiments = {
    "the size of a block": lengths.block_stride,
    "a sum that does not start at 0": integers.starting_value,
    "a fault between blocks": lengths.several_blocks,
    "its own quantizer": inside.wrong_quantizer,
    "a constant factor": scales.constant_factor,
    "the order of the fields": scales.field_offsets,
    "16-bit floats": scales.precision,
    "misread scales": scales.ordinary_scales,
    "the layout of a block": reading.layout,
    "signs": integers.single_products,
    "saturation and overflow": integers.integer_sums,
    "subnormal and huge scales": scales.extreme_scales,
}
DECODER: Experiments = {
    "a dropped tail": decoder.tail,
    "unwritten output": _unwritten,
    "its settings and operands": decoder.other_inputs,
    "a constant factor": scales.constant_factor,
    "common slips in the formula": decoder.wrong_formula,
}


def _experiments(lab: Lab) -> Experiments:
    if lab.op.section == "quantize":
        return CALLING | LENGTHS | {"the usual ways to scale, round and pack": quantizers.diagnose_quantizer}
    if lab.op.section == "get_rows":
        return CALLING | DECODER | BLOCKS
    return CALLING | DECODER if isinstance(lab.case, DecoderCase) else CALLING | LENGTHS | BLOCKS


def _wrong(lab: Lab) -> Diagnosis:
    ruled_out = []
    for subject, experiment in _experiments(lab).items():
        with suppress(Inconclusive):
            if found := experiment(lab):
                return found
            ruled_out.append(subject)
    failing = list(dict.fromkeys(it.case.name.removesuffix(PART) for it in lab.tally.findings if it.verdict == "wrong"))
    which = listed(failing) if len(failing) <= 4 else f"{len(failing)} of {lab.tally.cases} cases"
    return Diagnosis(
        "unexplained",
        f"is wrong on {which}, but no experiment found why. Ruled out: {'; '.join(ruled_out) or 'nothing'}",
    )


def _rounding(lab: Lab) -> Diagnosis | None:
    finding = lab.finding
    if found := calling.state(lab):
        return found
    if finding.cause == "batch-dependent":
        return shapes.batch_dependence(lab)
    if finding.cause:
        return None
    if lab.tally.closest and lab.tally.scores[lab.tally.closest].max_ulp == 0:
        return Diagnosis("signed-zero", "differs only in the sign of zeros")
    if lab.op.section == "quantize":
        return quantizers.diagnose_quantizer(lab)
    if isinstance(lab.case, DecoderCase):
        return decoder.other_formula(lab)
    return diagnose_order(lab) if lab.is_matmul else None


def _investigate(lab: Lab) -> Diagnosis:
    finding, found = lab.finding, None
    if finding.fault:
        return diagnose_fault(lab, finding.fault)
    with suppress(Inconclusive):
        if finding.verdict == "wrong":
            found = _wrong(lab)
        elif finding.verdict == "rounding":
            found = _rounding(lab)
        elif lab.op.section == "quantize":
            found = quantizers.diagnose_quantizer(lab)
    found = found or Diagnosis(finding.cause or "unexplained", finding.detail or "no experiment found the cause")
    with suppress(Inconclusive):
        found = inside.with_methods(lab, found)
    return found


def _observed(outcome: Outcome) -> object:
    return outcome.fault, None if outcome.output is None else outcome.output.tobytes()


def _evidence(lab: Lab) -> object:
    """All that a diagnosis goes by, besides its own trials."""
    tally, finding = lab.tally, lab.finding
    score = tally.scores[tally.closest] if tally.closest else None
    return (
        (lab.subject.kernel, finding.verdict, finding.cause, finding.case.name, finding.case.out_shape, finding.layout),
        (tally.allowed, tally.closest, tally.lengths, score and score.max_ulp),
        _observed(Outcome(finding.output, finding.fault)),
    )


# The builds of a kernel come one after another, and mostly behave alike.
_LATEST: WeakKeyDictionary[Oracle, tuple[object, list[tuple[Trial, Outcome]], Diagnosis]] = WeakKeyDictionary()


def _shared_or_new(lab: Lab) -> Diagnosis:
    """Another build's diagnosis holds for this one if each of its trials gives the same bytes here."""
    evidence, latest = _evidence(lab), None if lab.finding.fault else _LATEST.get(lab.oracle)
    if (
        latest
        and latest[0] == evidence
        and all(_observed(it.on(lab.subject)) == _observed(was) for it, was in latest[1])
    ):
        return latest[2]
    found = _investigate(lab)
    _LATEST[lab.oracle] = evidence, lab.log, found
    return found


def diagnose(result: Result, tally: Tally, oracle: Oracle) -> Result:
    """Fills in `cause`, `detail` and `fix`. It may run the kernel on new cases."""
    finding = tally.deciding()
    if finding is None:
        return result
    try:
        with np.errstate(all="ignore"):
            found = _shared_or_new(Lab(tally, finding, oracle))
    except Exception as error:  # foreign code can return anything, and the verdict must not be lost with the cause
        found = Diagnosis("unexplained", f"{finding.detail or 'differs'}; parity's diagnosis failed with {error!r}")
    return replace(result, cause=found.cause, detail=found.detail, fix=found.fix or FIXES[found.cause])
