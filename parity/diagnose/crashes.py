"""Finds why a kernel crashes: which buffer it overran and on which side, or what else ends it."""

from contextlib import suppress
from dataclasses import replace

from parity.diagnose.calling import first_call, late_writes
from parity.diagnose.misdescribed import misdescribed
from parity.diagnose.trials import Trials
from parity.formats.base import offset_of
from parity.ops.base import (
    FIXES,
    ROOMY,
    Case,
    CSignature,
    Diagnosis,
    Diagnostics,
    Fault,
    Inconclusive,
    Layout,
    last_passing,
    size_text,
)
from parity.subjects.invocation import Invocation

STRAY_WRITES = ("write-before-start", "write-past-end", "stride", "input-changed")
BAD_ACCESSES = ("sigsegv", "sigbus")
CACHE_LINE = 64
KEEP_INSIDE = "keep the last vector, tile or look-ahead inside the buffer"


def _crashes(trials: Trials, case: Case, layout: Layout = ROOMY) -> bool:
    return trials.run(case, layout).output is None


def _stray_write(fault: Fault, case: Case) -> Diagnosis:
    return Diagnosis(fault.cause, fault.what if fault.cause == "input-changed" else f"{fault.what} ({size_text(case)})")


def _crash_by_placement(trials: Trials) -> Diagnosis | None:
    """For a kernel that survives with aligned buffers and room around them, finds the one buffer that needs that."""
    lab, case, layout = trials.lab, trials.case, trials.finding.layout
    role = next(
        (role for role in trials.kernel.buffers.roles if _crashes(trials, case, replace(layout, only=role))), None
    )
    if role is None:
        return None
    if layout.position == "odd" or _crashes(trials, case, replace(layout, position="odd", only=role)):
        return Diagnosis("misaligned", f"crashes unless {role} is aligned for vector loads and stores")
    side = "past the end" if layout.position == "end" else "before the start"
    cause = "read-past-end" if layout.position == "end" else "read-before-start"
    is_right = lab.is_right(case, replace(layout, position="roomy"))
    if not is_right:
        with suppress(Inconclusive):
            for experiment in Diagnostics.of(case.op).overrun_experiments.values():
                if found := experiment(lab):
                    return replace(found, detail=f"{found.detail}, and so reads {side} of {role}")
    effect = "its values are right" if is_right else "its values are wrong"
    detail = f"reads {side} of {role} ({size_text(case)}); with memory there, {effect}"
    return Diagnosis(cause, detail, KEEP_INSIDE if is_right else f"check how it computes its indices into {role}")


def _align_codes(invocation: Invocation) -> None:
    """Moves the one block of each buffer so that its codes start a cache line."""
    op, kernel = invocation.case.op, invocation.kernel
    for operand in (*op.operands, *op.results()):
        fmt, role = op.format_of(operand, kernel.x), operand.role
        codes = next(filter(fmt.has_field, ("qs", "ql")), None)
        if codes and role in invocation.buffers and not (role == CSignature.of(op).packs and kernel.pack):
            lead = bytes(-offset_of(fmt, codes) % CACHE_LINE)
            content = lead + invocation.buffers[role].rows.tobytes()
            invocation.values[role] = invocation.worker.put(f"aligned {role}", content) + len(lead)


def _crash_in_any_placement(trials: Trials) -> Diagnosis | None:
    """For a kernel that crashes wherever its buffers lie, tries a NULL operand and unaligned codes as the cause."""
    case, kernel, layout = trials.case, trials.kernel, replace(trials.finding.layout, position="roomy")
    without_nulls = replace(kernel, takes_null=False)
    nulls = [
        operand
        for operand in case.op.operands
        if operand.neutral is not None and operand.role not in case and kernel.buffers.gets_null_for(operand)
    ]
    for operand in nulls:
        if operand.role in kernel.roles and trials.run(case, layout, described=without_nulls).output is not None:
            neutral = "ones" if operand.neutral else "zeros"
            fix = None if operand.null else f"test {operand.role} for NULL, or take takes_null out of the manifest"
            return Diagnosis("null-bias", f"crashes when {operand.role} is NULL, and runs when it is {neutral}", fix)
    if all(storage.format.block_size == 1 for storage in kernel.buffers.storages.values()):
        return None
    block = trials.lab.random(trials.lab.unit, rows=1, tokens=1)
    if trials.run(block, prepare=_align_codes).output is not None and _crashes(trials, block):
        return Diagnosis("misaligned", "crashes unless a block's codes are aligned for vector loads and stores")
    return None


def _crash_by_length(trials: Trials, fault: Fault) -> Diagnosis | None:
    """Finds a kernel that crashes only above some K, or only where K is no multiple of its tile."""
    case, step = trials.case, trials.lab.unit

    def survives(k: int) -> bool:
        return not _crashes(trials, trials.lab.random(k, min(case.sizes[case.op.axes[-1]], 16), min(case.tokens, 8)))

    longest = max((k for k in trials.tally.lengths if k < case.k), default=0)
    if longest and survives(longest):
        limit = last_passing(survives, longest // step * step, case.k, step)
        if not survives(1 << (2 * limit).bit_length()):
            return Diagnosis("length-limit", f"for K > {limit}, {fault.what}")
    multiple = next((k for k in (2 * step, 4 * step, 8 * step) if case.k % k and survives(k)), None)
    if multiple and not survives(case.k):
        detail = f"runs at K = {multiple}, but at K = {case.k} {fault.what}"
        return Diagnosis(fault.cause, detail, FIXES["dropped-tail"])
    return None


def diagnose_fault(trials: Trials, fault: Fault) -> Diagnosis:
    """The cause of a crash, a hang, or a write outside the output."""
    if fault.cause in (*STRAY_WRITES, *BAD_ACCESSES):
        for experiment in (late_writes, misdescribed, first_call):
            with suppress(Inconclusive):
                if found := experiment(trials):
                    return found
    if fault.cause in STRAY_WRITES:
        return _stray_write(fault, trials.case)
    if fault.verdict == "wrong":
        return Diagnosis(fault.cause, fault.what)
    found, ruled_out = None, ""
    with suppress(Inconclusive):
        if fault.cause in BAD_ACCESSES and trials.subject.in_worker:
            roomy = trials.run(trials.case, replace(trials.finding.layout, position="roomy"))
            if roomy.fault and roomy.fault.cause in STRAY_WRITES:
                return _stray_write(roomy.fault, trials.case)
            if roomy.output is None:
                found = _crash_in_any_placement(trials)
                ruled_out = ", even with aligned buffers and 4 KiB of room around each"
            else:
                found = _crash_by_placement(trials)
        if not found and not fault.is_runaway and fault.cause != "sigill":
            found = _crash_by_length(trials, fault)
    return found or Diagnosis(fault.cause, f"{fault.what} ({size_text(trials.case)}){ruled_out}")
