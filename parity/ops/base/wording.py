"""Words for the sizes of a case, and for places in its output."""

from typing import cast

import numpy as np

from parity.arrays import Array, unwritten
from parity.formats.base import field_at
from parity.ops.base.op import Case, Op
from parity.words import axis_noun, counted, ranges


def size_words(axis: str, size: int) -> str:
    if axis == "k":
        return f"K = {size:,}"
    return counted(size, axis_noun(axis)) if axis.endswith("s") else f"{axis} = {size:,}"


def setting_words(op: Op, name: str, value: float) -> str:
    """Such as `mode = neox` or `window = 32`."""
    word = next((word for word, meant in op.settings[name].names.items() if meant == value), f"{value:g}")
    return f"{name} = {word}"


def size_text(case: Case) -> str:
    """Such as `3 rows, K = 37`."""
    return ", ".join(size_words(axis, case.sizes[axis]) for axis in dict.fromkeys((*case.op.axes, *case.op.sizes, "k")))


def unusual_settings(case: Case) -> list[str]:
    """The settings that the case has at other values than their defaults."""
    settings = case.op.settings.items()
    return [name for name, one in settings if case.given.get(name, one.default) != one.default and not one.is_hint]


def case_text(case: Case) -> str:
    """The sizes and the unusual settings, such as `3 tokens, 1 head, K = 72, dims = 64`."""
    settings = (setting_words(case.op, name, case.settings[name]) for name in unusual_settings(case))
    return ", ".join([size_text(case), *settings])


def marked_places(case: Case, marked: Array) -> tuple[str, dict[str, Array]]:
    """The role of the first piece that has marked outputs, and their indices on each of its axes."""
    pieces = zip(case.op.results(), case.split(marked), strict=True)
    piece, marks = next((piece, marks) for piece, marks in pieces if marks.any())
    return piece.role, dict(zip(piece.axes, marks.nonzero(), strict=True))


def wrong_places(case: Case, got: Array, bad: Array) -> str:
    """Says which outputs are wrong, and whether they are all unwritten, NaN or zero."""
    role, places = marked_places(case, bad)
    in_bytes = {"k": "byte"} if case.op.writes_blocks else {}
    lines = ", ".join(
        ranges(in_bytes.get(axis, axis_noun(axis)), np.unique(indices)) for axis, indices in places.items()
    )
    fates = {"not written": unwritten(got[bad]), "NaN": np.isnan(got[bad]), "infinite": np.isinf(got[bad])}
    fate = next((fate for fate, has_it in (fates | {"0": got[bad] == 0}).items() if has_it.all()), "wrong")
    return f"with {case_text(case)}, {role if case.op.pieces else 'the output'} is {fate} at {lines}"


def position_text(case: Case, line: int, column: int) -> str:
    """Where one output lies, such as `token 0, row 2`."""
    if case.op.pieces:
        marked = np.zeros(case.out_shape, bool)
        marked[line, column] = True
        role, places = marked_places(case, marked)
        return f"{role}, " + ", ".join(f"{axis_noun(axis)} {index[0]}" for axis, index in places.items())
    place = dict(zip(case.op.out.axes, (*np.unravel_index(line, case.out_extents[:-1]), column), strict=True))
    if case.row_numbers is not None and "rows" in place:
        place["rows"] = case.row_numbers[cast(int, place["rows"])]
    words = [f"{axis_noun(axis)} {index}" for axis, index in place.items()]
    if case.op.out_dtype == np.uint8:
        block, offset = divmod(column, case.op.format.block_bytes)
        words[-1] = f"block {block}, {field_at(case.op.format, offset)}"
    return ", ".join(words)
