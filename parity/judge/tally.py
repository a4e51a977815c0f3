"""Gathers one kernel's cases into one verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from parity.arrays import Array
from parity.judge.case_judge import CaseJudge, Finding, Seen
from parity.judge.compare import ULP_BUCKETS, differing, first_mismatch, ulp_distance, ulp_histogram
from parity.judge.probes import Probe
from parity.judge.result import VERDICTS, Mismatch, Result, Verdict
from parity.native.invoke import NativeSubject
from parity.native.libm import libm_gap
from parity.native.subject import GUARDED, Outcome, Subject
from parity.reference.names import Reference
from parity.reference.oracle import Expected, NoAnswer, Source

OUT_OF_RANGE = "differs where a scale product or a sum leaves float32's normal range, so no bound applies"
BAD_REFERENCE = "llama.cpp's {} is itself outside the bound; compare with another build"
ON_LOAD = "loading its library leaves the whole process with {}, as linking with -ffast-math does; the check undid that"
AS_CLOSE = 1.1


@dataclass
class Score:
    """How a kernel compares with one reference."""

    values: int = 0
    differing: int = 0
    max_ulp: int | None = None
    histogram: Array = field(default_factory=lambda: np.zeros(ULP_BUCKETS, np.int64))
    sources: set[Source] = field(default_factory=set)
    first: Finding | None = None
    unknown: str | None = None  # the first case for which it has no answer
    libm_gap: str | None = None

    def add(self, finding: Finding, expected: Expected, mask: Array | None) -> None:
        assert finding.output is not None
        self.values += finding.output.size
        self.sources.add(expected.source)
        if mask is None:
            return
        self.differing += int(mask.sum())
        want = expected.values
        self.first = self.first or replace(finding, bad=mask, ideal=want)
        if want is not None and want.dtype.kind == "f":
            distances = ulp_distance(finding.output[mask], want[mask])
            self.histogram += ulp_histogram(distances)
            self.max_ulp = max(self.max_ulp or 0, int(distances.max()))

    def include(self, other: "Score") -> None:
        self.values += other.values
        self.differing += other.differing
        self.histogram += other.histogram
        self.sources |= other.sources
        self.first = self.first or other.first
        if other.max_ulp is not None:
            self.max_ulp = max(self.max_ulp or 0, other.max_ulp)


class Tally:
    def __init__(self, subject: Subject, references: Sequence[Reference], allowed: Sequence[Reference], strict: bool):
        self.subject, self.allowed, self.strict = subject, list(allowed), strict
        self.scores = {reference: Score() for reference in (*allowed, *references)}
        self.findings: list[Finding] = []  # every run that was worse than rounding
        self.varies: Finding | None = None  # the first probe that changed a value
        self.passed: list[str] = []  # the cases in which nothing was wrong
        self.warnings: dict[str, None] = {}
        self._advice: dict[str, None] = {}  # from advisory cases, which say nothing new of a kernel that is wrong
        if isinstance(subject, NativeSubject) and (mode := subject.library.float_mode_on_load):
            self.warnings[ON_LOAD.format(mode)] = None
        self.cases = 0
        self.lengths: set[int] = set()  # each K that was run

    @property
    def closest(self) -> Reference | None:
        def distance(reference: Reference) -> tuple[bool, bool, bool, float]:
            score = self.scores[reference]
            return not score.values, score.differing > 0, bool(score.unknown), score.differing / max(1, score.values)

        if not self.allowed:
            return None
        # A kernel that is far from them all is nearest to one by chance; the first is then the clearer to name.
        *state, share = min(map(distance, self.allowed))
        return next(it for it in self.allowed if distance(it) <= (*state, share * AS_CLOSE))

    def add(self, judge: CaseJudge, outcome: Outcome) -> None:
        case = judge.case
        if not case.fixed and self.cases:
            # Answers cost more from here on, and the fixed cases have shown which references are worth it.
            closest = self.closest
            self.allowed = [it for it in self.allowed if it == closest or not self.scores[it].differing]
        finding = judge.finding(self.subject, outcome, GUARDED, self.allowed)
        self.cases += 1
        self.lengths.add(case.k)
        if finding.fault:
            self.findings.append(finding)
        if outcome.output is None or case.undefined:
            return
        seen = judge.see(outcome.output)
        if case.advisory and not self.strict:
            expected = judge.expected(self.closest) if self.closest else None
            matched = self.closest and not self.scores[self.closest].differing
            if finding.bad is not None or (
                matched and isinstance(expected, Expected) and seen.differs_from(expected) is not None
            ):
                fate = "differs" if finding.bad is None else "is wrong"
                self._advice[f"{fate} on {case.name}: {case.advisory}"] = None
            return
        if case.note and not self.strict:
            self.warnings[case.note] = None
        if finding.verdict == "rounding":
            self.passed.append(case.name)
        elif not finding.fault:
            self._keep(finding)
        self._score(judge, seen, replace(finding, output=seen.values))

    def _keep(self, finding: Finding) -> None:
        # A large model can fail a thousand times over; the fixed cases and one tensor say all there is to say.
        if finding.case.fixed or all(kept.case.fixed or kept.verdict != finding.verdict for kept in self.findings):
            self.findings.append(finding)

    def _score(self, judge: CaseJudge, seen: Seen, finding: Finding) -> None:
        undecided = None if self.strict else judge.soundness(seen, self.subject.kernel.x, self.allowed).undecided
        closest, on_this_case = self.closest, dict[Expected, Score]()  # references that agree share the work
        for reference, score in self.scores.items():
            if score.differing and reference not in self.allowed:
                continue
            if (functions := judge.case.libm) and (
                gap := libm_gap(functions, self.subject.libm, judge.oracle.fingerprint(reference.build).libm)
            ):
                score.unknown, score.libm_gap = score.unknown or judge.case.name, gap
                continue
            expected = judge.expected(reference)
            if isinstance(expected, Expected):
                mask = seen.differs_from(expected)
                if mask is not None and undecided is not None:
                    if reference == closest and not score.differing and (mask & undecided).any():
                        self.warnings[f"on {judge.case.name}, {OUT_OF_RANGE}"] = None
                    mask = mask & ~undecided
                if mask is not None and reference == closest and not judge.case.advisory and judge.convicts(expected):
                    self.warnings[BAD_REFERENCE.format(reference)] = None
                if expected not in on_this_case:
                    on_this_case[expected] = Score()
                    on_this_case[expected].add(finding, expected, mask if mask is not None and mask.any() else None)
                score.include(on_this_case[expected])
            elif expected is NoAnswer.UNKNOWN:
                score.unknown = score.unknown or judge.case.name

    def add_probe(self, judge: CaseJudge, probe: Probe, outcome: Outcome, whole: Array) -> None:
        if probe.window is None:
            alone = CaseJudge(probe.case, judge.oracle).finding(self.subject, outcome)
            self.findings += [alone] * (alone.verdict in ("wrong", "crashed"))
            return
        before = probe.case.canonical(np.ascontiguousarray(whole[probe.window]))
        if not outcome.fault:
            assert outcome.output is not None
            changed = differing(probe.case.canonical(outcome.output), before)
            if not changed.any():
                return
        finding = CaseJudge(probe.case, judge.oracle).finding(self.subject, outcome, probe.layout, self.allowed)
        if finding.verdict != "rounding":
            self.findings.append(finding)
        # llama.cpp's own batched paths depend on the batch, so a kernel that is held to them may too.
        elif not self.varies and (self.closest is None or self.closest.path not in ("batch", "repack")):
            by_batch = probe.layout == GUARDED
            what = (
                f"in a batch of {probe.case.tokens} tokens and {probe.case.rows} rows"
                if by_batch
                else "when buffers move or rows are split"
            )
            cause = "batch-dependent" if by_batch else "layout-dependent"
            self.varies = replace(
                finding, bad=changed, ideal=before, cause=cause, detail=f"its own values change {what}"
            )

    @property
    def matches(self) -> list[Reference]:
        closest = self.scores[self.closest] if self.closest else Score()
        equal = (it for it, score in self.scores.items() if score.values and not score.differing)
        return sorted((it for it in equal if closest.unknown or not self.scores[it].unknown), key=lambda it: it.rank)

    def deciding(self) -> Finding | None:
        """The run that decides the verdict: of the worst, the smallest. None if nothing differs."""
        score = self.scores[self.closest] if self.closest else Score()
        # Equal bits are exact by whatever method they were reached.
        counted = [it for it in self.findings if it.verdict != "approximate" or score.differing or not score.values]
        if counted:
            return min(counted, key=lambda it: (-VERDICTS.index(it.verdict), it.case.k, it.case.rows * it.case.tokens))
        return self.varies or score.first

    def result(self) -> Result:
        subject, closest, finding = self.subject, self.closest, self.deciding()
        score = self.scores[closest] if closest else Score()
        verdict: Verdict = (
            finding.verdict if finding else "exact" if score.values and not score.unknown else "unchecked"
        )
        detail = finding.detail if finding else ""
        if verdict == "unchecked":
            gap = (
                f"for {score.unknown} there is no dump and no proved order"
                if score.unknown
                else "no reference was compared"
            )
            detail = f"showed no fault, but {score.libm_gap or gap}; point --llama at a llama.cpp that can run it"
        return Result(
            kernel=subject.kernel.name,
            build=subject.build,
            ran=subject.ran,
            verdict=verdict,
            op=str(subject.kernel.op),
            reference=str(closest) if closest else None,
            source=next((it for it in ("order", "live", "dump") if it in score.sources), None),
            matches=() if verdict == "crashed" else tuple(map(str, self.matches)),
            cause=finding.cause
            if finding
            else None
            if verdict == "exact"
            else "libm-differs"
            if score.libm_gap
            else "no-reference",
            detail=detail,
            values=score.values,
            differing=score.differing,
            cases=self.cases,
            max_ulp=score.max_ulp,
            ulp_histogram=tuple(np.trim_zeros(score.histogram, "b").tolist()),
            first=self._first(finding),
            warnings=(*self.warnings, *(() if verdict in ("wrong", "crashed") else self._advice)),
            scalar=bool({"all", subject.build} & set(subject.kernel.scalar_in)),
        )

    def _first(self, finding: Finding | None) -> Mismatch | None:
        if finding and finding.verdict == "approximate" and self.closest:
            finding = self.scores[self.closest].first
        if finding is None or finding.bad is None or finding.output is None or finding.ideal is None:
            return None
        return first_mismatch(finding.case, finding.output, finding.ideal, finding.bad)
