"""Checks ggml backends on the cases of a C kernel's op, built as graphs. These have recorded bits on each of
llama.cpp's paths. They also run in the sequences that a backend may fuse."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from parity.arrays import Array, differing, unwritten
from parity.diagnose.explain import explain
from parity.generated.plan import GENERATED, Draw, Pools, Signature, plan, settings_for
from parity.generated.sizes import EFFORTS, Effort
from parity.inputs.noise import Noise
from parity.jobs.check.checker import GRAPH_WORDS, Checker, digest_of
from parity.jobs.check.loop import tally_cases
from parity.jobs.check.node_tally import GRAPH_FIXES
from parity.judge.case_judge import CaseJudge
from parity.judge.result import Result
from parity.judge.tally import Tally
from parity.ops import all_ops
from parity.ops.base import (
    Case,
    CaseMaker,
    CSignature,
    Finding,
    InLlama,
    Layout,
    Op,
    Outcome,
    Reference,
    parse_reference,
    size_text,
    written_out,
)
from parity.ops.fusions import FUSED, Fusion, fed, fusions_of
from parity.subjects.backend import Backend, BackendSubject, NoGraph, graph_roles
from parity.subjects.ggml_graph import Declined
from parity.subjects.subject import Subject
from parity.verdicts import Verdict

FUSED_THREADS = 3
# Each of these cases is judged whole, so they are fewer and smaller than a C kernel's.
GRAPH_EFFORTS = {
    "quick": replace(EFFORTS["quick"], sample=2),
    "standard": Effort("standard", 1024, 1 << 22, 1 << 22, 20, 0, sample=24),
    "thorough": Effort("thorough", 4096, 1 << 25, 1 << 25, 200, 0, sample=200),
}
BATCHES = ((32, 256), (67, 512))  # lines on each axis, and K. Backends keep their matrix kernels for such sizes
PACKED_ROWS = 16  # a multiple of the rows that any extra buffer interleaves
AS_ITS_PARTS = "the bits of the same ops one by one"


class GraphRun(NamedTuple):
    """What the run of a graph needs beside its case."""

    number: int  # of the case, among those of its op
    draw: Draw | None  # what a generated case was made from
    fusion: Fusion | None  # the ops that follow, which a backend may fuse with this one


def path_ops(checker: Checker) -> list[Op]:
    """The ops of which -k may select a graph."""
    names = (name for backend in checker.backends for name in (backend.build.label, *backend.packed_buffers))
    further = " ".join([checker.suite.tensor_names, "vec_dot", *names])

    def may_take(op: Op) -> bool:
        in_llama = InLlama.of(op)
        names = ((f"{op}/{path}", *in_llama.nodes) for path in in_llama.paths)
        return any(checker.selection.may_take(*of_path, further=further, elsewhere=GRAPH_WORDS) for of_path in names)

    return [op for op in all_ops() if InLlama.of(op).has_cases_for_backends and may_take(op)]


class PathCheck:
    """The check of one op, on each path of each backend."""

    def __init__(self, checker: Checker, op: Op) -> None:
        self._checker, self._op, self._effort = checker, op, GRAPH_EFFORTS[checker.graph_effort]
        self._against = [parse_reference(name) for name in checker.request.against]
        self._pools = Pools(op, checker.request.seed)
        self._failed_cases: dict[Subject, dict[str, Verdict]] = defaultdict(dict)
        self._failed_fusions: dict[Tally, Fusion] = {}

    def _new_tally(self, subject: BackendSubject) -> Tally:
        """An empty tally, with the references that the subject may match.

        --against names builds. A path is held to the same path of theirs, where there is one.
        """
        references, builds = (
            self._checker.oracle.references(subject.kernel.op),
            {wanted.build for wanted in self._against},
        )
        allowed = [reference for reference in references if not builds or reference.build in builds]
        allowed += [
            reference
            for reference in (Reference(build, subject.path) for build in builds)
            if reference not in allowed and self._checker.oracle.serves(reference, subject.kernel.op)
        ]
        same = [reference for reference in allowed if reference.path == subject.path]
        others = (
            []
            if same and builds and subject.backend.is_cpu
            else [reference for reference in allowed if reference not in same]
        )
        return Tally(subject, references, same + others, strict=False)

    def _is_selected(self, subject: BackendSubject, case_name: str) -> bool:
        return self._checker.selection.takes(subject.kernel.name, *InLlama.of(self._op).nodes, subject.build, case_name)

    def run(self) -> list[Result]:
        op = self._op
        subjects = [subject for backend in self._checker.backends for subject in backend.subjects(op)]
        refusals: dict[BackendSubject, Counter[str]] = defaultdict(Counter)
        ran: Counter[BackendSubject] = Counter()
        last_draws: dict[BackendSubject, Draw | None] = {}

        def add(subject: BackendSubject, tally: Tally, judge: CaseJudge, run: GraphRun) -> bool:
            if not tally.is_over:
                last_draws[subject] = run.draw
            elif self._checker.known_failures is None or tally.findings[-1].cause == "timeout":
                return False
            else:  # the cause stays that of the first failure, and a later one is only listed
                tally = self._new_tally(subject)
            try:
                if not all(map(subject.backend.has_type, filter(None, (op.format, op.second_format)))):
                    raise Declined("this release lacks the type")
                self._run(subject, tally, judge, run.fusion, run.number)
            except NoGraph:
                return False
            except Declined as why:
                refusals[subject][str(why)] += 1
                return False
            ran[subject] += 1
            return True

        cases = (
            (
                CaseJudge(case, self._checker.oracle),
                {
                    subject: GraphRun(number, draw, fusion)
                    for subject in subjects
                    if self._is_selected(subject, case.name)
                },
            )
            for number, (case, draw, fusion) in enumerate(self._cases(subjects))
        )
        tallies = tally_cases(cases, self._new_tally, add, self._checker.rows_checked)
        results = []
        for subject, tally in tallies.items():
            name, refused = subject.kernel.name, refusals[subject]
            if ran[subject]:
                results.append(self._result(tally, last_draws[subject]))
                for reason, times in refused.items():
                    self._checker.leave_out(
                        subject.build,
                        f"some cases, since {reason}",
                        f"{name} ({times} of {ran[subject] + refused.total()})",
                    )
            elif refused:
                reason = next(iter(refused))
                self._checker.leave_out(subject.build, reason, name)
                results.append(
                    Result(
                        name,
                        subject.build,
                        None,
                        "skipped",
                        str(op),
                        cause="cannot-run-here",
                        detail=f"not checked: {reason}",
                    )
                )
        return results

    def _cases(self, subjects: Sequence[BackendSubject]) -> Iterator[tuple[Case, Draw | None, Fusion | None]]:
        op, pools = self._op, self._pools
        for case in self._checker.suite.cases(op):
            if not InLlama.of(op).ggml_graph(case):
                return
            if not case.undefined:
                yield case, None, None
        if any(self._is_selected(subject, GENERATED) for subject in subjects):
            drawn = ((pools.pool(draw), draw) for draw in self._draws(op))
            yield from ((written_out(pool.case), draw, None) for pool, draw in drawn if pool)
            yield from ((case, None, None) for case in self._real_batch(op))
        if any(self._is_selected(subject, FUSED) for subject in subjects):
            yield from ((fusion.head, None, fusion) for fusion in fusions_of(op))

    def _real_batch(self, op: Op) -> Iterator[Case]:
        """A batch with realistic activations, for an op that multiplies by a matrix of weights.

        Drawn activations survive quantizing, so they cannot show how a backend's matrix kernel treats real ones.
        """
        lines, k = BATCHES[0]
        c_signature = CSignature.of(op)
        if c_signature.packs and any(
            operand.role == c_signature.packs and operand.axes == ("rows", "k") for operand in op.operands
        ):
            weights = Noise(f"{op} batch {self._checker.request.seed}").weights(op.format, lines, k)
            yield replace(CaseMaker.of(op).tensor_case(GENERATED, weights, lines), fixed=False, generated=True)

    def _draws(self, op: Op) -> Iterator[Draw]:
        case_maker = CaseMaker.of(op)
        unit, roles = case_maker.k_unit(None), frozenset({*graph_roles(op), *case_maker.largest})
        signature = Signature(unit, roles, (), (), in_worker=False)
        draws = plan(op, signature, self._effort, self._checker.request.seed)
        c_signature = CSignature.of(op)
        for lines, k in BATCHES if c_signature.packs else ((BATCHES[-1][0], 128),):
            sizes = {
                axis: lines if axis in op.axes and axis in case_maker.pool_lines else 2 for axis in case_maker.largest
            }
            draws.append(
                Draw(dict(case_maker.fitted(sizes | {"k": -(-min(k, case_maker.largest["k"]) // unit) * unit})))
            )
        for number, draw in enumerate(reversed(draws)):
            if c_signature.packs and number % 2 == 0:
                draw = replace(draw, sizes={**draw.sizes, "rows": -(-draw.sizes["rows"] // PACKED_ROWS) * PACKED_ROWS})
            yield draw
        if not all(backend.is_cpu for backend in self._checker.backends):
            optional = tuple(operand.role for operand in op.operands if operand.neutral is not None)
            for shape in case_maker.device_shapes:
                sizes = dict(zip(case_maker.largest, shape, strict=True))
                yield Draw(sizes, optional=optional)
                yield Draw(sizes, settings_for(op, signature, sizes, self._checker.request.seed))

    def _run(self, subject: BackendSubject, tally: Tally, judge: CaseJudge, fusion: Fusion | None, number: int) -> None:
        case, digests = judge.case, self._checker.digests[subject.kernel.name, subject.build]
        title = f"{case.name} {number} ({size_text(case)})" if case.generated else case.name
        alone = subject.run(case)
        tally.add(judge, alone)
        for fault in (finding for finding in tally.findings if finding.convicts):
            self._failed_cases[subject][title] = fault.verdict
        if case.generated:
            tally.effort, tally.generated = self._effort.name, tally.generated + 1
            tally.largest = dict(
                Counter(tally.largest) | Counter({axis: case.sizes[axis] for axis in CaseMaker.of(case.op).largest})
            )
        digests[title] = digest_of(case, alone.output)
        if not fusion or alone.output is None or tally.is_over:
            return
        try:
            fused = subject.run(case, Layout(splits=FUSED_THREADS), fusion)
            apart = self._one_by_one(subject.backend, fusion, alone.output)
        except NoGraph:
            return
        except Declined as why:
            self._checker.leave_out(subject.build, f"some fused sequences, since {why}", case.op.name)
            return
        title += f" when followed by {fusion}"
        finding, digests[title] = self._judge_fusion(subject, fusion, apart, fused)
        if finding:
            tally.findings.append(finding)
            self._failed_fusions[tally] = fusion
            self._failed_cases[subject][title] = finding.verdict

    @staticmethod
    def _judge_fusion(
        subject: BackendSubject, fusion: Fusion, apart: Array | None, fused: Outcome
    ) -> tuple[Finding | None, str]:
        """Judges a fused run against `apart`, the output of the same ops one by one. Returns any finding, and the run's
        digest.

        Only a fault or a change that the ops do not show one by one is the sequence's.
        """
        last, got, fault = replace(fusion.followers[-1], name=fusion.head.name), fused.output, fused.fault
        if apart is None or (got is not None and not differing(got, apart).any()):
            return None, AS_ITS_PARTS
        finding = Finding("crashed", fusion.head, fault=fault, cause=fault.cause, detail=fault.what) if fault else None
        on_device = subject.kernel.on_device
        if got is not None and (bound := fusion.missed(got, on_device)) and not fusion.missed(apart, on_device):
            bad = bound.outside(got) | unwritten(got)
            finding = Finding("wrong", last, output=got, bad=bad, ideal=bound.exact.astype(got.dtype))
        return finding, digest_of(last, got)

    @staticmethod
    def _one_by_one(backend: Backend, fusion: Fusion, head: Array) -> Array | None:
        """Runs a fusion's later ops in separate graphs, from the first op's output. None if one gives no output."""
        output: Array | None = head
        for follower in fusion.followers:
            if output is not None:
                output = BackendSubject(backend, follower.op, "vec_dot").run(fed(follower, output)).output
        return output

    def _result(self, tally: Tally, draw: Draw | None) -> Result:
        """The tally's result, with the cause of any failure. `draw` is that of the last case that the subject ran."""
        result, finding, failed_cases = tally.result(), tally.deciding(), self._failed_cases[tally.subject]
        if finding is None:
            return result
        if fusion := self._failed_fusions.get(tally):  # the experiments know single ops
            detail = f"is right alone, but not when followed by {fusion}: "
            detail += result.detail or "is outside the bound of any sound arithmetic"
            if not finding.fault:
                detail += f", on {finding.case.name} ({size_text(finding.case)})"
            result = replace(result, cause=result.cause or "unexplained", detail=detail)
        else:
            drawn = (self._pools, replace(draw, layout=finding.layout)) if draw and finding.convicts else None
            result = explain(result, tally, self._checker.oracle, None, drawn)
        if finding.convicts:  # it may have damaged the worker's heap, and the next op would get the blame
            tally.subject.restart()
        again = self._checker.request.command(result.kernel, result.build, None)
        return replace(
            result, fix=GRAPH_FIXES.get(result.cause or "", result.fix), again=again, failed_cases=failed_cases
        )
