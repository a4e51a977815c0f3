"""Judges outputs of one case, for every job. Builds mostly give the same bytes, so each output is judged once."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial

import numpy as np

from parity.arrays import Array, bits, differing, unwritten
from parity.formats import Format
from parity.judge.devices import judge_on_device
from parity.ops.base import GUARDED, SOUND, Case, Finding, InLlama, Layout, Outcome, Reference, Soundness
from parity.reference.dump import CHUNK_BYTES, HASH_BYTES, Stored, store
from parity.reference.oracle import Answers, Expectations, Expected, NoAnswer
from parity.subjects.kernel import Kernel
from parity.subjects.narrow import Narrowed

# A model's matmul costs the bound far more than a kernel. A spot check takes the lines furthest from the reference.
SPOT_LINES, LINES_AT_ONCE = (4, 16), 1024
VALUES_AT_ONCE = 1 << 20


@dataclass(eq=False)
class DistinctOutput:
    raw: Array
    values: Array  # canonical
    soundness: dict[Format | None, Soundness] = field(default_factory=dict)
    masks: dict[Expected, Array | None] = field(default_factory=dict)

    @cached_property
    def stored(self) -> Stored:
        return store(self.values)

    def differs_from(self, expected: Expected) -> Array | None:
        """Where; None if nowhere."""
        if expected not in self.masks:
            mask = None if expected.hashes and expected.hashes == self.stored else self._mask(expected)
            self.masks[expected] = mask if mask is not None and mask.any() else None
        return self.masks[expected]

    def _mask(self, expected: Expected) -> Array:
        if expected.values is not None:
            return differing(self.values, expected.values)
        assert expected.hashes
        ours, theirs = (np.frombuffer(hashes.content, f"V{HASH_BYTES}") for hashes in (self.stored, expected.hashes))
        by_chunk = np.repeat(ours != theirs, CHUNK_BYTES // self.values.itemsize)
        return by_chunk[: self.values.size].reshape(self.values.shape)


class CaseJudge:
    def __init__(self, case: Case, oracle: Expectations, spot_check: bool = False) -> None:
        self.case, self.oracle = case, oracle
        self._spot_check = spot_check and case.op.axes == (case.op.out.axes[0], case.op.out.axes[-1])
        self._is_of_model = spot_check
        self._answers: Answers = {}
        self._expected: dict[Reference, Expected | NoAnswer] = {}
        self._outputs: list[DistinctOutput] = []
        self._arithmetic = cache(partial(case.op.arithmetic, case))

    @property
    def model_rows(self) -> Counter[str]:
        """How many rows of the model's tensors the case has, by type."""
        case = self.case
        return Counter() if case.row_numbers is None else Counter({case.op.format.name: case.rows})

    def expected(self, reference: Reference) -> Expected | NoAnswer:
        if reference not in self._expected:
            self._expected[reference] = self._ask(reference)
        return self._expected[reference]

    def _ask(self, reference: Reference) -> Expected | NoAnswer:
        if not isinstance(op := self.case.op, Narrowed):
            return self.oracle.expect(reference, self.case, self._answers)
        whole = self.oracle.expect(reference, op.for_reference(self.case), self._answers)
        if isinstance(whole, NoAnswer) or not op.kernel_types.rounds_output:
            return whole
        if (values := whole.values) is None:  # hashes of float32 values say nothing of the rounded ones
            return NoAnswer.UNKNOWN
        rounded = Expected(whole.source, lambda: op.kernel_types.rounded_output(self.case, values))
        return self._answers.setdefault(whole, rounded)

    def distinct(self, output: Array) -> DistinctOutput:
        for known in self._outputs:
            if known.raw is output or np.array_equal(bits(known.raw), bits(output)):
                return known
        self._outputs.append(DistinctOutput(output, self.case.canonical(output)))
        return self._outputs[-1]

    def soundness(self, output: Array, x_format: Format | None, references: Sequence[Reference] = ()) -> Soundness:
        """Whether an output is within the op's bound. Outputs that equal a reference's bits are judged too, because two
        libraries that are miscompiled alike agree."""
        got = self.distinct(output)
        if x_format not in got.soundness:
            want = None
            if InLlama.of(self.case.op).needs_reference or self._spot_check:
                known = [expected for expected in map(self.expected, references) if isinstance(expected, Expected)]
                if known and all(got.differs_from(expected) is not None for expected in known):
                    want = known[0].values
            with np.errstate(all="ignore"):
                if self._spot_check:
                    got.soundness[x_format] = self._spot_checked(got.values, want, x_format)
                elif want is None and self._is_sound_in_parts(got.values, x_format):
                    got.soundness[x_format] = SOUND
                else:
                    got.soundness[x_format] = self._arithmetic(x_format).judge(got.values, want)
        return got.soundness[x_format]

    def _is_sound_in_parts(self, got: Array, x_format: Format | None) -> bool:
        """For a model's large tensor, whose whole bound would take twenty times its memory. False says nothing."""
        case, axis = self.case, self.case.op.out.axes[0]
        if not self._is_of_model or got.size <= VALUES_AT_ONCE or axis not in case.op.axes:
            return False
        step = max(1, case.sizes[axis] * VALUES_AT_ONCE // got.size)
        for first in range(0, case.sizes[axis], step):
            lines = {axis: slice(first, first + step)}
            sound = case.op.arithmetic(case.take(**lines), x_format).judge(case.part_of(got, **lines))
            if sound.verdict != SOUND.verdict or sound.undecided is not None:
                return False
        return True

    def _spot_checked(self, got: Array, want: Array | None, x_format: Format | None) -> Soundness:
        case, (down, across) = self.case, self.case.op.axes

        def judged(**lines: slice | Array) -> Soundness:
            return case.op.arithmetic(case.take(**lines), x_format).judge(case.part_of(got, **lines))

        errors = np.abs(got) if want is None else np.where(differing(got, want), np.abs(got - want), -1)
        errors = np.nan_to_num(errors, nan=np.inf).reshape(case.sizes[down], -1, case.sizes[across])
        furthest = (np.argsort(errors.max(axis=others)) for others in ((1, 2), (0, 1)))
        sound = judged(
            **{axis: lines[-most:] for axis, lines, most in zip((down, across), furthest, SPOT_LINES, strict=True)}
        )
        if sound.bad is None:
            return replace(sound, undecided=None)
        # It is wrong, so the whole is worth mapping.
        bad, ideal = np.zeros(got.shape, bool), got.copy()
        for lines in (slice(first, first + LINES_AT_ONCE) for first in range(0, got.shape[1], LINES_AT_ONCE)):
            if (part := judged(**{across: lines})).bad is not None:
                bad[:, lines], ideal[:, lines] = part.bad, part.ideal
        return Soundness("wrong", bad=bad, ideal=ideal) if bad.any() else SOUND

    def finding(
        self, kernel: Kernel, outcome: Outcome, layout: Layout = GUARDED, references: Sequence[Reference] = ()
    ) -> Finding:
        """What a run shows, short of comparing its bits."""
        case, output, fault = self.case, outcome.output, outcome.fault
        if fault:
            return Finding(fault.verdict, case, layout, output, fault=fault, cause=fault.cause, detail=fault.what)
        assert output is not None
        if case.undefined:
            return Finding("rounding", case, layout, output)
        sound = self.soundness(output, kernel.x, references)
        if sound.verdict != "rounding" and kernel.on_device:
            with np.errstate(all="ignore"):
                sound = judge_on_device(case, kernel.x, self._arithmetic(kernel.x), self.distinct(output).values)
        cause, detail = sound.cause, sound.method
        if sound.instead:
            detail += f" where llama.cpp {sound.instead}"
        if sound.bad is not None and unwritten(output)[sound.bad].all():
            cause, detail = "not-written", "leaves output unwritten"
        values = self.distinct(output).values
        return Finding(sound.verdict, case, layout, values, sound.bad, sound.ideal, None, cause, detail, sound.bound)
