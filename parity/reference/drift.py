"""Compares two dumps: which ops changed bits between two versions or builds of llama.cpp."""

from dataclasses import dataclass

import numpy as np

from parity.errors import ParityError, nearest
from parity.ops import op_named
from parity.ops.base import Reference
from parity.reference.dump import Dump, Stored, op_of
from parity.reference.llama import Fingerprint


@dataclass(frozen=True)
class Change:
    op: str
    references: tuple[str, ...]  # as the first dump names them
    cases: tuple[str, ...]
    first: str


@dataclass(frozen=True)
class Drift:
    pairs: tuple[tuple[Fingerprint, Fingerprint], ...]
    changes: tuple[Change, ...]
    ops_compared: int
    outputs_compared: int
    only_in_a: tuple[str, ...]  # builds, ops and paths that could not be compared
    only_in_b: tuple[str, ...]


def _common_cases(a: Dump, b: Dump) -> list[str]:
    keys = [key for key in a.digests if key in b.digests]
    if other := next((key for key in keys if a.digests[key] != b.digests[key]), None):
        raise ParityError(f"{a.path} and {b.path} were recorded from other inputs ({other}). Use one model for both.")
    return keys


def _pairs(a: Dump, b: Dump, keys: list[str], against: str | None) -> list[tuple[str, str]]:
    """Builds of the same name. Where there are none, a lone build meets `against`, or the one it is most like."""
    lone = min(len(a.fingerprints), len(b.fingerprints)) == 1
    pairs = [(name, name) for name in a.fingerprints if name in b.fingerprints]
    if not pairs and lone:
        pairs = [(left, right) for left in a.fingerprints for right in b.fingerprints]
    if against:
        names = [name for pair in pairs for name in pair]
        if against not in names:
            raise ParityError(f"--against: the dumps share no build {against!r}. {nearest(against, names)}")
        pairs = [pair for pair in pairs if against in pair]

    def likeness(pair: tuple[str, str]) -> int:
        return sum(a.outputs[key].get(Reference(pair[0])) == b.outputs[key].get(Reference(pair[1])) for key in keys)

    return [max(pairs, key=likeness)] if lone and pairs else pairs


def _difference(op: str, left: Stored | None, right: Stored | None) -> str:
    if left is None or right is None:
        return "only one of them ran it"
    if not left.is_whole:
        return "the hashes differ"
    dtype, unit = (np.uint8, "bytes") if op_named(op).writes_blocks else (np.uint32, "values")
    ours, theirs = np.frombuffer(left.content, dtype), np.frombuffer(right.content, dtype)
    changed = np.flatnonzero(ours != theirs)
    shown = " against ".join(f"{side[changed[0]]:#0{2 + 2 * side.itemsize}x}" for side in (ours, theirs))
    return f"{len(changed):,} of {len(ours):,} {unit} differ; number {changed[0]} is {shown}"


def _unmatched(ours: Dump, theirs: Dump, names: dict[str, str]) -> tuple[str, ...]:
    lone = len(theirs.fingerprints) == 1
    found = [f"build {name}" for name in ours.fingerprints if name not in names and not lone]
    their_ops = theirs.references_by_op()
    for op, references in ours.references_by_op().items():
        paired = [it for it in references if it.build in names]
        paths = {it.path for it in paired if Reference(names[it.build], it.path) not in their_ops.get(op, ())}
        found += [f"{op} ({', '.join(sorted(paths))})" if their_ops.get(op) else op] if paths else []
    return tuple(found)


def diff_dumps(a: Dump, b: Dump, against: str | None = None) -> Drift:
    keys = _common_cases(a, b)
    names = dict(_pairs(a, b, keys, against))
    served_a, served_b = a.references_by_op(), b.references_by_op()
    changed: dict[str, list[tuple[Reference, str, str]]] = {}
    compared, ops = 0, set()
    for key in keys:
        op = op_of(key)
        for reference in sorted(served_a[op], key=lambda it: it.rank):
            partner = Reference(names.get(reference.build, ""), reference.path)
            left, right = a.outputs[key].get(reference), b.outputs[key].get(partner)
            if partner in served_b[op] and (left or right):
                compared += 1
                ops.add(op)
                if left != right:
                    case = key.split("/", 2)[2]
                    changed.setdefault(op, []).append(
                        (reference, case, f"{reference}, case {case}: {_difference(op, left, right)}")
                    )
    if not compared:
        raise ParityError(f"{a.path} and {b.path} have no build and case in common, so nothing was compared.")
    changes = tuple(
        Change(
            op,
            tuple(dict.fromkeys(str(it[0]) for it in found)),
            tuple(dict.fromkeys(it[1] for it in found)),
            found[0][2],
        )
        for op, found in changed.items()
    )
    return Drift(
        tuple((a.fingerprints[left], b.fingerprints[right]) for left, right in names.items()),
        changes,
        len(ops),
        compared,
        _unmatched(a, b, names),
        _unmatched(b, a, {right: left for left, right in names.items()}),
    )
