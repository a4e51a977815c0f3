"""Cuts a failing case down to the smallest input that fails in the same way."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from parity.arrays import Array, as_bytes
from parity.formats import Activation
from parity.inputs.case import Case
from parity.inputs.decoder_case import DecoderCase
from parity.inputs.noise import unit_length
from parity.judge.case_judge import CaseJudge, Finding
from parity.judge.compare import first_mismatch
from parity.judge.history import AfterEarlierCalls
from parity.judge.soundness import quantizer_soundness
from parity.native.invoke import NativeSubject
from parity.native.subject import Subject
from parity.plural import counted
from parity.reference.names import Reference
from parity.reference.oracle import Oracle

# Counted in runs, not seconds, so that the result is the same every time. A crash also costs a new worker.
BUDGET, CRASH_COST, HANG_COST = 300, 35, 100
HANG_SECONDS = 1.0
MOST_LISTED = 4

Window = dict[str, range]  # rows, tokens and k of the original case


def _smaller(span: range, step: int) -> Iterator[range]:
    """Shortest first, each from both ends. Faults depend on counts modulo a tile, so this is no plain bisection."""
    count = len(span) // step
    lengths = {1, 2, 3, *(count - (1 << power) for power in range(count.bit_length()))}
    for length in sorted(it * step for it in lengths if 0 < it < count):
        yield span[:length]
        yield span[-length:]


def _k_step(case: Case, subject: Subject) -> int:
    if isinstance(case, DecoderCase):
        return case.k_step
    fmt, x = case.op.format, subject.kernel.x
    if x is None:
        return fmt.block_size
    unit = unit_length(fmt)
    return math.lcm(unit if case.k % unit == 0 else 1, x.block_size)


def _only(case: Case, kept: range) -> Case:
    """The case with every activation outside `kept` made 0."""

    def masked(values: Array) -> Array:
        zeroed = np.zeros_like(values)
        zeroed[:, kept.start : kept.stop] = values[:, kept.start : kept.stop]
        return zeroed

    if case.w is None:
        return replace(case, x=masked(case.x))
    fmt = case.op.activations
    blocks = fmt.blocks(case.x)
    if isinstance(fmt, Activation):
        x = fmt.from_codes(masked(blocks["qs"].reshape(case.tokens, -1)).reshape(blocks["qs"].shape), blocks["d"])
    else:
        x = as_bytes(masked(blocks))
    return replace(case, x=x, x_float=None if case.x_float is None else masked(case.x_float))


class Shrinker:
    def __init__(self, finding: Finding, subject: Subject, oracle: Oracle, references: Sequence[Reference]) -> None:
        self.original, self.subject, self.oracle, self.references = finding, subject, oracle, references
        self.smallest, self._budget = finding, BUDGET
        case = finding.case
        rows = case.extents[0] if isinstance(case, DecoderCase) else case.rows
        self._window: Window = {"rows": range(rows), "tokens": range(case.tokens), "k": range(case.k)}
        self._steps = {"rows": 1, "tokens": 1, "k": _k_step(case, subject)}
        self._tried: list[Window] = [self._window]

    def run(self) -> Finding:
        self._try_window(self._around_first_fault())
        before = None
        while before != self._window:
            before = self._window
            for axis, step in self._steps.items():
                self._narrow(self._window[axis], step, partial(self._try_span, axis))
        case = self.smallest.case
        if self.original.fault is None and case.bias is not None:
            self._try(replace(case, bias=None, fixed=False))
        case = replace(self.smallest.case, fixed=False)
        quantizes = case.op.section == "quantize" and isinstance(case.op.format, Activation)
        if self.original.fault is None and (quantizes or case.w is not None):
            self._narrow(range(case.k), 1, lambda kept: self._try(_only(case, kept)))
        return replace(self.smallest, case=replace(self.smallest.case, row_numbers=None))

    def _narrow(self, span: range, step: int, fails: Callable[[range], bool]) -> None:
        while self._budget > 0 and (smaller := next(filter(fails, _smaller(span, step)), None)):
            span = smaller

    def _around_first_fault(self) -> Window:
        case, bad = self.original.case, self.original.bad
        if bad is None or isinstance(case, DecoderCase):
            return {axis: span[: self._steps[axis]] for axis, span in self._window.items()}
        line, column = (int(index) for index in np.unravel_index(bad.argmax(), bad.shape))
        if case.w is not None:
            return {"tokens": range(line, line + 1), "rows": range(column, column + 1)}
        step = self._steps["k"]
        begin = column * case.k // bad.shape[1] // step * step
        return {"rows": range(line, line + 1), "k": range(begin, begin + step)}

    def _try_span(self, axis: str, span: range) -> bool:
        return self._try_window({axis: span})

    def _try_window(self, change: Window) -> bool:
        window = self._window | change
        if window in self._tried:
            return False
        self._tried.append(window)
        case = self.original.case.cut(**{axis: slice(span.start, span.stop) for axis, span in window.items()})
        if fails := self._try(case, window):
            self._window = window
        return fails

    def _try(self, case: Case, window: Window | None = None) -> bool:
        if self._budget <= 0 or not self.subject.takes(case):
            return False
        found = self._judge(case, window or self._window)
        kind, wanted = (it.fault and it.fault.kind for it in (found, self.original))
        restarts = found.output is None or isinstance(self.subject, AfterEarlierCalls)
        self._budget -= HANG_COST if kind == "timeout" else CRASH_COST if restarts else 1
        if fails := (found.verdict, kind, found.cause) == (self.original.verdict, wanted, self.original.cause):
            self.smallest = found
        return fails

    def _judge(self, case: Case, window: Window) -> Finding:
        layout, ideal = self.original.layout, self.original.ideal
        outcome = self.subject.run(case, layout)
        searches = case.op.section == "quantize" and not isinstance(case.op.format, Activation)
        if not searches or ideal is None or outcome.output is None or outcome.fault:
            return CaseJudge(case, self.oracle).finding(self.subject, outcome, layout, self.references)
        # No order restates a weight quantizer, but its blocks are independent: the whole case's answer serves.
        rows, k, fmt = window["rows"], window["k"], case.op.format
        want = np.ascontiguousarray(ideal[rows.start : rows.stop, fmt.row_bytes(k.start) : fmt.row_bytes(k.stop)])
        got = case.canonical(outcome.output)
        sound = quantizer_soundness(case, got, want)
        return replace(self.original, verdict=sound.verdict, case=case, output=got, bad=sound.bad, ideal=want)


def shrink(finding: Finding, subject: Subject, oracle: Oracle, references: Sequence[Reference]) -> Finding:
    shrinker = Shrinker(finding, subject, oracle, references)
    if not (isinstance(subject, NativeSubject) and finding.fault and finding.fault.kind == "timeout"):
        return shrinker.run()
    library, usual = subject.library, subject.library.timeout
    library.timeout = min(usual, HANG_SECONDS)
    try:
        return shrinker.run()
    finally:
        library.timeout = usual


def _nonzero_activations(case: Case, subject: Subject) -> str | None:
    if case.w is None and case.op.section != "quantize":
        return None
    values = subject.kernel.x.dequantize(subject.x_of(case)) if subject.kernel.x else case.x
    (places,) = values[0].nonzero()
    if len(values) > 1 or len(places) > MOST_LISTED:
        return None
    listed = [f"x[{place}] = {values[0, place]!s}" for place in places]
    return ", ".join([*listed, *["the rest 0"] * (len(places) < case.k)]) if listed else "x all 0"


def describe(finding: Finding, subject: Subject) -> str:
    case = finding.case
    sizes = [*[counted(case.tokens, "token")] * (case.w is not None), counted(case.rows, "row"), f"K = {case.k:,}"]
    text = "; ".join(filter(None, [", ".join(sizes), _nonzero_activations(case, subject)]))
    text += ", after a call on zeros and one on these values" * isinstance(subject, AfterEarlierCalls)
    if finding.output is None or finding.ideal is None or finding.bad is None:
        return f"{text}: {finding.detail}"
    first = first_mismatch(case, finding.output, finding.ideal, finding.bad)
    position = "" if finding.output.size == 1 else f"{first.position} "
    return f"{text}: {position}got {first.got}, want {first.want}"
