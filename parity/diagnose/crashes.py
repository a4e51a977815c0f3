"""Finds which buffer a kernel left, and on which side, or what else ends it."""

from contextlib import suppress
from dataclasses import replace

from parity.diagnose.calling import first_call, late_writes
from parity.diagnose.misdescribed import misdescribed
from parity.diagnose.trials import Trials
from parity.ops.base import FIXES, ROOMY, Case, Diagnosis, Fault, Inconclusive, Layout, last_passing
from parity.subjects.invocation import Invocation

TRESPASSES = ("write-before-start", "write-past-end", "stride", "input-changed")
BAD_ACCESSES = ("sigsegv", "sigbus")
CACHE_LINE = 64


def _dies(trials: Trials, case: Case, layout: Layout = ROOMY) -> bool:
    return trials.run(case, layout).output is None


def _trespass(fault: Fault, case: Case) -> Diagnosis:
    return Diagnosis(fault.cause, fault.what if fault.cause == "input-changed" else f"{fault.what} ({case.size_text})")


def _placement(trials: Trials) -> Diagnosis | None:
    """The kernel survives when every buffer has room and is aligned. Takes that from one buffer at a time."""
    lab, case, layout = trials.lab, trials.case, trials.finding.layout
    role = next((role for role in trials.kernel.buffers if _dies(trials, case, replace(layout, only=role))), None)
    if role is None:
        return None
    if layout.position == "odd" or _dies(trials, case, replace(layout, position="odd", only=role)):
        return Diagnosis("misaligned", f"crashes unless {role} is aligned for vector loads and stores")
    side = "past the end" if layout.position == "end" else "before the start"
    cause = "read-past-end" if layout.position == "end" else "read-before-start"
    is_right = lab.is_right(case, replace(layout, position="roomy"))
    with suppress(Inconclusive):
        for experiment in () if is_right else case.op.overrun_experiments.values():
            if found := experiment(lab):
                return replace(found, detail=f"{found.detail}, and so reads {side} of {role}")
    effect = "its values are right" if is_right else "its values are wrong"
    return Diagnosis(cause, f"reads {side} of {role} ({case.size_text}); with memory there, {effect}")


def _align_codes(invocation: Invocation) -> None:
    """Moves the one block of each buffer so that its codes start a cache line."""
    op, kernel = invocation.case.op, invocation.kernel
    for operand in (*op.operands, *op.results()):
        held, role = op.format_of(operand, kernel.x), operand.role
        codes = next(filter(held.has_field, ("qs", "ql")), None)
        if codes and role in invocation.buffers and not (role == op.packs and kernel.pack):
            lead = bytes(-held.offset_of(codes) % CACHE_LINE)
            content = lead + invocation.buffers[role].rows.tobytes()
            invocation.values[role] = invocation.worker.put(f"aligned {role}", content) + len(lead)


def _anywhere(trials: Trials) -> Diagnosis | None:
    """It dies wherever its buffers lie."""
    case, kernel, layout = trials.case, trials.kernel, replace(trials.finding.layout, position="roomy")
    nulls = [
        it for it in case.op.operands if it.neutral is not None and it.role not in case and kernel.gets_null_for(it)
    ]
    for operand in (it for it in nulls if it.role in kernel.roles):
        if trials.run(case, layout, described=replace(kernel, takes_null=False)).output is not None:
            neutral = "ones" if operand.neutral else "zeros"
            fix = None if operand.null else f"test {operand.role} for NULL, or take takes_null out of the manifest"
            return Diagnosis("null-bias", f"crashes when {operand.role} is NULL, and runs when it is {neutral}", fix)
    if all(it.format.block_size == 1 for it in kernel.storages.values()):
        return None
    block = trials.lab.random(trials.lab.unit, rows=1, tokens=1)
    if trials.run(block, prepare=_align_codes).output is not None and _dies(trials, block):
        return Diagnosis("misaligned", "crashes unless a block's codes are aligned for vector loads and stores")
    return None


def _length(trials: Trials, fault: Fault) -> Diagnosis | None:
    """Whether it is the length of the rows that ends it."""
    case, step = trials.case, trials.lab.unit

    def survives(k: int) -> bool:
        return not _dies(trials, trials.lab.random(k, min(case.sizes[case.op.axes[-1]], 16), min(case.tokens, 8)))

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
    if fault.cause in (*TRESPASSES, *BAD_ACCESSES):
        for experiment in (late_writes, misdescribed, first_call):
            with suppress(Inconclusive):
                if found := experiment(trials):
                    return found
    if fault.cause in TRESPASSES:
        return _trespass(fault, trials.case)
    if fault.verdict == "wrong":
        return Diagnosis(fault.cause, fault.what)
    found, ruled_out = None, ""
    with suppress(Inconclusive):
        if fault.cause in BAD_ACCESSES and trials.subject.in_worker:
            roomy = trials.run(trials.case, replace(trials.finding.layout, position="roomy"))
            if roomy.fault and roomy.fault.cause in TRESPASSES:
                return _trespass(roomy.fault, trials.case)
            if roomy.output is None:
                found, ruled_out = _anywhere(trials), ", even with aligned buffers and 4 KiB of room around each"
            else:
                found = _placement(trials)
        if not found and not fault.is_runaway and fault.cause != "sigill":
            found = _length(trials, fault)
    return found or Diagnosis(fault.cause, f"{fault.what} ({trials.case.size_text}){ruled_out}")
