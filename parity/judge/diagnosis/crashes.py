"""Finds which buffer a kernel left, and on which side, or what else ends it."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from parity.inputs.case import Case
from parity.inputs.decoder_case import DecoderCase
from parity.judge.diagnosis.causes import FIXES, Diagnosis
from parity.judge.diagnosis.description import misdescribed
from parity.judge.diagnosis.lab import ROOMY, Inconclusive, Lab, last_passing
from parity.judge.diagnosis.lengths import block_stride
from parity.judge.diagnosis.words import counted
from parity.native.invoke import Invocation
from parity.native.placement import Layout
from parity.native.subject import Fault

TRESPASSES = {
    "before the start": "write-before-start",
    "past the end": "write-past-end",
    "between the rows": "stride",
    "changed its input": "input-changed",
}
BUFFERS = ("w", "x", "out", "bias", "importance", "scratch", "packed")
CACHE_LINE = 64


def _shape(case: Case) -> str:
    tokens = f", {counted(case.tokens, 'token')}" if case.op.section == "matmul" else ""
    return f"K = {case.k}, {counted(case.rows, 'row')}{tokens}"


def _dies(lab: Lab, case: Case, layout: Layout = ROOMY) -> bool:
    return lab.run(case, layout).output is None


def evident_cause(fault: Fault) -> str:
    """What the fault shows without any experiment."""
    if fault.kind == "trespass":
        return next(cause for words, cause in TRESPASSES.items() if words in fault.what)
    return fault.kind.lower() if fault.kind.lower() in FIXES else "signal"


def _trespass(fault: Fault, case: Case) -> Diagnosis:
    cause = evident_cause(fault)
    return Diagnosis(cause, fault.what if cause == "input-changed" else f"{fault.what} ({_shape(case)})")


def _buffers(lab: Lab) -> list[str]:
    kernel, case = lab.subject.kernel, lab.case
    roles = lab.subject.roles | (kernel.pack.roles if kernel.pack else set())
    known = (*(it.role for it in case.spec.operands), "out") if isinstance(case, DecoderCase) else BUFFERS
    return [role for role in known if role in roles]


def _placement(lab: Lab) -> Diagnosis | None:
    """The kernel survives when every buffer has room and is aligned. Takes that from one buffer at a time."""
    case, layout = lab.case, lab.finding.layout
    role = next((role for role in _buffers(lab) if _dies(lab, case, replace(layout, only=role))), None)
    if role is None:
        return None
    if layout.position == "odd" or _dies(lab, case, replace(layout, position="odd", only=role)):
        return Diagnosis("misaligned", f"crashes unless {role} is aligned for vector loads and stores")
    side, cause = (
        ("past the end", "read-past-end") if layout.position == "end" else ("before the start", "read-before-start")
    )
    roomy = lab.output(case, replace(layout, position="roomy"))
    is_right = lab.explains(case, roomy)
    with suppress(Inconclusive):
        if not is_right and (found := block_stride(lab)):
            return replace(found, detail=f"{found.detail}, and so reads {side} of {role}")
    effect = "its values are right" if is_right else "its values are wrong"
    return Diagnosis(cause, f"reads {side} of {role} ({_shape(case)}); with memory there, {effect}")


def _align_codes(invocation: Invocation) -> None:
    """Moves the one block of each buffer so that its codes start a cache line."""
    fmt, x = invocation.case.op.format, invocation.kernel.x
    blocks = {"w": fmt, "x": x} if x else {"out" if invocation.case.op.section == "quantize" else "x": fmt}
    for role, held in blocks.items():
        field = next((name for name in ("qs", "ql") if held.has_field(name)), None)
        if field and not (role == "w" and invocation.kernel.pack):
            lead = bytes(-held.offset_of(field) % CACHE_LINE)
            content = lead + invocation.buffers[role].rows.tobytes()
            invocation.values[role] = invocation.worker.put(f"aligned {role}", content) + len(lead)


def _anywhere(lab: Lab) -> Diagnosis | None:
    """It dies wherever its buffers lie."""
    case, layout = lab.case, replace(lab.finding.layout, position="roomy")
    if isinstance(case, DecoderCase):
        return None
    has_null_bias = lab.subject.has_bias and case.bias is None and lab.subject.kernel.null_bias
    if has_null_bias and not _dies(lab, replace(case, bias=np.zeros(case.rows, np.float32)), layout):
        return Diagnosis("null-bias", "crashes when bias is NULL, and runs when it is zeros")
    block = lab.random(lab.unit, rows=1, tokens=1)
    if lab.run(block, prepare=_align_codes).output is not None and _dies(lab, block):
        return Diagnosis("misaligned", "crashes unless a block's codes are aligned for vector loads and stores")
    return None


def _sizes(lab: Lab, fault: Fault, cause: str) -> Diagnosis | None:
    """Whether it is the length of the rows that ends it."""
    case, step = lab.case, lab.unit
    if isinstance(case, DecoderCase):
        return None

    def survives(k: int) -> bool:
        return not _dies(lab, lab.random(k, min(case.rows, 16), min(case.tokens, 8)))

    longest = max((k for k in lab.tally.lengths if k < case.k), default=0)
    if longest and survives(longest):
        limit = last_passing(survives, longest // step * step, case.k, step)
        if not survives(1 << (2 * limit).bit_length()):
            return Diagnosis("length-limit", f"for K > {limit}, {fault.what}")
    multiple = next((k for k in (2 * step, 4 * step, 8 * step) if case.k % k and survives(k)), None)
    if multiple and not survives(case.k):
        return Diagnosis(cause, f"runs at K = {multiple}, but at K = {case.k} {fault.what}", FIXES["dropped-tail"])
    return None


def diagnose_fault(lab: Lab, fault: Fault) -> Diagnosis:
    if fault.kind in ("trespass", "SIGSEGV", "SIGBUS"):
        with suppress(Inconclusive):
            if found := misdescribed(lab):
                return found
    if fault.kind == "trespass":
        return _trespass(fault, lab.case)
    cause = evident_cause(fault)
    if fault.kind in ("float-mode", "shape"):
        return Diagnosis(cause, fault.what)
    found, ruled_out = None, ""
    with suppress(Inconclusive):
        if fault.kind in ("SIGSEGV", "SIGBUS"):
            roomy = lab.run(lab.case, replace(lab.finding.layout, position="roomy"))
            if roomy.fault and roomy.fault.kind == "trespass":
                return _trespass(roomy.fault, lab.case)
            if roomy.output is None:
                found, ruled_out = _anywhere(lab), ", even with aligned buffers and 4 KiB of room around each"
            else:
                found = _placement(lab)
        if not found and fault.kind not in ("timeout", "SIGILL"):
            found = _sizes(lab, fault, cause)
    return found or Diagnosis(cause, f"{fault.what} ({_shape(lab.case)}){ruled_out}")
