"""Runs the experiments in turn. A cause is named only when a probe shows it directly, or when recomputing with it gives
the kernel's output."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from parity.diagnose import calling
from parity.diagnose.crashes import diagnose_fault
from parity.diagnose.misdescribed import misdescribed
from parity.diagnose.trials import Trial, Trials
from parity.judge.tally import Tally
from parity.ops.base import Diagnosis, Diagnostics, Finding, Inconclusive, Outcome, wrong_places
from parity.reference.oracle import Oracle

SMALL_ERROR = 0.02
# The experiments that suit any op, by the fault that each looks for. They come before the op's own.
CALLING_EXPERIMENTS: dict[str, Callable[[Trials], Diagnosis | None]] = {
    "writes after it returns": calling.late_writes,
    "other args or types in the manifest": misdescribed,
    "a new process": calling.first_call,
    "state kept between calls": calling.state,
    "the old contents of out": calling.old_contents,
    "addresses, strides and row splits": calling.placement,
}


def _cause_of_wrong(trials: Trials) -> Diagnosis:
    """The finding of the first experiment that explains a wrong output, or else where and how far it is wrong."""
    diagnostics = Diagnostics.of(trials.case.op)
    of_op = (*diagnostics.experiments.values(), *diagnostics.read_backs.values())
    for experiment in (
        *(partial(experiment, trials) for experiment in CALLING_EXPERIMENTS.values()),
        *(partial(experiment, trials.lab) for experiment in of_op),
    ):
        with suppress(Inconclusive):
            if found := experiment():
                return found
    return Diagnosis("unexplained", wrong_outputs(trials.finding), is_partial=True)


def wrong_outputs(finding: Finding) -> str:
    """Says which outputs of a finding are wrong, and by how much if that is little."""
    got, bad, ideal = finding.output, finding.bad, finding.ideal
    if got is None or bad is None:
        return finding.detail or "its blocks are far from their values"
    words = wrong_places(finding.case, got, bad)
    if ideal is not None and got.dtype.kind == "f":
        share = float(np.abs(got[bad] - ideal[bad]).max() / np.abs(ideal[bad]).max())
        if share < SMALL_ERROR:
            words += f", by {share:.1g} of its largest value at most"
    return words


def _cause_of_sound(trials: Trials) -> Diagnosis | None:
    """Why a sound output has other bits than llama.cpp's. None if the finding's own cause says all."""
    if trials.finding.verdict == "rounding":
        if found := calling.state(trials):
            return found
        if not trials.finding.cause and trials.tally.score.max_ulp == 0:
            return Diagnosis("signed-zero", "differs only in the sign of zeros")
        if trials.finding.cause == "layout-dependent" or (trials.finding.cause and trials.case.op.writes_blocks):
            return None
    return Diagnostics.of(trials.case.op).explain_sound(trials.lab)


def _investigate(trials: Trials) -> Diagnosis:
    finding, found = trials.finding, None
    if finding.fault:
        return diagnose_fault(trials, finding.fault)
    with suppress(Inconclusive):
        found = _cause_of_wrong(trials) if finding.verdict == "wrong" else _cause_of_sound(trials)
    found = found or Diagnosis(finding.cause or "unexplained", finding.detail or "no experiment found the cause")
    with suppress(Inconclusive):
        found = Diagnostics.of(finding.case.op).amend(trials.lab, found)
    return found


def _observed(outcome: Outcome) -> object:
    """What a run showed, in a form that can be compared with another's."""
    return outcome.fault, None if outcome.output is None else outcome.output.tobytes()


def _evidence(trials: Trials) -> object:
    """All that a diagnosis goes by, besides its own trials."""
    tally, finding = trials.tally, trials.finding
    return (
        (trials.kernel, finding.verdict, finding.cause, finding.case.name, finding.case.out_shape, finding.layout),
        (tally.allowed, tally.closest, tally.lengths, tally.score.max_ulp),
        _observed(Outcome(finding.output, finding.fault)),
    )


class _Investigation(NamedTuple):
    evidence: object
    log: list[tuple[Trial, Outcome]]
    diagnosis: Diagnosis


# The builds of a kernel come one after another, and mostly behave alike.
_LATEST_DIAGNOSIS: WeakKeyDictionary[Oracle, _Investigation] = WeakKeyDictionary()


def diagnose(tally: Tally, finding: Finding, oracle: Oracle) -> Diagnosis:
    """The cause of a finding. The previous build's diagnosis is reused if each of its trials gives the same bytes
    here."""
    trials = Trials(tally, finding, oracle)
    evidence = _evidence(trials)
    latest = None if finding.fault or finding.case.generated else _LATEST_DIAGNOSIS.get(oracle)
    if (
        latest
        and latest.evidence == evidence
        and latest.diagnosis.cause not in ("stateful", "not-repeatable")
        and all(_observed(trial.on(tally.subject)) == _observed(outcome) for trial, outcome in latest.log)
    ):
        return latest.diagnosis
    found = _investigate(trials)
    _LATEST_DIAGNOSIS[oracle] = _Investigation(evidence, trials.log, found)
    return found
