"""Gathers one kernel's cases into one verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from parity.arrays import Array, differing
from parity.judge.case_judge import CaseJudge, DistinctOutput
from parity.judge.compare import ULP_BUCKETS, as_written, first_mismatch, ulp_distance, ulp_histogram
from parity.judge.probes import Probe
from parity.judge.result import Mismatch, Result
from parity.native.libm import libm_gap
from parity.ops.base import (
    BATCHED_PATHS,
    GUARDED,
    Case,
    Finding,
    InLlama,
    Layout,
    Outcome,
    Reference,
    size_text,
    size_words,
)
from parity.reference.oracle import Expected, NoAnswer, Source
from parity.subjects.narrow import NARROW_STEPS, Narrowed
from parity.subjects.subject import Subject
from parity.verdicts import VERDICTS, Verdict, is_fault
from parity.words import listed

OUT_OF_RANGE = "differs where a scale product or a sum leaves float32's normal range, so no bound applies"
BAD_REFERENCE = "llama.cpp's {} is itself outside the bound; compare with another build"
ADDED_UP = "bits were compared at K = {} alone; longer rows were summed from its results, and held to the bound"
MAX_DISTANCE_RATIO = 1.1  # a reference within this factor of the nearest one counts as equally near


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

    def add(self, finding: Finding, expected: Expected, mask: Array | None, is_first_hand: bool) -> None:
        assert finding.output is not None
        self.values += finding.output.size
        self.sources |= {expected.source} if is_first_hand else set()
        if mask is None:
            return
        self.differing += int(mask.sum())
        want = expected.values
        self.first = self.first or replace(finding, bad=mask, ideal=want)
        if want is not None and want.dtype.kind == "f":
            distances = ulp_distance(*(as_written(finding.case, values[mask]) for values in (finding.output, want)))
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


def _case_title(finding: Finding) -> str:
    """Tells a failed run from the kernel's other runs, and is the same in every check with the same seed."""
    return f"{finding.case.name} ({size_text(finding.case)})"


class Tally:
    def __init__(self, subject: Subject, references: Sequence[Reference], allowed: Sequence[Reference], strict: bool):
        self.subject, self.allowed, self.strict = subject, list(allowed), strict
        self.scores = {reference: Score() for reference in (*allowed, *references)}
        self.findings: list[Finding] = []  # every run that was worse than rounding
        self.varies: Finding | None = None  # the first probe that changed a value
        self.passed: list[str] = []  # the cases in which nothing was wrong
        self.warnings = dict.fromkeys(subject.warnings)
        if limits := [size_words(*limit) for limit in subject.kernel.limits]:
            self.warnings[f"by its limits, nothing over {listed(limits, 'or')} was checked"] = None
        if isinstance(subject.kernel.op, Narrowed):
            self.warnings[subject.kernel.op.comparison] = None
        self._has_fixed_bits = False  # some case that is not generated could be compared
        self._advice: dict[str, None] = {}  # from advisory cases, which say nothing new of a kernel that is wrong
        self.cases = 0
        self.wrong_values = 0
        self.lengths: set[int] = set()  # each K that was run
        self.effort: str | None = None  # that of its generated cases, if it got any
        self.generated = 0
        self.largest: dict[str, int] = {}

    @property
    def closest(self) -> Reference | None:
        def distance(reference: Reference) -> tuple[bool, bool, bool, float]:
            score = self.scores[reference]
            return not score.values, score.differing > 0, bool(score.unknown), score.differing / max(1, score.values)

        if not self.allowed:
            return None
        if (first := self.scores[self.allowed[0]]).values and not (first.differing or first.unknown):
            return self.allowed[0]
        # A kernel that is far from them all is nearest to one by chance; the first is then the clearer to name.
        *state, share = min(map(distance, self.allowed))
        return next(
            reference for reference in self.allowed if distance(reference) <= (*state, share * MAX_DISTANCE_RATIO)
        )

    @property
    def score(self) -> Score:
        return self.scores[self.closest] if self.closest else Score()

    @property
    def is_over(self) -> bool:
        """Whether testing can stop, because no further case can change the verdict for the better."""
        return any(finding.convicts or finding.verdict == "skipped" for finding in self.findings)

    def add(self, judge: CaseJudge, outcome: Outcome) -> Verdict:
        """The verdict on this case alone, where it equals or differs from the closest reference."""
        case = judge.case
        if not (case.fixed or case.generated) and self.cases:
            # Answers cost more from here on, and the fixed cases have shown which references are worth it.
            closest = self.closest
            self.allowed = [
                reference for reference in self.allowed if reference == closest or not self.scores[reference].differing
            ]
        finding = judge.finding(self.subject.kernel, outcome, GUARDED, self.allowed)
        if not case.generated:
            self.cases += 1
            self.lengths.add(case.k)
        if finding.fault:
            self._keep(finding)
        if outcome.output is None or case.undefined:
            return finding.verdict
        got = judge.distinct(outcome.output)
        if case.advisory and not self.strict:
            self._advise(judge, got, finding)
            return "unchecked"
        if case.note and not self.strict:
            self.warnings[case.note] = None
        differs = False
        if self.subject.kernel.adds_up(case):
            self.warnings[ADDED_UP.format(self.subject.kernel.steps["k"])] = None
        elif differs := self._score(judge, got, replace(finding, output=got.values)):
            finding = self._beside_the_reference(judge, finding)
        if finding.verdict == "wrong" and finding.bad is not None:
            self.wrong_values += int(finding.bad.sum())
        if finding.verdict == "rounding":
            self.passed += [] if case.generated else [case.name]
        elif not finding.fault:
            self._keep(finding)
        return finding.verdict if differs or finding.convicts else "exact"

    def _advise(self, judge: CaseJudge, got: DistinctOutput, finding: Finding) -> None:
        expected = judge.expected(self.closest) if self.closest else None
        is_first_difference = (
            not self.score.differing and isinstance(expected, Expected) and got.differs_from(expected) is not None
        )
        if finding.bad is not None or is_first_difference:
            fate = "differs" if finding.bad is None else "is wrong"
            self._advice[f"{fate} on {judge.case.name}: {judge.case.advisory}"] = None

    def _beside_the_reference(self, judge: CaseJudge, finding: Finding) -> Finding:
        """The bits differ, and the reference may be the cause."""
        expected = judge.expected(self.closest) if self.closest else None
        if judge.case.advisory or not isinstance(expected, Expected) or expected.values is None:
            return finding
        theirs = judge.soundness(expected.values, None)
        if theirs.verdict == "wrong":
            self.warnings[BAD_REFERENCE.format(self.closest)] = None
        if (finding.verdict, theirs.verdict) != ("rounding", "approximate"):
            return finding
        detail = f"this reference {theirs.method}, and the kernel does not"
        return replace(finding, verdict="approximate", cause=theirs.cause, detail=detail)

    def _keep(self, finding: Finding) -> None:
        # A large model can fail a thousand times over; the fixed cases and one tensor say all there is to say.
        if finding.case.fixed or all(kept.case.fixed or kept.verdict != finding.verdict for kept in self.findings):
            self.findings.append(finding)

    def _score(self, judge: CaseJudge, got: DistinctOutput, finding: Finding) -> bool:
        """Whether it differs from the reference that is then the closest."""
        case, closest, unlike = judge.case, self.closest, set()
        undecided = None if self.strict else judge.soundness(got.raw, self.subject.kernel.x, self.allowed).undecided
        on_this_case: dict[Expected, Score] = {}  # references that agree share the work
        # For a kernel that takes no fixed case, the generated ones stand in.
        if not case.generated:
            self._has_fixed_bits = True
        decides = not (case.generated and self._has_fixed_bits)
        for reference, score in self.scores.items():
            is_allowed, is_equal = reference in self.allowed, not score.differing
            # A generated case only asks whether a reference that passes so far still does, where that can be known.
            if not (is_allowed or is_equal if decides else is_allowed and is_equal and score.values):
                continue
            functions = () if self.subject.is_gpu else InLlama.of(case.op).libm_of(case)
            expected = judge.expected(reference)
            gap = functions and libm_gap(functions, self.subject.libm, judge.oracle.libm(reference.build))
            # Another libm excuses a difference. Equal bits count all the same: a kernel may not call libm at all.
            if gap and not (isinstance(expected, Expected) and got.differs_from(expected) is None):
                if decides:
                    score.unknown, score.libm_gap = score.unknown or case.name, gap
            elif isinstance(expected, Expected):
                mask = got.differs_from(expected)
                if mask is not None and undecided is not None:
                    if reference == closest and not score.differing and (mask & undecided).any():
                        self.warnings[f"on {case.name}, {OUT_OF_RANGE}"] = None
                    mask = mask & ~undecided
                if expected not in on_this_case:
                    on_this_case[expected] = Score()
                    on_this_case[expected].add(
                        finding, expected, mask if mask is not None and mask.any() else None, decides
                    )
                score.include(on_this_case[expected])
                unlike |= {reference} if on_this_case[expected].differing else set()
            elif expected is NoAnswer.UNKNOWN and decides:
                score.unknown = score.unknown or case.name
        return bool(unlike) and self.closest in unlike

    def add_probe(self, judge: CaseJudge, probe: Probe, outcome: Outcome, whole: Array) -> None:
        kernel = self.subject.kernel
        if probe.part is None:
            alone = CaseJudge(probe.case, judge.oracle).finding(kernel, outcome)
            self.findings += [alone] if alone.convicts else []
            return
        before = probe.case.canonical(judge.case.part_of(whole, **probe.part))
        if outcome.output is not None:
            changed = differing(probe.case.canonical(outcome.output), before)
            if not (outcome.fault or changed.any()):
                return
        finding = CaseJudge(probe.case, judge.oracle).finding(kernel, outcome, probe.layout, self.allowed)
        if finding.verdict != "rounding":
            self.findings.append(finding)
        else:
            self.add_variation(replace(finding, bad=changed, ideal=before), probe.case, probe.layout)

    def add_variation(self, finding: Finding, case: Case, layout: Layout) -> None:
        """The kernel gave the same inputs other bits, and both are sound."""
        # llama.cpp's own batched paths depend on the batch, so a kernel that is held to them may too.
        if self.varies or (self.closest and self.closest.path in BATCHED_PATHS):
            return
        cause, when = "batch-dependent", f"in a call of {size_text(case)}"
        if case.name == finding.case.name and not case.picks and layout != GUARDED:
            cause, when = "layout-dependent", "when buffers move or rows are split"
        self.varies = replace(finding, cause=cause, detail=f"its own values change {when}")

    @property
    def matches(self) -> list[Reference]:
        closest = self.score
        equal = (reference for reference, score in self.scores.items() if score.values and not score.differing)
        return sorted(
            (reference for reference in equal if closest.unknown or not self.scores[reference].unknown),
            key=lambda reference: reference.rank,
        )

    def deciding(self) -> Finding | None:
        """The run that decides the verdict: of the worst, the smallest. None if nothing differs."""
        score = self.score
        # Equal bits are exact by whatever method they were reached.
        is_equal = score.values and not score.differing
        counted = [
            finding
            for finding in self.findings
            if finding.verdict != "approximate" or not is_equal or finding.cause == NARROW_STEPS
        ]
        if counted:
            return min(
                counted, key=lambda finding: (-VERDICTS.index(finding.verdict), finding.case.k, finding.case.work)
            )
        return self.varies or score.first

    def _conclusion(self, finding: Finding | None, advice: str) -> tuple[Verdict, str | None, str]:
        """The verdict, its cause and its detail."""
        score = self.score
        if skipped := next((finding for finding in self.findings if finding.verdict == "skipped"), None):
            finding = finding if finding and finding.convicts else skipped
        if finding:
            return finding.verdict, finding.cause, finding.detail
        if score.values and not score.unknown:
            return "exact", None, ""
        if self.subject.is_gpu and self.generated:
            return "rounding", None, "is right within rounding, on cases for which no reference has bits"
        if score.libm_gap:
            return "unchecked", "libm-differs", f"showed no fault, but {score.libm_gap}{advice}"
        gap = (
            f"for {score.unknown} there is no dump and no proved order"
            if score.unknown
            else "no reference was compared"
        )
        if self.generated and not self._has_fixed_bits:
            ties = [size_words(axis, to) for axis, to in self.subject.kernel.fixed if isinstance(to, int)]
            gap = f"no fixed case has {listed(ties) or 'its built-in settings'}, so it got only generated ones"
        return "unchecked", "no-reference", f"showed no fault, but {gap}{advice}"

    def result(self, advice: str = "") -> Result:
        """`advice` is for a kernel that could not be compared."""
        subject, closest, score, finding = self.subject, self.closest, self.score, self.deciding()
        verdict, cause, detail = self._conclusion(finding, advice)
        return Result(
            kernel=subject.kernel.name,
            build=subject.build,
            ran=subject.ran,
            verdict=verdict,
            op=str(subject.kernel.op),
            reference=str(closest) if closest else None,
            source=next((source for source in ("order", "live", "dump", "trace") if source in score.sources), None),
            matches=() if verdict == "crashed" else tuple(map(str, self.matches)),
            cause=cause,
            detail=detail,
            values=score.values,
            differing=score.differing,
            cases=self.cases,
            max_ulp=score.max_ulp,
            ulp_histogram=tuple(np.trim_zeros(score.histogram, "b").tolist()),
            first=self.first_of(finding),
            failed_cases={
                _case_title(found): found.verdict for found in (finding, *self.findings) if found and found.convicts
            },
            warnings=(*self.warnings, *(() if is_fault(verdict) else self._advice)),
            effort=self.effort,
            generated=self.generated,
            largest=self.largest,
            scalar=bool({"all", subject.build} & set(subject.kernel.scalar_in)),
        )

    def first_of(self, finding: Finding | None) -> Mismatch | None:
        if finding and finding.verdict == "approximate" and self.closest:
            finding = self.scores[self.closest].first
        if finding is None or finding.bad is None or finding.output is None or finding.ideal is None:
            return None
        first = first_mismatch(finding.case, finding.output, finding.ideal, finding.bad)
        error_share = finding.bound.largest_share(finding.output) if finding.bound else None
        return replace(first, error_share=error_share, wrong_values=self.wrong_values)
