"""`parity init --probe`: runs the lines that each function may have, and keeps the one that computes its op."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from heapq import heappop, heappush
from itertools import count
from pathlib import Path

import numpy as np

from parity.diagnose.best_line import Attempt, Search
from parity.diagnose.explain import RAISE_OUR_FAULTS
from parity.diagnose.fit import (
    WILD_DISTANCE,
    Budget,
    Fit,
    Prober,
    hazardous_probe,
    may_be_anything,
    odd_probe,
    plain_probe,
)
from parity.errors import ParityError
from parity.init.doubts import named_setting
from parity.init.drafter import HELPERS, Drafter, assemble, exports_of
from parity.init.entry import Draft, Entry, Export
from parity.init.names import Resemblance
from parity.init.op_names import names_of
from parity.init.readings import Reading
from parity.ops import OPS
from parity.ops.base import Op
from parity.progress import Progress, no_progress
from parity.subjects.kernel import Kernel
from parity.subjects.library import Build, CrashOnLoad, Library, foreign_build
from parity.subjects.manifest_values import setting_value
from parity.subjects.role_search import AGAINST, HINTED, OPEN
from parity.subjects.signature import Parameter, parse_call
from parity.words import counted, listed

DEFAULT_SECONDS = 20.0
CALL_SECONDS = 1
MAX_RUNS_PER_SEARCH = 600
MAX_EXTRA_COST = 16  # beyond the likeliest line's cost
# Without a prototype, a function may read more arguments than a line has. These make sure that it then fails.
JUNK_ARGUMENTS = (*[Parameter(0x3F5, "q")] * 4, *[Parameter(-977.0, "f")] * 2)
REFUSAL_CAUSES = ("sigabrt", "exit")
SIZE_WORDS = r"aligned[0-9]*|tile|micro(kernel)?|pow2|[a-z]?[0-9]+(x[0-9]+)*"


def _what_it_does(fit: Fit) -> str:
    """Words for how a function failed a probe."""
    if fit.fault:
        return f"it {fit.fault.what}".partition(": ")[0]  # without what it printed
    if fit.written < (1 if fit.distance > WILD_DISTANCE else 0.99):  # a byte may equal the poison
        return f"it leaves {math.ceil(100 * (1 - fit.written))}% of its output unwritten"
    if fit.distance > WILD_DISTANCE:
        return "its output is NaN or huge"
    return f"its output is off by {100 * fit.distance:.2g}%" if fit.distance < 0.9 else "its output is far off"


def _hides_a_fault(reading: Reading, nearest: Attempt[Reading] | None) -> bool:
    """Whether to skip a reading because a much likelier line already comes near.

    A far-fetched line may fit a faulty function by leaving out what it gets wrong, as with NULL for a buffer.
    """
    return bool(nearest and nearest.is_near and reading.leaps and reading.cost >= nearest.line.cost + AGAINST)


def _candidate_lines(readings: Iterator[Reading], search: Search) -> Iterator[tuple[Reading, Kernel]]:
    """The manifest lines to try on a function, the likeliest first, each with its kernel.

    Other orders of axes are tried for a line under which the function kept to its buffers.
    """
    first, serial = next(readings), count()
    junk = () if first.export.prototype else JUNK_ARGUMENTS
    waiting = [(first.cost, next(serial), first)]
    while waiting and waiting[0][0] <= first.cost + MAX_EXTRA_COST:
        _, _, reading = heappop(waiting)
        call = reading.kernel.call
        if not _hides_a_fault(reading, search.nearest):
            yield reading, replace(reading.kernel, call=replace(call, parameters=(*call.parameters, *junk)))
        if "axes" in reading.keys:
            continue
        # Strides of the wrong axes may have led the function outside its buffers.
        is_misled = reading.kernel.buffers.spacings and reading.cost <= first.cost + HINTED
        if search.was_clean or is_misled:
            for flips, other in reading.transposed():
                heappush(waiting, (reading.cost + OPEN * flips, next(serial), other))
        if following := next(readings, None):
            heappush(waiting, (following.cost, next(serial), following))


def _may_be_a_kernel(export: Export) -> bool:
    """Whether a function's prototype alone suggests a kernel. One that takes text or a struct may open files, so it is
    never called on a guess."""
    pointed = (
        [parameter.type.target for parameter in export.prototype.parameters if parameter.type.target]
        if export.prototype
        else []
    )
    has_floats = any(target.kind == "float" for target in pointed)
    return has_floats and not any(
        target.name == "char" or target.kind == "pointer" or target.fields for target in pointed
    )


def _entry(found: Attempt[Reading], prober: Prober) -> Entry:
    """The draft's entry for a line that was run, with the settings that the probe found built in."""
    reading, kernel = found.line, found.kernel
    for name, value in kernel.built_in:
        if value != (setting := kernel.op.settings[name]).default or setting.names or may_be_anything(setting):
            reading = reading.having(**{name: setting_value(setting, value)})
    if found.passes and "takes_null" in reading.keys:
        fit = prober.fit(replace(kernel, takes_null=None), plain_probe(kernel))
        reading = reading.having(takes_null=None) if fit and fit.passes else reading
    constants = [at for at in reading.leaps if reading.choices[at].is_literal]
    note = f"checked only where {listed(reading.guesses(constants))}" if constants else ""
    return replace(reading.entry, note=note)


def _other_meaning(found: Attempt[Reading], failed: Fit) -> str:
    """Why a function that does not quite compute the op may yet do what its author meant."""
    reading, op = found.line, found.kernel.op
    if strange := reading.resemblance.strange:
        return f"{listed(f'`{word}`' for word in strange)} in its name may mean that it should"

    def could_explain(at: int) -> bool:
        """No probe tries a constant at another value. Any other guess is borne out by a near output that uses it."""
        choice = reading.choices[at]
        if choice.repeats or not found.plain.passes or found.passes:
            return choice.repeats
        return choice.word in op.settings or (choice.word not in (*op.axes, "k") and not found.telling[0].passes)

    # Sizes in the wrong places may give a near output, as a norm over the wrong length does. Pointers do not.
    sizes = (at for at, parameter in enumerate(reading.prototype.parameters) if parameter.type.kind == "integer")
    against_names = [at for at in sizes if reading.choices[at].cost >= AGAINST and not found.plain.is_right]
    # A near output says nothing of a buffer that the function only writes, so any guess may explain a fault.
    doubted = reading.leaps if found.plain.fault else filter(could_explain, reading.leaps)
    guesses = reading.guesses(sorted({*doubted, *against_names}))
    if failed.fault:  # which a workspace of the wrong size would explain
        guesses += [f"its {key} is {reading.keys[key]}" for key in HELPERS if key in reading.keys]
    return f"it is only a guess that {listed(guesses)}" if guesses else ""


def _is_for_some_sizes(reading: Reading, odd: Fit) -> bool:
    """Whether a function that failed at odd sizes seems meant only for some sizes."""
    refuses = odd.fault.cause in REFUSAL_CAUSES if odd.fault else odd.written == 0
    is_padded = any(choice.repeats and not choice.is_literal for choice in reading.choices)
    return refuses or is_padded or any(re.fullmatch(SIZE_WORDS, word) for word in reading.resemblance.strange)


def _judged(found: Attempt[Reading], prober: Prober) -> Entry:
    """The entry for a line that fits or comes near, after further probes. The line stays active, unless what is wrong
    with it may be meant."""
    reading, kernel, entry = found.line, found.kernel, _entry(found, prober)
    if doubt := named_setting(reading, kernel):
        return replace(entry, why=doubt)
    if not found.passes:
        failed = next(fit for fit in (found.plain, *found.telling) if not fit.passes)
        seen = _what_it_does(failed)
        is_meant = found.plain.fault and found.plain.fault.cause == "input-changed"
        excuse = "a manifest cannot say that it may" if is_meant else _other_meaning(found, failed)
    elif (hazards := prober.fit(kernel, *hazardous_probe(kernel))) and not hazards.passes:
        seen, excuse = f"on large values, {_what_it_does(hazards)}", _other_meaning(found, hazards)
    elif (odd := prober.fit(kernel, *odd_probe(kernel))) and not odd.passes:
        seen = f"with {odd.sizes}, {_what_it_does(odd)}"
        excuse = "it may be meant for some sizes only" if _is_for_some_sizes(reading, odd) else ""
    else:
        return entry
    return replace(entry, why=f"{seen}, but {excuse}") if excuse else replace(entry, note=f"it may have a bug: {seen}")


class Placer:
    """Finds the manifest line of each exported function by running it."""

    def __init__(self, drafter: Drafter, probers: Sequence[Prober], seconds: float, progress: Progress) -> None:
        self.drafter, self.probers, self.seconds, self.progress = drafter, probers, seconds, progress
        self._numbers = {export: at for at, export in enumerate(drafter.exports)}

    def _search(self, prober: Prober) -> Search:
        """A new search, with half of a function's time. A function gets two: as the op that its name says, and as any
        other."""
        return Search(prober, Budget(MAX_RUNS_PER_SEARCH, self.seconds / 2))

    def _as_one_of(self, ops: Iterable[type[Op]], export: Export, prober: Prober) -> Attempt[Reading] | None:
        """The line under which the function computes one of `ops`, or None.

        With no name to go by, every argument must have a role, and the values must be right on every probe.
        """
        others = sorted(ops, key=lambda op: len(op.settings))  # at some settings, an op may be a simpler one
        resemblances = [Resemblance(op, names_of(op).spellings[0]) for op in others]
        try:
            search = self._search(prober)
            found = search.best(_candidate_lines(self.drafter.readings(export, resemblances, only_roles=True), search))
        except ParityError:
            return None
        if not (found and found.passes and (probe := plain_probe(found.kernel))):
            return None
        if np.array_equal(probe.ideal, probe.case.x.ravel()):  # a copy is many ops, at their defaults
            return None
        if (hazards := prober.fit(found.kernel, *hazardous_probe(found.kernel))) and not hazards.passes:
            return None
        return found

    def _unfitted(self, found: Attempt[Reading], search: Search) -> Entry:
        """The commented-out entry for a function that no line fits. `found` is the nearest."""
        tried = counted(search.lines, "line")
        if search.is_cut_short:
            tried += " that its limits allowed"
        why = f"no fit among {tried}. With this one, the nearest, {_what_it_does(found.plain)}"
        entry = _entry(found, search.prober)
        with suppress(ParityError):
            unprobed = self.drafter.entry(found.line.export)
            if not unprobed.why and unprobed.keys["args"] == entry.keys["args"]:
                why += ". Its names and types all say this, so a bug is likely"
        return replace(entry, why=why)

    def place(self, export: Export) -> Entry:
        """The draft's entry for a function. Raises ParityError if it has none, with the reason if it did look like a
        kernel."""
        self.progress(self._numbers[export], len(self._numbers), export.title)
        try:
            return self._place(export)
        except ParityError:
            raise
        except Exception as error:  # one function must not cost the whole draft
            if os.environ.get(RAISE_OUR_FAULTS):
                raise
            return replace(self.drafter.entry(export), why=f"parity's own probe failed with {error!r}")

    def _place(self, export: Export) -> Entry:
        named = [resemblance for resemblance in self.drafter.resemblances(export) if not resemblance.other_function]
        if not (named or _may_be_a_kernel(export)):
            return self.drafter.entry(export)
        if not (
            prober := next((candidate for candidate in self.probers if candidate.library.address(export.symbol)), None)
        ):
            entry = self.drafter.entry(export)
            return replace(entry, why=entry.why or "no build that has it runs here")
        search, found = self._search(prober), None
        with suppress(ParityError):  # the unprobed draft gives the reason
            found = search.best(_candidate_lines(self.drafter.readings(export, named), search))
        if found and found.passes:
            return _judged(found, prober)
        # It may be a kind of the op that a plain name says, such as a GELU by erf. To be any other op is a bug.
        said = found.line.resemblance.op.name if found and not found.line.resemblance.strange else ""
        others = [op for op in OPS.values() if all(op is not resemblance.op for resemblance in named)]
        others = [op for op in others if said in op.name] if found and found.is_near else others
        if _may_be_a_kernel(export) and (other := self._as_one_of(others, export, prober)):
            if said in other.kernel.op.name:
                return _judged(other, prober)
            return replace(
                _entry(other, prober), why=f"it computes [{other.kernel.op.name}], but its name says [{said}]"
            )
        if not found:
            entry = self.drafter.entry(export)
            return replace(entry, why=entry.why or "it takes none of the probe's cases")
        return _judged(found, prober) if found.is_near else self._unfitted(found, search)


def _surviving(build: Build, calls: Mapping[Export, str]) -> dict[Export, str]:
    """Those of the init calls that the library survives. A function that only looks like one that sets the library up
    may end the process."""
    kept: dict[Export, str] = {}
    for export, call in calls.items():
        init = [parse_call(text, ()) for text in (*kept.values(), call)]
        with closing(Library(build, init, CALL_SECONDS)) as library, suppress(CrashOnLoad):
            library.address(export.symbol)
            kept[export] = call
    return kept


def probed_manifest(
    libraries: Mapping[str, Path],
    folder: Path | None = None,
    seconds: float = DEFAULT_SECONDS,
    progress: Progress = no_progress,
) -> Draft:
    """Drafts a manifest by running each function, in the first build that has it, and natively where one does."""
    drafter = Drafter(exports_of(libraries))
    builds = [foreign_build(label, path) for label, path in libraries.items()]
    if not (running := sorted((build for build in builds if build.ran), key=lambda build: build.ran != "native")):
        raise ParityError(f"--probe must run the library, which it cannot here: {builds[0].why_skipped}")
    init = _surviving(running[0], drafter.init_calls)
    calls = [parse_call(text, ()) for text in init.values()]
    with ExitStack() as stack:
        probers = [Prober(stack.enter_context(closing(Library(build, calls, CALL_SECONDS)))) for build in running]
        probers[0].library.address("")  # a library that does not load is no fault of any one function
        placer = Placer(drafter, probers, seconds, progress)
        return replace(assemble(drafter, libraries, folder, init, placer.place), probed=True)
