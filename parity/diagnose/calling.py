"""Faults in how a kernel takes its call: state, the buffers' old contents, strides and row splits."""

import re
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from parity.arrays import NAN_POISON, POISON, Array, differing, unwritten
from parity.diagnose.trials import Trials
from parity.native.elf import read_elf
from parity.ops.base import ROOMY, Case, CaseMaker, CSignature, Diagnosis, Inconclusive, Layout, axis_noun, require
from parity.subjects.invocation import Invocation, NativeSubject
from parity.words import listed, ranges

STARTS_THREADS = re.compile("pthread_create|thrd_create|GOMP_|__kmpc_fork|St6thread")
SETTLING_SECONDS = 0.03
REPEATS = 8
SPLIT_EVENLY = "make the parts cover all n lines: give part ith those from n * ith / nth up to n * (ith + 1) / nth"


def _same(case: Case, one: Array, other: Array) -> bool:
    return not differing(case.canonical(one), case.canonical(other)).any()


def late_writes(trials: Trials) -> Diagnosis | None:
    """Finds a kernel that starts threads and returns while one of them still writes."""
    subject, invocations = trials.subject, list[Invocation]()
    require(
        isinstance(subject, NativeSubject) and any(map(STARTS_THREADS.search, read_elf(subject.library.path).imports))
    )
    case = trials.case
    for _ in range(3):
        time.sleep(SETTLING_SECONDS)  # for what an earlier call left running
        output = trials.output(case, ROOMY, invocations.append)
        time.sleep(SETTLING_SECONDS)
        if (
            trials.kernel.roles >= set(trials.kernel.buffers.holders)
            and differing(output, invocations[-1].output).any()
        ):
            return Diagnosis("write-after-return", "writes to out after it has returned: a thread is still running")
    return None


def _from_a_new_process(trials: Trials, runs: int) -> list[bytes | None]:
    """The outputs of the failing call, made `runs` times in a new process. None stands for a crash."""
    trials.restart()
    outputs = (trials.run(trials.case, trials.finding.layout).output for _ in range(runs))
    return [None if output is None else trials.case.canonical(output).tobytes() for output in outputs]


def first_call(trials: Trials) -> Diagnosis | None:
    """Finds state or a race by repeating the failing call in a new process.

    With state, the same calls give the same values again in another new process. With a race they do not."""
    require(trials.finding.convicts)
    trials.restart()
    outcome = trials.run(trials.case, trials.finding.layout)
    if outcome.output is None:
        return None
    later = [trials.run(trials.case, trials.finding.layout).output for _ in range(REPEATS)]
    if not all(output is not None and _same(trials.case, output, outcome.output) for output in later):
        if _from_a_new_process(trials, REPEATS) != _from_a_new_process(trials, REPEATS):
            return Diagnosis("not-repeatable", "is not repeatable: the same calls in a new process give other values")
        return Diagnosis("stateful", "gives other values when the same call is made again")
    if not outcome.fault and trials.lab.explains(trials.case, outcome.output):
        return Diagnosis("stateful", "is right as the first call in a new process, and fails after other calls")
    return None


def state(trials: Trials) -> Diagnosis | None:
    """Finds a kernel whose output for one call depends on the calls before it."""
    lab, case, layout = trials.lab, trials.case, trials.finding.layout
    first = lab.output(case, layout)
    if not _same(case, first, lab.output(case, layout)):
        return Diagnosis("stateful", "gives other values when the same call is made again")
    other = replace(CaseMaker.of(case.op).random(lab.noise, case.sizes), given=case.given, fixed=False)
    require(case.op.is_valid(other))
    # A cache that is keyed by address or size is dropped by the first call, and filled by the second.
    with suppress(Inconclusive):
        trials.run(lab.random(case.k + lab.unit, 1, 1))
    trials.run(other, layout)
    if not (_same(case, first, lab.output(case, layout)) and _same(case, first, lab.got)):
        return Diagnosis("stateful", "gives other values for the same call, depending on the calls before it")
    return None


def old_contents(trials: Trials) -> Diagnosis | None:
    """Finds a kernel that is right only if its output or scratch buffer starts with certain contents."""
    lab, case, layout = trials.lab, trials.case, trials.finding.layout
    results = [result.role for result in case.op.results() if result.role in trials.kernel.roles]
    require(results and not CSignature.of(case.op).updates)
    for out in results:
        cleared = lab.output(case, replace(layout, cleared=out))
        if layout.poison == NAN_POISON and lab.explains(case, cleared):
            detail = f"reads {out} before writing it: it is right unless {out} starts as NaN"
            return Diagnosis("reads-old-output", detail)
        # Where zero is the right value, a kernel that writes nothing would pass too.
        if cleared[lab.bad].any() and lab.explains(case, cleared):
            verb = "merges its bits into" if case.op.writes_blocks else "adds to"
            detail = f"{verb} what {out} held before: it is right only when {out} starts as zeros"
            return Diagnosis("accumulates", detail)
    if trials.kernel.scratch and lab.is_right(case, replace(layout, cleared="scratch")):
        return Diagnosis("dirty-scratch", "is right only when the scratch buffer starts as zeros")
    return None


def _remove_gaps(role: str, invocation: Invocation) -> None:
    """Lays the rows back to back, while the kernel is still told the strides with gaps."""
    buffer = invocation.buffers[role]
    buffer.body[: buffer.rows.size] = buffer.rows.flatten()
    buffer.freeze()


def _stride_fault(trials: Trials, padded: Layout) -> Diagnosis:
    """Names the inputs whose stride a kernel ignores, given that it fails in the layout `padded`."""

    def is_ignored(role: str) -> bool:
        return trials.lab.explains(trials.case, trials.output(trials.case, padded, partial(_remove_gaps, role)))

    strided = [role for role in trials.kernel.buffers.roles if trials.kernel.buffers.has_stride(role)]
    if ignored := [role for role in strided if role not in trials.kernel.buffers.holders and is_ignored(role)]:
        return Diagnosis("stride", f"ignores the stride of {listed(ignored)}, and takes its rows to lie back to back")
    buffers = listed(strided) or "its operands"
    return Diagnosis("stride", f"is right only when the rows of {buffers} have no gaps between them")


def placement(trials: Trials) -> Diagnosis | None:
    """For a kernel that is right in the plain layout, finds which feature of the failing layout makes it wrong."""
    lab, case, layout = trials.lab, trials.case, trials.finding.layout
    if not lab.is_right(case):
        return None
    if layout.order == "backwards" and lab.is_right(case, replace(layout, order="forwards")):
        detail = f"is right when its {layout.splits} parts run in order, and wrong when they run backwards"
        return Diagnosis("row-split", f"{detail}: one writes outside its part, or needs another's results")
    if layout.poison == NAN_POISON and lab.is_right(case, replace(layout, poison=POISON)):
        detail = "reads memory that holds no input: a NaN there survives, and a finite value does no harm"
        return Diagnosis("address-dependent", detail)
    got = lab.output(case, replace(ROOMY, splits=layout.splits))
    if (bad := lab.judge(case, got).bad) is not None:
        axis = case.op.axes[-1] if case.op.axes[-1] in case.op.out.axes else case.op.out.axes[0]
        lines = np.unique(bad.reshape(case.out_extents).nonzero()[case.op.out.axes.index(axis)])
        fate = f"{ranges(axis_noun(axis), lines)} {'not written' if unwritten(got)[bad].all() else 'wrong'}"
        detail = f"with {case.sizes[axis]} {axis} in {layout.splits} parts, leaves {fate}"
        return Diagnosis("row-split", detail, SPLIT_EVENLY if unwritten(got)[bad].all() else None)
    if layout.padded and not lab.is_right(case, padded := replace(ROOMY, padded=True)):
        return _stride_fault(trials, padded)
    moved = [
        role for role in sorted(trials.kernel.buffers.roles) if not lab.is_right(case, Layout(layout.position, role))
    ]
    require(moved)
    return Diagnosis("address-dependent", f"is right when {listed(moved)} starts a cache line, and wrong elsewhere")
