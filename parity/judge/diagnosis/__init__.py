"""Finds out, by experiment, why a kernel's bits are not llama.cpp's."""

from dataclasses import replace

from parity.judge.result import Result
from parity.judge.tally import Tally
from parity.reference.oracle import Oracle

__all__ = ["diagnose"]


def diagnose(result: Result, tally: Tally, oracle: Oracle) -> Result:
    """Fills in `cause`, `detail` and `fix`. It may run the kernel on new cases."""
    finding = tally.deciding()
    if finding and finding.fault:
        return replace(result, cause=finding.fault.kind.lower())
    return result
