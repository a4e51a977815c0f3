"""A summary for a CI job. Names are only ever in code, where GitHub makes no links, mentions or emoji of them."""

import re
from collections.abc import Iterable, Iterator, Sequence

from rich.text import Text

from parity.jobs.replay.results import Replay
from parity.judge.result import Report, Result
from parity.overwrite import with_checksum
from parity.report import wording
from parity.report.like_failures import by_failure
from parity.report.replay_views import chains, closing_lines
from parity.report.terminal import failure, labelled
from parity.report.wording import one_line, printable
from parity.words import counted

SHOWN_FAILURES = 50  # GitHub drops a summary of over 1 MiB


def _ticks(text: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])


def code(text: str) -> str:
    text = one_line(text)
    ticks = _ticks(text, 1)
    pad = " " if len(ticks) > 1 or text != text.strip() else ""
    return f"{ticks}{pad}{text}{pad}{ticks}" if text else ""


def fenced(lines: Iterable[str | Text]) -> str:
    text = printable("\n".join(map(str, lines))).strip("\n")
    return f"{_ticks(text, 3)}text\n{text}\n{_ticks(text, 3)}" if text else ""


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], align: str = "") -> str:
    """`align` has l, c or r for each of the first columns."""
    rule = [{"l": "---", "c": ":-:", "r": "--:"}[side] for side in align.ljust(len(headings), "l")]
    lines = (" | ".join(text.replace("|", "\\|") for text in row) for row in (headings, rule, *rows))
    return "\n".join(f"| {line} |" for line in lines)


def page(blocks: Iterable[str]) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"


def summary(blocks: Iterable[str]) -> str:
    """A page that its reader may add to, say for a pull request, and must then not lose."""
    return with_checksum(page(blocks) + "\n", "<!-- {} -->")


def _cell(result: Result | None) -> str:
    text = wording.cell_text(result).replace("*", "\\*")
    return f"**{text}**" if result and not result.is_pass and result.verdict != "skipped" else text


def _grid(report: Report, rows: dict[str, dict[str, Result]]) -> str:
    builds = [
        code(build.label) + ("" if build.ran == "native" else f" ({build.ran or 'skipped'})") for build in report.builds
    ]
    cells = ([code(kernel), *(_cell(row.get(build.label)) for build in report.builds)] for kernel, row in rows.items())
    return table(["kernel", *builds], cells) if rows else ""


def _builds(report: Report) -> str:
    verdicts = list(wording.verdict_counts(report.results))
    rows = []
    for build in report.builds:
        counts = wording.verdict_counts(result for result in report.results if result.build == build.label)
        rows.append(
            [code(build.label), build.ran or "skipped", *(str(counts.get(verdict, "")) for verdict in verdicts)]
        )
    return table(["build", "ran", *verdicts], rows, "ll" + "r" * len(verdicts))


def _blocks(report: Report) -> Iterator[str]:
    rows, groups = wording.by_kernel(report), by_failure(report.results)
    yield f"## parity {wording.command_of(report)}: {wording.OUTCOMES[report.exit_status]}"
    yield code(f"{wording.totals(report)}. {wording.compared_with(report)}".strip())
    yield fenced(report.unproved)
    yield _builds(report)
    if groups:
        yield "### Not exact"
        yield _grid(report, {kernel: row for kernel, row in rows.items() if wording.is_notable(row)})
        yield from (fenced([failure(alike, report)]) for alike in groups[:SHOWN_FAILURES])
        if rest := groups[SHOWN_FAILURES:]:
            yield f"And {len(rest):,} more, which `--html` and `--json` have."
    if isinstance(report, Replay) and report.chains:
        yield "### Chained"
        yield fenced(chains(report))
    if exact := {kernel: row for kernel, row in rows.items() if not wording.is_notable(row)}:
        yield f"<details><summary>{counted(len(exact), 'other kernel' if groups else 'kernel')}</summary>"
        yield _grid(report, exact)
        yield "</details>"
    if wording.has_scalar_cells(report):
        yield f"\\{wording.SCALAR_NOTE}"
    yield fenced(labelled(closing_lines(report)))


def report_markdown(report: Report) -> str:
    return summary(_blocks(report))
