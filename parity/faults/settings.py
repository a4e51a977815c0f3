"""The ways in which any op can get a setting wrong."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import combinations, permutations

from parity.faults.rewrite import Call, Number, Rewrite

# By what the kernel has in place of the setting, which fills `{}`.
OF_INTEGERS: dict[str, Callable[[Number], Number]] = {
    "{} + 1": lambda value: value + 1,
    "{} - 1": lambda value: value - 1,
    "2 * {}": lambda value: 2 * value,
    "{} / 2": lambda value: value // 2,
}
OF_FLOATS: dict[str, Callable[[Number], Number]] = {
    "-{}": lambda value: -value,
    "1 / {}": lambda value: 1 / value,
    "the square of {}": lambda value: value * value,
    "the square root of {}": lambda value: float(abs(value) ** 0.5),
    "{} cut to an integer": lambda value: float(int(value)) if abs(value) < 2**31 else value,
}


def wrong_settings(settings: Mapping[str, Number], axes: tuple[str, ...] = ()) -> Iterator[Rewrite]:
    """Each setting as 0 or 1, swapped with another, slightly changed, or taken from another setting or an axis."""

    def rewrite(detail: str, apply: Callable[[Call], Call]) -> Rewrite:
        return Rewrite("misread", "setting", detail, apply, in_audit=False)

    for name, other in combinations(settings, 2):
        if type(settings[name]) is type(settings[other]):
            yield rewrite(f"has {name} and {other} swapped", partial(_copied, {name: other, other: name}))
    for name, given in settings.items():
        for value in (0, 1):
            yield rewrite(f"acts as if {name} were {value}", partial(_built_in, name, type(given)(value)))
        for words, change in (OF_INTEGERS if isinstance(given, int) else OF_FLOATS).items():
            yield rewrite(f"uses {words.format(name)} for {name}", partial(_changed, name, change))
    for name, other in permutations(settings, 2):
        if type(settings[name]) is type(settings[other]):
            yield rewrite(f"uses {other} for {name}", partial(_copied, {name: other}))
    for name, given in settings.items():
        if isinstance(given, int):
            yield from (rewrite(f"uses {axis} for {name}", partial(_from_size, name, axis)) for axis in axes)


def with_factor(name: str, factor: float) -> Rewrite:
    """The fault of using a multiple of a setting."""
    apply = partial(_changed, name, lambda value: factor * value)
    return Rewrite("misread", "setting", f"uses {factor:g} * {name} for {name}", apply, in_audit=False)


def _built_in(name: str, value: Number, call: Call) -> Call:
    return call.having(**{name: value})


def _changed(name: str, change: Callable[[Number], Number], call: Call) -> Call:
    """A setting of 0 turns its feature off, and stays."""
    return call.having(**{name: change(call.settings[name])}) if call.settings[name] else call


def _copied(sources: Mapping[str, str], call: Call) -> Call:
    return call.having(**{name: call.settings[source] for name, source in sources.items()})


def _from_size(name: str, axis: str, call: Call) -> Call:
    return call.having(**{name: call.sizes[axis]})
