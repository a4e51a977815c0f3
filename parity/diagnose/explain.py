"""Adds the cause, the fix and the smallest failing input to a result that is not exact."""

import os
import traceback
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from parity.diagnose.cause import diagnose, wrong_outputs
from parity.diagnose.earlier_calls import AfterEarlierCalls
from parity.diagnose.locate import Located, locate
from parity.diagnose.redraws import MAX_WORK_FOR_EXPERIMENTS, Redraws
from parity.diagnose.reproducer import save_reproducer
from parity.diagnose.smallest_case import describe, smallest_case
from parity.errors import ParityError
from parity.generated.plan import Draw, Pools, pinned_axes
from parity.judge.case_judge import CaseJudge
from parity.judge.result import Result
from parity.judge.tally import Tally
from parity.ops.base import FIXES, CaseMaker, Diagnosis, Finding, size_text, written_out
from parity.reference.oracle import Oracle
from parity.subjects.invocation import NativeSubject

UNSTEADY_CAUSES = ("race", "not-repeatable", "write-after-return")  # no one input shows these every time
RAISE_OUR_FAULTS = "PARITY_RAISE"  # the tests set it
# What these say is true, but the sizes at which a fault starts say more.
VAGUE_CAUSES = ("unexplained", "wrong-in-batch", "length-dependent")


def _and_variations(detail: str, located: Located, sizes: Mapping[str, str]) -> str:
    """Adds what single changes to a failing case showed. That case is named, since each fact may hold for it alone."""
    facts = "; ".join([*sizes.values(), *located.features])
    if not facts:
        return detail
    start = "that case" if f"with {located.start}, " in detail else f"a case with {located.start}"
    return f"{detail}. Varied from {start}, it is {facts}"


def _with_conditions(found: Diagnosis, tally: Tally, finding: Finding, oracle: Oracle) -> Diagnosis:
    """Adds the sizes and settings with which a fixed case's failure goes away, if generated values show it too."""
    case, kernel = finding.case, tally.subject.kernel
    if case.work > MAX_WORK_FOR_EXPERIMENTS or not isinstance(tally.subject, NativeSubject):
        return found
    runs = Redraws(tally.subject, Pools(case.op, 0), oracle)
    optional = tuple(
        operand.role for operand in case.op.operands if operand.neutral is not None and operand.role in case
    )
    sizes = {axis: case.sizes[axis] for axis in CaseMaker.of(case.op).largest}
    given = tuple(
        (name, value) for name, value in {**dict(kernel.built_in), **case.given}.items() if name in case.op.settings
    )
    draw = Draw(sizes, given, optional, pinned=pinned_axes(case.op, kernel.ties))
    if sizes["k"] % CaseMaker.of(case.op).k_unit(kernel.x) or CaseMaker.of(case.op).fitted(sizes) != sizes:
        return found
    if not (failing := next(filter(runs.fails, runs.with_other_values(draw)), None)):
        return found
    located = locate(runs, failing, finding)
    return replace(found, detail=_and_variations(found.detail, located, located.sizes))


def _diagnose_generated(tally: Tally, located: Located, oracle: Oracle) -> Diagnosis:
    """The cause of a generated case's failure, with the sizes and features that it needs."""
    finding, sizes = located.finding, located.sizes
    if finding.fault and finding.case.work <= MAX_WORK_FOR_EXPERIMENTS:
        finding = replace(finding, case=written_out(finding.case))
    if finding.case.picks or not finding.convicts:  # too large for experiments
        found = Diagnosis(finding.cause or "unexplained", f"{finding.detail} ({size_text(finding.case)})")
    else:
        if sizes and not finding.fault:
            # Other sizes have other values. Where the failing ones fail in less room, the size was not the cause.
            smallest = smallest_case(finding, tally.subject, oracle, tally.allowed)
            cut = {axis for axis in sizes if smallest.case.sizes[axis] < finding.case.sizes[axis]}
            sizes = {axis: fact for axis, fact in sizes.items() if axis not in cut}
            finding = smallest if cut else finding
        tally.findings = [finding]
        found = diagnose(tally, finding, oracle)
    if found.cause in VAGUE_CAUSES or (finding.case.picks and not finding.fault):
        cause = "size-dependent" if sizes else "feature-dependent" if located.features else "value-dependent"
        found = Diagnosis(cause, wrong_outputs(finding))
        if cause == "value-dependent":
            before = "is right on the fixed cases, but" if tally.cases else "takes no fixed case, and"
            return replace(found, detail=f"{before} {found.detail}")
    elif found.is_partial and sizes and not located.features:
        found = replace(found, cause="size-dependent")
    sizes = {} if found.cause == "half-precision" else sizes
    return replace(found, detail=_and_variations(found.detail, located, sizes))


def explain(
    result: Result, tally: Tally, oracle: Oracle, reproducers: Path | None, drawn: tuple[Pools, Draw] | None = None
) -> Result:
    """`result` with its cause, fix, smallest input and reproducer. `drawn` is the generated call that failed, if one
    did."""
    if (finding := tally.deciding()) is None:
        return result
    try:
        with np.errstate(all="ignore"):
            if drawn:
                located = locate(Redraws(tally.subject, drawn[0], oracle), drawn[1], finding)
                found, finding = located.diagnosis or _diagnose_generated(tally, located, oracle), located.finding
                result = replace(result, first=tally.first_of(finding))
            else:
                found = diagnose(tally, finding, oracle)
                if found.is_partial:
                    found = _with_conditions(found, tally, finding, oracle)
            fix = FIXES[found.cause] if found.fix is None else found.fix or None
            result = replace(result, cause=found.cause, detail=found.detail, fix=fix)
            if (
                not finding.convicts
                or found.cause in UNSTEADY_CAUSES
                or (drawn and drawn[1].layout.lead and located.diagnosis)
            ):
                return result
            return _with_smallest(result, finding, tally, oracle, reproducers)
    except ParityError:
        raise
    except Exception as error:  # the verdict must not be lost with the cause
        if os.environ.get(RAISE_OUR_FAULTS):
            raise
        place = traceback.extract_tb(error.__traceback__)[-1]
        failure = f"parity's own diagnosis failed with {error!r} at {Path(place.filename).name}:{place.lineno}"
        detail = f"{result.detail or 'differs'}; {failure}"
        return replace(result, cause="internal-error", detail=detail, fix=FIXES["internal-error"])


def _with_smallest(result: Result, finding: Finding, tally: Tally, oracle: Oracle, folder: Path | None) -> Result:
    """`result` with the smallest input that fails, and with a reproducer if there is a `folder` to save it in."""
    subject = tally.subject
    if finding.case.picks:
        if finding.case.work > MAX_WORK_FOR_EXPERIMENTS or not finding.fault:
            return replace(result, smallest=size_text(finding.case))
        finding = replace(finding, case=written_out(finding.case))
    if result.cause == "stateful":
        if not isinstance(subject, NativeSubject):
            return result
        subject = AfterEarlierCalls(subject.kernel, subject.library)
        outcome = subject.run(finding.case, finding.layout)
        finding = CaseJudge(finding.case, oracle).finding(subject.kernel, outcome, finding.layout, tally.allowed)
        if not finding.convicts:
            return result
    smallest = smallest_case(finding, subject, oracle, tally.allowed)
    result = replace(result, smallest=describe(smallest, subject))
    if folder and isinstance(subject, NativeSubject):
        try:
            return replace(result, reproducer=str(save_reproducer(smallest, subject, result, folder)))
        except ParityError as error:  # the verdicts must not be lost with the file
            return replace(result, warnings=(*result.warnings, f"no reproducer was saved: {error}"))
    return result
