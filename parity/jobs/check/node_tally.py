"""Runs one op's nodes on one backend, and gathers them into one result."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from parity.jobs.audit.recorded import RecordedJudge
from parity.jobs.check.node_judge import Failure, NodeJudge
from parity.jobs.check.other_meanings import other_meaning
from parity.judge.result import Result
from parity.native.process import Crash
from parity.nodes.op import NodeOp
from parity.runners.ggml import Asserts, NoSuchForm, compute_node
from parity.samples.layouts import DENSE, laid_out
from parity.samples.pinned import Pinned, layout_key
from parity.samples.trials import Inputs, Trial
from parity.shrink import few_guesses, smallest_failing
from parity.subjects.backend import Backend, crash_cause, is_assertion, last_words
from parity.subjects.ggml_graph import Declined
from parity.trace.memory import Memory

AXES = ("ne3", "ne2", "ne1", "ne0")
MOST_CRASHES = 8  # each costs a new worker
# In place of the fixes that send the reader to a manifest.
GRAPH_FIXES = {
    "not-written": "write every output",
    "setting": "use the value in the node's op_params",
    "operand": "check how the kernel uses that source",
    "stride": "step along each axis by the tensor's own nb",
    "misplaced-output": "place each output by the strides of dst",
    "sigsegv": "run the op under a sanitizer",
}


class _PlainNodeAsserts(Declined):
    """An older release's CPU asserts on a node that the pin's takes. It may have no code for it yet."""

    def __init__(self, crash: Crash) -> None:
        super().__init__(f"this release asserts: {last_words(crash)}")
        self.failure = _crashed(crash)


def _crashed(crash: Crash) -> Failure:
    return Failure("crashed", crash_cause(crash), f"{crash.what}: {last_words(crash)}".removesuffix(": "))


def _without_sizes(inputs: Inputs) -> tuple[str, str]:
    return inputs.types, str(inputs.sample.params)


class NodeTally:
    def __init__(
        self, backend: Backend, op: NodeOp, pinned: Pinned, seed: int = 0, known_cases: Collection[str] | None = None
    ) -> None:
        """`known_cases` are those that --known-failures lists. It is None unless failures are listed."""
        self._known_cases = known_cases
        self._backend, self._op, self._pinned, self._seed = backend, op, pinned, seed
        self._values = 0
        self._by_bound = RecordedJudge(Memory(), on_device=not backend.is_cpu)
        self._without_search = RecordedJudge(Memory(), on_device=not backend.is_cpu, searches=0)
        self._other_meaning: str | None = None
        self._plain_asserts: dict[Trial, Failure] = {}
        self._forms_that_ran: set[tuple[str, str]] = set()
        self.digests: dict[str, str] = {}  # of each trial's result, by its key
        self.failures: dict[Trial, Failure] = {}
        self.left_out: Counter[str] = Counter()  # how many trials did not run, by the reason
        self.asserting: set[str] = set()  # the layouts that ggml refused so, which costs a new worker each time

    @property
    def is_over(self) -> bool:
        """A wrong result does not end the check, so that a fault which is known cannot hide a new one."""
        crashes = [failure.cause for failure in self.failures.values() if failure.verdict == "crashed"]
        return "timeout" in crashes or (len(crashes) >= MOST_CRASHES and self._known_cases is None)

    def add(self, judge: NodeJudge, trials: Iterable[Trial]) -> bool:
        """Runs the trials of one set of inputs. Returns False if the backend took none."""
        has_run = False
        for trial in trials:
            if self.is_over:
                break
            ran = self._attempt(judge, trial)
            if not ran:
                ran = self.add(judge, (replace(trial, layout=part) for part in trial.layout.parts))
            has_run |= ran
            # After a dense failure the other layouts say nothing new, but a list of failures must have them all.
            has_failed = trial in self.failures and self._known_cases is None
            if trial.layout == DENSE and (not ran or has_failed):
                break
        return has_run

    def _attempt(self, judge: NodeJudge, trial: Trial) -> bool:
        """Returns whether the trial ran."""
        key = layout_key(trial)
        if not trial.is_plain and (key in self._pinned.unsupported or key in self.asserting):
            return False
        try:
            self.digests[trial.key], failure = self._run(judge, trial)
        except NoSuchForm:
            return False
        except Declined as why:
            self.left_out[str(why)] += 1
            if isinstance(why, Asserts) and not trial.is_plain:
                self.asserting.add(key)
            if isinstance(why, _PlainNodeAsserts):
                self._plain_asserts[trial] = why.failure
            return False
        self._forms_that_ran.add(_without_sizes(trial.inputs))
        self._values += math.prod(judge.node.written_shape)
        if failure:
            self.failures[trial] = failure
            if not self._is_known(trial):
                self._by_bound = self._without_search  # one cause is enough
        return True

    def _is_known(self, trial: Trial) -> bool:
        return trial.key in (self._known_cases or ())

    def _run(self, judge: NodeJudge, trial: Trial) -> tuple[str, Failure | None]:
        """The digest of the trial's result, and its failure if it has one. Raises Declined if the backend cannot run
        it, or parity cannot judge it."""
        try:
            node, stray_bytes = compute_node(self._backend, laid_out(judge.node, trial.layout), trial)
        except Crash as crash:
            if crash.kind == "not-modelled":
                raise Declined(crash.what) from None
            # The CPU must take every plain node. Otherwise an assertion is how ggml says what it has no code for.
            if is_assertion(crash) and not (trial.is_plain and self._backend.is_cpu):
                raise Asserts("ggml asserts that it takes no such node") from None
            if is_assertion(crash) and self._backend.release.is_before_the_pin:
                raise _PlainNodeAsserts(crash) from None
            return "crashed", _crashed(crash)
        digest = judge.digest(node)
        failure = judge.failure(node, digest, self._without_search if self._is_known(trial) else self._by_bound)
        if failure and trial.layout == DENSE and not self._backend.release.has_version:
            self._other_meaning = self._other_meaning or other_meaning(node, trial.inputs)
            if self._other_meaning:
                raise Declined(f"this build {self._other_meaning}")
        if stray_bytes and not failure:
            detail = f"changes {stray_bytes:,} bytes outside the view that it writes"
            return f"{digest}, and stray bytes", Failure("wrong", "misplaced-output", detail)
        return digest, failure

    def _convict_assertions(self) -> None:
        """An older release may lack some of an op's types and parameters. It is at fault if it asserts on every node,
        or only at some sizes."""
        is_every_node = not self._forms_that_ran
        for trial, failure in self._plain_asserts.items():
            if is_every_node or _without_sizes(trial.inputs) in self._forms_that_ran:
                self.digests[trial.key], self.failures[trial] = "crashed", failure

    def result(self) -> Result:
        name, build = self._op.name, self._backend.build
        self._convict_assertions()
        if not self.digests:
            detail = f"not checked: {next(iter(self.left_out), 'the pin computes no such node')}"
            skipped = Result(name, build.label, None, "skipped", name.lower(), needs_bits=False)
            return replace(skipped, cause="cannot-run-here", detail=detail)
        result = Result(name, build.label, build.runtime.ran, "rounding", name.lower(), needs_bits=False)
        result = replace(result, cases=len(self.digests), values=self._values)
        if self.failures:
            return self._failed(result)
        digests = set(self.digests.values())
        if matches := [f"{build}/batch" for build in self._pinned.digests if digests <= self._pinned.digests_of(build)]:
            return replace(result, verdict="exact", reference=matches[0], source="dump", matches=tuple(matches))
        return replace(result, verdict="exact") if self._op.moves_data else result

    def _failed(self, result: Result) -> Result:
        new_first = sorted(self.failures, key=self._is_known)
        trial, failure = new_first[0], self.failures[new_first[0]]
        smallest = None if self._is_known(trial) else str(self._smallest(trial, failure))
        self._backend.close()  # a faulty op may have damaged the worker's heap, and the next op would get the blame
        return replace(
            result,
            verdict=failure.verdict,
            cause=failure.cause,
            detail=f"{failure.detail}, on {trial}",
            fix=GRAPH_FIXES.get(failure.cause),
            smallest=smallest,
            failed_cases={failed.key: self.failures[failed].verdict for failed in new_first},
        )

    def _smallest(self, trial: Trial, failure: Failure) -> Trial:
        """The trial with the fewest threads and gaps, and the smallest shape, that fails with the same verdict."""

        def fails(other: Trial) -> bool:
            try:
                _, found = self._run(NodeJudge(other.inputs, self._seed), other)
            except Declined:
                return False
            return found is not None and found.verdict == failure.verdict

        def resized(sizes: Mapping[str, int]) -> Trial:
            return replace(trial, inputs=replace(trial.inputs, shape=tuple(sizes[axis] for axis in AXES)))

        if failure.cause == "timeout":  # each further run would take as long
            return trial
        fewer_threads = (replace(trial, threads=threads) for threads in (1, 2) if threads < trial.threads)
        trial = next(filter(fails, fewer_threads), trial)
        fewer_gaps = (replace(trial, layout=part) for part in trial.layout.parts)
        trial = next(filter(fails, fewer_gaps), trial)
        if trial.inputs.shape is None:
            return trial
        sizes, steps = dict(zip(AXES, trial.inputs.shape, strict=True)), dict.fromkeys(AXES, 1)
        return resized(smallest_failing(sizes, steps, lambda sizes: fails(resized(sizes)), guesses=few_guesses))
