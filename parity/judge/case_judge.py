"""Judges outputs of one case. Builds mostly give the same bytes, so each distinct output is judged once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from parity.arrays import Array
from parity.formats import Format
from parity.formats.plain import F32
from parity.inputs.case import Case
from parity.inputs.decoder_case import DecoderCase
from parity.judge.bound import Bounds
from parity.judge.compare import bits, differing, unwritten
from parity.judge.decoder_bounds import decoder_soundness
from parity.judge.result import Verdict
from parity.judge.soundness import SOUND, MatmulSoundness, Soundness, dequantizer_soundness, quantizer_soundness
from parity.native.placement import Layout
from parity.native.subject import GUARDED, Fault, Outcome, Subject
from parity.reference.dump import CHUNK_BYTES, HASH_BYTES, Stored, store
from parity.reference.names import Reference
from parity.reference.oracle import Answers, Expected, NoAnswer, Oracle, Recorded, embedded_dump


def is_crash(fault: Fault) -> bool:
    """The other faults make a kernel wrong."""
    return fault.kind not in ("float-mode", "shape")


@dataclass(frozen=True)
class Finding:
    """What one run showed, short of comparing its bits with a reference's."""

    verdict: Verdict
    case: Case
    layout: Layout = GUARDED
    output: Array | None = None
    bad: Array | None = None
    ideal: Array | None = None
    fault: Fault | None = None
    cause: str | None = None
    detail: str = ""


@dataclass(eq=False)
class Seen:
    """One distinct output."""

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
        ours, theirs = (np.frombuffer(it.content, f"V{HASH_BYTES}") for it in (self.stored, expected.hashes))
        by_chunk = np.repeat(ours != theirs, CHUNK_BYTES // self.values.itemsize)
        return by_chunk[: self.values.size].reshape(self.values.shape)


class CaseJudge:
    def __init__(self, case: Case, oracle: Oracle) -> None:
        self.case, self.oracle = case, oracle
        self._answers: Answers = {}
        self._expected: dict[Reference, Expected | NoAnswer] = {}
        self._seen: list[Seen] = []
        self._matmul: dict[Format, MatmulSoundness] = {}

    def expected(self, reference: Reference) -> Expected | NoAnswer:
        if reference not in self._expected:
            self._expected[reference] = self.oracle.expect(reference, self.case, self._answers)
        return self._expected[reference]

    def see(self, output: Array) -> Seen:
        for seen in self._seen:
            if np.array_equal(bits(seen.raw), bits(output)):
                return seen
        self._seen.append(Seen(output, self.case.canonical(output)))
        return self._seen[-1]

    @cached_property
    def _bounds(self) -> Bounds:
        return Bounds(self.case)

    def soundness(self, seen: Seen, x_format: Format | None, references: Sequence[Reference] = ()) -> Soundness:
        """The bound holds bit-equal matmuls to account too: two libraries miscompiled alike agree."""
        if x_format not in seen.soundness:
            seen.soundness[x_format] = self._soundness(seen, x_format, references)
        return seen.soundness[x_format]

    def _soundness(self, seen: Seen, x_format: Format | None, references: Sequence[Reference]) -> Soundness:
        if x_format:
            if x_format not in self._matmul:
                self._matmul[x_format] = MatmulSoundness(self.case, x_format, self._bounds)
            return self._matmul[x_format].of(seen.values)
        known = [it for it in map(self.expected, references) if isinstance(it, Expected)]
        if not any(seen.differs_from(expected) is None for expected in known):
            return self._by_arithmetic(seen, known)
        # The tests hold the embedded dump to the same arithmetic; any other reference may be broken.
        is_vetted = isinstance(self.oracle, Recorded) and self.oracle.dump is embedded_dump()
        sound = SOUND if is_vetted else self._by_arithmetic(seen, [])
        return sound if sound.verdict == "wrong" else SOUND

    def _by_arithmetic(self, seen: Seen, known: Sequence[Expected]) -> Soundness:
        if isinstance(self.case, DecoderCase):
            return decoder_soundness(self.case, seen.values)
        if self.case.op.section == "dequantize":
            return dequantizer_soundness(self.case, seen.values)
        return quantizer_soundness(self.case, seen.values, known[0].values if known else None)

    def convicts(self, expected: Expected) -> bool:
        """Whether a reference's own matmul is outside the bound."""
        if self.case.op.section != "matmul" or expected.values is None:
            return False
        x_format = F32 if self.case.floats_only else self.case.op.activations
        return self.soundness(self.see(expected.values), x_format).verdict == "wrong"

    def finding(
        self, subject: Subject, outcome: Outcome, layout: Layout = GUARDED, references: Sequence[Reference] = ()
    ) -> Finding:
        """`rounding` here means only that nothing is wrong."""
        if fault := outcome.fault:
            verdict: Verdict = "crashed" if is_crash(fault) else "wrong"
            return Finding(verdict, self.case, layout, outcome.output, fault=fault, detail=fault.what)
        assert outcome.output is not None
        if self.case.undefined:
            return Finding("rounding", self.case, layout, outcome.output)
        seen = self.see(outcome.output)
        sound = self.soundness(seen, subject.kernel.x, references)
        cause, detail = sound.cause, sound.detail
        if sound.bad is not None and unwritten(outcome.output)[sound.bad].all():
            cause, detail = "not-written", "leaves output unwritten"
        return Finding(sound.verdict, self.case, layout, seen.values, sound.bad, sound.ideal, None, cause, detail)
