"""Adds the cause, the fix and the smallest failing input to a result that is not exact."""

import os
import traceback
from dataclasses import replace
from pathlib import Path

import numpy as np

from parity.diagnose.cause import diagnose
from parity.diagnose.earlier_calls import AfterEarlierCalls
from parity.diagnose.locate import Located, locate
from parity.diagnose.redraws import MAX_WORK_FOR_EXPERIMENTS, Redraws
from parity.diagnose.reproducer import save_reproducer
from parity.diagnose.smallest_case import describe, smallest_case
from parity.errors import ParityError
from parity.generated.plan import Draw, Pools
from parity.judge.case_judge import CaseJudge
from parity.judge.result import Result
from parity.judge.tally import Tally
from parity.ops.base import FIXES, Diagnosis, Finding, size_text, written_out, wrong_places
from parity.reference.oracle import Oracle
from parity.subjects.invocation import NativeSubject

UNSTEADY_CAUSES = ("race", "not-repeatable", "write-after-return")  # no one input shows these every time
RAISE_OUR_FAULTS = "PARITY_RAISE"  # the tests set it
# What these say is true, but the sizes at which a fault starts say more.
VAGUE_CAUSES = ("unexplained", "wrong-in-batch", "length-dependent")


def _wrong_places(finding: Finding) -> str:
    """Says which outputs of a finding are wrong, and whether they are unwritten or NaN."""
    if finding.bad is None or finding.output is None:
        return finding.detail or "its blocks are far from their values"
    return wrong_places(finding.case, finding.output, finding.bad)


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
    conditions = list(sizes.values())
    if located.features:
        conditions.append(f"wrong only {located.features}")
    facts = "; ".join(conditions)
    if found.cause in VAGUE_CAUSES or (finding.case.picks and not finding.fault):
        before = "is right on the fixed cases, but" if tally.cases else "takes no fixed case, and"
        lead = f"{facts}:" if facts else before
        return Diagnosis("size-dependent" if sizes else "value-dependent", f"{lead} {_wrong_places(finding)}")
    return replace(found, detail=f"{found.detail}. It is {facts}") if facts else found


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
            result = replace(result, cause=found.cause, detail=found.detail, fix=found.fix or FIXES[found.cause])
            if not finding.convicts or found.cause in UNSTEADY_CAUSES:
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
