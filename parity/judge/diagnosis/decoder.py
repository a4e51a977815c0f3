"""Causes for the ops of a decoder: the input that the kernel's output answers, or the formula that gives it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity.arrays import Array
from parity.inputs.decoder_case import DecoderCase
from parity.inputs.decoder_cases import decoder_cases
from parity.inputs.decoder_ops import ROPE_MODES
from parity.judge.compare import differing, unwritten
from parity.judge.decoder_bounds import decoder_soundness
from parity.judge.diagnosis.causes import Diagnosis
from parity.judge.diagnosis.formulas import RIGHT_FORMULAS, SLIPS
from parity.judge.diagnosis.lab import Lab, close, require
from parity.judge.diagnosis.recipes import half_toward_zero
from parity.judge.diagnosis.words import listed, ranges

USUAL_SETTINGS = {
    "eps": (0, 1e-5, 1e-6, 1e-7, 1e-8, 1e-12),
    "scale": (1.0,),
    "mode": tuple(ROPE_MODES.values()),
    "dims": (0,),
    "freq_base": (1e4, 1e5, 5e5, 1e6),
    "freq_scale": (1.0,),
    "attn_factor": (1.0,),
}
MODE_WORDS = {0: "rotates neighbouring elements (mode normal)", 2: "pairs element i with i + dims / 2 (mode neox)"}
Run = tuple[DecoderCase, Array]


def _runs(lab: Lab) -> list[Run]:
    """The deciding run, which may be too small to tell hypotheses apart, and the op's other cases."""
    assert isinstance(lab.case, DecoderCase)
    assert lab.finding.output is not None
    cases = (it for it in decoder_cases(lab.op) if isinstance(it, DecoderCase) and lab.subject.takes(it))
    return [(lab.case, lab.finding.output), *((it, it.canonical(lab.output(it))) for it in cases if not it.advisory)]


def tail(lab: Lab) -> Diagnosis | None:
    """In each run the wrong values are those after the last whole vector, and they were not touched."""
    require(lab.op.section != "set_rows")
    runs = [(case, got, decoder_soundness(case, got).bad) for case, got in _runs(lab)]

    def stops_short(case: DecoderCase, got: Array, bad: Array | None, width: int) -> bool:
        start = case.k // width * width
        before = case.canonical(case.x).reshape(got.shape) if case.x.size == got.size else None
        untouched = unwritten(got) | (before is not None and before.dtype == got.dtype and ~differing(got, before))
        return bool(untouched[:, start:].all()) and (bad is None or not bad[:, :start].any())

    for width in (2, 4, 8, 16, 32, 64):
        if all(stops_short(*run, width) for run in runs):
            k = lab.case.k
            left = ranges("element", range(k // width * width, k))
            return Diagnosis("dropped-tail", f"leaves the tail after whole steps of {width} alone: at K = {k}, {left}")
    return None


def _changes(case: DecoderCase) -> Iterator[tuple[Diagnosis, DecoderCase]]:
    """The same for every case of an op, in the same order."""
    spec, others = case.spec, case.others

    def changed(role: str, factor: float = 1, offset: float = 0) -> DecoderCase:
        return replace(case, others={**others, role: others[role] * factor + offset}) if role in others else case

    for name in spec.settings:
        for value in USUAL_SETTINGS[name]:
            acts = "rotates the whole head" if name == "dims" else f"acts as if {name} were {value:g}"
            detail = f"always {MODE_WORDS[int(value)] if name == 'mode' else acts}"
            yield Diagnosis("setting", detail), replace(case, given={**case.given, name: value})
    for role in (it.role for it in spec.operands if it.neutral is not None):
        without = {name: array for name, array in others.items() if name != role}
        yield Diagnosis("operand", f"ignores {role}"), replace(case, others=without)
    if "y" in others:
        yield Diagnosis("operand", "has x and y swapped"), replace(case, x=others["y"], others={"y": case.x})
        yield Diagnosis("operand", "negates y"), changed("y", -1)
    if case.op.section == "soft_max":
        yield Diagnosis("operand", "multiplies the mask by scale too"), changed("mask", case.settings["scale"])
    if case.op.section == "rms_norm":
        weight = others.get("weight", np.ones(case.k, np.float32))
        yield Diagnosis("operand", "multiplies by 1 + weight"), replace(case, others={"weight": weight + 1})
    if case.op.section == "rope":
        yield Diagnosis("operand", "rotates the other way"), changed("positions", -1)
    for role in others.keys() & {"positions", "indices"}:
        for offset in (1, -1):
            yield Diagnosis("operand", f"takes {role} {offset:+d}"), changed(role, offset=offset)
        in_turn = {**others, role: np.arange(len(others[role]))}
        yield Diagnosis("operand", f"counts 0, 1, 2, ... in place of {role}"), replace(case, others=in_turn)


def _is_answer(case: DecoderCase, got: Array) -> bool:
    limit = len(case.others.get("cache", case.x))
    return case.others.get("indices", np.zeros(1)).max() < limit and decoder_soundness(case, got).bad is None


def other_inputs(lab: Lab) -> Diagnosis | None:
    runs = _runs(lab)
    for changes in zip(*(_changes(case) for case, _ in runs), strict=True):
        if all(_is_answer(case, got) for (_, case), (_, got) in zip(changes, runs, strict=True)):
            found: Diagnosis = changes[0][0]
            return found
    return None


def _stored_halves(case: DecoderCase, got: Array) -> Diagnosis | None:
    stored, finite = got[case.others["indices"]], np.abs(case.x) < 65504
    if got.dtype != np.float16:
        return None
    normal, nearest = finite & (np.abs(case.x) >= 2.0**-14), case.x.astype(np.float16)
    if (stored == nearest)[normal].all() and (stored != nearest)[finite].any():
        return Diagnosis("subnormal-scale", "flushes or misrounds subnormal halves")
    if (stored == half_toward_zero(case.x))[normal].all() and (stored != nearest)[normal].any():
        return Diagnosis("truncation", "cuts values to half precision, where the reference rounds to nearest")
    return None


def wrong_formula(lab: Lab) -> Diagnosis | None:
    runs = _runs(lab)
    case, got = runs[0]
    if lab.op.section == "set_rows":
        return _stored_halves(case, got)
    if lab.op.section == "soft_max" and not np.isfinite(got).all():
        scores = case.x * np.float32(case.settings["scale"]) + case.others.get("mask", 0)
        if lab.is_right(replace(case, x=scores - scores.max(axis=1, keepdims=True), given={}, others={})):
            return Diagnosis(
                "not-stabilized", "overflows or underflows in exp: it is right once the row's largest is 0"
            )
    if (
        lab.op.section in ("silu", "swiglu")
        and np.isnan(got).any()
        and lab.is_right(replace(case, x=case.x.clip(-80, 80)))
    ):
        return Diagnosis("not-stabilized", "gives NaN where exp overflows", "compute x / (1 + exp(-x))")
    ordinary = [runs[0], *(run for run in runs if "real" in run[0].name or "length-37" in run[0].name)]
    for detail, slip in SLIPS.get(lab.op.section, {}).items():
        values = [(slip(case), got) for case, got in ordinary]
        if all(
            (close(got, want, np.abs(want) + 1e-3, 2.0**-14) | ~np.isfinite(want + got)).all()
            and np.isfinite(want).any()
            for want, got in values
        ):
            return Diagnosis("wrong-formula", detail)
    return None


def other_formula(lab: Lab) -> Diagnosis:
    """A sound kernel. Tries the usual ways to write the op, in float32."""
    runs = [run for run in _runs(lab) if run[0].x.size <= 1200]
    fitting = [
        detail
        for detail, formula in RIGHT_FORMULAS.get(lab.op.section, dict)().items()
        if runs
        and not any(differing(case.canonical(formula(case).reshape(got.shape)), got).any() for case, got in runs)
    ]
    if lab.tally.matches and not fitting:
        return Diagnosis("other-formula", f"computes it as {lab.tally.matches[0]} does, not as {lab.tally.closest}")
    if not fitting:
        detail = "is the right function within float32 rounding, but none of the usual ways to write it gives its bits"
        return Diagnosis("other-order", detail, "follow llama.cpp's steps, or pass --accept rounding")
    twins = f". These inputs cannot tell that from: {listed(fitting[1:2])}" if fitting[1:] else ""
    return Diagnosis("fused-multiply-add" if "(FMA)" in fitting[0] else "other-formula", fitting[0] + twins)
