"""Who runs which op in a replay: the library under test where it can, and our kernels elsewhere."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from parity.ops.base import Case, NoKernel, Op
from parity.subjects.invocation import NativeSubject
from parity.subjects.kernel import Kernel
from parity.subjects.library import Library
from parity.subjects.manifest import OUR_MANIFEST, Manifest
from parity.subjects.subject import Subject


@dataclass(frozen=True)
class OpenLibrary:
    library: Library
    manifest: Manifest
    kernels: Sequence[Kernel]

    def subjects(self, op: Op) -> list[Subject]:
        exported = (it for it in self.kernels if it.op == op and all(map(self.library.address, it.symbols)))
        return [NativeSubject(kernel, self.library) for kernel in exported]


def case_for(subject: Subject, case: Case) -> Case:
    """A kernel of another op does the work when it is handed the equivalent case."""
    return case if subject.kernel.op == case.op else replace(case.op.equivalent(case) or case, fixed=False)


class KernelChoice:
    def __init__(self, in_order: Sequence[OpenLibrary]) -> None:
        self._in_order = in_order
        self._subjects: dict[tuple[int, Op], list[Subject]] = {}
        self.refusals: dict[Subject, str] = {}  # of each kernel that could not take a node, the first reason

    def of(self, case: Case) -> list[Subject]:
        """The kernels of the first library that can take the case. The first of them carries the chain."""
        for place, library in enumerate(self._in_order):
            if (place, case.op) not in self._subjects:
                found = [it for same in (case, case.op.equivalent(case)) if same for it in library.subjects(same.op)]
                # The others of our API are twins of the first, and `parity check` holds them to it.
                self._subjects[place, case.op] = found[:1] if library.manifest.path == OUR_MANIFEST else found
            if able := [subject for subject in self._subjects[place, case.op] if self._takes(subject, case)]:
                return able
        raise NoKernel(f"on {case.op.format}")

    def _takes(self, subject: Subject, case: Case) -> bool:
        if why := subject.kernel.refusal(case_for(subject, case)):
            self.refusals.setdefault(subject, f"cannot run {case.name}: it {why}")
        return not why
