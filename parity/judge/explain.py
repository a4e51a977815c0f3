"""Adds the cause, the fix and the smallest failing input to a result that is not exact."""

from dataclasses import replace
from pathlib import Path

from parity.judge.case_judge import CaseJudge
from parity.judge.diagnosis import diagnose
from parity.judge.history import AfterEarlierCalls
from parity.judge.reproducer import save_reproducer
from parity.judge.result import Result
from parity.judge.shrink import describe, shrink
from parity.judge.tally import Tally
from parity.native.invoke import NativeSubject
from parity.reference.oracle import Oracle


def explain(result: Result, tally: Tally, oracle: Oracle, reproducers: Path | None) -> Result:
    finding, subject = tally.deciding(), tally.subject
    result = diagnose(result, tally, oracle)
    if finding is None or finding.verdict not in ("wrong", "crashed"):
        return result
    if result.cause == "stateful":
        if not isinstance(subject, NativeSubject):
            return result
        subject = AfterEarlierCalls(subject.kernel, subject.library)
        outcome = subject.run(finding.case, finding.layout)
        finding = CaseJudge(finding.case, oracle).finding(subject, outcome, finding.layout, tally.allowed)
        if finding.verdict not in ("wrong", "crashed"):
            return result
    smallest = shrink(finding, subject, oracle, tally.allowed)
    result = replace(result, smallest=describe(smallest, subject))
    if reproducers and isinstance(subject, NativeSubject):
        result = replace(result, reproducer=str(save_reproducer(smallest, subject, result, reproducers)))
    return result
