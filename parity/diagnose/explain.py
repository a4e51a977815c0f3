"""Adds the cause, the fix and the smallest failing input to a result that is not exact."""

import os
import traceback
from dataclasses import replace
from pathlib import Path

import numpy as np

from parity.diagnose.cause import diagnose
from parity.diagnose.earlier_calls import AfterEarlierCalls
from parity.diagnose.reproducer import save_reproducer
from parity.diagnose.shrink import describe, shrink
from parity.errors import ParityError
from parity.judge.case_judge import CaseJudge
from parity.judge.result import Result
from parity.judge.tally import Tally
from parity.ops.base import FIXES, Finding
from parity.reference.oracle import Oracle
from parity.subjects.invocation import NativeSubject

RAISE_OUR_FAULTS = "PARITY_RAISE"  # the tests set it


def explain(result: Result, tally: Tally, oracle: Oracle, reproducers: Path | None) -> Result:
    if (finding := tally.deciding()) is None:
        return result
    try:
        with np.errstate(all="ignore"):
            found = diagnose(tally, finding, oracle)
            result = replace(result, cause=found.cause, detail=found.detail, fix=found.fix or FIXES[found.cause])
            return _with_smallest(result, finding, tally, oracle, reproducers) if finding.convicts else result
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
    subject = tally.subject
    if result.cause == "stateful":
        if not isinstance(subject, NativeSubject):
            return result
        subject = AfterEarlierCalls(subject.kernel, subject.library)
        outcome = subject.run(finding.case, finding.layout)
        finding = CaseJudge(finding.case, oracle).finding(subject.kernel, outcome, finding.layout, tally.allowed)
        if not finding.convicts:
            return result
    smallest = shrink(finding, subject, oracle, tally.allowed)
    result = replace(result, smallest=describe(smallest, subject))
    if folder and isinstance(subject, NativeSubject):
        result = replace(result, reproducer=str(save_reproducer(smallest, subject, result, folder)))
    return result
