"""A comparison of two builds, for the terminal, in Markdown and as JSON."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from rich.text import Text

from parity.jobs.changed_lines import ChangedLines, FileLines
from parity.jobs.compare import Change, Comparison
from parity.judge.result import Report, Result, is_known
from parity.report import markdown, summary, terminal, wording
from parity.report.like_failures import by_failure
from parity.words import counted

HEADINGS = ("kernel", "other bits in", "base", "changed", "still right?", "first in")
BRIEF_ROWS = 8
NO_REPORT = Report((), ())


def _judgement(change: Change) -> str:
    if change.after is None:
        return "no longer runs"
    if change.is_wrong:
        return "NO"
    if change.result and change.result.is_unknown_op:
        return "unknown: parity has no formula for it"
    if change.result and is_known(change.result):
        return "but for known failures"
    if change.lost:
        return f"no longer takes {counted(len(change.lost), 'run')}"
    return "yes, but by a coarser or another method" if change.after == "approximate" != change.before else "yes"


def _row(change: Change) -> list[str]:
    runs = f"{len(change.changed):,} of {counted(change.runs, 'run')}" if change.runs else "-"
    first = change.changed[0] if change.changed else "-"
    return [change.kernel, runs, change.before or "-", change.after or "-", _judgement(change), first]


def _table(changes: Sequence[Change]) -> Iterator[Text]:
    rows = [[terminal.cell(text, "bold red" if change.is_wrong else "") for text in _row(change)] for change in changes]
    if rows:
        yield from terminal.columns([[terminal.cell(heading, "bold") for heading in HEADINGS], *rows])
        yield Text()


def _change_lines(changes: Sequence[Change]) -> wording.Lines:
    """In place of a long table: the kernels whose verdicts changed alike, with a line for each such group."""
    alike: dict[str, list[str]] = {}
    for change in changes:
        verdicts = f"{change.before or 'not run'} before, {change.after or 'not run'} now"
        alike.setdefault(f"{verdicts}; still right? {_judgement(change)}", []).append(change.kernel)
    lines = [
        ("other bits", f"{counted(len(kernels), 'kernel')}, {how}: {summary.names_text(kernels, False)}")
        for how, kernels in alike.items()
    ]
    return summary.first_few(lines, False, BRIEF_ROWS // 2)


def _explained(changes: Iterable[Change]) -> list[Result]:
    """The results that have a cause to show. A change that is still right may have one too."""
    return [change.result for change in changes if change.result and change.result.cause]


def _count(files: Iterable[FileLines]) -> int:
    return sum(last - first + 1 for file in files for first, last in file.lines)


def _changed_lines(lines: ChangedLines, verbose: bool) -> Iterator[tuple[str, str]]:
    if lines.why_unknown:
        yield "lines", wording.one_line(f"whether the changed source lines ran is not known: {lines.why_unknown}")
        return
    if with_code := _count(lines.ran) + _count(lines.never_ran):
        yield "lines", f"{_count(lines.ran):,} of {counted(with_code, 'changed source line')} with code ran"
    else:
        yield "lines", "no new or edited source line has code in this build"
    for label, files in (("never ran", lines.never_ran), ("no code", lines.without_code)):
        if found := [f"{file.file}:{wording.ranges_text(file.lines)}" for file in files]:
            yield label, "\n".join(wording.some_lines(found, verbose))


def _notes(comparison: Comparison, verbose: bool) -> Iterator[tuple[str, str]]:
    yield "scope", f"{comparison.scope}"
    yield from (("base", comparison.base), ("changed", comparison.changed))
    if not verbose and len(comparison.changes) > BRIEF_ROWS:
        yield from _change_lines(comparison.changes)
    if comparison.wrong_in_both:
        yield "wrong", f"in both builds, with the same bits: {summary.names_text(comparison.wrong_in_both, verbose)}"
    if comparison.new_exports:
        names = summary.names_text(comparison.new_exports, verbose)
        yield "warning", f"new exports, which ran only if a graph led to them: {names}"
    yield from summary.known_failure_lines(comparison.faults, comparison.no_longer_failing, verbose)
    yield from _changed_lines(comparison.changed_lines, verbose)
    yield from summary.not_checked_lines(comparison.not_checked, verbose)


def _totals(comparison: Comparison) -> str:
    changes, wrong = len(comparison.changes), sum(change.is_wrong for change in comparison.changes)
    kernels = counted(changes + len(comparison.unchanged), "kernel")
    return f"{comparison.scope}; {changes:,} of {kernels} changed; {wrong:,} of those wrong"


def _outcome(comparison: Comparison) -> str:
    return wording.OUTCOMES[comparison.exit_status]


def render_comparison(comparison: Comparison, verbose: bool = False) -> Text:
    changes = comparison.changes
    failing = [change for change in changes if verbose or comparison.same_bits or change.is_wrong]
    colour = "green" if comparison.ok else "red"
    return Text("\n").join(
        [
            *terminal.failures(_explained(failing), NO_REPORT, verbose),
            *(_table(changes) if verbose or len(changes) <= BRIEF_ROWS else ()),
            *terminal.labelled(_notes(comparison, verbose)),
            terminal.cell(f"{_outcome(comparison)}  {_totals(comparison)}", f"bold {colour}"),
        ]
    )


def comparison_markdown(comparison: Comparison) -> str:
    rows = [
        [markdown.code(kernel), *rest, markdown.code(first)] for kernel, *rest, first in map(_row, comparison.changes)
    ]
    failures = by_failure(_explained(comparison.changes))
    return markdown.summary(
        [
            f"## parity compare: {_outcome(comparison)}",
            f"{_totals(comparison)}.",
            markdown.fenced(comparison.unproved),
            markdown.table(HEADINGS, rows) if rows else "",
            *(markdown.fenced([terminal.failure(alike, NO_REPORT)]) for alike in failures[: markdown.SHOWN_FAILURES]),
            markdown.fenced(terminal.labelled(_notes(comparison, True))),
        ]
    )


def comparison_json(comparison: Comparison) -> dict[str, Any]:
    return {"ok": comparison.ok, **asdict(comparison), "unproved": comparison.unproved}
