"""A comparison of two builds, for the terminal, in Markdown and as JSON."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from rich.text import Text

from parity.jobs.changed_lines import ChangedLines, FileLines
from parity.jobs.compare import Change, Comparison
from parity.judge.result import Report, is_known
from parity.report import markdown, terminal, wording
from parity.words import counted

HEADINGS = ("kernel", "other bits in", "base", "changed", "still right?", "first in")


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
    runs = f"{len(change.changed):,} of {counted(change.runs, 'run')}"
    first = change.changed[0] if change.changed else "-"
    return [change.kernel, runs, change.before or "-", change.after or "-", _judgement(change), first]


def _failures(comparison: Comparison) -> list[Text]:
    """A change that is still right has a cause too."""
    results = (change.result for change in comparison.changes)
    return [
        terminal.failure([result], Report((), ()))
        for result in results
        if result and result.cause and not is_known(result)
    ]


def _count(files: Iterable[FileLines]) -> int:
    return sum(last - first + 1 for file in files for first, last in file.lines)


def _changed_lines(lines: ChangedLines) -> Iterator[tuple[str, str]]:
    if lines.why_unknown:
        yield "lines", wording.one_line(f"whether the changed source lines ran is not known: {lines.why_unknown}")
        return
    if with_code := _count(lines.ran) + _count(lines.never_ran):
        yield "lines", f"{_count(lines.ran):,} of {counted(with_code, 'changed source line')} with code ran"
    else:
        yield "lines", "no new or edited source line has code in this build"
    for label, files in (("never ran", lines.never_ran), ("no code", lines.without_code)):
        if found := [f"{file.file}:{wording.ranges_text(file.lines)}" for file in files]:
            yield label, "\n".join(wording.some_lines(found))


def _notes(comparison: Comparison) -> Iterator[tuple[str, str]]:
    yield "scope", f"{comparison.scope}"
    yield from (("base", comparison.base), ("changed", comparison.changed))
    if comparison.wrong_in_both:
        yield "wrong", f"in both builds, with the same bits: {', '.join(comparison.wrong_in_both)}"
    if comparison.new_exports:
        yield "warning", f"new exports, which ran only if a graph led to them: {', '.join(comparison.new_exports)}"
    yield from wording.known_failure_lines(comparison.faults, comparison.no_longer_failing)
    yield from _changed_lines(comparison.changed_lines)
    yield from wording.not_checked_lines(comparison.not_checked)


def _totals(comparison: Comparison) -> str:
    changes, wrong = len(comparison.changes), sum(change.is_wrong for change in comparison.changes)
    kernels = counted(changes + len(comparison.unchanged), "kernel")
    return f"{comparison.scope}; {changes:,} of {kernels} changed; {wrong:,} of those wrong"


def _outcome(comparison: Comparison) -> str:
    return wording.OUTCOMES[comparison.exit_status]


def render_comparison(comparison: Comparison) -> Text:
    rows = [
        [terminal.cell(text, "bold red" if change.is_wrong else "") for text in _row(change)]
        for change in comparison.changes
    ]
    grid = terminal.columns([[terminal.cell(heading, "bold") for heading in HEADINGS], *rows]) if rows else ()
    last = terminal.cell(
        f"{_outcome(comparison)}  {_totals(comparison)}", f"bold {'green' if comparison.ok else 'red'}"
    )
    notes = Text("\n").join([*terminal.labelled(_notes(comparison)), last])
    return Text("\n\n").join(filter(None, [Text("\n").join(grid), *_failures(comparison), notes]))


def comparison_markdown(comparison: Comparison) -> str:
    rows = [
        [markdown.code(kernel), *rest, markdown.code(first)] for kernel, *rest, first in map(_row, comparison.changes)
    ]
    return markdown.summary(
        [
            f"## parity compare: {_outcome(comparison)}",
            f"{_totals(comparison)}.",
            markdown.fenced(comparison.unproved),
            markdown.table(HEADINGS, rows) if rows else "",
            *(markdown.fenced([failure]) for failure in _failures(comparison)[: markdown.SHOWN_FAILURES]),
            markdown.fenced(terminal.labelled(_notes(comparison))),
        ]
    )


def comparison_json(comparison: Comparison) -> dict[str, Any]:
    return {"ok": comparison.ok, **asdict(comparison), "unproved": comparison.unproved}
