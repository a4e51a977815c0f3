"""What every experiment needs: the kernel, what it has shown so far, new inputs for it, and a judge of its outputs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from parity.arrays import Array
from parity.formats import Format
from parity.inputs.noise import Noise, unit_length
from parity.ops.base.case_maker import CaseMaker
from parity.ops.base.causes import Diagnosis
from parity.ops.base.op import Case, Sizes
from parity.ops.base.references import Reference
from parity.ops.base.runs import ROOMY, Finding, Layout

# By what each looks into. Later ones count on the earlier ones having found nothing.
Experiments = Mapping[str, Callable[[Any], Diagnosis | None]]


class Inconclusive(Exception):
    """An experiment does not apply, or the kernel did not survive it. It shows nothing."""


def require(condition: object) -> None:
    if not condition:
        raise Inconclusive


class KernelOnTrial(Protocol):
    def takes(self, case: Case) -> bool: ...

    def fitted(self, sizes: Sizes) -> Sizes:
        """The nearest sizes that it takes."""

    def output(self, case: Case, layout: Layout = ROOMY) -> Array:
        """Raises Inconclusive if the kernel does not return."""

    def attempt(self, case: Case) -> Array | None: ...

    def judge(self, case: Case, got: Array) -> Finding: ...

    def expected(self, case: Case) -> Array | None:
        """The closest reference's output."""


@dataclass(frozen=True)
class History:
    """What the check saw of a kernel."""

    findings: Sequence[Finding]  # every run that was worse than rounding
    lengths: Collection[int]  # each K that was run
    allowed: Sequence[Reference]
    closest: Reference | None
    matches: Sequence[Reference]
    strict: bool
    sees_batch: bool  # one call computes many lines
    on_device: bool = False  # it may use the further methods of GPUs


class Lab:
    def __init__(self, kernel: KernelOnTrial, x_format: Format | None, finding: Finding, history: History) -> None:
        self.kernel, self.x_format, self.finding, self.history = kernel, x_format, finding, history
        self.case, self.op, self.format = finding.case, finding.case.op, finding.case.op.format
        self.output, self.judge = kernel.output, kernel.judge
        self.unit = max(unit_length(self.format), x_format.block_size if x_format else 1)
        self.noise = Noise(f"diagnosis of {self.op}")

    @property
    def got(self) -> Array:
        if self.finding.output is None:
            raise Inconclusive
        return self.finding.output

    @property
    def bad(self) -> Array:
        if self.finding.bad is None:
            raise Inconclusive
        return self.finding.bad

    def explains(self, case: Case, got: Array) -> bool:
        """Whether `got` is a right answer to `case`, in any float order."""
        return self.judge(case, got).bad is None

    def is_right(self, case: Case, layout: Layout = ROOMY) -> bool:
        return self.explains(case, self.output(case, layout))

    def random(self, k: int, rows: int = 8, tokens: int = 4) -> Case:
        """Ordinary values, under the settings of the case that failed."""
        sizes = self.case.sizes | dict.fromkeys(self.op.axes, rows) | {"tokens": tokens, "k": k}
        sizes = dict(self.kernel.fitted(sizes))
        case = replace(CaseMaker.of(self.op).random(self.noise, sizes), given=self.case.given, fixed=False)
        require(self.kernel.takes(case) and self.op.is_valid(case))
        return case


def close(got: Array, want: Array, size: Array | None = None, within: float = 2.0**-20) -> Array:
    """Equal but for a few float32 roundings of terms as large as `size`."""
    return np.asarray((got == want) | (np.abs(got - want) <= within * np.abs(want if size is None else size)))


def last_passing(passes: Callable[[int], bool], good: int, bad: int, step: int = 1) -> int:
    """Bisects between a size that passes and a larger one that does not. Limits are mostly powers of two, and a
    failure can cost a new worker, so those are tried first, from below."""
    size = step
    while size < bad:
        if size > good:
            good, bad = (size, bad) if passes(size) else (good, size)
        size *= 2
    size = good + step
    while bad - good > step:
        good, bad = (size, bad) if passes(size) else (good, size)
        size = good + (bad - good) // step // 2 * step
    return good
