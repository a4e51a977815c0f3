"""Checks functions, in C or in Python, one op at a time: on its fixed cases, and then on generated ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, count

from parity.diagnose.explain import explain
from parity.generated.extremes import extreme_draws
from parity.generated.judge import add_generated
from parity.generated.plan import GENERATED, Draw, Signature, plan
from parity.generated.run import run_generated
from parity.generated.sizes import EFFORTS, Effort
from parity.jobs.check.checker import Checker, digest_of, optional_path
from parity.jobs.check.dispatch import Runs
from parity.jobs.check.loop import tally_cases
from parity.judge.case_judge import CaseJudge
from parity.judge.result import Result, excused
from parity.judge.tally import Tally
from parity.native.targets import all_rows
from parity.ops import op_named
from parity.ops.base import Case, Op
from parity.subjects.invocation import NativeSubject
from parity.subjects.kernel import sums_stretches
from parity.subjects.library import Build
from parity.subjects.subject import Subject
from parity.verdicts import is_fault

CAUSES_FROM_EARLIER_CALLS = ("stateful", "not-repeatable", "write-after-return")


def check_op(checker: Checker, op: Op, builds: Sequence[Build]) -> list[Result]:
    """The results of the manifest's kernels of one op in each build, skipped ones included."""
    cells = [checker.subject(kernel, build) for kernel in checker.kernels if kernel.op == op for build in builds]
    subjects = [cell for cell in cells if isinstance(cell, Subject)]
    checked = FunctionCheck(checker, op, checker.lineup.manifest.strict).run(subjects)
    return checked + [cell for cell in cells if isinstance(cell, Result) and _is_reported(checker, cell, checked)]


def _is_reported(checker: Checker, skipped: Result, checked: Sequence[Result]) -> bool:
    """Whether -k asks for a skipped kernel. It has no cases to match, so it also shows where another build ran."""
    selection, names = checker.selection, (skipped.kernel, skipped.build, skipped.op)
    if skipped.cause == "cannot-call":  # it decides the exit status, so it must show just where -k asks for it
        cases = chain([GENERATED], checker.suite.case_names([op_named(skipped.op)]))
        return any(selection.takes(*names, case) for case in cases)
    ran_in_another_build = any(result.kernel == skipped.kernel for result in checked)
    return selection.takes(*names) or (ran_in_another_build and selection.may_take(*names))


class FunctionCheck:
    """The check of one op. Without `cases`, it takes all of the suite's that -k selects."""

    def __init__(self, checker: Checker, op: Op, strict: bool, cases: Sequence[Case] = ()) -> None:
        self._checker, self._op, self._strict, self._cases = checker, op, strict, cases

    def run(self, subjects: Sequence[Subject], generates: bool = True) -> list[Result]:
        """A result for each subject that took a case. `generates` adds the generated cases."""
        tallies = self._run_fixed(subjects)
        wanted = [subject for subject in subjects if generates and self._is_selected(subject, GENERATED)]
        for subject in wanted:
            if subject not in tallies:
                tallies[subject] = self._tally_of_first_case(subject)
        # A fixed case that is known to fail must not keep the generated ones from running.
        past_a_fault = {
            subject: self._new_tally(subject)
            for subject in wanted
            if tallies[subject].is_over and self._checker.known_failures is not None
        }
        sound = [tallies[subject] for subject in wanted if not tallies[subject].is_over]
        failed = self._run_generated([*sound, *past_a_fault.values()])
        results = {subject: self._result(tally, failed.get(tally)) for subject, tally in tallies.items()}
        for subject, tally in past_a_fault.items():
            failed_cases = results[subject].failed_cases | tally.result().failed_cases
            results[subject] = replace(results[subject], failed_cases=failed_cases)
        return [self._without_neighbours(subject, results) for subject in results]

    def _is_selected(self, subject: Subject, case_name: str) -> bool:
        return self._checker.selection.takes(subject.kernel.name, subject.build, str(self._op), case_name)

    def _new_tally(self, subject: Subject) -> Tally:
        oracle = self._checker.oracle
        allowed = oracle.allowed(self._op, self._checker.against(subject.kernel))
        return Tally(subject, oracle.references(self._op), allowed, self._strict)

    def _run_fixed(self, subjects: Sequence[Subject]) -> dict[Subject, Tally]:
        checker = self._checker
        work = (
            (case, takers)
            for case in self._cases or checker.cases_of(self._op)
            if (takers := [taker for taker in subjects if taker.takes(case) and self._is_selected(taker, case.name)])
        )
        cases = (
            (checker.judge_of(case), {runs.subject: runs for runs in all_runs})
            for case, all_runs in checker.dispatcher.run(work)
        )
        return tally_cases(cases, self._new_tally, self._add, checker.rows_checked)

    def _add(self, subject: Subject, tally: Tally, judge: CaseJudge, runs: Runs) -> bool:
        checker, case, output = self._checker, judge.case, runs.whole.output
        tally.add(judge, runs.whole)
        if checker.request.lib and checker.lineup.is_ggml and not case.undefined:
            checker.digests[subject.kernel.name, subject.build][case.name] = digest_of(case, output)
        for probe, outcome in runs.probed:
            assert output is not None
            tally.add_probe(judge, probe, outcome, output)
        return True

    def _tally_of_first_case(self, subject: Subject) -> Tally:
        """Generated cases have no recorded bits, so one case that has them says which reference the kernel follows."""
        tally = self._new_tally(subject)
        if case := next(filter(subject.takes, self._checker.suite.cases(self._op)), None):
            tally.add(CaseJudge(case, self._checker.oracle), subject.run(case))
        return tally

    def _run_generated(self, tallies: Sequence[Tally]) -> dict[Tally, Draw]:
        """Add the generated cases to the tallies, and return the draw on which each faulty kernel failed."""
        checker, plans, started = self._checker, {}, {}
        pools, draws = checker.pools_of(self._op), {}
        for tally in tallies:
            subject, effort = tally.subject, self._effort_for(tally.subject)
            if (key := (Signature.of(subject), effort)) not in plans:
                plans[key] = plan(self._op, *key, checker.request.seed, checker.suite.shapes(self._op))
            tally.effort, draws[tally] = effort.name, plans[key]
            if effort.extremes:
                draws[tally] = [*plans[key], *extreme_draws(subject, plans[key], checker.request.seed)]
        goes_on = self._counter(sum(map(len, draws.values())))
        for tally in tallies:
            task = partial(run_generated, tally.subject, pools, draws[tally], goes_on)
            started[tally] = checker.dispatcher.start(tally.subject, task)
        runs = {tally: future.result() for tally, future in started.items()}
        return add_generated(runs, checker.oracle, checker.judge_of)

    def _effort_for(self, subject: Subject) -> Effort:
        """Our own kernels are many, so unless an effort is named, only the tiled ones of one build get the default."""
        checker = self._checker
        if checker.is_effort_named or not subject.in_worker or checker.lineup.libraries:
            return checker.effort
        if subject.kernel.pack and subject.build == self._best_build:
            return replace(checker.effort, extremes=False)
        return EFFORTS["quick"]

    @cached_property
    def _best_build(self) -> str | None:
        lineup = self._checker.lineup
        labels = lineup.known(self._checker.request.isa, "--isa") or lineup.labels
        return next((label for label in reversed(labels) if all_rows()[label].is_native), None)

    def _counter(self, total: int) -> Callable[[], bool]:
        """A function to call before each generated case. It shows progress, and returns False once the check ends."""
        done = count()

        def goes_on() -> bool:
            self._checker.progress(min(next(done), total), total, f"{self._op}: generated cases")
            return self._checker.dispatcher.goes_on

        return goes_on

    def _result(self, tally: Tally, failed_draw: Draw | None) -> Result:
        """The tally's result. A failure also gets its cause, and the command that repeats it."""
        checker, subject, kernel = self._checker, tally.subject, tally.subject.kernel
        result, finding = tally.result("; point --llama at a llama.cpp that can run it"), tally.deciding()
        if subject.in_worker and not checker.lineup.libraries:
            result = excused(result)
        if not finding or result.verdict == "skipped":
            return result
        if isinstance(subject, NativeSubject) and sums_stretches(kernel) and not finding.convicts:
            # The float order between its calls is not the kernel's, so no experiment may look at that.
            tally.subject = NativeSubject(replace(kernel, in_stretches=False), subject.library)
        drawn = (checker.pools_of(self._op), failed_draw) if failed_draw else None
        result = explain(result, tally, checker.oracle, optional_path(checker.request.reproducers), drawn)
        if not isinstance(subject, NativeSubject):
            return result
        # Another order may pass any one case by matching some build, and state needs the calls before it.
        fails_alone = finding.convicts and not finding.case.generated and result.cause not in CAUSES_FROM_EARLIER_CALLS
        again = checker.request.command(result.kernel, result.build, finding.case.name if fails_alone else None)
        return replace(result, again=again)

    def _without_neighbours(self, subject: Subject, results: Mapping[Subject, Result]) -> Result:
        """The subject's result, cleared of any harm that a faulty kernel in the same worker did to it.

        Such harm looks like a kernel that keeps state between calls, so that kernel runs again in a new worker.
        """
        result, faulty_builds = results[subject], self._checker.faulty_builds
        has_faulty_neighbour = subject.build in faulty_builds or any(
            is_fault(results[other].verdict)
            for other in results
            if other is not subject and other.build == subject.build
        )
        if result.cause == "stateful" and has_faulty_neighbour and isinstance(subject, NativeSubject):
            subject.library.close()
            faulty_builds.discard(subject.build)
            (result,) = self.run([subject], generates=not self._cases)
        if has_faulty_neighbour or is_fault(result.verdict):
            faulty_builds.add(subject.build)
        return result
