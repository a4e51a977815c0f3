"""The data that is timed, and what its output must be.

Every row is a copy of one of a few, so that all outputs of a large matrix can be verified from a small one.
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from parity.arrays import Array
from parity.errors import ParityError
from parity.formats import F32
from parity.inputs.noise import Noise
from parity.judge.case_judge import CaseJudge
from parity.judge.tally import Tally
from parity.ops.base import Case, CaseMaker, InLlama, Op, Outcome, Pool, parse_reference, written_out
from parity.ops.base.pool import pick_lines
from parity.reference.oracle import Recorded, embedded_dump
from parity.subjects.kernel import Kernel
from parity.subjects.subject import Subject
from parity.verdicts import Verdict

DISTINCT_ROWS = 13
MOST_ELEMENTS = 1 << 28  # in the weights, the activations or the output


class Shape(NamedTuple):
    rows: int
    k: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.k}"


def parse_shape(text: str) -> Shape:
    found = re.fullmatch(r"\s*([1-9][0-9]{0,9})\s*x\s*([1-9][0-9]{0,9})\s*", text)
    if not found:
        raise ParityError(f"{text!r} is no shape. Write ROWSxK, like 8960x1536.")
    return Shape(int(found[1]), int(found[2]))


def check_size(shape: Shape, tokens: int) -> None:
    if max(shape.rows * shape.k, tokens * shape.k, tokens * shape.rows) > MOST_ELEMENTS:
        raise ParityError(f"{shape} at {tokens} tokens needs a matrix of over 2^28 elements. Choose a smaller one.")


@dataclass(frozen=True)
class Workload:
    op: Op
    shape: Shape
    tokens: int = 1

    @property
    def work(self) -> int:
        """Values or, where the op sums over k, operations, of which a multiply-add is two."""
        return self.shape.rows * self.shape.k * self.tokens * (1 if "k" in self.op.out.axes else 2)

    @cached_property
    def pool(self) -> Pool:
        noise, rows = Noise(f"bench {self.op}"), min(DISTINCT_ROWS, self.shape.rows)
        small = CaseMaker.of(self.op).random(noise, {"rows": rows, "tokens": self.tokens, "k": self.shape.k})
        return Pool.of(replace(small, fixed=False), {"rows": pick_lines(self.shape.rows, rows)})

    @cached_property
    def case(self) -> Case:
        return written_out(self.pool.case)

    def verify(self, subject: Subject, output: Array) -> Verdict:
        """The verdict on a kernel's output for this workload, against the references that the kernel names."""
        oracle = Recorded(embedded_dump())
        tally = Tally(subject, [], oracle.allowed(self.op, list(map(parse_reference, subject.kernel.against))), False)
        rows = np.arange(self.pool.small.rows)  # the first and the last rows are one of each
        first = self.case.part_of(output, rows=np.where(rows == rows[-1], self.shape.rows - 1, rows))
        tally.add(CaseJudge(self.pool.small, oracle), Outcome(first))
        for lines, stand_ins in self.pool.unlike(output, first):
            for stand_in in stand_ins:
                tally.add(CaseJudge(self.pool.small.take(**lines), oracle), Outcome(stand_in))
        return tally.result().verdict


def why_untimed(kernel: Kernel, shape: Shape) -> str | None:
    if why := InLlama.of(kernel.op).why_untimed:
        return why
    if kernel.fixed or "x" in dict(kernel.orders):
        return "a kernel with a fixed size, or with x in another order, is not timed"
    block = max(fmt.block_size for fmt in (kernel.op.format, kernel.x or F32))
    return f"{shape.k} is not a multiple of the block length, {block}" if shape.k % block else None
