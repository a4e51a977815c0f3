"""Runs the experiments in turn. A cause is named only when a probe shows it directly, or when recomputing with it gives
the kernel's output."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary

from parity.diagnose import calling
from parity.diagnose.crashes import diagnose_fault
from parity.diagnose.misdescribed import misdescribed
from parity.diagnose.trials import Trial, Trials
from parity.judge.tally import Tally
from parity.ops.base import PART, Diagnosis, Finding, Inconclusive, Outcome
from parity.reference.oracle import Oracle
from parity.words import listed

# Those that any op's kernel can fail. They come before the op's own.
CALLING: dict[str, Callable[[Trials], Diagnosis | None]] = {
    "writes after it returns": calling.late_writes,
    "other args or types in the manifest": misdescribed,
    "a new process": calling.first_call,
    "state kept between calls": calling.state,
    "the old contents of out": calling.old_contents,
    "addresses, strides and row splits": calling.placement,
}


def _wrong(trials: Trials) -> Diagnosis:
    experiments = {subject: partial(experiment, trials) for subject, experiment in CALLING.items()}
    experiments |= {subject: partial(it, trials.lab) for subject, it in trials.case.op.experiments.items()}
    ruled_out, tally = [], trials.tally
    for subject, experiment in experiments.items():
        with suppress(Inconclusive):
            if found := experiment():
                return found
            ruled_out.append(subject)
    failing = list(dict.fromkeys(it.case.name.removesuffix(PART) for it in tally.findings if it.verdict == "wrong"))
    which = listed(failing) if len(failing) <= 4 else f"{len(failing)} of {tally.cases} cases"
    probed = f". Its probes showed no fault in: {'; '.join(ruled_out)}" if ruled_out else ""
    return Diagnosis("unexplained", f"is wrong on {which}, but no experiment found why{probed}")


def _sound(trials: Trials) -> Diagnosis | None:
    if trials.finding.verdict == "rounding":
        if found := calling.state(trials):
            return found
        if not trials.finding.cause and trials.tally.score.max_ulp == 0:
            return Diagnosis("signed-zero", "differs only in the sign of zeros")
        if trials.finding.cause == "layout-dependent" or (trials.finding.cause and trials.case.op.writes_blocks):
            return None
    return trials.case.op.explain_sound(trials.lab)


def _investigate(trials: Trials) -> Diagnosis:
    finding, found = trials.finding, None
    if finding.fault:
        return diagnose_fault(trials, finding.fault)
    with suppress(Inconclusive):
        found = _wrong(trials) if finding.verdict == "wrong" else _sound(trials)
    found = found or Diagnosis(finding.cause or "unexplained", finding.detail or "no experiment found the cause")
    with suppress(Inconclusive):
        found = finding.case.op.amend(trials.lab, found)
    return found


def _observed(outcome: Outcome) -> object:
    return outcome.fault, None if outcome.output is None else outcome.output.tobytes()


def _evidence(trials: Trials) -> object:
    """All that a diagnosis goes by, besides its own trials."""
    tally, finding = trials.tally, trials.finding
    return (
        (trials.kernel, finding.verdict, finding.cause, finding.case.name, finding.case.out_shape, finding.layout),
        (tally.allowed, tally.closest, tally.lengths, tally.score.max_ulp),
        _observed(Outcome(finding.output, finding.fault)),
    )


# The builds of a kernel come one after another, and mostly behave alike.
_LATEST: WeakKeyDictionary[Oracle, tuple[object, list[tuple[Trial, Outcome]], Diagnosis]] = WeakKeyDictionary()


def diagnose(tally: Tally, finding: Finding, oracle: Oracle) -> Diagnosis:
    """Another build's diagnosis holds for this one if each of its trials gives the same bytes here."""
    trials = Trials(tally, finding, oracle)
    evidence, latest = _evidence(trials), None if finding.fault or finding.case.generated else _LATEST.get(oracle)
    if latest and latest[0] == evidence and latest[2].cause not in ("stateful", "not-repeatable"):
        _, log, found = latest
        if all(_observed(it.on(tally.subject)) == _observed(was) for it, was in log):
            return found
    found = _investigate(trials)
    _LATEST[oracle] = evidence, trials.log, found
    return found
