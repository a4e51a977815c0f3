"""Answers "what does this reference give for this case?", and says where the answer came from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache, cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from parity.arrays import Array
from parity.errors import ParityError
from parity.native.targets import Unavailable
from parity.ops.base import RECORDED_BUILDS, Case, InLlama, Op, Reference, Restatement
from parity.ops.suite import Suite
from parity.reference.dump import EMBEDDED_DUMP, Dump, Stored, read_dump, store
from parity.reference.llama import UNNAMED_BUILD, Fingerprint, Llama, find_llama, fingerprint_of
from parity.subjects.ggml import GgmlLibrary, GgmlSubject
from parity.subjects.library import CrashOnLoad

Source = Literal["dump", "live", "order", "trace"]


class NoAnswer(Enum):
    CANNOT_RUN = "this path of llama.cpp does not take such a case"
    UNKNOWN = "it was not recorded, and there is no proved order"


@dataclass(frozen=True, eq=False)
class Expected:
    source: Source
    compute: Callable[[], Array | None]
    hashes: Stored | None = None  # for an output that a dump holds only as hashes

    @cached_property
    def values(self) -> Array | None:
        return self.compute()


Answers = dict[Hashable, Expected]  # what is known of one case; references that agree share an entry


@cache
def embedded_dump() -> Dump:
    return read_dump(EMBEDDED_DUMP)


class Expectations(ABC):
    """All that the judge asks."""

    @abstractmethod
    def expect(self, reference: Reference, case: Case, answers: Answers) -> Expected | NoAnswer: ...

    @abstractmethod
    def libm(self, build: str) -> Mapping[str, str]: ...


@dataclass(frozen=True)
class Given(Expectations):
    """An output that is known already, such as a trace's."""

    output: Array
    source: Source
    probed_libm: Mapping[str, str]

    def expect(self, reference: Reference, case: Case, answers: Answers) -> Expected:
        return Expected(self.source, lambda: case.canonical(self.output))

    def libm(self, build: str) -> Mapping[str, str]:
        return self.probed_libm


class Oracle(Expectations):
    where: str

    @abstractmethod
    def references(self, op: Op) -> list[Reference]:
        """Those that are compared unasked."""

    @abstractmethod
    def serves(self, reference: Reference, op: Op) -> bool: ...

    @abstractmethod
    def fingerprint(self, build: str) -> Fingerprint: ...

    def libm(self, build: str) -> Mapping[str, str]:
        return self.fingerprint(build).libm

    @abstractmethod
    def builds(self) -> list[str]: ...

    def close(self) -> None:
        pass

    def allowed(self, op: Op, against: Sequence[Reference]) -> list[Reference]:
        """The references that a kernel passes by equalling."""
        in_llama = InLlama.of(op)
        if not against:
            return [reference for reference in self.references(op) if reference.path in in_llama.default_paths]
        wanted = (
            Reference(reference.build, path) for reference in against for path in in_llama.passing_paths(reference.path)
        )
        return [reference for reference in dict.fromkeys(wanted) if self.serves(reference, op)]


class Recorded(Oracle):
    """A dump for the cases that it holds, and proved orders for the others."""

    def __init__(self, dump: Dump) -> None:
        self.dump = dump
        self.where = "the embedded dump" if dump is embedded_dump() else str(dump.path)
        self._by_op = dump.references_by_op()

    def builds(self) -> list[str]:
        return list(self.dump.fingerprints)

    def fingerprint(self, build: str) -> Fingerprint:
        return self.dump.fingerprints[build]

    def references(self, op: Op) -> list[Reference]:
        return sorted(
            (reference for reference in self._by_op.get(str(op), ()) if reference.path != "generic"),
            key=lambda reference: reference.rank,
        )

    def serves(self, reference: Reference, op: Op) -> bool:
        return reference in self._by_op.get(str(op), ())

    def _restatement(self, reference: Reference, case: Case) -> Restatement | None:
        """Orders are proved for the pinned version and compiler alone."""
        ours, pinned = self.fingerprint(reference.build), embedded_dump().fingerprints.get(reference.build)
        is_pinned = pinned and (ours.commit, ours.compiler) == (pinned.commit, pinned.compiler)
        return InLlama.of(case.op).restatement(reference, case) if is_pinned else None

    def expect(self, reference: Reference, case: Case, answers: Answers) -> Expected | NoAnswer:
        """A reference's output for a case, from the dump or else from its known order, or why there is none."""

        def restated() -> Array | None:
            restatement = self._restatement(reference, case)
            with np.errstate(all="ignore"):
                return case.canonical(restatement(case)) if restatement else None

        recorded = self.dump.outputs_for(case)
        if recorded is None:
            if (restatement := self._restatement(reference, case)) is None:
                return NoAnswer.UNKNOWN
            if not InLlama.of(case.op).runs_on(reference, case):
                return NoAnswer.CANNOT_RUN
            return answers.setdefault(restatement, Expected("order", restated))
        if (stored := recorded.get(reference)) is None:
            return NoAnswer.CANNOT_RUN
        if stored.is_whole:
            return answers.setdefault(stored, Expected("dump", lambda: stored.values(case)))

        def with_those_hashes() -> Array | None:
            values = restated()
            return values if values is not None and store(values) == stored else None

        return answers.setdefault(stored, Expected("dump", with_those_hashes, stored))


class Live(Oracle):
    """A real llama.cpp. Its unnamed build stands in for each recorded one that it equals on an op's fixed cases."""

    def __init__(self, llama: Llama) -> None:
        self.where, self._llama = str(llama.folder), llama
        self._open: dict[str, tuple[GgmlLibrary, Fingerprint]] = {}
        self._why_not: dict[str, str] = {}
        self._probed: dict[tuple[Op, str], set[str]] = {}

    def builds(self) -> list[str]:
        return list(self._llama.builds)

    def close(self) -> None:
        for ggml, _ in self._open.values():
            ggml.close()

    def why_not(self, build: str) -> str | None:
        """Opens the build, if it can run here."""
        if build not in self._open and build not in self._why_not:
            try:
                ggml = self._llama.builds[build].open()
                self._open[build] = ggml, fingerprint_of(ggml)
            except (Unavailable, CrashOnLoad) as why:
                self._why_not[build] = str(why)
        return self._why_not.get(build)

    def _running(self, build: str) -> tuple[GgmlLibrary, Fingerprint]:
        return self._open.get(build) or self._open[UNNAMED_BUILD]

    def fingerprint(self, build: str) -> Fingerprint:
        return self._running(build)[1]

    def references(self, op: Op) -> list[Reference]:
        # Emulated and modelled builds are slow, so they run only when named, or when there is nothing else.
        runnable = [name for name in self.builds() if not self.why_not(name)]
        names = [name for name in runnable if self.fingerprint(name).ran == "native"] or runnable
        names = list(dict.fromkeys([*(RECORDED_BUILDS if UNNAMED_BUILD in names else ()), *names]))
        found = (Reference(name, path) for path in InLlama.of(op).paths if path != "generic" for name in names)
        return sorted(
            (reference for reference in found if self.serves(reference, op)), key=lambda reference: reference.rank
        )

    def serves(self, reference: Reference, op: Op) -> bool:
        if reference.build in self._llama.builds:
            return not self.why_not(reference.build) and self._open[reference.build][0].has_type(op.format)
        has_local = UNNAMED_BUILD in self._llama.builds and not self.why_not(UNNAMED_BUILD)
        return has_local and reference.build in self._stood_in_for(op, reference.path)

    def _stood_in_for(self, op: Op, path: str) -> set[str]:
        if (op, path) not in self._probed:
            equal, compared = set(RECORDED_BUILDS), False
            for case in Suite().cases(op):
                recorded = embedded_dump().outputs_for(case) or {}
                output = GgmlSubject(self._open[UNNAMED_BUILD][0], op, path).run(case).output if equal else None
                if output is None and equal and (graph := InLlama.of(op).ggml_graph(case)) and graph.setters:
                    continue  # an older release lacks the setting, which says nothing of its arithmetic
                stored, compared = None if output is None else store(output), compared or output is not None
                equal = {build for build in equal if recorded.get(Reference(build, path)) == stored}
            self._probed[op, path] = equal if compared else set()
        return self._probed[op, path]

    def expect(self, reference: Reference, case: Case, answers: Answers) -> Expected | NoAnswer:
        subject = GgmlSubject(self._running(reference.build)[0], case.op, reference.path)
        if (key := subject.kernel.name) not in answers:
            outcome = subject.run(case)
            if outcome.output is None:
                return NoAnswer.UNKNOWN if outcome.fault else NoAnswer.CANNOT_RUN
            answers[key] = Expected("live", lambda: outcome.output)
        return answers[key]


def open_oracle(llama: Path | None, dumps: Path | None, suite: Suite) -> Oracle:
    if llama and dumps:
        raise ParityError("Give --llama or --dumps, not both.")
    if llama:
        return Live(find_llama(llama))
    if not dumps:
        return Recorded(embedded_dump())
    dump = read_dump(dumps)
    if dump.model_digest != suite.model_digest:
        model = suite.model.path if suite.model else "the fixture model"
        raise ParityError(f"{dumps} was recorded from other inputs than {model}. Give both commands the same model.")
    return Recorded(dump)


def require_served(oracle: Oracle, reference: Reference, ops: Sequence[Op]) -> None:
    """Refuses a reference that serves none of the ops. Those that have its path decide, since the others fall back."""
    ops = [op for op in ops if reference.path in InLlama.of(op).paths] or ops
    if any(oracle.allowed(op, [reference]) for op in ops):
        return
    why = isinstance(oracle, Live) and reference.build in oracle.builds() and oracle.why_not(reference.build)
    there = sorted(
        {reference for op in ops for reference in oracle.references(op)}, key=lambda reference: reference.rank
    )
    raise ParityError(
        f"{oracle.where} cannot serve {reference} for these kernels{f': {why}' if why else ''}. "
        f"It has the builds {', '.join(oracle.builds())}, which serve: {', '.join(map(str, there)) or 'none'}. "
        "Name one of those, or point --llama at a llama.cpp that has it."
    )
