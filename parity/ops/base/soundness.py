"""Whether an output is right arithmetic, whichever order or tie rule it took. This needs no reference's bits."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from parity.arrays import Array, Doubles, unwritten, with_one_nan
from parity.numeric.bounded import Bounded
from parity.verdicts import Verdict


@dataclass(frozen=True)
class Bound:
    """All are shaped like the output."""

    exact: Array
    allowed: Doubles
    applies: Array  # where nothing on the way leaves float32's normal range

    def outside(self, got: Array) -> Array:
        # Written so that a NaN is outside, and the right infinity is not.
        with np.errstate(all="ignore"):
            return np.asarray(self.applies & (got != self.exact) & ~(np.abs(got - self.exact) <= self.allowed))

    def largest_share(self, got: Array) -> float | None:
        """The largest error, as a share of what is allowed. None if that is not finite, or `got` is another output."""
        if got.shape != self.exact.shape:
            return None
        with np.errstate(all="ignore"):
            errors = np.abs(got - self.exact)
            share = float(np.max(errors / self.allowed, initial=0, where=self.applies & (got != self.exact)))
        return share if np.isfinite(share) else None

    def misfit(self, got: Array) -> float:
        """The mean error, as a share of what is allowed."""
        with np.errstate(all="ignore"):
            shares = np.abs(got - self.exact) / np.maximum(self.allowed, 1e-300)
        return float(np.minimum(np.nan_to_num(shares[self.applies], nan=1e9), 1e9).sum() / max(1, self.applies.sum()))


@dataclass(frozen=True)
class Soundness:
    verdict: Verdict  # the best that is left if the bits differ: rounding, approximate or wrong
    cause: str | None = None
    method: str = ""  # of an approximate kernel, what it does
    instead: str = ""  # and what llama.cpp does
    bad: Array | None = None  # where it is wrong
    ideal: Array | None = None  # what to show beside those values
    undecided: Array | None = None  # where the bound does not apply
    bound: Bound | None = None  # the one that decided


SOUND = Soundness("rounding")


class Arithmetic(ABC):
    """The right answers to one case."""

    @abstractmethod
    def judge(self, got: Array, want: Array | None = None) -> Soundness:
        """`want` is a reference's output, if that is known and is not `got`."""

    @property
    def bounds(self) -> Sequence[Bound]:
        """Each way of being right. Empty where there is only one right value."""
        return ()

    @property
    def every_bound(self) -> Iterable[Bound]:
        """The bounds of all sound methods, including the rare ones, which cost more to make."""
        return self.bounds

    @property
    def value(self) -> Array | None:
        """The right output, as lines and columns. Floats may be wider than the output's type, and not yet rounded.

        It is None for an op that has no single right answer, such as a weight quantizer.
        """
        return self.bounds[0].exact if self.bounds else None

    @property
    def widest_bound(self) -> Bound | None:
        """The bound that allows the most around `value`. Other bounds lie around the results of other methods."""
        return next((bound for bound in reversed(self.bounds) if bound.exact is self.bounds[0].exact), None)

    def on_a_device(self) -> "Arithmetic":
        """This arithmetic with the further sound methods of GPUs, such as sums in F16."""
        return self


class CheapMethod(NamedTuple):
    """What to call a kernel that is within a formula's coarse bound."""

    cause: str
    method: str


class Coarse(NamedTuple):
    """A sound but less precise method."""

    allowed: Doubles  # on top of rounding
    cause: str
    method: str


@dataclass(frozen=True)
class Estimate(Arithmetic):
    """An op in float64, and how far float32 operations in any order may land from that."""

    exact: Array
    rounding: Doubles | None = None  # None where IEEE 754 leaves no freedom
    coarse: Coarse | None = None
    coarse_on_device: Coarse | None = None  # takes the place of `coarse` there

    @classmethod
    def of(cls, result: Bounded, cheap: CheapMethod | None = None) -> Self:
        """From the result of an op's formula."""
        if result.roundings <= 1:
            return cls(result.value)
        error, coarse = (np.broadcast_to(part, result.shape) for part in (result.error, result.coarse))
        return cls(result.value, error, Coarse(coarse, *cheap) if cheap else None)

    def on_a_device(self) -> Arithmetic:
        return replace(self, coarse=self.coarse_on_device) if self.coarse_on_device else self

    @cached_property
    def bounds(self) -> Sequence[Bound]:
        if self.rounding is None:
            return ()
        widths = [self.rounding, self.rounding + self.coarse.allowed] if self.coarse else [self.rounding]
        exact = self.value
        return [Bound(exact, width.reshape(exact.shape), np.ones(exact.shape, bool)) for width in widths]

    @property
    def value(self) -> Array:
        return self.exact.reshape(-1, self.exact.shape[-1])

    def outside_coarse(self, got: Array) -> Array:
        return np.asarray(self.bounds[-1].outside(got) | unwritten(got))

    def judge(self, got: Array, want: Array | None = None) -> Soundness:
        ideal = self.exact.astype(got.dtype, copy=False).reshape(got.shape)
        # The nearest value is always right, which covers the Inf and NaN that no distance can.
        bad = got != ideal
        if bad.any():
            bad &= ~(np.isnan(got) & np.isnan(ideal))
        if not bad.any() or (self.bounds and not (bad & self.bounds[0].outside(got)).any()):
            return replace(SOUND, bound=self.bounds[0]) if self.bounds else SOUND
        if self.bounds:
            bad &= self.outside_coarse(got)
        if self.coarse and not bad.any():
            return Soundness("approximate", self.coarse.cause, self.coarse.method, bound=self.bounds[-1])
        return Soundness("wrong", bad=bad, ideal=with_one_nan(ideal), bound=self.bounds[-1] if self.bounds else None)
