"""What every view of a report says, as plain strings. Each view escapes them in its own way."""

from collections import Counter
from collections.abc import Iterable, Sequence

from parity.jobs.replay.results import Replay
from parity.judge.result import Report, Result, is_known, new_cases
from parity.native.targets import Ran
from parity.reference.pin import short_commit
from parity.verdicts import VERDICTS, Verdict, is_fault
from parity.words import some_of

OUTCOMES = ("PASS", "FAIL", "INCOMPLETE")  # by exit status
BRIEF_LINES, VERBOSE_LINES = 3, 200
MOST_ULPS = 1024  # beyond this, a count of ULPs says only that the values are far apart or near zero
SCALAR_NOTE = "* this build has no vector code of its own for the kernel"

Lines = Iterable[tuple[str, str]]  # label and text


def one_line(text: str) -> str:
    """Control characters, and bytes that were not UTF-8, are spelt out as in a Python string."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def printable(text: str) -> str:
    return "\n".join(map(one_line, text.split("\n")))


def build_label(build: str, ran: Ran | None) -> str:
    return build if ran == "native" else f"{build} ({ran or 'skipped'})"


def build_labels(results: Iterable[Result]) -> str:
    return ", ".join(build_label(result.build, result.ran) for result in results)


def by_kernel(report: Report) -> dict[str, dict[str, Result]]:
    """The rows of the grid, each by build."""
    rows: dict[str, dict[str, Result]] = {}
    for result in report.results:
        rows.setdefault(result.kernel, {})[result.build] = result
    listed_apart = {name for gap in report.not_checked for name in gap.names}
    return {
        kernel: row
        for kernel, row in rows.items()
        if kernel not in listed_apart or any(result.verdict != "skipped" for result in row.values())
    }


def is_notable(row: dict[str, Result]) -> bool:
    return any(not result.is_pass and result.verdict != "skipped" for result in row.values())


def _is_scalar_fallback(result: Result) -> bool:
    """Whether a build for a vector ISA ran the kernel, and has no vector code for it."""
    return result.scalar and result.build != "scalar" and result.verdict != "skipped"


def has_scalar_cells(report: Report) -> bool:
    return any(map(_is_scalar_fallback, report.results))


def group_references(names: Iterable[str]) -> str:
    """`x64/vec_dot, sse42/vec_dot, x64/batch` as `x64, sse42 (vec_dot); x64 (batch)`."""
    by_path: dict[str, list[str]] = {}
    for name in names:
        build, _, path = name.partition("/")
        by_path.setdefault(path, []).append(build)
    by_builds: dict[str, list[str]] = {}
    for path, builds in by_path.items():
        by_builds.setdefault(", ".join(builds), []).append(path)
    return "; ".join(f"{builds} ({', '.join(paths)})" for builds, paths in by_builds.items())


def cell_text(result: Result | None) -> str:
    if result is None:
        return "-"
    if result.cause == "symbol-absent":
        return "absent"
    if is_known(result):
        return f"{result.verdict} (known)"
    return f"{result.verdict}*" if _is_scalar_fallback(result) else result.verdict


def matched(results: Sequence[Result]) -> str:
    """The builds that a kernel equals, if that is the same wherever it is exact."""
    found = {result.matches for result in results if result.verdict == "exact"}
    if len(found) != 1:
        return "differs by build" if found else ""
    path = next(result.reference or "" for result in results if result.verdict == "exact").partition("/")[2]
    builds = [name.partition("/")[0] for name in found.pop() if name.endswith(f"/{path}")]
    return " ".join(builds) if len(builds) <= 4 else f"{' '.join(builds[:3])} +{len(builds) - 3}"


def ulps_text(ulps: int | None) -> str:
    """A distance in ULPs, or nothing where that measure says little."""
    return f"{ulps:,} ulp" if ulps and ulps <= MOST_ULPS else ""


def _counts_text(result: Result, report: Report) -> str:
    """How many values are wrong, or else differ from the reference's. Nothing if that does not explain the verdict."""
    if is_fault(result.verdict) and result.detail:
        # The counts of a kernel that fails a generated case are mostly of the cases that it passed.
        wrong = result.first.wrong_values if result.first and result.verdict == "wrong" and not result.generated else 0
        has_count = 0 < wrong <= result.values
        return f"{wrong:,} of {result.values:,} values are off by more than rounding" if has_count else ""
    if not (result.differing and result.reference):
        return ""
    fingerprint = report.fingerprints.get(result.reference.partition("/")[0])
    commit = f"{fingerprint.short_commit} " if fingerprint else ""
    distance = f", by {ulps} at most" if (ulps := ulps_text(result.max_ulp)) else ""
    return (
        f"{result.differing:,} of {result.values:,} values differ from llama.cpp {commit}{result.reference}{distance}"
    )


def headline(result: Result, report: Report) -> str:
    return _counts_text(result, report) or result.detail


def _error_text(result: Result) -> str:
    """The largest error in the case that decided the verdict, against what the op's bound allows."""
    share = result.first and result.first.error_share
    if not share or (share > 1) != (result.verdict == "wrong"):  # then the bound did not decide the verdict
        return ""
    if share <= 1:
        return f"at most {max(share, 0.01):.2g} of the allowed error, in that case"
    if share > 1e6:
        return "over a million times the allowed error"
    return f"up to {f'{share:.3g}' if share < 100 else f'{share:,.0f}'} times the allowed error"


def some_lines(lines: Sequence[str], verbose: bool) -> list[str]:
    most, where = (VERBOSE_LINES, "--json") if verbose else (BRIEF_LINES, "-v")
    rest = [f"and {len(lines) - most:,} more, which {where} lists"] if len(lines) > most else []
    return [*map(one_line, lines[:most]), *rest]


def failure_lines(
    result: Result, report: Report, in_terminal: bool = True, verbose: bool = True
) -> list[tuple[str, str]]:
    """What follows the headline, as label and text."""
    values = where = ""
    if first := result.first:
        parts = [f"{first.case}  {first.position}", f"got {first.got}", f"want {first.want}", ulps_text(first.ulp)]
        values = ("   " if in_terminal else "\n").join(filter(None, parts))
        has_pattern = any("." in line for line in first.map) and len(first.map[0]) > 1
        if in_terminal and result.verdict == "wrong" and has_pattern and (verbose or len(first.map) <= BRIEF_LINES):
            where = "\n".join(first.map)
    equals = group_references(result.matches) if result.verdict != "unchecked" else ""
    if equals and result.verdict == "wrong":
        equals = f"{equals}, where it is right" if verbose else ""
    labelled = {
        "cause": result.detail if _counts_text(result, report) else None,
        "fix": result.fix,
        "first": values,
        "error": _error_text(result),
        "where": where,
        "new": "\n".join(some_lines(new_cases(result), verbose)) if result.known_cases else None,
        "equals": equals,
        "shrunk": result.smallest,
        "saved": result.reproducer,
        "again": result.again,
    }
    return [(label, text) for label, text in labelled.items() if text]


def ranges_text(ranges: Iterable[tuple[int, int]]) -> str:
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)


def verdict_counts(results: Iterable[Result]) -> dict[Verdict, int]:
    counts = Counter(result.verdict for result in results)
    return {verdict: counts[verdict] for verdict in (*VERDICTS[1:], VERDICTS[0]) if counts[verdict]}


def totals(report: Report) -> str:
    tally = ", ".join(f"{count} {verdict}" for verdict, count in verdict_counts(report.results).items())
    parts = list(dict.fromkeys(str(build.scope) for build in report.builds if build.scope))
    parts += [tally or "no results", f"{sum(result.values for result in report.results):,} values compared"]
    parts += [f"required but not run: {', '.join(report.missing_builds)}"] if report.missing_builds else []
    if known := sum(is_known(result) for result in report.results):
        parts.insert(1, f"{known:,} of the failures known")
    if isinstance(report, Replay):
        parts.append(f"{report.output_kind} {'exact' if report.logits_exact else 'not exact'}")
    if report.commented_out:
        parts.append(f"commented out, so not checked: {some_of(line.kernel for line in report.commented_out)}")
    return "; ".join(parts)


def compared_with(report: Report) -> str:
    """The references that decided the verdicts, as a sentence."""
    names = dict.fromkeys(result.reference for result in report.checked if result.reference)
    commits = (
        [report.traced.commit]
        if isinstance(report, Replay)
        else [fingerprint.commit for fingerprint in report.fingerprints.values()]
    )
    commit = ", ".join(dict.fromkeys(map(short_commit, commits)))
    return f"Against llama.cpp {commit}: {group_references(names)}." if names else ""


def conclusion(report: Report) -> str:
    return f"{OUTCOMES[report.exit_status]}  {totals(report)}"


def command_of(report: Report) -> str:
    return "replay" if isinstance(report, Replay) else "check"
