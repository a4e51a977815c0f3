"""Finds the files that an earlier run of the engine left in a folder of arrays.

An engine that stops early leaves the later arrays of its previous run in place. If that run was sound and the two agree
up to there, no value shows the mix. So the evidence is in the files: a run's mark, or else the time of writing.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median

from parity.trace.array_pairing import Pairing
from parity.trace.graph import Node

NPY_HEADER_BYTES = 128
RUN_MARK = re.compile(rb"\x93NUMPY.*\} # run ([0-9a-f]{16})", re.DOTALL)  # as parity_capture.h writes it
# A pause between two files is taken for the break between two runs if it is longer than both of these.
MIN_BREAK_SECONDS = 1.0
MIN_BREAK_IN_USUAL_PAUSES = 10
OTHER_MARK = "another process wrote it; if one run has several, give them the same PARITY_CAPTURE_RUN"
OLDER = "it is older than an array that it is computed from"
Place = tuple[int, float]  # a step, and how far through that step's nodes


def stale_arrays(pairing: Pairing, steps: Sequence[Sequence[Node]]) -> dict[str, str]:
    """The arrays that are not of the latest run, each with the evidence. `steps` has each step's nodes in order."""
    progress = {node: (index + 1) / len(nodes) for nodes in steps for index, node in enumerate(nodes)}
    last_places: dict[Path, Place] = {}
    for piece in pairing.pieces:
        file, place = pairing.arrays.files[piece.key], (piece.step, progress[piece.node])
        last_places[file] = max(place, last_places.get(file, place))
    stale = stale_files(last_places)
    return {key: stale[file] for key, file in pairing.arrays.files.items() if file in stale}


def stale_files(last_places: Mapping[Path, Place]) -> dict[Path, str]:
    """The files that are not of the latest run, each with the evidence, from the last place that each file holds."""
    files = sorted(last_places, key=written_at)
    marks = {file: mark for file in files if (mark := _run_mark(file))}
    latest_mark = next(reversed(marks.values()), None)
    stale = {file: OTHER_MARK for file, mark in marks.items() if mark != latest_mark}
    if len(marks) < len(files):
        stale = dict.fromkeys(_older_than_a_source(files, last_places), OLDER) | stale
    return stale


def written_at(file: Path) -> float:
    return file.stat().st_mtime


def mixed_runs_advice(stale: Mapping[str, str]) -> str:
    key, why = next(iter(stale.items()))
    return f"The arrays come from more than one run. Of {key!r}: {why}. Delete them all, and run the engine again."


def _run_mark(file: Path) -> bytes | None:
    with file.open("rb") as stream:
        found = RUN_MARK.match(stream.read(NPY_HEADER_BYTES))
    return found[1] if found else None


def _older_than_a_source(files: list[Path], places: Mapping[Path, Place]) -> Iterator[Path]:
    """`files` is sorted by time. Within one run, an engine may write its files in any order."""
    pauses = [written_at(later) - written_at(earlier) for earlier, later in pairwise(files)]
    for count, pause in enumerate(pauses, 1):
        if pause <= MIN_BREAK_SECONDS:
            continue
        if pause <= MIN_BREAK_IN_USUAL_PAUSES * median(pauses[: count - 1] + pauses[count:] or [0]):
            continue
        for old in files[:count]:
            step, progress = places[old]
            if any(places[new][0] <= step and places[new][1] <= progress for new in files[count:]):
                yield old
