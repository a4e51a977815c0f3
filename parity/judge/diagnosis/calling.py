"""Faults in how a kernel takes its call: state, the buffers' old contents, strides, row splits and the bias."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from parity.arrays import Array
from parity.inputs.case import Case
from parity.inputs.decoder_case import DecoderCase
from parity.judge.compare import differing, unwritten
from parity.judge.diagnosis.causes import Diagnosis
from parity.judge.diagnosis.lab import ROOMY, Lab, Prepare, require
from parity.judge.diagnosis.words import listed, ranges
from parity.native.invoke import Invocation
from parity.native.placement import Layout


def _same(case: Case, one: Array, other: Array) -> bool:
    return not differing(case.canonical(one), case.canonical(other)).any()


def state(lab: Lab) -> Diagnosis | None:
    case, layout = lab.case, lab.finding.layout
    first = lab.output(case, layout)
    if not _same(case, first, lab.output(case, layout)):
        return Diagnosis("stateful", "gives other values when the same call is made again")
    if isinstance(case, DecoderCase):
        other: Case = replace(case, x=np.ascontiguousarray(case.x[::-1]))
    else:
        other = lab.random(case.k, case.rows, case.tokens)
    # A cache that is keyed by address or size is dropped by the first call, and filled by the second.
    lab.run(case if isinstance(case, DecoderCase) else lab.random(case.k + lab.unit, 1, 1), ROOMY)
    lab.run(other, layout)
    assert lab.finding.output is not None
    if not (_same(case, first, lab.output(case, layout)) and _same(case, first, lab.finding.output)):
        return Diagnosis("stateful", "gives other values for the same call, depending on the calls before it")
    return None


def _cleared(role: str) -> Prepare:
    def clear(invocation: Invocation) -> None:
        invocation.buffers[role].rows[:] = 0

    return clear


def old_contents(lab: Lab) -> Diagnosis | None:
    require(lab.is_native and "out" in lab.subject.roles and not isinstance(lab.case, DecoderCase))
    case, layout = lab.case, lab.finding.layout
    cleared = lab.output(case, layout, _cleared("out"))
    assert lab.finding.bad is not None
    # Where zero is the right value, a kernel that writes nothing would pass too.
    if cleared[lab.finding.bad].any() and lab.explains(case, cleared):
        verb = "merges its bits into" if case.op.section == "quantize" else "adds to"
        return Diagnosis("accumulates", f"{verb} what out held before: it is right only when out starts as zeros")
    if lab.subject.kernel.scratch and lab.is_right(case, layout, _cleared("scratch")):
        return Diagnosis("dirty-scratch", "is right only when the scratch buffer starts as zeros")
    return None


def _without_gaps(role: str) -> Prepare:
    """Lays the rows back to back, while the kernel is still told the stride with gaps."""

    def close_up(invocation: Invocation) -> None:
        buffer = invocation.buffers[role]
        content = buffer.rows.copy()
        buffer.rows = np.lib.stride_tricks.as_strided(buffer.rows, strides=(buffer.row_bytes, 1))
        buffer.fill(content)

    return close_up


def _stride(lab: Lab, padded: Layout) -> Diagnosis:
    strided = [role for role in ("w", "x", "out") if any(it.startswith(f"{role}_stride") for it in lab.subject.roles)]
    ignored = [role for role in strided if role != "out" and lab.is_right(lab.case, padded, _without_gaps(role))]
    if ignored:
        return Diagnosis("stride", f"ignores the stride of {listed(ignored)}, and takes its rows to lie back to back")
    return Diagnosis("stride", f"is right only when the rows of {listed(strided or ['w'])} have no gaps between them")


def placement(lab: Lab) -> Diagnosis | None:
    """Takes the layout that failed apart."""
    case, layout = lab.case, lab.finding.layout
    if not lab.is_right(case):
        return None
    if layout.splits > 1 and not lab.is_right(case, split := replace(ROOMY, splits=layout.splits)):
        got = lab.output(case, split)
        bad = lab.judge(case, got).bad
        assert bad is not None
        rows = ranges("row", np.flatnonzero(bad.any(axis=0 if lab.is_matmul else 1)))
        fate = "not written" if unwritten(got)[bad].all() else "wrong"
        return Diagnosis("row-split", f"with {case.rows} rows in {layout.splits} parts, leaves {rows} {fate}")
    if layout.padded and not lab.is_right(case, padded := replace(ROOMY, padded=True)):
        return _stride(lab, padded)
    roles = sorted(lab.subject.roles & {"w", "x", "y", "out", "bias"})
    moved = [role for role in roles if not lab.is_right(case, Layout(layout.position, only=role))]
    require(moved)
    return Diagnosis("address-dependent", f"is right when {listed(moved)} starts a cache line, and wrong elsewhere")


def bias(lab: Lab) -> Diagnosis | None:
    require(lab.subject.has_bias and lab.case.bias is not None)
    failing = (it.case for it in lab.tally.findings if it.case.bias is not None and it.layout == lab.finding.layout)
    case = max(failing, key=lambda it: it.rows * it.tokens)
    if not lab.is_right(unbiased := replace(case, bias=np.zeros(case.rows, np.float32))):
        return None
    assert case.bias is not None
    b, got, plain = case.bias, lab.output(case), lab.output(unbiased)
    blocks, token = case.k // lab.format.block_size, np.arange(case.tokens)[:, None]
    added: dict[str, Callable[[], Array]] = {
        "ignores the bias": lambda: 0 * b,
        "subtracts the bias": lambda: -b,
        "adds the bias twice": lambda: 2 * b,
        f"adds the bias once for each block ({blocks} times at K = {case.k})": lambda: blocks * b,
        "adds bias[token] in place of bias[row]": lambda: b[token % len(b)],
        "adds bias[0] to every row": lambda: b[0],
        "adds the bias to the first token only": lambda: b * (token == 0),
    }
    slack = (case.k + 8) * 2.0**-24 * (np.abs(plain) + np.abs(b).max() * blocks)
    for detail, amount in added.items():
        if (np.abs(got - plain - amount()) <= slack).all():
            return Diagnosis("bias", detail)
    bad = lab.judge(case, got).bad
    require(bad is not None)
    assert bad is not None
    rows = ranges("row", np.flatnonzero(bad.any(axis=0)))
    return Diagnosis("bias", f"is right with a bias of zeros; with another, it is wrong in {rows} of {case.rows}")
