"""Searches for the smallest sizes at which something still fails. It knows nothing of what is being run."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

Sizes = dict[str, int]  # by axis
Fails = Callable[[Sizes], bool]
Guesses = Callable[[int], Iterable[int]]  # from an axis's size to the sizes to try first, both counted in steps

ALL_TRIED_BELOW = 40
# At each magnitude, a multiple of the usual tiles and a size that none divides.
LADDER = (1, 2, 4, 7, 16, 27, 64, 101, 192, 277, 512, 1031, 2048, 4099, 12288, 16411, 65536, 70001)


def few_guesses(count: int) -> Iterable[int]:
    """The sizes to try first where every run is costly."""
    return 1, 2, 3


def many_guesses(count: int) -> Iterable[int]:
    """The sizes at which faults usually start: small ones, those at a tile's edge, and the remainders of `count`."""
    powers = _powers_of_two(count)
    return {
        *range(1, ALL_TRIED_BELOW),
        *LADDER,
        *powers,
        *(power + 1 for power in powers),
        *(count % power for power in powers),
    }


def _powers_of_two(most: int) -> list[int]:
    return [1 << bit for bit in range(most.bit_length())]


def _smaller_counts(count: int, guesses: Guesses) -> Iterator[int]:
    """The counts to try in place of `count`, in rising order: the guesses, and then those above the last guess.

    Taking off a power of two finds a threshold as bisection does, and also keeps the remainder modulo a smaller tile,
    on which many faults depend."""
    guessed = sorted({guess for guess in guesses(count) if 0 < guess < count})
    yield from guessed
    for power in reversed(_powers_of_two(count)):
        if count - power > max(guessed, default=0):
            yield count - power


def smallest_failing(
    sizes: Mapping[str, int],
    steps: Mapping[str, int],
    fails: Fails,
    *,
    guesses: Guesses = many_guesses,
    fit: Callable[[Sizes], Mapping[str, int]] = dict,
    fails_on_retry: Fails | None = None,
) -> Sizes:
    """Lowers the axes of `steps`, in that order and by multiples of their steps, until none can be lowered further.

    `sizes` must fail. Every trial that fails is kept, so the result is the last sizes for which a predicate was true.
    The same sizes may be asked about more than once.

    `fit` gives the nearest sizes that go together, where one axis depends on another.
    `fails_on_retry` is for faults that depend on the values: it tries the sizes with many inputs. Since that costs
    more, it only goes on from where `fails` stopped on each axis."""

    def trials(start: Sizes, axis: str, guesses: Guesses) -> Iterator[Sizes]:
        step = steps[axis]
        for count in _smaller_counts(start[axis] // step, guesses):
            trial = dict(fit(start | {axis: count * step}))
            # `fit` may enlarge another axis. The search ends because the product always falls.
            if trial[axis] == count * step and _volume(trial) < _volume(start):
                yield trial

    def lowered(failing: Sizes, axis: str, fails: Fails, guesses: Guesses) -> Sizes:
        while smaller := next(filter(fails, trials(failing, axis, guesses)), None):
            failing = smaller
        return failing

    smallest, before = dict(sizes), None
    while smallest != before:  # one axis may have hidden a smaller size of another
        before = smallest
        for axis in steps:
            smallest = lowered(smallest, axis, fails, guesses)
            if fails_on_retry:
                smallest = lowered(smallest, axis, fails_on_retry, few_guesses)
    return smallest


def _volume(sizes: Sizes) -> int:
    return math.prod(max(size, 1) for size in sizes.values())
