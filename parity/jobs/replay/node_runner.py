"""Runs one node through kernels: isolated, on llama.cpp's own inputs, and chained, on earlier kernels' outputs.

For as long as the chain has llama.cpp's bits the two have the same inputs, and one run serves both.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from parity.arrays import Array, Bytes
from parity.jobs.replay.kernel_choice import KernelChoice, run_as
from parity.jobs.replay.results import GuiltyNode, Place
from parity.judge.case_judge import CaseJudge
from parity.judge.tally import Tally
from parity.ops.base import RECORDED_BUILDS, Case, CSignature, InLlama, Outcome, Reference
from parity.reference.oracle import Given, Source
from parity.subjects.subject import Subject
from parity.trace.graph import Fingerprint, Node
from parity.trace.lowering import cases_of, node_data, recorded_outputs
from parity.trace.memory import Memory
from parity.verdicts import Verdict, worst


class Crashed(Exception):
    """The named kernel has crashed, and is not called again."""


@dataclass(frozen=True)
class NodeRun:
    data: Bytes  # the node's output in the chain
    build: str  # that computed it
    compared: bool  # not where the bits depend on a libm that the host lacks


def _has_recorded_sources(node: Node, recorded: Memory, chained: Memory) -> bool:
    computed = (source for source in node.sources if source and source.storage.kind in ("node", "state"))
    return all(np.array_equal(recorded.read(source), chained.read(source)) for source in computed)


def _with_x(case: Case, rows: Array) -> Case:
    return case.having(x=rows.reshape(*case.x.shape[:-1], -1))


class NodeRunner:
    def __init__(self, choice: KernelChoice, fingerprint: Fingerprint) -> None:
        self._choice, self._fingerprint = choice, fingerprint
        self._crashed: set[Subject] = set()
        self.tallies: dict[Subject, Tally] = {}
        self.guilty: list[GuiltyNode] = []

    def run(self, place: Place, node: Node, recorded: Memory, chained: Memory | None) -> NodeRun:
        """Judges the node's kernels on the recorded inputs, and returns its output in the chain.

        Without `chained`, the node's sources in the chain are the recorded ones.
        """
        cases = cases_of(node, recorded, str(place), self._fingerprint.threads, for_kernels=True)
        op, kernels = cases[0].op, self._choice.of(cases)
        preparers: list[Subject] = []
        inputs_alike = chained is None or _has_recorded_sources(node, recorded, chained)
        c_signature = CSignature.of(op)
        for index, case in enumerate(cases):
            if preparation := c_signature.preparation(case):
                preparers = self._choice.of([preparation]) if kernels[0].kernel.x is preparation.op.format else []
                x, prepared_alike = self._prepare(place, preparers, preparation)
                cases[index], inputs_alike = _with_x(case, x), inputs_alike and prepared_alike
        wanted, tally = recorded_outputs(node, cases), self._tally(kernels[0])
        values_before = tally.score.values
        outputs, *_ = [self._isolated(place, kernel, cases, wanted) for kernel in kernels]
        if outputs is None or not inputs_alike:
            cases = cases_of(node, chained or recorded, str(place), self._fingerprint.threads, for_kernels=True)
            if preparers:
                cases = [
                    _with_x(case, self._chained(place, preparers[0], c_signature.preparation(case) or case))
                    for case in cases
                ]
            outputs = [self._chained(place, kernels[0], case) for case in cases]
        return NodeRun(node_data(node, cases, outputs), kernels[0].build, tally.score.values > values_before)

    def _prepare(self, place: Place, preparers: Sequence[Subject], case: Case) -> tuple[Bytes, bool]:
        """What llama.cpp made of a node's floats, and whether the chain's kernel makes the same.

        A trace does not hold that, so it is restated. An unnamed build may do as any of llama.cpp's does.
        """
        traced = self._fingerprint.build
        for builds in ([traced] if traced in RECORDED_BUILDS else [], RECORDED_BUILDS):
            if ways := dict.fromkeys(
                filter(None, (InLlama.of(case.op).restatement(Reference(build), case) for build in builds))
            ):
                break
        candidates, made = [way(case) for way in ways], [self._run(preparer, case) for preparer in preparers]
        first = made[0].output if made else None
        equal = [candidate for candidate in candidates if first is not None and np.array_equal(first, candidate)]
        want = (equal or candidates)[0]
        for preparer, outcome in zip(preparers, made, strict=True):
            self._judge(place, preparer, [(replace(case, fixed=False), outcome, want)], "order")
        return want, bool(equal) or not preparers

    def _isolated(
        self, place: Place, kernel: Subject, cases: Sequence[Case], wanted: Sequence[Array]
    ) -> list[Array] | None:
        """Runs and judges a kernel on llama.cpp's own inputs. Returns its outputs, or None if it has crashed."""
        outcomes = [self._run(kernel, case) for case in cases]
        self._judge(place, kernel, zip(cases, outcomes, wanted, strict=True))
        return (
            None if kernel in self._crashed else [outcome.output for outcome in outcomes if outcome.output is not None]
        )

    def _chained(self, place: Place, kernel: Subject, case: Case) -> Array:
        """A kernel's output on the chain's inputs, for which there are no recorded bits. Raises Crashed."""
        outcome = self._run(kernel, case)
        if outcome.fault and outcome.fault.verdict == "crashed":
            self._judge(place, kernel, [(case, Outcome(None, outcome.fault), case.x)])
        if outcome.output is None or kernel in self._crashed:
            raise Crashed(kernel.kernel.name)
        return outcome.output

    def _run(self, kernel: Subject, case: Case) -> Outcome:
        if kernel in self._crashed:
            return Outcome(None)
        outcome = run_as(kernel, case)
        if not outcome.fault:
            return outcome
        if outcome.fault.verdict == "crashed":
            self._crashed.add(kernel)
        return replace(outcome, fault=replace(outcome.fault, what=f"at {case.name}: {outcome.fault.what}"))

    def _tally(self, kernel: Subject) -> Tally:
        if kernel not in self.tallies:
            in_graphs = "repack" if self._fingerprint.repack else "batch"
            reference = Reference(self._fingerprint.build, InLlama.of(kernel.kernel.op).passing_paths(in_graphs)[0])
            self.tallies[kernel] = Tally(kernel, [], [reference], strict=True)
        return self.tallies[kernel]

    def _judge(
        self, place: Place, kernel: Subject, runs: Iterable[tuple[Case, Outcome, Array]], source: Source = "trace"
    ) -> None:
        tally, verdicts = self._tally(kernel), list[Verdict](["exact"])
        before = tally.score.differing
        for case, outcome, want in runs:
            if outcome.fault or outcome.output is not None:
                judge = CaseJudge(case, Given(want, source, self._fingerprint.libm), spot_check=True)
                verdicts.append(tally.add(judge, outcome))
        if (verdict := worst(verdicts)) != "exact":
            count = tally.score.differing - before
            self.guilty.append(GuiltyNode(place, kernel.kernel.name, kernel.build, verdict, count))
