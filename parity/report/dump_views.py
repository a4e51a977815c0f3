"""A recorded dump, and the drift between two, for the terminal and as JSON."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from rich.text import Text

from parity.reference.drift import Drift
from parity.reference.dump import Dump
from parity.reference.llama import Fingerprint
from parity.report.terminal import cell
from parity.report.wording import build_label, group_references
from parity.words import counted


def _identities(fingerprints: Iterable[Fingerprint]) -> Iterator[str]:
    """A line for each llama.cpp and compiler, with its builds."""
    alike: dict[str, list[str]] = {}
    for fingerprint in fingerprints:
        alike.setdefault(f"llama.cpp {fingerprint.short_commit}, {fingerprint.compiler}", []).append(
            build_label(fingerprint.build, fingerprint.ran)
        )
    yield from (f"{identity}: {', '.join(builds)}" for identity, builds in alike.items())


def dump_json(dump: Dump) -> dict[str, Any]:
    references = {op: sorted(map(str, found)) for op, found in dump.references_by_op().items() if found}
    fingerprints = [asdict(fingerprint) for fingerprint in dump.fingerprints.values()]
    return {"fingerprints": fingerprints, "cases": len(dump.outputs), "ops": references, "failures": dump.left_out}


def render_dump(dump: Dump) -> Text:
    outputs = [stored for row in dump.outputs.values() for stored in row.values()]
    counts = f"{len(outputs):,} outputs, {len(set(outputs)):,} distinct"
    return Text("\n").join(
        [
            *(cell(f"recorded  {line}") for line in _identities(dump.fingerprints.values())),
            *(cell(f"left out  {failure}", "yellow") for failure in dump.left_out),
            cell(f"wrote     {dump.path}: {len(dump.outputs):,} cases, {counts}"),
        ]
    )


def drift_json(drift: Drift) -> dict[str, Any]:
    return {"ok": not (drift.changes or drift.unproved), **asdict(drift)}


def render_drift(drift: Drift) -> Text:
    a, b = (list(_identities(side)) for side in zip(*drift.pairs, strict=True))
    sides = {"A and B": a} if a == b else {"A": a, "B": b}
    lines = [cell(f"{side:<11}{line}") for side, identities in sides.items() for line in identities]
    for side, names in (("A", drift.only_in_a), ("B", drift.only_in_b)):
        lines += [cell(f"only in {side}  not compared: {', '.join(names)}", "yellow")] if names else []
    for change in drift.changes:
        lines.append(
            cell("changed    ", "red")
            + cell(f"{change.op} in {group_references(change.references)}, {counted(len(change.cases), 'case')}")
        )
        lines.append(cell(f"  first    {change.first}"))
    total = f"{drift.ops_compared} ops; {drift.outputs_compared:,} outputs compared"
    if drift.changes:
        last = cell(f"DIFFERENT  {len(drift.changes)} of {total}", "bold red")
    elif drift.unproved:
        last = cell(f"INCOMPLETE  no difference in {total}", "bold red")
    else:
        last = cell(f"SAME  {total}", "bold green")
    return Text("\n").join([*lines, last])
