"""The ways in which any op can misuse an operand as a whole: ignore it, take another for it, or change its values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations, permutations

import numpy as np

from parity.arrays import Array
from parity.faults.rewrite import Call, Input, Kind, Rewrite
from parity.formats import BF16, F16, Format
from parity.numeric.precision import rounded_to

Change = Callable[[Array], Array]
# By their details, in which the operand's name fills `{}`.
USUAL_OF_FLOATS: dict[str, Change] = {"ignores {}, as if it were zeros": np.zeros_like, "negates {}": np.negative}
OF_FLOATS: dict[str, Change] = {
    "ignores {}, as if it were ones": np.ones_like,
    "drops the sign of {}": np.abs,
    "takes the negative values of {} as 0": lambda values: np.maximum(values, 0),
    "uses twice {}, as if it were counted twice": lambda values: 2 * values,
    "uses half of {}": lambda values: values / 2,
    "uses the square of {}, as if it were applied twice": np.square,
    "uses the reciprocal of {}": np.reciprocal,
    "uses 1 + {}": lambda values: 1 + values,
    "uses 1 - {}": lambda values: 1 - values,
    "applies exp to {}": np.exp,
    "applies a sigmoid to {}": lambda values: 1 / (1 + np.exp(-values)),
}
USUAL_OF_INDICES: dict[str, Change] = {
    "takes {} +1": lambda indices: indices + 1,
    "takes {} -1": lambda indices: indices - 1,
    "counts 0, 1, 2, ... in place of {}": lambda indices: 0 * indices + np.arange(indices.shape[-1]),
}
OF_INDICES: dict[str, Change] = {
    "ignores {}, as if it were zeros": np.zeros_like,
    "counts on from the first of {}, as if they followed each other": (
        lambda indices: indices[..., :1] + np.arange(indices.shape[-1])
    ),
    "takes {} in rising order, and not as they are given": np.sort,
    "keeps only 8 bits of {}": lambda indices: indices & 0xFF,
    "keeps only 16 bits of {}": lambda indices: indices & 0xFFFF,
    "keeps {} in a signed 16-bit integer": lambda indices: indices.astype(np.int16),
}


def changed(name: str, change: Change, call: Call) -> Call:
    """The call with a function applied to one operand, if it has that operand."""
    if name not in call:
        return call
    return call.having(**{name: np.ascontiguousarray(change(call[name]), call[name].dtype)})


def _changes(kind: Kind, name: str, changes: Mapping[str, Change], in_audit: bool = False) -> Iterator[Rewrite]:
    for detail, change in changes.items():
        yield Rewrite(kind, "operand", detail.format(name), partial(changed, name, change), in_audit=in_audit)


def _copied(sources: Mapping[str, str], call: Call) -> Call:
    """Each named operand gets the values of another, if they all have one shape and type."""
    names = {*sources, *sources.values()}
    if not all(name in call for name in names) or len({(call[name].shape, call[name].dtype) for name in names}) > 1:
        return call
    return call.having(**{name: call[source] for name, source in sources.items()})


def _without(name: str, call: Call) -> Call:
    return call.having(**{name: None})


def _scaled(name: str, setting: str, power: int, call: Call) -> Call:
    return changed(name, lambda values: values * np.float64(call.settings[setting] or 1) ** power, call)


def ignored_operands(inputs: Sequence[Input]) -> Iterator[Rewrite]:
    """Each optional operand left out."""
    for name in (operand.name for operand in inputs if operand.is_optional):
        yield Rewrite("input", "operand", f"ignores {name}", partial(_without, name))


def wrong_operands(inputs: Sequence[Input], float_settings: Sequence[str] = ()) -> Iterator[Rewrite]:
    """Operands that are swapped, that stand in for each other, or whose values are changed on the way."""
    for one, other in combinations(inputs, 2):
        if one.holds == other.holds:
            swap = partial(_copied, {one.name: other.name, other.name: one.name})
            yield Rewrite("input", "operand", f"has {one.name} and {other.name} swapped", swap)
    for one, other in permutations(inputs, 2):
        if one.holds == other.holds:
            detail, copy = f"takes {other.name} for {one.name} too", partial(_copied, {one.name: other.name})
            yield Rewrite("misread", "operand", detail, copy, in_audit=False)
    for operand in inputs:
        name = operand.name
        if operand.holds == "indices":
            yield from _changes("input", name, USUAL_OF_INDICES, in_audit=True)
            yield from _changes("misread", name, OF_INDICES)
        if operand.holds != "floats":
            continue
        yield from _changes("misread", name, USUAL_OF_FLOATS, in_audit=operand is not inputs[0])
        yield from _changes("misread", name, OF_FLOATS)
        for setting in float_settings:
            for power, verb in ((1, "multiplies"), (-1, "divides")):
                detail = f"{verb} {name} by {setting} too"
                yield Rewrite("misread", "operand", detail, partial(_scaled, name, setting, power), in_audit=False)
        for narrow in (F16, BF16):
            rounding = partial(changed, name, partial(_rounded, narrow))
            yield Rewrite("misread", "half-precision", f"rounds {name} to {narrow}", rounding, in_audit=False)


def _rounded(narrow: Format, values: Array) -> Array:
    return rounded_to(narrow, values.astype(np.float32))
