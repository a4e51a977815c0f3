"""Who runs which op in a replay: the library under test where it can, then our kernels, and last a NumPy order."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from parity.jobs.replay.numpy_stand_in import NumpyOrders
from parity.ops.base import Case, CSignature, NoKernel, Op, Outcome
from parity.subjects.invocation import NativeSubject
from parity.subjects.kernel import Kernel
from parity.subjects.library import Build, Library
from parity.subjects.manifest import OUR_MANIFEST, Manifest
from parity.subjects.narrow import Narrowed, wide
from parity.subjects.refusals import refusal
from parity.subjects.subject import Subject


def _cases_for(kernel: Kernel, case: Case) -> list[Case]:
    """The cases to hand the kernel so that it computes the output of `case`.

    A kernel of the same op gets one. A kernel of another op gets the equivalent cases of its own op.
    """
    if kernel.op == case.op:
        parts = [case]
    else:
        parts = [replace(part, fixed=False) for part in CSignature.of(case.op).equivalents(case)]
    # All that the kernel has: what it is passed, directly or in another form, what it has built in, and its axes.
    available_roles = kernel.told | kernel.knows
    return [CSignature.of(part.op).recast(part, available_roles) for part in parts]


def run_as(subject: Subject, case: Case) -> Outcome:
    """Runs a traced node's case on the subject, whose kernel may be of another op that can do the same work.

    The outputs of such a kernel's calls are put together as the case's own. A call that gives no output ends the run.
    """
    outcomes = []
    for part in _cases_for(subject.kernel, case):
        outcome = subject.run(part)
        if outcome.output is None or subject.kernel.op == case.op:
            return outcome
        outcomes.append(outcome)
    output = CSignature.of(case.op).assembled(case, [np.asarray(outcome.output) for outcome in outcomes])
    return Outcome(output, next((outcome.fault for outcome in outcomes if outcome.fault), None))


def _refusal(kernel: Kernel, cases: Sequence[Case]) -> str | None:
    """Why the kernel cannot run a node's cases in a replay, or None if it can."""
    if isinstance(kernel.op, Narrowed):
        return f"has {kernel.op.kernel_types.names} inputs or outputs, where the trace has float32"
    if any(map(kernel.adds_up, cases)):
        return f"takes K = {kernel.steps['k']} a call, so the order of a longer sum would not be its own"
    reasons = (refusal(kernel, part) for case in cases for part in _cases_for(kernel, case))
    return next((f"cannot run {cases[0].name}: it {why}" for why in reasons if why), None)


class _Supplier:
    """One library that a replay may take kernels from."""

    def __init__(self, build: Build, manifest: Manifest, kernels: Sequence[Kernel], timeout: float) -> None:
        self.library, self.is_ours = Library(build, manifest.init, timeout), manifest.path == OUR_MANIFEST
        self.kernels = kernels
        self._subjects: dict[Op, list[Subject]] = {}

    def exported(self, op: Op) -> list[Subject]:
        """The subjects for those of the op's kernels whose functions the library exports."""
        if op not in self._subjects:
            found = (
                kernel
                for kernel in self.kernels
                if wide(kernel.op) == op and all(map(self.library.address, kernel.symbols))
            )
            self._subjects[op] = [NativeSubject(kernel, self.library) for kernel in found]
        return self._subjects[op]


class KernelChoice:
    """Chooses the kernels for each node from the libraries `in_order`, and records why others were passed over."""

    def __init__(
        self, in_order: Sequence[tuple[Build, Manifest, Sequence[Kernel]]], numpy: NumpyOrders, timeout: float
    ) -> None:
        self._numpy = numpy
        self._in_order = [_Supplier(*source, timeout) for source in in_order]
        self.refusals: dict[Subject, str] = {}  # of each kernel that could not take a node, the first reason

    def close(self) -> None:
        for supplier in self._in_order:
            supplier.library.close()

    def of(self, cases: Sequence[Case]) -> list[Subject]:
        """The kernels of the first library that can take a node's cases. The first of them carries the chain."""
        first = cases[0]
        ops = list(dict.fromkeys(case.op for case in (first, *CSignature.of(first.op).equivalents(first))))
        our_refusals: dict[Subject, str] = {}  # these matter only if the node is left with nobody
        for supplier in self._in_order:
            able = []
            for subject in (exported for op in ops for exported in supplier.exported(op)):
                if why := _refusal(subject.kernel, cases):
                    refusals = our_refusals if supplier.is_ours else self.refusals
                    refusals.setdefault(subject, why)
                elif supplier.is_ours:  # our other kernels of the op have the same bits, as `parity check` shows
                    return [subject]
                else:
                    able.append(subject)
            if able:
                return able
        # NumPy must not hide that a build of ours lacks a function which our manifest promises.
        promised = (
            kernel for supplier in self._in_order if supplier.is_ours for kernel in supplier.kernels if kernel.op in ops
        )
        if all(_refusal(kernel, cases) for kernel in promised) and all(
            map((order := self._numpy.of(first)).takes, cases)
        ):
            return [order]
        self.refusals = our_refusals | self.refusals
        raise NoKernel(f"on {first.op.format}")
