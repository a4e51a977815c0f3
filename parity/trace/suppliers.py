"""Who runs which op in a replay: the library under test where it can, and our kernels elsewhere."""

from collections.abc import Sequence
from dataclasses import dataclass

from parity.inputs.case import Case, Op
from parity.inputs.decoder_case import DecoderCase
from parity.native.decoder_manifest import refusal
from parity.native.invoke import NativeSubject
from parity.native.library import Library
from parity.native.manifest import OUR_MANIFEST, Kernel, Manifest
from parity.native.placement import Layout
from parity.native.subject import GUARDED, Outcome, Subject
from parity.trace.lowering import NoKernel


class GatheringDequantizer(NativeSubject):
    """A dequantizer does the work of get_rows once it is handed the rows."""

    def run(self, case: Case, layout: Layout = GUARDED) -> Outcome:
        assert isinstance(case, DecoderCase)
        return super().run(Case(self.kernel.op, case.name, case.x[case.others["indices"]]), layout)


@dataclass(frozen=True)
class Supplier:
    library: Library
    manifest: Manifest
    kernels: Sequence[Kernel]

    def subjects(self, op: Op) -> list[Subject]:
        found: list[Subject] = [NativeSubject(kernel, self.library) for kernel in self._exported(op)]
        if op.section == "get_rows":
            found += [GatheringDequantizer(it, self.library) for it in self._exported(Op("dequantize", op.format))]
        # The others of our API are twins of the first, and `parity check` holds them to it.
        return found[:1] if self.manifest.path == OUR_MANIFEST else found

    def _exported(self, op: Op) -> list[Kernel]:
        return [it for it in self.kernels if it.op == op and all(map(self.library.address, it.symbols))]


class Suppliers:
    def __init__(self, in_order: Sequence[Supplier]) -> None:
        self._in_order = in_order
        self._subjects: dict[tuple[int, Op], list[Subject]] = {}
        self.refusals: dict[Subject, str] = {}  # of each kernel that could not take a node, the first reason

    def of(self, case: Case) -> list[Subject]:
        """The kernels of the first supplier that can take the case. The first of them carries the chain."""
        for place, supplier in enumerate(self._in_order):
            if (place, case.op) not in self._subjects:
                self._subjects[place, case.op] = supplier.subjects(case.op)
            if able := [subject for subject in self._subjects[place, case.op] if self._takes(subject, case)]:
                return able
        raise NoKernel(f"on {case.op.format}")

    def _takes(self, subject: Subject, case: Case) -> bool:
        if subject.kernel.op != case.op or subject.takes(case):
            return True
        if isinstance(case, DecoderCase):
            why = refusal(case, subject.roles, subject.kernel.assumed)
        else:
            why = f"takes {subject.kernel.x}, whose blocks do not fill a row of {case.k}"
        self.refusals.setdefault(subject, f"cannot run {case.name}: it {why}")
        return False
