"""A report for the terminal: quiet on success, rich on failure. Names are only ever plain text."""

from collections.abc import Container, Iterable, Iterator, Sequence

from rich.text import Text

from parity.judge.result import Report, Result
from parity.report import wording
from parity.report.fitting import COMMAND
from parity.report.like_failures import Failure, by_failure, by_fault
from parity.report.summary import names_text, summary_lines
from parity.report.wording import Lines, one_line, printable
from parity.words import counted

STYLES = {
    "exact": "green",
    "unchecked": "cyan",
    "rounding": "yellow",
    "approximate": "magenta",
    "wrong": "bold red",
    "crashed": "bold red",
    "skipped": "dim",
}
COMMAND_LABELS = ("again", "install")  # the text after these is to be copied
BRIEF_FAULTS, BRIEF_DETAILS = 20, 3


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def columns(rows: Sequence[Sequence[Text]], to_the_right: Container[int] = ()) -> Iterator[Text]:
    """The rows as lines, with their cells aligned. `to_the_right` has the numbers of the columns of figures."""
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
        value = printable(text).replace("\n", margin), COMMAND if label in COMMAND_LABELS else ""
        yield Text.assemble((" " * indent + label.ljust(width), "dim"), value)


def table(report: Report) -> Iterator[Text]:
    """A row for each kernel and verdict."""
    rows = [[cell(heading, "bold") for heading in ("kernel", "verdict", "values", "matches", "builds")]]
    labels = [build.label for build in report.builds]
    for kernel, by_build in wording.by_kernel(report).items():
        alike: dict[str, list[Result]] = {}
        for result in by_build.values():
            alike.setdefault(wording.cell_text(result), []).append(result)
        for verdict, results in alike.items():
            builds = f"all {len(labels)}" if len(results) == len(labels) > 2 else wording.build_labels(results)
            values = f"{max(result.values for result in results):,}"
            cells = cell(verdict, STYLES[results[0].verdict]), cell(values), cell(wording.matched(results))
            rows.append([cell(kernel), *cells, cell(builds)])
    yield from columns([row if len(labels) > 1 else row[:-1] for row in rows], to_the_right=[2])
    if wording.has_scalar_cells(report):
        yield plain(wording.SCALAR_NOTE, "dim")
    yield Text()


def _others_lines(first: Result, others: Sequence[Failure]) -> Lines:
    """The further kernels of a group, with the first few details that are not the first kernel's."""
    yield (
        "also",
        f"{counted(len(others), 'more failure')} like it: {names_text((other[0].kernel for other in others), False)}",
    )
    by_detail = {other[0].detail: other[0].kernel for other in reversed(others) if other[0].detail != first.detail}
    for detail, kernel in list(reversed(by_detail.items()))[:BRIEF_DETAILS]:
        yield "", one_line(f"{kernel}: {detail}")


def failure(alike: Failure, report: Report, verbose: bool = True, others: Sequence[Failure] = ()) -> Text:
    """One kernel's failure in full. `others` are failures like it, which are only named."""
    result = alike[0]
    where = one_line(f"  {result.kernel}  {wording.build_labels(alike)}   ")
    headline = plain(wording.headline(result, report).replace("\n", "\n" + " " * 10))
    title = Text.assemble((result.verdict, STYLES[result.verdict]), where, headline)
    lines = [
        *wording.failure_lines(result, report, verbose=verbose),
        *(_others_lines(result, others) if others else ()),
    ]
    return Text("\n").join([title, *labelled(lines, indent=2, width=8)])


def failures(results: Iterable[Result], report: Report, verbose: bool) -> Iterator[Text]:
    """A paragraph for each failure, worst first. Without `verbose`, like failures share one."""
    each = by_failure(results)
    groups = [[alike] for alike in each] if verbose else by_fault(each)
    most = len(groups) if verbose else BRIEF_FAULTS
    for first, *others in groups[:most]:
        yield from (failure(first, report, verbose, others), Text())
    if rest := [alike[0].kernel for group in groups[most:] for alike in group]:
        yield from (
            cell(f"and {counted(len(rest), 'more failure')}, which -v shows: {names_text(rest, False)}"),
            Text(),
        )


def findings(report: Report, verbose: bool) -> Iterator[Text]:
    """What comes before the summary: the failures, and with `verbose` what was accepted and the table."""
    yield from failures(report.checked if verbose else report.failures, report, verbose)
    if verbose:
        yield from table(report)


def last_line(report: Report) -> Text:
    return cell(wording.conclusion(report), "bold green" if report.ok else "bold red")


def render(report: Report, verbose: bool = False) -> Text:
    return Text("\n").join([*findings(report, verbose), *labelled(summary_lines(report, verbose)), last_line(report)])
