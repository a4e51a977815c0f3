"""A check cut into cells that run on their own, in any order and on any machine. pytest makes a test of each.

The checker's `lineup` gives the kernels and the builds, which are the rows and the columns of the matrix.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import islice, product

from parity.errors import ParityError
from parity.generated.plan import GENERATED
from parity.jobs.check.checker import Checker
from parity.jobs.check.functions import FunctionCheck
from parity.jobs.check.summary import make_report
from parity.jobs.check.validation import require_runnable
from parity.jobs.request import Request
from parity.judge.result import BuildStatus, Report, Result
from parity.ops.base import Case, Op
from parity.subjects.kernel import Kernel
from parity.subjects.refusals import refusal


@dataclass(frozen=True)
class Cell:
    """One kernel in one build, on one case or on all."""

    matrix: "Matrix"
    kernel: Kernel
    build: str
    case: str | None = None

    @property
    def id(self) -> str:
        return "-".join(filter(None, (self.kernel.name, self.build, self.case)))

    def check(self) -> Report:
        """Runs this cell, and returns its report."""
        checker, build = self.matrix.checker, self.matrix.build(self.build)
        subject = checker.subject(self.kernel, build)
        if isinstance(subject, Result):
            results = [subject]
        else:
            op, generates = self.kernel.op, self.case in (None, GENERATED)
            # Generated cases have no recorded bits, so their cell also has a case that does.
            taken = (
                case
                for name, case in self.matrix.cases(op).items()
                if self.case in (name, GENERATED) and subject.takes(case)
            )
            cases = list(islice(taken, 1)) if self.case else []
            results = FunctionCheck(checker, op, checker.lineup.manifest.strict, cases).run([subject], generates)
        status = BuildStatus(build.label, build.ran, lacks_every_kernel=self.matrix.lacks_every_kernel(build.label))
        return make_report(checker, results, [status], kernels=())


class Matrix:
    """All the cells of a request: one for each kernel and build or, with `by_case`, for each of their cases.

    The cells do not depend on the host, so every xdist worker collects the same ones.
    """

    def __init__(self, request: Request, by_case: bool) -> None:
        self.checker, self.by_case = Checker(request, one_kernel_at_a_time=True), by_case
        self.build = cache(lambda label: self.checker.lineup.build(label))
        self.lacks_every_kernel = cache(lambda label: self.checker.lineup.lacks_every_kernel(label))
        self._cases: dict[Op, dict[str, Case]] = {}

    def cases(self, op: Op) -> dict[str, Case]:
        """The op's fixed cases that can give a verdict alone, by name. Only the last op's are kept."""
        if op not in self._cases:
            strict = self.checker.lineup.manifest.strict
            cases = (
                case for case in self.checker.suite.cases(op) if not case.undefined and (strict or not case.advisory)
            )
            self._cases = {op: {case.name: case for case in cases}}
        return self._cases[op]

    @property
    def has_graphs(self) -> bool:
        """Whether it checks a ggml, whose graphs are not cut into cells."""
        return bool(self.checker.request.backend) or self.checker.lineup.is_ggml

    @cached_property
    def required(self) -> list[str]:
        """The labels of the builds that must not be skipped."""
        return self.checker.lineup.known(self.checker.request.require, "require")

    @cached_property
    def cells(self) -> list[Cell]:
        checker = self.checker
        require_runnable(checker)
        if not (cells := list(self._cells())):
            raise ParityError(f"No kernel and case match select={checker.request.select!r}.")
        return cells

    def _cells(self) -> Iterator[Cell]:
        """The cells that the request selects, op by op."""
        lineup, selection = self.checker.lineup, self.checker.selection
        labels = lineup.known(self.checker.request.isa, "isa") or lineup.labels
        for op in dict.fromkeys(kernel.op for kernel in self.checker.kernels):
            kernels = [kernel for kernel in self.checker.kernels if kernel.op == op]
            cases = list(self.cases(op).values()) if kernels and (self.by_case or selection.expression) else []
            chosen = [
                Cell(self, kernel, label, case.name if self.by_case else None)
                for case in cases
                for kernel in kernels
                for label in labels
                if not refusal(kernel, case) and selection.takes(kernel.name, label, str(op), case.name)
            ]
            chosen += (
                Cell(self, kernel, label, GENERATED if self.by_case else None)
                for kernel, label in product(kernels, labels)
                if selection.takes(kernel.name, label, str(op), GENERATED)
            )
            if self.by_case:  # with any reference allowed, each case alone could pass by matching another build
                chosen += [replace(cell, case=None) for cell in chosen if not self.checker.against(cell.kernel)]
            if not cases:  # nothing is selected by case, so every kernel runs whole in every build
                chosen = [Cell(self, kernel, label) for kernel in kernels for label in labels]
            yield from {cell.id: cell for cell in chosen}.values()
