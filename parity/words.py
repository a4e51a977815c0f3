"""Counts, lists and ranges in prose."""

from collections.abc import Iterable, Sequence

import numpy as np

from parity.arrays import Array

MOST_RANGES = 6


def listed(items: Iterable[object], last: str = "and") -> str:
    words = [str(item) for item in items]
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else "".join(words)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def axis_noun(axis: str) -> str:
    """What one line of an axis is called, such as `kv head` for `kv_heads`."""
    return "element" if axis == "k" or axis.endswith(("_size", "_dim")) else axis.removesuffix("s").replace("_", " ")


def ranges(noun: str, numbers: Array | Sequence[int]) -> str:
    """Sorted numbers as `positions 0-3, 8`."""
    runs = np.split(np.asarray(numbers), np.flatnonzero(np.diff(numbers) != 1) + 1)
    shown = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:MOST_RANGES])
    more = f", ... ({len(numbers)} in all)" if len(runs) > MOST_RANGES else ""
    return f"{noun}{'s' if len(numbers) > 1 else ''} {shown}{more}"


def some_of(names: Iterable[str], most: int = 8) -> str:
    """The first few distinct names, for a message."""
    names = list(dict.fromkeys(names))
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
