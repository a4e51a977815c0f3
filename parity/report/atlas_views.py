"""The atlas for the terminal, and as a Markdown page."""

from collections.abc import Iterator

from rich.text import Text

from parity.jobs.atlas import Atlas, Entry, Outlier
from parity.ops.base import PATHS
from parity.report.atlas_tables import Family, Row, families, share_text, size_text, uniform_ops
from parity.report.markdown import code, fenced, page, table
from parity.report.terminal import cell, columns
from parity.report.wording import group_references

INTRODUCTION = (
    "llama.cpp has no single set of bits. Each build, and each path through a build, sums floats in its own order and "
    "fuses its own multiplies and adds. Within an op, the same letter means the same bits, on whichever path, "
    "for every ordinary case that both can run. A blank means that the build has no such path for the type, "
    "or that the op was recorded without that build."
)
DISTANCES = (
    "Distances are from answer A. A percentage is the share of values that differ (for a quantizer, of bytes). The "
    "largest difference is among the answers inside the bound, on real weights and activations, as a share of the "
    "largest output."
)
LEGEND = (
    "differ: the share of values that differ from the op's first line. "
    "by: the largest difference on real weights and activations, as a share of the largest output."
)


def build_groups(atlas: Atlas) -> dict[tuple[str, str, str, str], list[str]]:
    """The builds, by commit, version, compiler and how they ran."""
    alike: dict[tuple[str, str, str, str], list[str]] = {}
    for fingerprint in atlas.fingerprints:
        origin = fingerprint.short_commit, fingerprint.version, fingerprint.compiler, fingerprint.ran
        alike.setdefault(origin, []).append(fingerprint.build)
    return alike


def build_lines(atlas: Atlas) -> list[str]:
    lines = [
        f"{', '.join(builds)}: llama.cpp {commit}, ggml {version}, {compiler}, {ran}"
        for (commit, version, compiler, ran), builds in build_groups(atlas).items()
    ]
    return [*lines, *atlas.failures]


def outlier_line(entry: Entry, outlier: Outlier) -> str:
    first = outlier.first
    return (
        f"{entry.op} in {group_references(outlier.references)}: "
        f"case {first.case}, {first.position} gives {first.got} where {first.want} is right"
    )


def outlier_lines(atlas: Atlas) -> list[str]:
    return [outlier_line(entry, outlier) for entry in atlas.entries for outlier in entry.outliers if not outlier.excuse]


def excused_ops(atlas: Atlas) -> dict[tuple[str, str], list[str]]:
    """The ops whose outliers are excused, by case and excuse."""
    ops: dict[tuple[str, str], list[str]] = {}
    for entry in atlas.entries:
        for outlier in entry.outliers:
            if outlier.excuse:
                ops.setdefault((outlier.first.case, outlier.excuse), []).append(entry.op)
    return ops


def excused_lines(atlas: Atlas) -> list[str]:
    return [f"On case {case} ({excuse}): {', '.join(ops)}" for (case, excuse), ops in excused_ops(atlas).items()]


def _class_rows(atlas: Atlas) -> Iterator[tuple[str, str, str, str]]:
    yield "op", "differ", "by", "builds (paths) with the same bits"
    for entry in atlas.entries:
        if len(entry.classes) > 1:
            yield entry.op, "", "", group_references(entry.classes[0].references)
        for agreement in entry.classes[1:]:
            yield (
                "",
                share_text(agreement.share_differing),
                size_text(agreement.largest_difference),
                group_references(agreement.references),
            )


def render_atlas(atlas: Atlas) -> Text:
    rows = [[cell(text, "" if column else "bold") for column, text in enumerate(row)] for row in _class_rows(atlas)]
    lines = [*columns(rows), cell(LEGEND, "dim"), Text()]
    uniform = "; ".join(f"{section} {' '.join(names)}" for section, names in uniform_ops(atlas).items())
    lines += [cell(f"one answer  {uniform}")] if uniform else []
    lines += [cell(f"builds      {line}") for line in build_lines(atlas)]
    lines += [cell(f"warning     outside the bound. {line}", "yellow") for line in excused_lines(atlas)]
    lines += [cell(f"WRONG       outside the bound: {line}", "bold red") for line in outlier_lines(atlas)]
    return Text("\n").join(lines)


def _codes(names: list[str]) -> str:
    return ", ".join(map(code, names))


def _letter(row: Row, reference: str) -> str:
    answer = row.by_reference.get(reference)
    return "" if answer is None else f"**{answer.letter}, wrong**" if reference in row.wrong else answer.letter


def _family_blocks(family: Family) -> Iterator[str]:
    yield f"## {family.title}"
    for path, builds in family.builds.items():
        if len(family.builds) > 1:
            yield f"### `{path}`"
            yield f"This path is {PATHS[path]}."
        rows = ([code(row.name), *(_letter(row, f"{build}/{path}") for build in builds)] for row in family.rows)
        yield table(["", *map(code, builds)], (row for row in rows if any(row[1:])), "l" + "c" * len(builds))
    yield "### How far apart"
    distances = (
        [
            code(row.name),
            str(len(row.answers)),
            ", ".join(f"{answer.letter} {answer.share}" for answer in row.answers[1:]),
            row.largest_difference,
        ]
        for row in family.rows
    )
    yield table(["", "answers", "values that differ from A", "largest difference"], distances, "lrlr")


def _blocks(atlas: Atlas) -> Iterator[str]:
    yield "# Atlas: which builds of llama.cpp agree"
    yield INTRODUCTION
    yield DISTANCES
    yield "`parity atlas --markdown FILE` wrote this page from the builds below. `--llama DIR` maps your own."
    builds = ([_codes(names), *map(code, key)] for key, names in build_groups(atlas).items())
    yield table(["builds", "llama.cpp", "ggml", "compiler", "ran"], builds)
    yield fenced(f"left out: {failure}" for failure in atlas.failures)
    yield "## Outside the bound"
    if wrong := outlier_lines(atlas):
        yield "These give values that no order of rounding explains:"
        yield fenced(wrong)
    else:
        yield "No function is, on ordinary input."
    for (case, excuse), ops in excused_ops(atlas).items():
        yield f"The case {code(case)} does not count, because {excuse}. On it, some builds are outside the bound for:"
        yield f"{_codes(ops)}."
    if uniform := uniform_ops(atlas):
        yield "## One answer in every build that ran it"
        yield table(["op", "types"], ([code(section), _codes(names)] for section, names in uniform.items()))
    for family in families(atlas):
        yield from _family_blocks(family)


def atlas_markdown(atlas: Atlas) -> str:
    return page(_blocks(atlas))
