"""Tries manifest lines on a function until one computes the op. `init --probe` and `check` both search this way."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice, product
from typing import Any, Generic, TypeVar

import numpy as np

from parity.diagnose.fit import (
    Budget,
    Fit,
    Probe,
    Prober,
    Spent,
    hazardous_probe,
    may_be_anything,
    plain_probe,
    telling_probes,
)
from parity.ops.base import Layout, Number, Setting
from parity.ops.base.fitting import fitted_values
from parity.subjects.invocation import NativeSubject
from parity.subjects.kernel import Kernel
from parity.subjects.manifest_values import open_settings

Line = TypeVar("Line")
Showing = Callable[[Kernel], tuple[Probe | None, Layout]]  # the probe to which a setting is fitted
MOST_VARIANTS = 32


@dataclass(frozen=True)
class Attempt(Generic[Line]):
    line: Line
    kernel: Kernel  # with the settings that it was taken to have built in
    plain: Fit
    telling: tuple[Fit, ...] = ()

    @property
    def passes(self) -> bool:
        return self.plain.passes and all(it.passes for it in self.telling)

    @property
    def is_near(self) -> bool:
        """It gets the plain probe right, or everything nearly."""
        return self.plain.is_right or (self.plain.is_near and all(it.is_near for it in self.telling))

    @property
    def _rank(self) -> tuple[bool, ...]:
        if not self.is_near:
            return True, not self.plain.is_near, not self.plain.is_clean
        return False, bool(self.plain.fault), not self.plain.is_right

    def beats(self, earlier: "Attempt[Line] | None") -> bool:
        """An earlier line is likelier, so a later one must be clearly nearer. Far off, the distance says nothing."""
        if not earlier or self._rank != earlier._rank:
            return not earlier or self._rank < earlier._rank
        ours, theirs = (max(min(fit.distance, 1) for fit in (it.plain, *it.telling)) for it in (self, earlier))
        return self.is_near and ours < theirs / 2


def _with_settings(kernel: Kernel, settings: Iterable[tuple[str, Number]]) -> Kernel:
    return replace(kernel, built_in=tuple((dict(kernel.built_in) | dict(settings)).items()))


def _is_sound(value: Number, setting: Setting) -> bool:
    """An eps of 0 or a limit of infinity is no setting, but the lack of one."""
    return math.isfinite(value) and not (may_be_anything(setting) and value == 0)


def _usual_settings(kernel: Kernel) -> Iterator[Kernel]:
    """The defaults come first."""
    names, choices = open_settings(kernel), []
    for setting in map(kernel.op.settings.__getitem__, names):
        choices.append(dict.fromkeys((setting.default, *(it for it in setting.usual if _is_sound(it, setting)))))
    for values in islice(product(*choices), MOST_VARIANTS):
        yield _with_settings(kernel, zip(names, values, strict=True))


def _quietest(kernel: Kernel) -> tuple[Probe | None, Layout]:
    return [*telling_probes(kernel)][-1]


class Search:
    def __init__(self, prober: Prober, budget: Budget) -> None:
        self.prober, self.budget = prober, budget
        self.lines, self.is_cut_short = 0, False
        self.nearest: Attempt[Any] | None = None
        self.was_clean = False  # under the last line

    def attempt(self, line: Line, kernel: Kernel) -> Attempt[Line] | None:
        if not (plain := self.prober.fit(kernel, plain_probe(kernel), budget=self.budget)):
            return None
        probes = telling_probes(kernel) if plain.is_near else ()
        return Attempt(
            line, kernel, plain, tuple(filter(None, (self.prober.fit(kernel, *it, self.budget) for it in probes)))
        )

    def _variants(self, line: Line, kernel: Kernel) -> Iterator[Attempt[Line]]:
        for variant in _usual_settings(kernel):
            if attempt := self.attempt(line, variant):
                yield attempt
                if not attempt.plain.is_clean:  # which no setting mends
                    return

    def _unusual_settings(self, line: Line, kernel: Kernel, showing: Showing) -> Iterator[Attempt[Line]]:
        for name in (it for it in open_settings(kernel) if may_be_anything(kernel.op.settings[it])):
            variants = {it.built_in: it for it in (_with_settings(it, [(name, 1.0)]) for it in _usual_settings(kernel))}
            for variant in variants.values():
                probe, layout = showing(variant)
                if not (probe and probe.suits(variant)):
                    continue
                self.budget.spend()
                if (output := NativeSubject(variant, self.prober.library).run(probe.case, layout).output) is None:
                    return
                with np.errstate(all="ignore"):
                    values = fitted_values(probe.case, output, name)
                for value in islice(values, 3):
                    if value >= min(filter(None, kernel.op.settings[name].usual)) / 100:
                        yield from filter(None, [self.attempt(line, _with_settings(variant, [(name, value)]))])

    def _settled(self, found: Attempt[Line], kernel: Kernel) -> Attempt[Line]:
        """Some built-in settings, such as a limit, show only on large values."""

        def holds(it: Attempt[Line]) -> bool:
            hazards = it.passes and self.prober.fit(it.kernel, *hazardous_probe(it.kernel), self.budget)
            return it.passes and (not hazards or hazards.passes)

        others = chain(self._variants(found.line, kernel), self._unusual_settings(found.line, kernel, hazardous_probe))
        with suppress(Spent):
            return next(filter(holds, chain([found], others)), found) if open_settings(kernel) else found
        return found

    def best(self, lines: Iterable[tuple[Line, Kernel]]) -> Attempt[Line] | None:
        """The first that passes, or else the nearest."""
        best: Attempt[Line] | None = None
        has_fitted = False
        try:
            for line, kernel in lines:
                self.lines, self.was_clean = self.lines + 1, False
                for attempt in self._variants(line, kernel):
                    if attempt.passes:
                        return self._settled(attempt, kernel)
                    self.was_clean = attempt.plain.is_clean
                    best = self.nearest = attempt if attempt.beats(best) else best
                is_clean = best and best.line is line and best.plain.is_clean
                if best and is_clean and (best.is_near or not has_fitted):
                    has_fitted = True
                    if fitted := next(
                        (it for it in self._unusual_settings(line, kernel, _quietest) if it.passes), None
                    ):
                        return fitted
        except Spent:
            self.is_cut_short = True
        return best
