"""Who runs which op in a replay: the library under test where it can, and our kernels elsewhere."""

from collections.abc import Sequence
from dataclasses import replace

from parity.ops.base import Case, NoKernel, Op
from parity.subjects.invocation import NativeSubject
from parity.subjects.kernel import Kernel
from parity.subjects.library import Build, Library
from parity.subjects.manifest import OUR_MANIFEST, Manifest
from parity.subjects.subject import Subject


def _exported(library: Library, kernels: Sequence[Kernel], op: Op) -> list[Subject]:
    return [NativeSubject(it, library) for it in kernels if it.op == op and all(map(library.address, it.symbols))]


def case_for(subject: Subject, case: Case) -> Case:
    """A kernel of another op does the work when it is handed the equivalent case."""
    if subject.kernel.op == case.op:
        return case.op.recast(case, subject.kernel.told)
    return replace(case.op.equivalent(case) or case, fixed=False)


class KernelChoice:
    def __init__(self, in_order: Sequence[tuple[Build, Manifest, Sequence[Kernel]]], timeout: float) -> None:
        self._in_order = [(Library(build, it.init, timeout), it, kernels) for build, it, kernels in in_order]
        self._subjects: dict[tuple[int, Op], list[Subject]] = {}
        self.refusals: dict[Subject, str] = {}  # of each kernel that could not take a node, the first reason

    def close(self) -> None:
        for library, *_ in self._in_order:
            library.close()

    def of(self, case: Case) -> list[Subject]:
        """The kernels of the first library that can take the case. The first of them carries the chain."""
        for place, (library, manifest, kernels) in enumerate(self._in_order):
            if (place, case.op) not in self._subjects:
                ops = [it.op for it in (case, case.op.equivalent(case)) if it]
                found = [subject for op in ops for subject in _exported(library, kernels, op)]
                # The others of our API are twins of the first, and `parity check` holds them to it.
                self._subjects[place, case.op] = found[:1] if manifest.path == OUR_MANIFEST else found
            if able := [subject for subject in self._subjects[place, case.op] if self._takes(subject, case)]:
                return able
        raise NoKernel(f"on {case.op.format}")

    def _takes(self, subject: Subject, case: Case) -> bool:
        if why := subject.kernel.refusal(case_for(subject, case)):
            self.refusals.setdefault(subject, f"cannot run {case.name}: it {why}")
        return not why
