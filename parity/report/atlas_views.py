"""The atlas for the terminal, and as a Markdown page."""

from collections.abc import Iterator

from rich.text import Text

from parity.atlas import Agreement, Atlas, Entry, Outlier
from parity.report.terminal import columns, group_references, plain


def build_lines(atlas: Atlas) -> list[str]:
    alike: dict[str, list[str]] = {}
    for it in atlas.fingerprints:
        alike.setdefault(f"llama.cpp {it.short_commit}, ggml {it.version}, {it.compiler}, {it.ran}", []).append(
            it.build
        )
    return [f"{', '.join(builds)}: {identity}" for identity, builds in alike.items()] + list(atlas.failures)


def distances(agreement: Agreement, is_base: bool) -> tuple[str, str]:
    if is_base:
        return "", ""
    share = f"{agreement.share_differing:.0%}" if agreement.share_differing >= 0.005 else "<1%"
    return share, "" if agreement.largest_difference is None else f"{agreement.largest_difference:.0e}"


def outlier_line(entry: Entry, outlier: Outlier) -> str:
    first = outlier.first
    return (
        f"{entry.op} in {group_references(outlier.references)}: "
        f"case {first.case}, {first.position} gives {first.got} where {first.want} is right"
    )


def outlier_lines(atlas: Atlas) -> list[str]:
    return [outlier_line(entry, it) for entry in atlas.entries for it in entry.outliers if not it.excuse]


def excused_lines(atlas: Atlas) -> list[str]:
    ops: dict[str, list[str]] = {}
    for entry in atlas.entries:
        for outlier in entry.outliers:
            if outlier.excuse:
                ops.setdefault(f"On case {outlier.first.case} ({outlier.excuse})", []).append(entry.op)
    return [f"{excuse}: {', '.join(names)}" for excuse, names in ops.items()]


def uniform_ops(atlas: Atlas) -> str:
    """The ops that have one answer, by section."""
    by_section: dict[str, list[str]] = {}
    for entry in atlas.entries:
        if len(entry.classes) == 1:
            section, _, name = entry.op.partition(" ")
            by_section.setdefault(section, []).append(name)
    return "; ".join(f"{section} {' '.join(names)}" for section, names in by_section.items())


def class_rows(atlas: Atlas) -> Iterator[tuple[str, str, str, str]]:
    yield "op", "differ", "by", "builds (paths) with the same bits"
    for entry in atlas.entries:
        for number, agreement in enumerate(entry.classes if len(entry.classes) > 1 else ()):
            yield "" if number else entry.op, *distances(agreement, not number), group_references(agreement.references)


LEGEND = (
    "differ: the share of values that differ from the op's first line. "
    "by: the largest difference on real weights and activations, as a share of the largest output."
)


def render_atlas(atlas: Atlas) -> Text:
    table = columns(
        [[plain(cell, "" if column else "bold") for column, cell in enumerate(row)] for row in class_rows(atlas)]
    )
    lines = [*table, plain(LEGEND, "dim"), Text()]
    lines += [plain(f"one answer  {uniform_ops(atlas)}")] if uniform_ops(atlas) else []
    lines += [plain(f"builds      {line}") for line in build_lines(atlas)]
    lines += [plain(f"warning     outside the bound. {line}", "yellow") for line in excused_lines(atlas)]
    lines += [plain(f"WRONG       outside the bound: {line}", "bold red") for line in outlier_lines(atlas)]
    return Text("\n").join(lines)
