"""A report for the terminal: quiet on success, rich on failure. Names are only ever plain text."""

from collections.abc import Container, Iterator, Sequence

from rich.text import Text

from parity.judge.result import Report, Result
from parity.report import wording
from parity.report.wording import Lines, one_line, printable

STYLES = {
    "exact": "green",
    "unchecked": "cyan",
    "rounding": "yellow",
    "approximate": "magenta",
    "wrong": "bold red",
    "crashed": "bold red",
    "skipped": "dim",
}


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def columns(rows: Sequence[Sequence[Text]], to_the_right: Container[int] = ()) -> Iterator[Text]:
    """Aligned, and never wrapped or cut to the terminal's width."""
    widths = [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        gaps = (Text(" " * (width - cell.cell_len)) for cell, width in zip(row, widths, strict=True))
        line = Text("  ").join(gap + row[at] if at in to_the_right else row[at] + gap for at, gap in enumerate(gaps))
        line.rstrip()
        yield line


def cell(text: str, style: str = "") -> Text:
    return Text(one_line(text), style)


def labelled(lines: Lines, indent: int = 0, width: int = 11) -> Iterator[Text]:
    """Further lines of a text are indented, so that a name cannot pass for a line of ours."""
    for label, text in lines:
        margin = "\n" + " " * (indent + width)
        yield Text.assemble((" " * indent + label.ljust(width), "dim"), plain(text.replace("\n", margin)))


def grid(report: Report) -> Iterator[Text]:
    rows = [
        [cell(name, "bold") for name in ("kernel", *(build.label for build in report.builds), "values", "matches")],
        [cell(ran, "dim") for ran in ("", *(build.ran or "skipped" for build in report.builds), "each", "")],
    ]
    for kernel, by_build in wording.by_kernel(report).items():
        results = [by_build.get(build.label) for build in report.builds]
        rows.append(
            [
                cell(kernel),
                *(cell(wording.cell_text(result), STYLES[result.verdict] if result else "dim") for result in results),
                cell(f"{max(result.values for result in by_build.values()):,}"),
                cell(wording.matched(list(by_build.values()))),
            ]
        )
    yield from columns(rows)
    if wording.has_scalar_cells(report):
        yield plain(wording.SCALAR_NOTE, "dim")


def failure(alike: Sequence[Result], report: Report) -> Text:
    result = alike[0]
    where = one_line(f"  {result.kernel}  {wording.build_labels(alike)}   ")
    headline = plain(wording.headline(result, report).replace("\n", "\n" + " " * 10))
    title = Text.assemble((result.verdict, STYLES[result.verdict]), where, headline)
    return Text("\n").join([title, *labelled(wording.failure_lines(result, report), indent=2, width=8)])


def failures(report: Report) -> Iterator[Text]:
    for alike in wording.failure_groups(report):
        yield Text()
        yield failure(alike, report)


def last_line(report: Report) -> Text:
    return cell(wording.conclusion(report), "bold green" if report.ok else "bold red")


def render(report: Report) -> Text:
    summary = labelled(wording.summary_lines(report))
    return Text("\n").join([*grid(report), *failures(report), Text(), *summary, last_line(report)])
