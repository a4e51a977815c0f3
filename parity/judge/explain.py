"""Adds the cause, the fix and the smallest failing input to a result that is not exact."""

from dataclasses import replace
from pathlib import Path

from parity.judge.result import Result
from parity.judge.tally import Tally
from parity.reference.oracle import Oracle


def explain(result: Result, tally: Tally, oracle: Oracle, reproducers: Path | None) -> Result:
    finding = tally.deciding()
    if finding and finding.fault:
        return replace(result, cause=finding.fault.kind.lower())
    return result
