"""Cuts a failing case down to the smallest input that fails in the same way, and describes that input."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

import numpy as np

from parity.diagnose.earlier_calls import AfterEarlierCalls
from parity.judge.case_judge import CaseJudge
from parity.judge.compare import first_mismatch
from parity.ops.base import (
    Case,
    CaseMaker,
    CSignature,
    Finding,
    Inconclusive,
    InLlama,
    Reference,
    marked_places,
    setting_words,
    size_text,
    size_words,
    unusual_settings,
)
from parity.reference.oracle import Expectations, Given, Oracle
from parity.shrink import Sizes, few_guesses, smallest_failing
from parity.subjects.invocation import NativeSubject
from parity.subjects.kernel import form_of
from parity.subjects.subject import Subject

# Counted in runs, not seconds, so that the result is the same every time. A crash also costs a new worker.
BUDGET, CRASH_COST, HANG_COST = 300, 35, 100
WORK_OF_A_RUN = 1 << 15
HANG_SECONDS = 1.0
MAX_LISTED_VALUES = 4

Window = dict[str, range]  # by axis, the lines of the original case that are kept


class _Reruns:
    """Runs variants of a failing case while the budget lasts. `smallest` is the last that failed in the same way."""

    def __init__(self, finding: Finding, subject: Subject, oracle: Oracle, references: Sequence[Reference]) -> None:
        self._original, self._subject, self._oracle, self._references = finding, subject, oracle, references
        self._budget = BUDGET
        self.smallest = finding

    def fails(self, case: Case, window: Window) -> bool:
        """`window` says which part of the original case `case` was made from."""
        if self._budget <= 0 or not (case.op.is_valid(case) and self._subject.takes(case)):
            return False
        if not CaseMaker.of(case.op).has_a_result(case):
            return False
        try:
            found = self._judge(case, window)
        except Inconclusive:  # a backend declines a case only when it is asked to run it
            return False
        self._budget -= self._cost(found, case)
        if _kind_of_failure(found) != _kind_of_failure(self._original):
            return False
        self.smallest = found
        return True

    def _cost(self, found: Finding, case: Case) -> int:
        if found.fault and found.fault.is_runaway:
            cost = HANG_COST
        elif found.output is None or isinstance(self._subject, AfterEarlierCalls):
            cost = CRASH_COST
        else:
            cost = 1
        return cost + case.work // WORK_OF_A_RUN if case.generated else cost

    def _judge(self, case: Case, window: Window) -> Finding:
        layout, ideal, oracle = self._original.layout, self._original.ideal, cast(Expectations, self._oracle)
        if InLlama.of(case.op).needs_reference and ideal is not None:
            # No order restates a weight quantizer, but its blocks are independent: the whole case's answer serves.
            oracle = Given(self._original.case.part_of(ideal, **_slices(window)), "dump", {})
        outcome = self._subject.run(case, layout)
        return CaseJudge(case, oracle).finding(self._subject.kernel, outcome, layout, self._references)


def _kind_of_failure(finding: Finding) -> tuple[str, str | None, str | None]:
    return finding.verdict, finding.cause, finding.fault.cause if finding.fault else None


def _slices(window: Window) -> dict[str, slice]:
    return {axis: slice(span.start, span.stop) for axis, span in window.items()}


def _lengths(window: Window) -> Sizes:
    return {axis: len(span) for axis, span in window.items()}


def _smallest_window(window: Window, steps: Mapping[str, int], fails: Callable[[Window], bool]) -> Window:
    """Shortens a failing window. A shorter one may keep either end, since the lines that fail may lie anywhere."""
    tried: list[Window] = []

    def fails_at_either_end(sizes: Sizes) -> bool:
        nonlocal window
        start = {axis: span[: sizes[axis]] for axis, span in window.items()}
        end = {axis: span[-sizes[axis] :] for axis, span in window.items()}
        for shorter in (start, end):
            if shorter not in tried:
                tried.append(shorter)
                if fails(shorter):
                    window = shorter
                    return True
        return False

    smallest_failing(_lengths(window), steps, fails_at_either_end, guesses=few_guesses)
    return window


def _around_first_wrong_output(finding: Finding, steps: Mapping[str, int]) -> Window:
    """One step of each axis, or the first step where the finding has no output."""
    case, bad = finding.case, finding.bad
    starts = dict.fromkeys(steps, 0)
    if bad is not None:
        starts |= {axis: int(indices[0]) for axis, indices in marked_places(case, bad)[1].items()}
        if case.op.writes_blocks:
            starts["k"] = starts["k"] * case.k // bad.shape[1]
    return {axis: range(starts[axis] // step * step, case.sizes[axis])[:step] for axis, step in steps.items()}


def _cut_lines(finding: Finding, steps: Mapping[str, int], reruns: _Reruns) -> Window:
    """Drops the lines that the failure does not need, and returns those that are left."""
    whole = {axis: range(finding.case.sizes[axis]) for axis in steps}

    def fails(window: Window) -> bool:
        return reruns.fails(finding.case.take(**_slices(window)), window)

    likeliest = _around_first_wrong_output(finding, steps)
    return _smallest_window(likeliest if likeliest != whole and fails(likeliest) else whole, steps, fails)


def _simplify_values(reruns: _Reruns, window: Window) -> None:
    """Leaves out the optional operands and the settings, and zeroes the activations, that the failure does not need."""
    for operand in reruns.smallest.case.op.operands:
        if operand.neutral is not None and operand.role in reruns.smallest.case:
            reruns.fails(replace(reruns.smallest.case.having(**{operand.role: None}), fixed=False), window)
    for name in unusual_settings(reruns.smallest.case):
        case = reruns.smallest.case
        reruns.fails(replace(case.having(**{name: case.op.settings[name].default}), fixed=False), window)
    case = replace(reruns.smallest.case, fixed=False)

    case_maker = CaseMaker.of(case.op)

    def fails_with_only(nonzero: Window) -> bool:
        return reruns.fails(case_maker.with_only(case, nonzero["k"]) or case, window)

    if case_maker.with_only(case, range(case.k)):
        _smallest_window({"k": range(case.k)}, {"k": 1}, fails_with_only)


@contextmanager
def _short_timeout_for_hangs(finding: Finding, subject: Subject) -> Iterator[None]:
    if not (isinstance(subject, NativeSubject) and finding.fault and finding.fault.cause == "timeout"):
        yield
        return
    library, usual = subject.library, subject.library.timeout
    library.timeout = min(usual, HANG_SECONDS)
    try:
        yield
    finally:
        library.timeout = usual


def smallest_case(finding: Finding, subject: Subject, oracle: Oracle, references: Sequence[Reference]) -> Finding:
    """The finding of the smallest part of its case that has the same verdict and cause."""
    case, reruns = finding.case, _Reruns(finding, subject, oracle, references)
    case_maker = CaseMaker.of(case.op)
    steps = dict.fromkeys(reversed(case_maker.cut_axes), 1) | {"k": case_maker.k_step(case, subject.kernel.x)}
    with _short_timeout_for_hangs(finding, subject):
        window = _cut_lines(finding, steps, reruns)
        if finding.fault is None:
            _simplify_values(reruns, window)
    return replace(reruns.smallest, case=replace(reruns.smallest.case, row_numbers=None))


def _nonzero_activations(case: Case, subject: Subject) -> str | None:
    """Lists them, if there is one row and it has only a few."""
    if not (case.op.writes_blocks or CaseMaker.of(case.op).with_only(case, range(case.k))):
        return None
    x_format = subject.kernel.x
    values = x_format.dequantize(CSignature.of(case.op).passed(case, x_format)["x"]) if x_format else case.x
    (places,) = values[0].nonzero()
    if len(values) > 1 or len(places) > MAX_LISTED_VALUES:
        return None
    if len(places) == 0:
        return "x all 0"
    text = ", ".join(f"x[{place}] = {values[0, place]!s}" for place in places)
    return f"{text}, the rest 0" if len(places) < case.k else text


def _short_operands(case: Case) -> Iterator[str]:
    """Lists the values of each operand that has only a few."""
    for operand in case.op.operands:
        if operand.passed and operand.role in case:
            values = case[operand.role]
            if values.size <= MAX_LISTED_VALUES and values.dtype != np.uint8:
                yield f"{operand.role} = {', '.join(map(str, values.flat))}"


def describe(finding: Finding, subject: Subject) -> str:
    """One line with a failing case's sizes, its inputs where they are few, and its first wrong output."""
    case = finding.case
    indexed = (operand.points_into for operand in case.op.operands if operand.points_into and operand.role in case)
    tables = (size_words(axis, case.sizes[axis]) for axis in indexed if axis not in case.op.sizes)
    activations = _nonzero_activations(case, subject)
    inputs = [activations] if activations else _short_operands(case)
    forms = {name: form_of(subject.kernel, name) for name in unusual_settings(case)}
    settings = (
        setting_words(case.op, name, case.settings[name]) + (f" (in its {form})" if form else "")
        for name, form in forms.items()
    )
    optional = (operand for operand in case.op.operands if operand.neutral is not None and operand.role in case)
    unlisted = (f"with {operand.role}" for operand in optional if case[operand.role].size > MAX_LISTED_VALUES)
    text = "; ".join([", ".join([size_text(case), *tables, *settings, *unlisted]), *inputs])
    if finding.layout.splits > 1:
        text += f", in {finding.layout.splits} parts"
    if isinstance(subject, AfterEarlierCalls):
        text += ", after a call on zeros and one on these values"
    if finding.output is None or finding.ideal is None or finding.bad is None:
        return f"{text}: {finding.detail}" if finding.detail else text
    first = first_mismatch(case, finding.output, finding.ideal, finding.bad)
    position = "" if finding.output.size == 1 else f"{first.position} "
    return f"{text}: {position}got {first.got}, want {first.want}"
