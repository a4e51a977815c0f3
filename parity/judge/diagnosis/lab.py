"""What every experiment needs: the kernel, new inputs for it, and a judge of what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from parity.arrays import Array, Bytes, Doubles, Floats
from parity.formats import Activation, Coded
from parity.formats.activations import encode_activations
from parity.inputs.case import Case
from parity.inputs.decoder_case import DecoderCase
from parity.inputs.noise import Noise, unit_length
from parity.inputs.real import real_importance
from parity.judge.bound import Bounds
from parity.judge.case_judge import CaseJudge, Finding
from parity.judge.tally import Tally
from parity.native.invoke import Invocation, NativeSubject
from parity.native.manifest import Kernel
from parity.native.placement import Layout
from parity.native.process import Crash
from parity.native.subject import Fault, Outcome, Subject
from parity.reference.oracle import Oracle

ROOMY = Layout("roomy")
MOST_VALUES = 1 << 16
Prepare = Callable[[Invocation], None]


class Inconclusive(Exception):
    """An experiment does not apply, or the kernel did not survive it. It rules nothing out."""


def require(condition: object) -> None:
    if not condition:
        raise Inconclusive


def _as_described(subject: Subject, kernel: Kernel | None) -> Subject:
    if kernel is None:
        return subject
    assert isinstance(subject, NativeSubject)
    return NativeSubject(kernel, subject.library)


@dataclass(frozen=True)
class Trial:
    case: Case
    layout: Layout
    prepare: Prepare | None  # changes the buffers just before the call
    described: Kernel | None = None  # in place of the manifest's line

    def on(self, subject: Subject) -> Outcome:
        subject = _as_described(subject, self.described)
        if self.prepare is None:
            return subject.run(self.case, self.layout)
        assert isinstance(subject, NativeSubject)
        try:
            invocation = Invocation(subject.library, subject.kernel, self.case, subject.x_of(self.case), self.layout)
            self.prepare(invocation)
            return invocation.run()
        except Crash as crash:
            return Outcome(None, Fault(crash.kind, crash.what))


def _narrowed(finding: Finding) -> Finding:
    """A sweep of all scales, or a whole tensor, is too much to run again and again."""
    output, bad, ideal = finding.output, finding.bad, finding.ideal
    if finding.case.op.section != "dequantize" or output is None or bad is None or bad.size <= MOST_VALUES:
        return finding
    first = int(bad.any(axis=1).argmax())
    rows = slice(max(first - 1, 0), first + 2)
    ideal = None if ideal is None else ideal[rows]
    return replace(finding, case=finding.case.cut(rows=rows), output=output[rows], bad=bad[rows], ideal=ideal)


class Lab:
    def __init__(self, tally: Tally, finding: Finding, oracle: Oracle) -> None:
        finding = _narrowed(finding)
        self.tally, self.finding, self.oracle, self.subject = tally, finding, oracle, tally.subject
        self.case, self.op, self.format = finding.case, finding.case.op, finding.case.op.format
        self.x_format = self.subject.kernel.x
        self.is_matmul, self.is_native = self.op.section == "matmul", isinstance(self.subject, NativeSubject)
        self.unit = max(unit_length(self.format), self.x_format.block_size if self.x_format else 1)
        # Otherwise it gets floats, or another type made from them, and a block's peak decides its scale.
        self.takes_codes = isinstance(self.x_format, Activation) and self.x_format is self.op.activations
        self.noise = Noise(f"diagnosis of {self.op}")
        self.log: list[tuple[Trial, Outcome]] = []

    def run(
        self, case: Case, layout: Layout = ROOMY, prepare: Prepare | None = None, described: Kernel | None = None
    ) -> Outcome:
        # A hang costs the whole time limit, so there is no second one.
        require(not any(outcome.fault and outcome.fault.kind == "timeout" for _, outcome in self.log[-1:]))
        trial = Trial(case, layout, prepare, described)
        self.log.append((trial, trial.on(self.subject)))
        return self.log[-1][1]

    def output(self, case: Case, layout: Layout = ROOMY, prepare: Prepare | None = None) -> Array:
        output = self.run(case, layout, prepare).output
        if output is None:
            raise Inconclusive
        return output

    def judge(self, case: Case, got: Array, described: Kernel | None = None) -> Finding:
        """By arithmetic alone, but for a recorded case: a weight quantizer can only be held to a reference."""
        references = self.tally.allowed if case is self.case or (case.fixed and self.op.section == "quantize") else ()
        subject = _as_described(self.subject, described)
        return CaseJudge(case, self.oracle).finding(subject, Outcome(got), ROOMY, references)

    def explains(self, case: Case, got: Array) -> bool:
        """Whether `got` is a right answer to `case`, in any float order."""
        return self.judge(case, got).bad is None

    def reproduces(self, case: Case, got: Array) -> bool:
        """The same for a case rewritten to hold a mistake, which may have made scales that no bound applies to."""
        if not self.is_matmul:
            return self.explains(case, got)
        bound = Bounds(case).given(self.op.activations, case.x)
        # No way to treat the activations is further off than this, and trying them all takes time.
        roughly = replace(bound, allowed=bound.allowed * 2**19 / (case.k + 8))
        return bool(bound.applies.mean() >= 0.5) and not roughly.outside(got).any() and self.explains(case, got)

    def is_right(self, case: Case, layout: Layout = ROOMY, prepare: Prepare | None = None) -> bool:
        return self.explains(case, self.output(case, layout, prepare))

    @property
    def first_bad(self) -> tuple[int, int]:
        assert self.finding.bad is not None
        line, column = np.unravel_index(self.finding.bad.argmax(), self.finding.bad.shape)
        return int(line), int(column)

    def weights(self, rows: int, k: int = 0) -> Bytes:
        return self.noise.weights(self.format, rows, k or self.unit)

    def with_scales(self, w: Bytes, d: ArrayLike | None = None, dmin: ArrayLike | None = None) -> Bytes:
        fmt, blocks = self.format, self.format.blocks(w.copy())
        if d is not None and isinstance(fmt, Coded):
            fmt.write_d(blocks, d)
        elif d is not None and fmt.has_field("d"):
            blocks["d"] = d
        if dmin is not None and isinstance(fmt, Coded) and fmt.min_field:
            blocks[fmt.min_field] = dmin
        return blocks.view(np.uint8)

    def times(self, w: Bytes, x_float: Floats) -> Case:
        x = encode_activations(self.op.activations, x_float)
        return Case(self.op, "probe", x, w, x_float=x_float, fixed=False)

    def times_codes(self, w: Bytes, codes: Array, scales: ArrayLike = 1.0) -> Case:
        """Activations of codes [tokens, k] under scales that broadcast to [tokens, blocks]."""
        x = self.op.activations
        blocks, scales = codes.reshape(len(codes), -1, x.block_size), np.asarray(scales, np.float32)
        x_float = np.asarray(blocks * scales[..., None], np.float32).reshape(codes.shape)
        data = x.from_codes(blocks, scales) if isinstance(x, Activation) else encode_activations(x, x_float)
        return Case(self.op, "probe", data, w, x_float=x_float, fixed=False)

    def unpacking(self, w: Bytes) -> Case:
        if self.op.section == "get_rows":
            return DecoderCase(self.op, "probe", w, fixed=False, others={"indices": np.arange(len(w), dtype=np.int32)})
        return Case(self.op, "probe", w, fixed=False)

    def random(self, k: int, rows: int = 8, tokens: int = 4) -> Case:
        """Ordinary values, with activations that every quantizer encodes alike."""
        if self.is_matmul:
            return self.times(self.weights(rows, k), self.noise.activations(self.op.activations, tokens, k))
        if self.op.section == "quantize":
            importance = real_importance(self.format, k)
            return Case(self.op, "probe", self.noise.floats(rows, k), importance=importance, fixed=False)
        return self.unpacking(self.weights(rows, k))

    def read(self, w: Bytes, positions: Array | None = None, scales: ArrayLike = 1.0) -> Doubles:
        """The weights as the kernel sees them, [rows, positions]. A matmul gets a one-hot token for each position,
        under that position's entry of `scales`."""
        k = self.format.row_length(w)
        positions = np.arange(k) if positions is None else positions
        if not self.is_matmul:
            return self.output(self.unpacking(w))[:, positions].astype(np.float64)
        hot = 1 if self.takes_codes else 127
        codes = (np.arange(k) == positions[:, None]) * np.int8(hot)
        return self.output(self.times_codes(w, codes, np.reshape(scales, (-1, 1)))).T.astype(np.float64) / hot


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
