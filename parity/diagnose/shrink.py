"""Cuts a failing case down to the smallest input that fails in the same way."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from parity.diagnose.earlier_calls import AfterEarlierCalls
from parity.judge.case_judge import CaseJudge
from parity.judge.compare import first_mismatch
from parity.ops.base import Case, Finding, Inconclusive, Reference, size_words
from parity.reference.oracle import Expectations, Given, Oracle
from parity.subjects.invocation import NativeSubject
from parity.subjects.subject import Subject

# Counted in runs, not seconds, so that the result is the same every time. A crash also costs a new worker.
BUDGET, CRASH_COST, HANG_COST = 300, 35, 100
WORK_OF_A_RUN = 1 << 15
HANG_SECONDS = 1.0
MOST_LISTED = 4

Window = dict[str, range]  # by axis, the lines of the original case


def _smaller(span: range, step: int) -> Iterator[range]:
    """Shortest first, each from both ends. Faults depend on counts modulo a tile, so this is no plain bisection."""
    count = len(span) // step
    lengths = {1, 2, 3, *(count - (1 << power) for power in range(count.bit_length()))}
    for length in sorted(it * step for it in lengths if 0 < it < count):
        yield span[:length]
        yield span[-length:]


class Shrinker:
    def __init__(self, finding: Finding, subject: Subject, oracle: Oracle, references: Sequence[Reference]) -> None:
        self.original, self.subject, self.oracle, self.references = finding, subject, oracle, references
        self.smallest, self._budget = finding, BUDGET
        case = finding.case
        self._steps = dict.fromkeys(reversed(case.op.cut_axes), 1) | {"k": case.op.k_step(case, subject.kernel.x)}
        self._window: Window = {axis: range(case.sizes[axis]) for axis in self._steps}
        self._tried: list[Window] = [self._window]

    def run(self) -> Finding:
        self._try_window(self._around_first_fault())
        before = None
        while before != self._window:
            before = self._window
            for axis, step in self._steps.items():
                self._narrow(self._window[axis], step, partial(self._try_span, axis))
        if self.original.fault is None:
            self._simplify_values()
        return replace(self.smallest, case=replace(self.smallest.case, row_numbers=None))

    def _simplify_values(self) -> None:
        for operand in self.original.case.op.operands:
            if operand.neutral is not None and operand.role in self.smallest.case:
                self._try(replace(self.smallest.case.having(**{operand.role: None}), fixed=False))
        case = replace(self.smallest.case, fixed=False)
        if case.op.with_only(case, range(case.k)):
            self._narrow(range(case.k), 1, lambda kept: self._try(case.op.with_only(case, kept) or case))

    def _narrow(self, span: range, step: int, fails: Callable[[range], bool]) -> None:
        while self._budget > 0 and (smaller := next(filter(fails, _smaller(span, step)), None)):
            span = smaller

    def _around_first_fault(self) -> Window:
        case, bad = self.original.case, self.original.bad
        starts = dict.fromkeys(self._steps, 0)
        if bad is not None:
            starts |= {axis: int(indices[0]) for axis, indices in case.places(bad)[1].items()}
            if case.op.writes_blocks:
                starts["k"] = starts["k"] * case.k // bad.shape[1]
        return {axis: range(starts[axis] // step * step, case.sizes[axis])[:step] for axis, step in self._steps.items()}

    def _try_span(self, axis: str, span: range) -> bool:
        return self._try_window({axis: span})

    def _try_window(self, change: Window) -> bool:
        window = self._window | change
        if window in self._tried:
            return False
        self._tried.append(window)
        case = self.original.case.take(**_slices(window))
        if fails := self._try(case, window):
            self._window = window
        return fails

    def _try(self, case: Case, window: Window | None = None) -> bool:
        if self._budget <= 0 or not (case.op.is_valid(case) and self.subject.takes(case)):
            return False
        try:
            found = self._judge(case, window or self._window)
        except Inconclusive:  # a backend says only when it is asked to run a case that it takes no such one
            return False
        kind, wanted = (it.fault and it.fault.cause for it in (found, self.original))
        restarts = found.output is None or isinstance(self.subject, AfterEarlierCalls)
        self._budget -= HANG_COST if found.fault and found.fault.is_runaway else 1 + (CRASH_COST - 1) * restarts
        self._budget -= case.work // WORK_OF_A_RUN if case.generated else 0
        if fails := (found.verdict, kind, found.cause) == (self.original.verdict, wanted, self.original.cause):
            self.smallest = found
        return fails

    def _judge(self, case: Case, window: Window) -> Finding:
        layout, ideal, oracle = self.original.layout, self.original.ideal, cast(Expectations, self.oracle)
        if case.op.needs_reference and ideal is not None:
            # No order restates a weight quantizer, but its blocks are independent: the whole case's answer serves.
            oracle = Given(self.original.case.part_of(ideal, **_slices(window)), "dump", {})
        return CaseJudge(case, oracle).finding(
            self.subject.kernel, self.subject.run(case, layout), layout, self.references
        )


def _slices(window: Window) -> dict[str, slice]:
    return {axis: slice(span.start, span.stop) for axis, span in window.items()}


def shrink(finding: Finding, subject: Subject, oracle: Oracle, references: Sequence[Reference]) -> Finding:
    shrinker = Shrinker(finding, subject, oracle, references)
    if not (isinstance(subject, NativeSubject) and finding.fault and finding.fault.cause == "timeout"):
        return shrinker.run()
    library, usual = subject.library, subject.library.timeout
    library.timeout = min(usual, HANG_SECONDS)
    try:
        return shrinker.run()
    finally:
        library.timeout = usual


def _nonzero_activations(case: Case, subject: Subject) -> str | None:
    if not (case.op.writes_blocks or case.op.with_only(case, range(case.k))):
        return None
    x_format = subject.kernel.x
    values = x_format.dequantize(case.op.passed(case, x_format)["x"]) if x_format else case.x
    (places,) = values[0].nonzero()
    if len(values) > 1 or len(places) > MOST_LISTED:
        return None
    listed = [f"x[{place}] = {values[0, place]!s}" for place in places]
    return ", ".join([*listed, *["the rest 0"] * (len(places) < case.k)]) if listed else "x all 0"


def _few_values(case: Case) -> Iterator[str]:
    for operand in (it for it in case.op.operands if it.passed and it.role in case):
        if (values := case[operand.role]).size <= MOST_LISTED and values.dtype != np.uint8:
            yield f"{operand.role} = {', '.join(map(str, values.flat))}"


def describe(finding: Finding, subject: Subject) -> str:
    case = finding.case
    indexed = (it.points_into for it in case.op.operands if it.points_into and it.role in case)
    tables = (size_words(axis, case.sizes[axis]) for axis in indexed if axis not in case.op.sizes)
    inputs = [activations] if (activations := _nonzero_activations(case, subject)) else _few_values(case)
    text = "; ".join([", ".join([case.size_text, *tables]), *inputs])
    text += ", after a call on zeros and one on these values" * isinstance(subject, AfterEarlierCalls)
    if finding.output is None or finding.ideal is None or finding.bad is None:
        return f"{text}: {finding.detail}" if finding.detail else text
    first = first_mismatch(case, finding.output, finding.ideal, finding.bad)
    position = "" if finding.output.size == 1 else f"{first.position} "
    return f"{text}: {position}got {first.got}, want {first.want}"
