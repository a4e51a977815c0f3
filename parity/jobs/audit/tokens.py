"""Errors are measured token by token, since one token's large activations would swamp the others."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from parity.arrays import Array, Doubles
from parity.words import ranges

TINY, HUGE = 1e-30, 1e29
MAX_TOLERANCE = 0.2  # one that admits a token this far off is not a check


def by_token(values: Array, tokens: int) -> Doubles:
    """[tokens, the rest] of a node's four axes. One line, where no axis counts the tokens."""
    axis = next((axis for axis in (1, 2, 0) if values.shape[axis] == tokens), None)
    lines = values.reshape(1, -1) if axis is None else np.moveaxis(values, axis, 0).reshape(tokens, -1)
    return lines.astype(np.float64)


def with_plain_masks(lines: Doubles) -> Doubles:
    """Minus infinity for each value that only stands for it, such as -FLT_MAX, which would swamp a token's length."""
    return np.where(lines < -HUGE, -np.inf, lines) if np.fmin.reduce(lines, axis=None, initial=0) < -HUGE else lines


def differences(got: Doubles, want: Doubles) -> Doubles:
    """Equal infinities and two NaNs do not differ. Any other value that is not finite is infinitely far."""
    apart = got - want
    if np.isfinite(apart).all():
        return apart
    alike = (got == want) | (np.isnan(got) & np.isnan(want))
    return np.where(alike, 0, np.where(np.isfinite(apart), apart, np.inf))


def lengths(lines: Doubles) -> Doubles:
    return np.asarray(np.sqrt(np.einsum("tk,tk->t", lines, lines)))


def peaks(lines: Doubles) -> Doubles:
    return np.asarray(np.abs(lines).max(axis=1, initial=0))


def finite(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


@dataclass(frozen=True)
class Comparison:
    got: Doubles  # [tokens, values]
    want: Doubles
    limits: Doubles  # for each token's error
    perturbed: Doubles | None = None  # the result of a run with every rounding error that is allowed
    # The share of a token's limit that one value may take. Among 50,000 logits, one that is far off hardly changes the
    # length, but it changes the text.
    peak_share: Doubles | float = 1.0
    # Each token's distance from the nearest sound run that chose other experts at a near tie.
    errors_by_other_choices: Doubles | float = np.inf
    has_measured_limits: bool = False  # they come from real runs, and so lie nearer to sound rounding

    @cached_property
    def sizes(self) -> Doubles:
        return np.maximum(lengths(np.where(np.isfinite(self.want), self.want, 0)), TINY)

    @cached_property
    def errors(self) -> Doubles:
        return lengths(differences(self.got, self.want))

    @property
    def unexplained(self) -> Doubles:
        """Each token's error as a share of its length, less what another choice at a near tie accounts for."""
        return np.asarray(np.minimum(self.errors, self.errors_by_other_choices) / self.sizes)

    @cached_property
    def peak_errors(self) -> Doubles:
        return peaks(differences(self.got, self.want))

    @cached_property
    def shares_of_limits(self) -> Doubles:
        return np.maximum(self.errors, self.peak_errors / self.peak_share) / np.maximum(self.limits, TINY)

    @cached_property
    def is_off(self) -> Array:
        return ~((self.errors <= self.limits) & (self.peak_errors <= self.peak_share * self.limits))

    @property
    def fits(self) -> bool:
        return not self.is_off.any()

    @property
    def excess(self) -> float:
        return float(self.shares_of_limits.max())

    @property
    def usage(self) -> float:
        """The mean share of its limit that a token takes up."""
        return float((self.errors / np.maximum(self.limits, TINY)).mean())

    @property
    def mean_error(self) -> float:
        return float(np.minimum(self.errors / self.sizes, 1 / TINY).mean())

    def worst(self) -> tuple[float | None, float | None]:
        """The relative error and limit of the token that is furthest beyond its limit, or nearest to it."""
        token = self.shares_of_limits.argmax()
        error, limit = self.errors[token], self.limits[token]
        if self.is_off[token] and error <= limit:  # by a single value
            error, limit = self.peak_errors[token], (self.peak_share * self.limits)[token]
        return finite(error / self.sizes[token]), finite(limit / self.sizes[token])

    def facts(self, positions: Sequence[int] = ()) -> Iterator[str]:
        """Where it is wrong, and what is plain to see about the values. `positions` are the tokens', if known."""
        got, want, count = self.got[self.is_off], self.want[self.is_off], len(self.got)
        noun, places = ("position", np.array(positions)) if len(positions) == count else ("token", np.arange(count))
        if noun == "position":
            right = "" if self.is_off.all() else f"; right at {ranges(noun, places[~self.is_off])}"
            yield f"wrong at {ranges(noun, places[self.is_off])}{right}"
        elif count > 1:
            some = f"{ranges(noun, places[self.is_off])} of the step's {count}"
            yield "wrong in " + (f"all {count} tokens" if self.is_off.all() else some)
        if lost := int((~np.isfinite(got) & np.isfinite(want)).sum()):
            yield f"{lost:,} values are NaN or infinite"
            return
        if not got.any():
            yield "every value there is 0"
            return
        apart = differences(got, want)
        shares = ((apart / self.errors[self.is_off, None]) ** 2).mean(axis=0)
        held = np.flatnonzero(shares > shares.max() * 1e-4)
        if 0 < len(held) <= len(shares) / 2:
            elements = f"{ranges('element', held)} of a token's {len(shares):,}"
            if (lengths(np.delete(apart, held, axis=1)) <= self.limits[self.is_off]).all():
                yield f"the error lies in {elements}, and the others are right"
            else:
                yield f"the error is largest in {elements}, but others are wrong too"
        factor = (got * want).sum() / (want * want).sum()
        if np.linalg.norm(got - factor * want) < min(np.linalg.norm(apart), np.linalg.norm(got)) / 30:
            yield f"the values are {factor:.5g} times the right ones"
        place = np.unravel_index(np.abs(apart).argmax(), apart.shape)
        token = places[self.is_off][place[0]]
        yield f"furthest at {noun} {token}, element {place[1]}: got {got[place]:.6g}, want {want[place]:.6g}"
