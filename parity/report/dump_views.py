"""A recorded dump, and the drift between two, for the terminal and as JSON."""

from dataclasses import asdict
from typing import Any

from rich.text import Text

from parity.reference.drift import Drift
from parity.reference.dump import Dump
from parity.reference.names import Fingerprint
from parity.report.as_json import SCHEMA
from parity.report.terminal import group_references, plain


def _identity(it: Fingerprint) -> str:
    return f"{it.build} (llama.cpp {it.short_commit}, {it.compiler}, {it.ran})"


def dump_json(dump: Dump) -> dict[str, Any]:
    references = {op: sorted(map(str, found)) for op, found in dump.references_by_op().items() if found}
    fingerprints = [asdict(it) for it in dump.fingerprints.values()]
    return {
        "schema": SCHEMA,
        "fingerprints": fingerprints,
        "cases": len(dump.outputs),
        "ops": references,
        "failures": dump.failures,
    }


def render_dump(dump: Dump) -> Text:
    outputs = [stored for row in dump.outputs.values() for stored in row.values()]
    return Text("\n").join(
        [
            *(plain(f"recorded  {_identity(it)}") for it in dump.fingerprints.values()),
            *(plain(f"left out  {failure}", "yellow") for failure in dump.failures),
            plain(
                f"wrote     {dump.path}: {len(dump.outputs):,} cases, {len(outputs):,} outputs, {len(set(outputs)):,} distinct"
            ),
        ]
    )


def drift_json(drift: Drift) -> dict[str, Any]:
    return {"schema": SCHEMA, "diverged": bool(drift.changes), **asdict(drift)}


def render_drift(drift: Drift) -> Text:
    lines = [plain(f"compared   {_identity(left)} with {_identity(right)}") for left, right in drift.pairs]
    for side, names in (("A", drift.only_in_a), ("B", drift.only_in_b)):
        lines += [plain(f"only in {side}  not compared: {', '.join(names)}", "yellow")] if names else []
    for change in drift.changes:
        lines.append(
            plain("changed    ", "red")
            + plain(f"{change.op} in {group_references(change.references)}, {len(change.cases)} cases")
        )
        lines.append(plain(f"  first    {change.first}"))
    total = f"{drift.ops_compared} ops; {drift.outputs_compared:,} outputs compared"
    last = (
        plain(f"DIFFERENT  {len(drift.changes)} of {total}", "bold red")
        if drift.changes
        else plain(f"SAME  {total}", "bold green")
    )
    return Text("\n").join([*lines, last])
