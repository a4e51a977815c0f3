"""The survivors and the table as text, and every outcome as JSON."""

import json

from tests.mutants.outcomes import tally_by_kernel, told_apart

HEADINGS = {
    "equivalent": "Survivors that change nothing",
    "rounding": "Survivors that change only rounding",
    "disputed": "Convicted, though the fuzzer found no wrong value; not counted as caught",
    "missed": "MISSED: survivors that give wrong values or crash",
    "unlisted": "UNLISTED: survivors with no witness, and no reason in equivalent.toml",
}


def describe(outcome):
    mutant, finding, verdict = outcome.mutant, outcome.finding, outcome.verdict
    evidence = f"{finding.effect} at {finding.witness}" if finding.witness else outcome.reason or finding.effect
    charge = f" ({verdict.detail})" if outcome.convicted else ", told apart" * outcome.told_apart
    return (
        f"  tests/mutants/kernels/{mutant.kernel}.c:{mutant.line}: {mutant.changed_line}\n"
        f"      {mutant.key} is {verdict.verdict}{charge}; {evidence}"
    )


def table(outcomes):
    counts = tally_by_kernel(outcomes)
    lines = ["  ".join([f"{'kernel':16}", *counts["all"], "caught"])]
    for kernel, row in counts.items():
        rate = f"{row['convicted'] / row['change an output']:.1%}" if row["change an output"] else "-"
        lines.append("  ".join([f"{kernel:16}", *(f"{n:{len(column)}}" for column, n in row.items()), f"{rate:>6}"]))
    apart = told_apart(outcomes)
    lines.append(
        f"\nTold apart (exact became rounding or approximate): {apart['output']} of the missed, "
        f"{apart['rounding']} that change only rounding, {apart['nothing']} with no witness"
    )
    return "\n".join(lines)


def as_text(outcomes):
    sections = [
        "\n".join([f"{heading} ({len(chosen)})", *map(describe, chosen)])
        for status, heading in HEADINGS.items()
        if (chosen := [it for it in outcomes if it.status == status])
    ]
    return "\n\n".join([*sections, table(outcomes)])


def as_json(outcomes):
    mutants = [
        {name: getattr(it.mutant, name) for name in ("key", "kernel", "line", "old", "new", "changed_line")}
        | it.finding._asdict()
        | it.verdict._asdict()
        | {"unmutated": it.unmutated, "told_apart": it.told_apart, "status": it.status, "reason": it.reason}
        for it in outcomes
    ]
    return json.dumps({"table": tally_by_kernel(outcomes), "told_apart": told_apart(outcomes), "mutants": mutants})
