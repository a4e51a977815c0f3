"""Answers "what does this reference give for this case?", and says where the answer came from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache, cached_property
from pathlib import Path
from typing import Literal

from parity.arrays import Array
from parity.errors import ParityError
from parity.inputs.case import Case, Op
from parity.inputs.suite import Suite
from parity.native.isa import Unavailable
from parity.native.process import Crash
from parity.reference.dump import EMBEDDED_DUMP, Dump, Stored, read_dump, store
from parity.reference.live import LiveBuild
from parity.reference.llama import RECORDED_BUILDS, UNNAMED_BUILD, Llama, find_llama
from parity.reference.names import Fingerprint, Reference, paths_of
from parity.reference.restated import can_run, follow, recipe_for

Source = Literal["dump", "live", "order", "trace"]
DEFAULT_PATHS = ("vec_dot", "chunk")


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


class Oracle(ABC):
    where: str

    @abstractmethod
    def references(self, op: Op) -> list[Reference]:
        """Those that are compared unasked."""

    @abstractmethod
    def serves(self, reference: Reference, op: Op) -> bool: ...

    @abstractmethod
    def expect(self, reference: Reference, case: Case, answers: Answers) -> Expected | NoAnswer: ...

    @abstractmethod
    def fingerprint(self, build: str) -> Fingerprint: ...

    @abstractmethod
    def builds(self) -> list[str]: ...

    def close(self) -> None:  # noqa: B027
        pass

    def allowed(self, op: Op, against: Sequence[Reference]) -> list[Reference]:
        """The references that a kernel passes by equalling. Only matmuls have `batch` and `repack` paths."""
        if not against:
            return [reference for reference in self.references(op) if reference.path in DEFAULT_PATHS]
        paths = paths_of(op.section)
        wanted = [it if it.path in paths else Reference(it.build) for it in against]
        wanted += [
            Reference(it.build, "chunk") for it in wanted if "chunk" in paths and not op.format.name.startswith("Q8")
        ]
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
        return sorted((it for it in self._by_op.get(str(op), ()) if it.path != "generic"), key=lambda it: it.rank)

    def serves(self, reference: Reference, op: Op) -> bool:
        return reference in self._by_op.get(str(op), ())

    def _recipe(self, reference: Reference, case: Case) -> Hashable | None:
        """Orders are proved for the pinned version and compiler alone."""
        ours, pinned = self.fingerprint(reference.build), embedded_dump().fingerprints.get(reference.build)
        is_pinned = pinned and (ours.commit, ours.compiler) == (pinned.commit, pinned.compiler)
        return recipe_for(reference, case) if is_pinned else None

    def expect(self, reference: Reference, case: Case, answers: Answers) -> Expected | NoAnswer:
        recorded = self.dump.outputs_for(case)
        if recorded is None:
            if (recipe := self._recipe(reference, case)) is None:
                return NoAnswer.UNKNOWN
            if not can_run(reference, case):
                return NoAnswer.CANNOT_RUN
            return answers.setdefault(recipe, Expected("order", lambda: follow(recipe, case)))
        if (stored := recorded.get(reference)) is None:
            return NoAnswer.CANNOT_RUN
        if stored.is_whole:
            return answers.setdefault(stored, Expected("dump", lambda: stored.values(case)))

        def restated() -> Array | None:
            values = None if (recipe := self._recipe(reference, case)) is None else follow(recipe, case)
            return values if values is not None and store(values) == stored else None

        return answers.setdefault(stored, Expected("dump", restated, stored))


class Live(Oracle):
    """A real llama.cpp. Its unnamed build stands in for each recorded one that it equals on an op's fixed cases."""

    def __init__(self, llama: Llama) -> None:
        self.where = str(llama.folder)
        self._live = {name: LiveBuild(build) for name, build in llama.builds.items()}
        self._probed: dict[tuple[Op, str], set[str]] = {}
        self._why_not: dict[str, str | None] = {}

    def builds(self) -> list[str]:
        return list(self._live)

    def close(self) -> None:
        for live in self._live.values():
            live.close()

    def _runner(self, build: str) -> LiveBuild:
        return self._live.get(build) or self._live[UNNAMED_BUILD]

    def fingerprint(self, build: str) -> Fingerprint:
        return self._runner(build).fingerprint

    def why_not(self, build: str) -> str | None:
        if build not in self._why_not:
            try:
                self._why_not[build] = None if self._live[build].fingerprint else ""
            except (Unavailable, Crash) as why:
                self._why_not[build] = str(why)
        return self._why_not[build]

    def references(self, op: Op) -> list[Reference]:
        # Emulated and modelled builds are slow, so they run only when named, or when there is nothing else.
        runnable = [name for name in self._live if not self.why_not(name)]
        names = [name for name in runnable if self.fingerprint(name).ran == "native"] or runnable
        names = list(dict.fromkeys([*(RECORDED_BUILDS if UNNAMED_BUILD in names else ()), *names]))
        found = (Reference(name, path) for path in paths_of(op.section) if path != "generic" for name in names)
        return sorted((reference for reference in found if self.serves(reference, op)), key=lambda it: it.rank)

    def serves(self, reference: Reference, op: Op) -> bool:
        if reference.build in self._live:
            return not self.why_not(reference.build) and bool(self._live[reference.build].ggml.traits(op.format))
        has_local = UNNAMED_BUILD in self._live and not self.why_not(UNNAMED_BUILD)
        return has_local and reference.build in self._stood_in_for(op, reference.path)

    def _stood_in_for(self, op: Op, path: str) -> set[str]:
        if (op, path) not in self._probed:
            equal, compared = set(RECORDED_BUILDS), False
            for case in Suite().cases(op):
                recorded = embedded_dump().outputs_for(case) or {}
                output = None
                with suppress(Crash):
                    output = self._live[UNNAMED_BUILD].run(path, case) if equal else None
                stored, compared = None if output is None else store(output), compared or output is not None
                equal = {build for build in equal if recorded.get(Reference(build, path)) == stored}
            self._probed[op, path] = equal if compared else set()
        return self._probed[op, path]

    def expect(self, reference: Reference, case: Case, answers: Answers) -> Expected | NoAnswer:
        live = self._runner(reference.build)
        key = (live.build.name, reference.path)
        if key not in answers:
            try:
                output = live.run(reference.path, case)
            except Crash:
                return NoAnswer.UNKNOWN
            if output is None:
                return NoAnswer.CANNOT_RUN
            answers[key] = Expected("live", lambda: output)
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
    """Refuses a reference that serves none of the ops. Matmuls decide, since they tell builds apart."""
    ops = [op for op in ops if op.section == "matmul"] or ops
    if any(oracle.allowed(op, [reference]) for op in ops):
        return
    why = isinstance(oracle, Live) and reference.build in oracle.builds() and oracle.why_not(reference.build)
    there = sorted({it for op in ops for it in oracle.references(op)}, key=lambda it: it.rank)
    raise ParityError(
        f"{oracle.where} cannot serve {reference} for these kernels{f': {why}' if why else ''}. "
        f"It has the builds {', '.join(oracle.builds())}, which serve: {', '.join(map(str, there)) or 'none'}. "
        "Name one of those, or point --llama at a llama.cpp that has it."
    )
