"""Cosines and sines for a kernel that looks them up. They have llama.cpp's bits, so such a kernel can be exact."""

from collections.abc import Callable, Collection
from functools import lru_cache

import numpy as np

from parity.arrays import Array, Floats
from parity.ops.base import Case, Number, Operand
from parity.ops.rope.formulas import cosines_and_sines
from parity.ops.rope.pairs import NORMAL

MOST_FLOATS = 1 << 16  # in a table's rows that lie at their own positions
FIRST_ROWS = 8


def _together(one: Array, other: Array, alternate: bool) -> Array:
    return np.stack([one, other], axis=2 if alternate else 1).reshape(len(one), -1)


# Each layout of a table, made from the cosines, the sines, and whether a pair's elements are neighbours.
COLUMNS: dict[str, Callable[[Array, Array, bool], Array]] = {
    "cos": lambda cos, sin, _: cos,
    "sin": lambda cos, sin, _: sin,
    "cos_full": lambda cos, sin, neighbours: _together(cos, cos, neighbours),
    "sin_full": lambda cos, sin, neighbours: _together(sin, sin, neighbours),
    "cos_sin": lambda cos, sin, _: _together(cos, sin, False),
    "cis": lambda cos, sin, _: _together(cos, sin, True),
}
# A row for each token of the call, or for each position.
BY_TOKEN = tuple(Operand(role, ("tokens", "columns"), optional=True) for role in COLUMNS)
BY_POSITION = tuple(Operand(f"{role}_table", ("table_rows", "columns"), optional=True) for role in COLUMNS)


def follow_each_other(positions: Array) -> bool:
    return bool((np.diff(positions) == 1).all())


@lru_cache(maxsize=1024)
def _computed(settings: tuple[tuple[str, Number], ...], positions: bytes, factors: bytes) -> Floats:
    """Each call of libm costs a microsecond, and one pool serves many cases."""
    divisors = np.frombuffer(factors, np.float32) if factors else None
    return cosines_and_sines(dict(settings), np.frombuffer(positions, np.int64)[:, None], divisors)


def _rows(case: Case, roles: Collection[str], layout: str, positions: Array) -> Array:
    # A kernel that is given attn_factor multiplies by it itself.
    settings = case.settings | ({"attn_factor": 1.0} if "attn_factor" in roles else {})
    distinct, places = np.unique(positions.astype(np.int64), return_inverse=True)
    factors = case["factors"].tobytes() if "factors" in case else b""
    cosines, sines = _computed(tuple(settings.items()), distinct.tobytes(), factors)
    return np.asarray(COLUMNS[layout](cosines, sines, settings["mode"] == NORMAL)[places])


def _counts_on(roles: Collection[str]) -> bool:
    return "positions" not in roles and "position" not in roles


def _places(case: Case, roles: Collection[str]) -> tuple[Array, Array]:
    """The tokens' positions, and their rows. A true table for a million positions would take a gigabyte, so the far
    ones get rows just after the near ones, and the kernel is told those. Only the table gives it angles."""
    positions, last_near = case["positions"], MOST_FLOATS // int(case.settings["dims"])
    if _counts_on(roles):
        positions = positions[case.picks.get("tokens", slice(None))]
        is_true = follow_each_other(positions) and 0 <= positions[0] <= last_near
        # Row 0 is never another position's, since a kernel may know that it turns nothing.
        first = positions[0] if is_true else np.clip(case.settings["n_past"], 1, last_near)
        return positions, first + np.arange(len(positions), dtype=np.int32)
    is_far = (positions > last_near) | (positions < 0)
    rank = np.searchsorted(np.unique(positions[is_far]), positions)
    return positions, np.where(is_far, last_near + 3 + 3 * rank, positions).astype(np.int32)


def tables_for(case: Case, roles: Collection[str]) -> dict[str, Array | Number]:
    forms: dict[str, Array | Number] = {
        layout: _rows(case, roles, layout, case["positions"]) for layout in COLUMNS if layout in roles
    }
    if not (layouts := [layout for layout in COLUMNS if f"{layout}_table" in roles]):
        return forms
    positions, places = _places(case, roles)
    # The first rows and each token's neighbours are true too, so that a diagnosis can name them. The rest is NaN.
    length = int(places.max()) + 2
    held = dict(enumerate(range(min(FIRST_ROWS, length))))
    for step in (-1, 1, 0):
        held.update(zip((places + step).tolist(), (positions + step).tolist(), strict=True))
    held.pop(-1, None)
    for layout in layouts:
        rows = _rows(case, roles, layout, np.array(list(held.values())))
        table = forms[f"{layout}_table"] = np.full((length, rows.shape[1]), np.nan, np.float32)
        table[list(held)] = rows
    return forms | {"table_rows": length} | ({"n_past": int(places[0])} if _counts_on(roles) else {"positions": places})
