"""Checks a ggml backend on each op's samples, in every layout. Each sample is a graph of one node, and is audited."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from parity.arrays import POISON
from parity.inputs.noise import Noise
from parity.jobs.audit.recorded import RecordedJudge
from parity.jobs.audit.results import Judged
from parity.judge.result import Result
from parity.native.process import Crash
from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Shape
from parity.runners.ggml import Asserts, NoInPlaceForm, compute_node
from parity.samples.layouts import DENSE, Layout, layouts_of
from parity.samples.make import make_node
from parity.samples.pinned import layout_key, unsupported_layouts
from parity.shrink import few_guesses, smallest_failing
from parity.subjects.backend import Backend, crash_cause, is_assertion, last_words
from parity.subjects.ggml import Declined
from parity.trace.graph import Node
from parity.trace.memory import Memory
from parity.verdicts import Verdict

# Each axis has another length, so that a kernel cannot mistake one for another unseen. Rows end within a vector.
SMALL = (2, 3, 5, 37)
MANY_ROWS = (1, 2, 67, 160)  # enough tokens for the tiled kernels, and for threads to share
WHOLE_VECTORS = (3, 2, 2, 256)
AXES = ("ne3", "ne2", "ne1", "ne0")
# In place of the fixes that send the reader to a manifest.
GRAPH_FIXES = {
    "not-written": "write every output",
    "setting": "use the value in the node's op_params",
    "operand": "check how the kernel uses that source",
    "stride": "step along each axis by the tensor's own nb",
    "misplaced-output": "place each output by the strides of dst",
    "sigsegv": "run the op under a sanitizer",
}
WHOLE_RESULT = 0  # as a count of tokens: the audit then measures the result as one line


@dataclass(frozen=True)
class Trial:
    """One sample of an op in one layout."""

    op: NodeOp
    shape: Shape
    number: int  # among the op's samples
    layout: Layout
    threads: int = 1

    @property
    def sample(self) -> Sample:
        return list(self.op.samples(self.shape))[self.number]

    def __str__(self) -> str:
        """The trial in words, with its shapes in ggml's order."""
        sample = self.sample
        parts = [f"{source.format} {list(source.shape[::-1])}" for source in sample.sources if source]
        parts += [f"{name} = {value:g}" for name, value in sample.params.items()]
        if self.layout != DENSE:
            parts.append(self.layout.name)
        if self.threads > 1:
            parts.append(f"{self.threads} threads")
        return ", ".join(parts)


@dataclass(frozen=True)
class Failure:
    verdict: Verdict
    cause: str
    detail: str


def trials_of(op: NodeOp, is_quick: bool) -> Iterator[Trial]:
    """Each sample of the op, at each shape and in each layout. The quick effort gives the larger shapes only the dense
    layout."""
    for shape in (SMALL, MANY_ROWS, WHOLE_VECTORS):
        for number, sample in enumerate(op.samples(shape)):
            for layout in [DENSE] if is_quick and shape != SMALL else layouts_of(sample):
                yield Trial(op, shape, number, layout, threads=2 if shape == MANY_ROWS else 1)


class NodeCheck:
    """One op on one backend."""

    def __init__(self, backend: Backend, op: NodeOp, seed: int = 0) -> None:
        self._backend, self._op, self._seed = backend, op, seed
        self._memory = Memory()
        self._judge = RecordedJudge(self._memory, on_device=not backend.is_cpu)
        self._values, self._is_exact = 0, True
        self.digests: dict[str, str] = {}  # of each trial's result
        self.declined: dict[str, list[Trial]] = defaultdict(list)  # by the reason

    def run(self, trials: Iterable[Trial]) -> Result:
        """Runs the trials up to the first failure, and returns the op's result."""
        result = Result(self._op.name, self._backend.build.label, self._backend.build.runtime.ran, "skipped")
        result = replace(result, op=self._op.name.lower(), needs_bits=False)
        unsupported = unsupported_layouts().get(self._op.name, {})
        for trial in trials:
            if layout_key(trial.sample, trial.layout) in unsupported:
                continue
            try:
                failure = self.attempt(trial)
            except NoInPlaceForm:
                continue
            except Declined as why:
                self.declined[str(why)].append(trial)
                continue
            if failure:
                return self._failed(replace(result, cases=len(self.digests), values=self._values), trial, failure)
        if not self.digests:
            return replace(
                result, ran=None, cause="cannot-run-here", detail=f"not checked: {next(iter(self.declined))}"
            )
        verdict: Verdict = "exact" if self._is_exact else "rounding"
        return replace(result, verdict=verdict, cases=len(self.digests), values=self._values)

    def attempt(self, trial: Trial) -> Failure | None:
        """Runs and judges one trial. None if it passes. Raises Declined if the backend cannot run it, or we cannot
        judge it."""
        sample, layout = trial.sample, trial.layout
        node = make_node(self._op, sample, layout, Noise(f"{self._op.name} {trial.number} {self._seed}"))
        try:
            node, stray_bytes = compute_node(self._backend, node, sample, layout.in_place, trial.threads)
        except Crash as crash:
            if crash.kind == "not-modelled":
                raise Declined(crash.what) from None
            # The CPU must take every dense node. Otherwise an assertion is how ggml says what it has no code for.
            if is_assertion(crash) and (layout != DENSE or not self._backend.is_cpu):
                raise Asserts("ggml asserts that it takes no such node") from None
            self.digests[str(trial)] = "crashed"
            return Failure("crashed", crash_cause(crash), f"{crash.what}: {last_words(crash)}".removesuffix(": "))
        judged = self._judge.judge(0, WHOLE_RESULT, node)
        self._memory.end_step()
        if judged.verdict == "unchecked":
            raise Declined(judged.facts[0])
        self._count(trial, node)
        if judged.verdict == "wrong":
            return _failure(node, judged)
        if stray_bytes:
            return Failure(
                "wrong", "misplaced-output", f"changes {stray_bytes:,} bytes outside the view that it writes"
            )
        return None

    def _count(self, trial: Trial, node: Node) -> None:
        assert node.data is not None
        self.digests[str(trial)] = hashlib.sha256(node.data.tobytes()).hexdigest()[:16]
        self._values += math.prod(node.written_shape)
        self._is_exact &= self._op.moves_data

    def _failed(self, result: Result, trial: Trial, failure: Failure) -> Result:
        """The result of a failed trial, with the smallest shape that fails in the same way."""
        digests = dict(self.digests)  # what the search adds is no part of a comparison between builds
        self._judge = RecordedJudge(self._memory, not self._backend.is_cpu, searches=0)

        def resized(sizes: Mapping[str, int]) -> Trial:
            return replace(trial, shape=tuple(sizes[axis] for axis in AXES))

        def fails(sizes: Mapping[str, int]) -> bool:
            try:
                found = self.attempt(resized(sizes))
            except Declined:
                return False
            return found is not None and found.verdict == failure.verdict

        sizes = dict(zip(AXES, trial.shape, strict=True))
        smallest = resized(smallest_failing(sizes, dict.fromkeys(AXES, 1), fails, guesses=few_guesses))
        self.digests = digests
        detail = f"{failure.detail}, on {trial}"
        return replace(
            result,
            verdict=failure.verdict,
            cause=failure.cause,
            detail=detail,
            fix=GRAPH_FIXES.get(failure.cause),
            smallest=str(smallest),
        )


def _failure(node: Node, judged: Judged) -> Failure:
    assert node.data is not None
    if judged.cause:
        return Failure("wrong", judged.cause.cause, judged.cause.detail)
    is_unwritten = (node.data.reshape(-1, node.output.format.block_bytes) == POISON).all(axis=1)
    if is_unwritten.any():
        return Failure(
            "wrong", "not-written", f"leaves {is_unwritten.sum():,} of {len(is_unwritten):,} values unwritten"
        )
    if judged.error is None or judged.allowed is None:
        return Failure("wrong", "unexplained", "gives NaN or infinite values")
    sizes = f"has a relative error of {judged.error:.2g}, where rounding explains {judged.allowed:.2g}"
    return Failure("wrong", "unexplained", sizes)
