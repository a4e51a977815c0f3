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
    BudgetSpent,
    Fit,
    Probe,
    Prober,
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
ProbeMaker = Callable[[Kernel], tuple[Probe | None, Layout]]  # the probe to which a setting is fitted
MAX_VARIANTS = 32


@dataclass(frozen=True)
class Attempt(Generic[Line]):
    """How a function did on the probes when it was called as one manifest line says."""

    line: Line
    kernel: Kernel  # with the settings that it was taken to have built in
    plain: Fit
    telling: tuple[Fit, ...] = ()

    @property
    def passes(self) -> bool:
        return self.plain.passes and all(fit.passes for fit in self.telling)

    @property
    def is_near(self) -> bool:
        """Whether it is right on the plain probe, or nearly right on every probe."""
        return self.plain.is_right or (self.plain.is_near and all(fit.is_near for fit in self.telling))

    @property
    def _rank(self) -> tuple[bool, ...]:
        """A sort key: the lower, the more likely that this line describes the function."""
        if not self.is_near:
            return True, not self.plain.is_near, not self.plain.is_clean
        return False, bool(self.plain.fault), not self.plain.is_right

    @property
    def _worst_distance(self) -> float:
        return max(min(fit.distance, 1) for fit in (self.plain, *self.telling))

    def beats(self, earlier: "Attempt[Line] | None") -> bool:
        """Whether to prefer this attempt. An earlier line is likelier, so a later one must be clearly nearer."""
        if earlier is None:
            return True
        if self._rank != earlier._rank:
            return self._rank < earlier._rank
        return self.is_near and self._worst_distance < earlier._worst_distance / 2


def _with_settings(kernel: Kernel, settings: Iterable[tuple[str, Number]]) -> Kernel:
    return replace(kernel, built_in=tuple((dict(kernel.built_in) | dict(settings)).items()))


def _is_real_setting(value: Number, setting: Setting) -> bool:
    """False for an eps of 0 or a limit of infinity, which mean that the kernel lacks the setting."""
    return math.isfinite(value) and not (may_be_anything(setting) and value == 0)


def _usual_settings(kernel: Kernel) -> Iterator[Kernel]:
    """The kernel with each combination of usual values of the settings it is not told, the defaults first."""
    names, choices = open_settings(kernel), []
    for setting in map(kernel.op.settings.__getitem__, names):
        choices.append(
            dict.fromkeys((setting.default, *(value for value in setting.usual if _is_real_setting(value, setting))))
        )
    for values in islice(product(*choices), MAX_VARIANTS):
        yield _with_settings(kernel, zip(names, values, strict=True))


def _smallest_values_probe(kernel: Kernel) -> tuple[Probe | None, Layout]:
    """The last of the telling probes, whose tiny inputs show an eps best."""
    return [*telling_probes(kernel)][-1]


class Search:
    """The search for the manifest line that describes one function, within a budget."""

    def __init__(self, prober: Prober, budget: Budget) -> None:
        self.prober, self.budget = prober, budget
        self.lines, self.is_cut_short = 0, False
        self.nearest: Attempt[Any] | None = None
        self.was_clean = False  # whether the function kept to its buffers under the last line

    def attempt(self, line: Line, kernel: Kernel) -> Attempt[Line] | None:
        """Runs the plain probe, and the telling ones if that comes near. None if the kernel takes no plain probe."""
        if not (plain := self.prober.fit(kernel, plain_probe(kernel), budget=self.budget)):
            return None
        probes = telling_probes(kernel) if plain.is_near else ()
        fits = (self.prober.fit(kernel, probe, layout, self.budget) for probe, layout in probes)
        return Attempt(line, kernel, plain, tuple(filter(None, fits)))

    def _variants(self, line: Line, kernel: Kernel) -> Iterator[Attempt[Line]]:
        """Attempts one line with each usual value of the built-in settings."""
        for variant in _usual_settings(kernel):
            if attempt := self.attempt(line, variant):
                yield attempt
                if not attempt.plain.is_clean:  # no other setting would keep it to its buffers
                    return

    def _unusual_settings(self, line: Line, kernel: Kernel, make_probe: ProbeMaker) -> Iterator[Attempt[Line]]:
        """Attempts one line with built-in settings whose values are fitted to the function's output on a probe."""
        for name in (name for name in open_settings(kernel) if may_be_anything(kernel.op.settings[name])):
            # Variants that differ only in this setting become one.
            levelled = (_with_settings(usual, [(name, 1.0)]) for usual in _usual_settings(kernel))
            variants = {variant.built_in: variant for variant in levelled}
            for variant in variants.values():
                probe, layout = make_probe(variant)
                if not (probe and probe.suits(variant)):
                    continue
                self.budget.spend()
                if (output := NativeSubject(variant, self.prober.library).run(probe.case, layout).output) is None:
                    return
                with np.errstate(all="ignore"):
                    values = fitted_values(probe.case, output, name)
                for value in islice(values, 3):
                    is_plausible = value >= min(filter(None, kernel.op.settings[name].usual)) / 100
                    if is_plausible and (attempt := self.attempt(line, _with_settings(variant, [(name, value)]))):
                        yield attempt

    def _holding_on_hazards(self, found: Attempt[Line], kernel: Kernel) -> Attempt[Line]:
        """`found`, or the same line with other built-in settings if only those pass on hazardous values too.

        Some settings, such as a limit, show only on large values."""

        def holds(attempt: Attempt[Line]) -> bool:
            if not attempt.passes:
                return False
            on_hazards = self.prober.fit(attempt.kernel, *hazardous_probe(attempt.kernel), self.budget)
            return on_hazards is None or on_hazards.passes

        others = chain(self._variants(found.line, kernel), self._unusual_settings(found.line, kernel, hazardous_probe))
        with suppress(BudgetSpent):
            return next(filter(holds, chain([found], others)), found) if open_settings(kernel) else found
        return found

    def best(self, lines: Iterable[tuple[Line, Kernel]]) -> Attempt[Line] | None:
        """The attempt of the first line that passes, or else of the nearest."""
        best: Attempt[Line] | None = None
        has_fitted_settings = False
        try:
            for line, kernel in lines:
                self.lines, self.was_clean = self.lines + 1, False
                for attempt in self._variants(line, kernel):
                    if attempt.passes:
                        return self._holding_on_hazards(attempt, kernel)
                    self.was_clean = attempt.plain.is_clean
                    if attempt.beats(best):
                        best = attempt
                    self.nearest = best
                is_clean = best and best.line is line and best.plain.is_clean
                if best and is_clean and (best.is_near or not has_fitted_settings):
                    has_fitted_settings = True
                    for attempt in self._unusual_settings(line, kernel, _smallest_values_probe):
                        if attempt.passes:
                            return attempt
        except BudgetSpent:
            self.is_cut_short = True
        return best
