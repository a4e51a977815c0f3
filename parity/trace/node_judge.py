"""Gathers what one kernel did with llama.cpp's own inputs, node by node, into one verdict."""

from dataclasses import replace

import numpy as np

from parity.arrays import Array
from parity.inputs.case import Case
from parity.inputs.decoder_case import DecoderCase
from parity.judge.bound import Bounds
from parity.judge.case_judge import Finding, is_crash
from parity.judge.compare import differing, first_mismatch
from parity.judge.decoder_bounds import decoder_soundness
from parity.judge.diagnosis.crashes import evident_cause
from parity.judge.result import VERDICTS, Result, Verdict
from parity.judge.soundness import MatmulSoundness, Soundness, quantizer_soundness
from parity.judge.tally import Score
from parity.native.libm import libm_gap
from parity.native.subject import Fault, Subject
from parity.reference.names import Reference
from parity.reference.oracle import Expected, Source
from parity.trace.graph import Fingerprint

# The bound costs far more than a kernel, so a matmul is held to it only where it is furthest from llama.cpp.
BOUNDED_TOKENS, BOUNDED_ROWS = 4, 16
ROWS_AT_ONCE = 1024


def _matmul_soundness(case: Case, subject: Subject, got: Array, want: Array) -> Soundness:
    with np.errstate(all="ignore"):
        errors = np.where(differing(got, want), np.nan_to_num(np.abs(got - want), nan=np.inf), -1)
    tokens, rows = np.argsort(errors.max(axis=1))[-BOUNDED_TOKENS:], np.argsort(errors.max(axis=0))[-BOUNDED_ROWS:]
    assert case.w is not None
    assert case.x_float is not None
    assert subject.kernel.x
    part = replace(case, w=case.w[rows], x=case.x[tokens], x_float=case.x_float[tokens])
    bounds, window = Bounds(part), np.ix_(tokens, rows)
    ours = MatmulSoundness(part, subject.kernel.x, bounds).of(got[window])
    if ours.bad is not None:
        return Soundness("wrong")
    # Releases before the pin round the activations of an F16 matmul to F16, and BLAS quantizes none.
    theirs = MatmulSoundness(part, case.op.activations, bounds).of(want[window])
    if (ours.verdict, theirs.verdict) == ("rounding", "approximate"):
        method = theirs.detail.partition(" where ")[0]
        return Soundness("approximate", theirs.cause, f"the traced llama.cpp {method}, and this kernel does not")
    return ours


def _outside_the_bound(case: Case, subject: Subject, got: Array) -> Array:
    assert subject.kernel.x
    pieces = []
    for first in range(0, case.rows, ROWS_AT_ONCE):
        rows = slice(first, first + ROWS_AT_ONCE)
        part = case.cut(rows=rows)
        bad = MatmulSoundness(part, subject.kernel.x, Bounds(part)).of(got[:, rows]).bad
        pieces.append(np.zeros(part.out_shape, bool) if bad is None else bad)
    return np.hstack(pieces)


def _soundness(case: Case, subject: Subject, got: Array, want: Array) -> Soundness:
    if isinstance(case, DecoderCase):
        return decoder_soundness(case, got)
    return _matmul_soundness(case, subject, got, want) if case.w is not None else quantizer_soundness(case, got, want)


class NodeTally:
    def __init__(self, subject: Subject, fingerprint: Fingerprint) -> None:
        self.subject, self._fingerprint = subject, fingerprint
        self._score, self._cases = Score(), 0
        self._deciding: Finding | None = None  # the first of the worst
        section = subject.kernel.op.section
        # A trace holds no quantized activations, so those come from NumPy's restatement of the quantizers.
        self._source: Source = "order" if section == "quantize" else "trace"
        path = "vec_dot" if section != "matmul" else "repack" if fingerprint.repack else "batch"
        self._reference = str(Reference(fingerprint.build, path))

    @property
    def verdict(self) -> Verdict:
        return self._deciding.verdict if self._deciding else "exact"

    @property
    def crashed(self) -> bool:
        return self.verdict == "crashed"

    def add_fault(self, case: Case, fault: Fault) -> bool:
        """Whether it is the worst so far."""
        verdict: Verdict = "crashed" if is_crash(fault) else "wrong"
        return self._keep(Finding(verdict, case, cause=evident_cause(fault), detail=f"at {case.name}: {fault.what}"))

    def add(self, case: Case, got: Array, want: Array) -> tuple[Verdict, int]:
        """The verdict on this case, and how many values differ."""
        self._cases += 1
        mask = None
        if got.tobytes() != want.tobytes():
            got, want = case.canonical(got), case.canonical(want)
            mask = differing(got, want)
        count = 0 if mask is None else int(mask.sum())
        finding = Finding("exact", case, output=got, bad=mask if count else None, ideal=want)
        self._score.add(finding, Expected(self._source, lambda: want), finding.bad)
        if count:
            sound = _soundness(case, self.subject, got, want)
            bad = mask & sound.bad if sound.bad is not None and (mask & sound.bad).any() else mask
            finding = replace(finding, verdict=sound.verdict, bad=bad, cause=sound.cause, detail=sound.detail)
        gap = libm_gap(case.libm, self.subject.libm, self._fingerprint.libm) if case.libm else None
        if gap and finding.verdict in ("exact", "rounding"):
            finding = replace(finding, verdict="unchecked", cause="libm-differs", detail=f"showed no fault, but {gap}")
        self._keep(finding)
        return finding.verdict, count

    def _keep(self, finding: Finding) -> bool:
        if is_worst := VERDICTS.index(finding.verdict) > VERDICTS.index(self.verdict):
            self._deciding = finding
        return is_worst

    def result(self) -> Result:
        kernel, score, finding = self.subject.kernel, self._score, self._deciding
        result = Result(
            kernel=kernel.name,
            build=self.subject.build,
            ran=self.subject.ran,
            verdict=self.verdict,
            op=str(kernel.op),
            reference=self._reference,
            source=self._source,
            matches=() if finding else (self._reference,),
            values=score.values,
            differing=score.differing,
            cases=self._cases,
            max_ulp=score.max_ulp,
            ulp_histogram=tuple(np.trim_zeros(score.histogram, "b").tolist()),
            scalar=bool({"all", self.subject.build} & set(kernel.scalar_in)),
        )
        if finding is None:
            return result
        if finding.bad is not None and finding.output is not None and finding.ideal is not None:
            case, bad = finding.case, finding.bad
            if finding.verdict == "wrong" and case.w is not None:
                outside = bad & _outside_the_bound(case, self.subject, finding.output)
                bad = outside if outside.any() else bad
            result = replace(result, first=first_mismatch(case, finding.output, finding.ideal, bad))
        return replace(result, cause=finding.cause, detail=finding.detail)
