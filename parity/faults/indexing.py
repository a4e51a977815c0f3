"""The ways in which any op can index an operand wrongly: other lines, strides and broadcasts, and dropped tails."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import numpy as np

from parity.arrays import Array
from parity.faults.operands import changed
from parity.faults.rewrite import Call, Input, Rewrite
from parity.words import axis_noun, listed

TILES = (2, 4, 8, 16, 32, 64, 128, 256)
LineMap = Callable[[Array], Array]  # from 0, 1, 2, ... to the lines that are really read


def _read_at(array: Array, places: Array, axis: int | None = None) -> Array:
    """Like `take`. A place outside the array gives NaN, or the nearest value where the type has no NaN."""
    taken = array.take(places, axis, mode="clip")
    if array.dtype.kind == "f":
        is_outside = (places < 0) | (places >= (array.size if axis is None else array.shape[axis]))
        np.moveaxis(taken, axis or 0, 0)[is_outside] = np.nan
    return taken


def _line_maps(name: str, axis: str) -> Iterator[tuple[str, LineMap]]:
    noun = axis_noun(axis)
    yield f"reads {name} of the first {noun} for every {noun}", np.zeros_like
    yield f"reads {name} of the last {noun} for every {noun}", lambda lines: 0 * lines + lines[-1]
    yield f"reads {name} of the {noun} before, and of the first for the first", lambda lines: (lines - 1).clip(0)
    yield f"reads {name} of the {noun} before", lambda lines: lines - 1
    yield f"reads {name} of the {noun} after", lambda lines: lines + 1
    yield f"reads the {noun}s of {name} in reverse", lambda lines: lines[::-1]
    yield f"swaps each two neighbouring {noun}s of {name}", lambda lines: lines ^ 1
    yield f"reads {name} of {noun} i / 2 for {noun} i", lambda lines: lines // 2
    yield f"reads {name} of {noun} 2 * i for {noun} i", lambda lines: lines * 2
    for tile in TILES:
        detail = f"reads {name} of {noun} i % {tile} for {noun} i: the start of each tile of {tile} is not added"
        yield detail, partial(lambda tile, lines: lines % tile, tile)
        detail = f"reads {name} of the first {noun} in each tile of {tile} for the whole tile"
        yield detail, partial(lambda tile, lines: lines // tile * tile, tile)


def _with_lines(place: int, line_map: LineMap, array: Array) -> Array:
    return _read_at(array, line_map(np.arange(array.shape[place])), place)


def _transposed(one: int, other: int, array: Array) -> Array:
    return array.reshape(array.swapaxes(one, other).shape).swapaxes(one, other)


def _without_tail(place: int, width: int, array: Array) -> Array:
    """Zeros after the last whole step of `width`. A width of 1 stands for the last line alone."""
    length, kept = array.shape[place], array.copy()
    kept.swapaxes(0, place)[length - 1 if width == 1 else length // width * width :] = 0
    return kept


def _with_length(name: str, inner: int, outer: Sequence[int], other: str | None, call: Call) -> Call:
    """The strides of the `outer` axes count the axis `inner` with the length of the axis `other`, or not at all."""

    def restrided(array: Array) -> Array:
        wrong = [*array.shape[:inner], call.sizes[other] if other else 1, *array.shape[inner + 1 :]]
        strides = [math.prod((wrong if place in outer else array.shape)[place + 1 :]) for place in range(array.ndim)]
        return _read_at(array, np.tensordot(strides, np.indices(array.shape), 1))

    return changed(name, restrided, call)


def misread_axes(operand: Input, all_axes: Sequence[str] = ()) -> Iterator[Rewrite]:
    """One operand with the lines of an axis reordered or dropped, or with other strides.

    A stride may count the length of any of `all_axes` in place of its own.
    """
    name, axes = operand.name, operand.axes
    places = range(len(axes) - (operand.holds == "blocks"))  # the bytes of a row are no lines

    def rewrite(cause: str, detail: str, change: Callable[[Array], Array]) -> Rewrite:
        return Rewrite("misread", cause, detail, partial(changed, name, change), in_audit=False)

    for place in places:
        for detail, line_map in _line_maps(name, axes[place]):
            yield rewrite("operand", detail, partial(_with_lines, place, line_map))
    for one, other in combinations(places, 2):
        order = list(axes)
        order[one], order[other] = axes[other], axes[one]
        yield rewrite("operand", f"reads {name} transposed, as [{', '.join(order)}]", partial(_transposed, one, other))
    for place in places if operand.holds != "indices" else ():
        noun = axis_noun(axes[place])
        yield rewrite("dropped-tail", f"leaves out the last {noun} of {name}", partial(_without_tail, place, 1))
        for width in TILES:
            detail = f"leaves out the {noun}s of {name} after the last whole step of {width}"
            yield rewrite("dropped-tail", detail, partial(_without_tail, place, width))
    for inner in places[1:]:
        for outer in dict.fromkeys([tuple(range(inner)), *((place,) for place in range(inner))]):
            start = f"steps from one {axis_noun(axes[outer[-1]])} of {name} to the next by a stride that"
            for size in (None, *(axis for axis in all_axes if axis != axes[inner])):
                wrong = f"has {size} in place of {axes[inner]}" if size else f"lacks the factor {axes[inner]}"
                fix = f"index {name} as [{', '.join(axes)}]"
                apply = partial(_with_length, name, inner, outer, size)
                yield Rewrite("misread", "stride", f"{start} {wrong}", apply, fix, in_audit=False)


@dataclass(frozen=True)
class Broadcast:
    """Operands with a short axis, each of whose lines serves several lines of a longer one, as KV heads do heads."""

    short_axis: str
    long_axis: str
    places: Mapping[str, int]  # of the short axis, in each operand that has it


def _repeated(broadcast: Broadcast, ways: Mapping[str, str], call: Call) -> Call:
    """Gives each operand a line for each line of the long axis, chosen in its way."""
    count, lines = call.sizes[broadcast.short_axis], np.arange(call.sizes[broadcast.long_axis])
    chosen = {"modulo": lines % count, "division": lines * count // len(lines), "first": 0 * lines}
    places = broadcast.places
    return call.having(**{name: call[name].take(chosen[ways[name]], places[name]) for name in places if name in call})


def wrong_broadcasts(broadcast: Broadcast) -> Iterator[Rewrite]:
    """The short axis read by modulo, by division or not at all. One of the first two is right, and so never fits."""
    short, long, names = broadcast.short_axis, broadcast.long_axis, list(broadcast.places)
    line, shared = axis_noun(long), axis_noun(short)
    index = {"modulo": f"h % {short}", "division": f"h / ({long} / {short})"}

    def rewrite(detail: str, ways: Mapping[str, str], in_audit: bool = True) -> Rewrite:
        return Rewrite("input", "operand", detail, partial(_repeated, broadcast, ways), in_audit=in_audit)

    yield rewrite(f"gives every {line} the first {shared} of {listed(names)}", dict.fromkeys(names, "first"))
    for way, other in (("modulo", "division"), ("division", "modulo")):
        detail = f"gives {line} h the {shared} {index[way]} of {listed(names)}, not {index[other]}"
        yield rewrite(detail, dict.fromkeys(names, way))
    for name in names if len(names) > 1 else ():
        rest = listed(other for other in names if other != name)
        detail = f"gives {line} h the {shared} {index['modulo']} of {name}, but {index['division']} of {rest}"
        yield rewrite(detail, dict.fromkeys(names, "division") | {name: "modulo"})
        for way in index:
            detail = f"gives every {line} the first {shared} of {name}"
            yield rewrite(detail, dict.fromkeys(names, way) | {name: "first"}, in_audit=False)
