"""Compares two dumps: which ops changed bits between two versions or builds of llama.cpp."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from parity.errors import ParityError, nearest
from parity.ops import op_named
from parity.ops.base import Reference
from parity.reference.dump import Dump, Stored, case_of, op_of
from parity.reference.llama import Fingerprint
from parity.selection import EVERYTHING, Selection
from parity.words import counted, some_of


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
    unproved: tuple[str, ...] = ()  # the same as messages, without the builds that a host could not run


def _narrowed(dump: Dump, selection: Selection) -> Dump:
    """The dump with only the outputs that -k selects."""
    outputs = {
        key: {
            reference: stored
            for reference, stored in row.items()
            if selection.takes(op_of(key), case_of(key), str(reference))
        }
        for key, row in dump.outputs.items()
    }
    outputs = {key: row for key, row in outputs.items() if row or selection.takes(op_of(key), case_of(key))}
    builds = {reference.build for row in outputs.values() for reference in row}
    fingerprints = {build: fingerprint for build, fingerprint in dump.fingerprints.items() if build in builds}
    return replace(
        dump, outputs=outputs, digests={key: dump.digests[key] for key in outputs}, fingerprints=fingerprints
    )


def _names(dump: Dump) -> Iterator[str]:
    for key, row in dump.outputs.items():
        yield from (op_of(key), case_of(key), *map(str, row))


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


def _unmatched_builds(ours: Dump, theirs: Dump, names: dict[str, str]) -> list[str]:
    """A lone build is compared with one of ours by design, so it leaves none out."""
    return [name for name in ours.fingerprints if name not in names] if len(theirs.fingerprints) > 1 else []


def _unmatched_ops(ours: Dump, theirs: Dump, names: dict[str, str]) -> list[str]:
    """The ops, paths and cases of the paired builds that only `ours` has."""
    found, their_ops = [], theirs.references_by_op()
    for op, references in ours.references_by_op().items():
        paired = [reference for reference in references if reference.build in names]
        paths = {
            reference.path
            for reference in paired
            if Reference(names[reference.build], reference.path) not in their_ops.get(op, ())
        }
        if paths:
            found.append(f"{op} ({', '.join(sorted(paths))})" if their_ops.get(op) else op)
    lacking = Counter(
        op_of(key)
        for key, row in ours.outputs.items()
        if key not in theirs.outputs and any(reference.build in names for reference in row)
    )
    return found + [f"{op} ({counted(cases, 'case')})" for op, cases in lacking.items() if their_ops.get(op)]


def _left_out(ours: Dump, theirs: Dump, names: dict[str, str], against: str | None) -> tuple[list[str], list[str]]:
    """What only `ours` has, and the message for that part of it which the user asked about."""
    builds, ops = _unmatched_builds(ours, theirs, names), _unmatched_ops(ours, theirs, names)
    asked = [f"build {name}" for name in builds if not (against or name in theirs.skipped)] + ops
    message = f"Only {ours.path} has {some_of(asked)}. Record the rest, or choose what to compare with -k or --against."
    return [f"build {name}" for name in builds] + ops, [message] if asked else []


def diff_dumps(a: Dump, b: Dump, against: str | None = None, selection: Selection = EVERYTHING) -> Drift:
    """Compares two dumps' outputs for the builds and cases that they share, and lists what only one of them has."""
    selection.require_matches(chain(_names(a), _names(b)))
    if selection.words:
        a, b = _narrowed(a, selection), _narrowed(b, selection)
    keys = _common_cases(a, b)
    names = dict(_pairs(a, b, keys, against))
    served_a, served_b = a.references_by_op(), b.references_by_op()
    changed: dict[str, list[tuple[Reference, str, str]]] = {}
    compared, ops = 0, set()
    for key in keys:
        op = op_of(key)
        for reference in sorted(served_a[op], key=lambda reference: reference.rank):
            partner = Reference(names.get(reference.build, ""), reference.path)
            left, right = a.outputs[key].get(reference), b.outputs[key].get(partner)
            if partner in served_b[op] and (left or right):
                compared += 1
                ops.add(op)
                if left != right:
                    case = case_of(key)
                    changed.setdefault(op, []).append(
                        (reference, case, f"{reference}, case {case}: {_difference(op, left, right)}")
                    )
    if not compared:
        raise ParityError(f"{a.path} and {b.path} have no build and case in common, so nothing was compared.")
    changes = tuple(
        Change(
            op,
            tuple(dict.fromkeys(str(reference) for reference, _, _ in found)),
            tuple(dict.fromkeys(case for _, case, _ in found)),
            found[0][2],
        )
        for op, found in changed.items()
    )
    only_in_a, unproved_a = _left_out(a, b, names, against)
    only_in_b, unproved_b = _left_out(b, a, {right: left for left, right in names.items()}, against)
    return Drift(
        tuple((a.fingerprints[left], b.fingerprints[right]) for left, right in names.items()),
        changes,
        len(ops),
        compared,
        tuple(only_in_a),
        tuple(only_in_b),
        (*unproved_a, *unproved_b),
    )
